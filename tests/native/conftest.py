import os

import pytest

from shards import native
from tests.support.common import require


@pytest.fixture(autouse=True)
def core():
    if os.environ.get("SHARDS_NO_CORE"):
        pytest.skip("these test the core, which SHARDS_NO_CORE turns off")
    require(native.core, native.status())
    if path := os.environ.get("SHARDS_TEST_CORE"):
        assert os.path.samefile(native.core.__file__, path)
    return native.core
