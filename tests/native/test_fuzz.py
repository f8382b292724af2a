import pytest

from tests.native import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_the_first_cases_of_each_target_pass(target):
    assert all(map(fuzz.case_of(target), range(60)))
