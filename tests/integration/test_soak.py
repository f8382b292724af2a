"""A few of the jobs that `make soak` runs, so that it keeps working."""

import pytest

from tests.soak.job import run_job


# Small jobs that between them have Parquet, a schedule, parts, a shuffle, Pack and segments.
@pytest.mark.parametrize("seed", [13, 42, 60])
def test_a_random_job_keeps_every_promise(seed, tmp_path, s3_server):
    assert run_job(seed, tmp_path, s3_server)["samples"] > 0
