"""Timing a loader's epoch, and taking several loaders in turn."""

import sys
import time
from collections.abc import Callable, Collection, Generator
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from benchmarks import processes
from benchmarks.loaders import FIGURES
from benchmarks.trainer import beside_a_trainer

STEADY_SECONDS = 4.0  # From its first batch on, an epoch of known size is timed for so long.
LONGEST_SECONDS = 20.0  # Any other is stopped after so long.

Result = dict[str, float]
Mark = tuple[float, float]  # The seconds and the samples so far.


def _module(loader: str) -> str:
    return f"benchmarks.loaders.with_{loader}"


def preload(*loaders: str) -> None:
    """Make these loaders' imports side by side."""
    processes.preload(*map(_module, loaders))


def measure(
    loader: str,
    function: str,
    *arguments: Any,
    epoch: float | None = None,
    trainer: bool = False,
    **options: Any,
) -> Result:
    """Time a function of a loader's module, in a process of its own.

    Given the samples in its `epoch`, a slow loader is cut off, and the rest of its time is
    estimated. The `options` are those of `processes.call`.
    """
    start, timed = time.perf_counter(), (loader, function, arguments, epoch, trainer)
    result = processes.call(f"{__name__}:timed", *timed, imports=_module(loader), **options)
    rounded = {name: round(value, 2) for name, value in result.items()}
    print(f"  {time.perf_counter() - start:4.1f} s: {loader}.{function} {rounded}", file=sys.stderr)
    return result


def in_turn(
    works: dict[str, Callable[[], Result]], rounds: int = 1, once: Collection[str] = ()
) -> dict[str, list[Result]]:
    """Each work's results. They take turns, so that all meet the same noise."""
    found: dict[str, list[Result]] = {name: [] for name in works}
    for number in range(rounds):
        for name, work in works.items():
            if not number or name not in once:
                found[name].append(work())
    return found


def cells(found: dict[str, list[Result]], figure: str = "rate", unit: float = 1) -> dict[str, Any]:
    """A row of a table. The report shows the median of each cell's rounds."""
    return {name: {"rounds": [r[figure] / unit for r in own]} for name, own in found.items()}


def estimated_seconds(marks: list[Mark], epoch: float) -> float:
    """How long an epoch that was cut off would have taken.

    The start counts once, as it would have. The rest comes at the rate since the first batch, or
    at that of the second half if that is higher, so that a slow warm-up is not multiplied.
    """
    seconds, count = marks[-1]
    middle = next(mark for mark in marks if 2 * mark[0] >= marks[0][0] + seconds)
    rate = max((count - n) / (seconds - at) for at, n in (marks[0], middle) if at < seconds)
    return seconds + max(epoch - count, 0) / rate


def _epoch(steps: Generator[float, None, None], start: float, epoch: float | None) -> Result:
    count = next(steps)
    marks = [(first := time.perf_counter() - start, count)]
    limit = first + STEADY_SECONDS if epoch else LONGEST_SECONDS
    for size in steps:
        count += size
        if size != 1 or not count % 128:  # Single samples come too fast to time each.
            marks.append((time.perf_counter() - start, count))
            if marks[-1][0] > limit:
                break
    seconds = time.perf_counter() - start
    if epoch and marks[-1][0] > limit:
        seconds, count = estimated_seconds(marks, epoch), epoch
    return {"seconds": seconds, "rate": count / seconds, "first_seconds": first}


def timed(
    loader: str, name: str, arguments: tuple[Any, ...], epoch: float | None, trainer: bool
) -> Result:
    """Runs in the measured process. The clock starts before the dataset is opened."""
    import_module("torch").set_num_threads(1)
    module = import_module(_module(loader))
    function = getattr(module, name)
    if hasattr(module, "before_the_clock"):
        module.before_the_clock()
    if name == "resume":
        function, arguments = function(*arguments), ()
    with beside_a_trainer(FIGURES) if trainer else nullcontext():
        start = time.perf_counter()
        steps = function(*arguments)
        if name == "resume" or steps is None:
            return {"seconds": time.perf_counter() - start}
        figures = _epoch(steps, start, epoch)
    steps.close()
    return figures | FIGURES
