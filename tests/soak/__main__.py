"""Random training jobs that meet faults, for as long as is asked.

python -m tests.soak SECONDS FIRST_SEED
"""

import itertools
import logging
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import conftest  # noqa: F401  # It gives S3 clients dummy keys and a loopback endpoint.
from tests.soak.job import run_job
from tests.support.servers import S3Server

seconds, first_seed = map(int, sys.argv[1:])
logging.getLogger("shards").setLevel(logging.ERROR)
events, end = Counter(), time.monotonic() + seconds
with tempfile.TemporaryDirectory() as home, S3Server(Path(home)) as server:
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                events += run_job(seed, Path(folder), server)
            except BaseException as error:
                error.add_note(f"To repeat it: make soak SOAK_SEED={seed} SOAK_SECONDS=1")
                raise
print("Every promise held through", ", ".join(f"{n:,} {name}" for name, n in events.items()))
