"""What it costs to open a mix of many datasets and get its first batch, to resume it, and to
change its weights at every step.
"""

import json
import os
import time
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

import shards
from benchmarks import processes
from benchmarks.inputs import Inputs
from benchmarks.planning import peak_bytes
from shards import Loader, Stream

_SAMPLES = 1000  # In each dataset.
_CHANGED, _STEPS = 20, 200  # The datasets in the mix whose weights change, and its steps.


def _loader(folders: list[Path], ranks: int) -> Loader:
    mixed = shards.mix(folders, [1 + n % 7 for n in range(len(folders))])
    return Loader(Stream(mixed, batch_size=32, shuffle=True, rank=3, world_size=ranks))


def cost(folders: list[Path], ranks: int, state: dict[str, Any] | None) -> dict[str, float]:
    """From paths to a first batch, in a fresh process, and on to the end of the epoch."""
    before, start = peak_bytes(), time.process_time()
    loader = _loader(folders, ranks)
    if state is not None:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    first = time.process_time()
    deque(batches, 0)
    return {
        "CPU seconds to the first batch": first - start,
        "To the epoch's end": time.process_time() - start,
        "Peak MB, above the imports": (peak_bytes() - before) / 1e6,
        "State, bytes": len(json.dumps(loader.state_dict())),
    }


def _changing(folders: list[Path], workers: int, changes: bool) -> dict[str, float]:
    """Some steps with a function of the user's, with or without other weights after each."""
    stream = Stream(shards.mix(folders), batch_size=32, shuffle=True).map(_with_process)
    loader, seen, start = Loader(stream, workers), set(), time.perf_counter()
    for step, batch in enumerate(islice(loader, _STEPS)):
        seen.update(batch["process"].tolist())
        if changes:
            loader.set_weights([1 + (step + n) % 7 for n in range(len(folders))])
    return {
        "Milliseconds a step": 1000 * (time.perf_counter() - start) / _STEPS,
        "Processes used": len(seen),
        "Bytes fetched": loader.stats.bytes_fetched,
    }


def _with_process(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"process": os.getpid()}


def measure(inputs: Inputs) -> dict[str, Any]:
    """One of 8 ranks from the start, and then one of 16 that resumes it after half an epoch."""
    folders = [inputs.scratch / str(number) for number in range(inputs.scaled(1000, _CHANGED))]
    for folder in folders:
        with shards.Writer(folder) as writer:
            for n in range(_SAMPLES):
                writer.write({"__key__": f"{folder.name}/{n}", "txt": f"text {n} " * 20})
    costs = {}
    for own in (folders[: len(folders) // 10], folders):
        earlier = _loader(own, 8)
        earlier.skip(len(earlier) // 2)
        for name, case in {"": (8, None), ", resumed": (16, earlier.state_dict())}.items():
            costs[f"{len(own):,}{name}"] = processes.call(f"{__name__}:cost", own, *case)
    cases = {"Never, 2 workers": (2, False), "Each step, 2 workers": (2, True)}
    cases |= {"Never, no worker": (0, False), "Each step, no worker": (0, True)}
    return {
        "Datasets in a mix": costs,
        "Changing the weights": {n: _changing(folders[:_CHANGED], *c) for n, c in cases.items()},
    }
