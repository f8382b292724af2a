"""How workers start, and how their batches reach the trainer."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from shards import Loader, Stream
from shards.reader.loader.shared_memory import BatchSender
from tests.support.common import numbered


def test_a_worker_that_hangs_inside_fork_is_replaced(tmp_path):
    numbered(tmp_path, 40)
    program = """
import os, sys, time, shards
from shards.reader.loader import fork
fork._START_TIMEOUT_SECONDS, forks = 0.5, []
os.register_at_fork(
    before=lambda: forks.append(1), after_in_child=lambda: len(forks) == 2 and time.sleep(100)
)
loader = shards.Loader(shards.Stream(sys.argv[1], batch_size=4), 2, multiprocessing_context="fork")
print(len({key for batch in loader for key in batch["__key__"]}), len(forks) > 2)
"""
    command = [sys.executable, "-c", program, tmp_path]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["40", "True"]


def large_tensors(sample):
    n = int(sample["__key__"])
    pixels = torch.full((3, 100 + n // 4 % 5 * 30, 200), n, dtype=torch.uint8)
    return {"n": n, "pixels": pixels, "wave": np.full(20_000, n / 2), "half": pixels.bfloat16()}


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "batch_multiplier": 3}])
def test_large_batches_that_the_trainer_keeps_are_not_overwritten(tmp_path, options):
    stream = Stream(numbered(tmp_path, 120), batch_size=4).map(large_tensors)
    loader = Loader(stream, 2, **options)
    next(iter(loader))  # Leaves batches under way.
    batches = [*loader, *loader]
    assert len(batches) == 60
    for batch in batches:
        for name, scale in [("pixels", 1), ("wave", 2), ("half", 1)]:
            assert (batch[name].flatten(1) * scale == batch["n"][:, None]).all()
        assert batch["pixels"].dtype == torch.uint8 and not batch["pixels"].is_shared()


def test_shared_memory_is_used_again_whatever_the_sizes():
    sender, under_way = BatchSender(), []
    for size in np.random.default_rng(0).integers(200_000, 900_000, 100).tolist():
        sent = torch.arange(size // 4, dtype=torch.int32)
        under_way.append((sent, sender.packed(sent)))
        if len(under_way) == 3:
            sent, packed = under_way.pop(0)
            function, arguments = packed.__reduce__()
            assert torch.equal(function(*arguments), sent)
    assert len(sender._slabs) == 3
