"""Changing a dataset and choosing from it, beside Lance."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

import shards
from benchmarks import processes
from benchmarks.inputs import Inputs
from benchmarks.planning import peak_bytes
from benchmarks.reporting import OURS
from shards import Dataset, Editor, Stream

_ROUNDS = 3
_TEXT = "a caption of some length " * 8
_CHOICES = {
    "`split`": lambda data: data.split([0.9, 0.1]),
    "`split`, stratified": lambda data: data.split([0.9, 0.1], stratify="cls"),
    "`class_weights`, a weighted Stream and its first batch": lambda data: next(
        iter(Stream(data, batch_size=256, shuffle=True, weights=data.class_weights("cls")))
    ),
}


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(works: dict[str, Callable[[int], Any]]) -> dict[str, float]:
    """The median seconds of each work. They take turns, and are told the round."""
    rounds = [[seconds_of(partial(work, n)) for work in works.values()] for n in range(_ROUNDS)]
    return dict(zip(works, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _key(n: int) -> str:
    return f"sample/{n:09d}"


def _captions(start: int) -> Iterator[dict[str, Any]]:
    for n in range(start, start + 10_000):
        label = min(int(n * 0.6180339887 % 1 * 31.7) ** 2, 999) if n % 10 == 0 else n % 3
        yield {"__key__": _key(n), "cls": label, "txt": f"{n} {_TEXT}"}


def _both(folder: Path, count: int) -> tuple[Path, str]:
    """The same captions as a dataset of ours and as one of Lance's."""
    ours, theirs = folder / f"ours{count}", str(folder / f"{count}.lance")
    shards.write(range(0, count, 10_000), _captions, ours, items_per_task=3)
    table = Dataset(ours).index(["key", "cls"])
    texts = pa.array([f"{n} {_TEXT}" for n in range(count)])
    lance.write_dataset(table.append_column("txt", texts), theirs)
    return ours, theirs


def _bytes_in(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def _adding_a_column(ours: Path, theirs: str) -> dict[str, float]:
    """From a table in another order."""
    chance, keys = np.random.default_rng(0), Dataset(ours).index("key")["key"]
    keys = keys.take(chance.permutation(len(keys)))
    tables = [
        pa.table({"key": keys, f"score{n}": chance.random(len(keys))}) for n in range(_ROUNDS)
    ]

    def add(n: int) -> None:
        with Editor(ours) as edit:
            edit.add_columns(tables[n])

    return medians({OURS: add, "Lance": lambda n: lance.dataset(theirs).merge(tables[n], "key")})


def _changing(ours: Path, theirs: str, count: int, scattered: bool) -> dict[str, Any]:
    """Updating and deleting 10 samples."""

    def keys(start: int) -> list[str]:
        step = count // 11 if scattered else 1
        return [_key(start + 1000 * scattered + n * step) for n in range(10)]

    def update(n: int) -> None:
        with Editor(ours) as edit:
            for key in keys(100):
                edit.update(key, {"txt": f"caption {n}"})

    def delete(n: int) -> None:
        with Editor(ours) as edit:
            edit.delete(keys(10 * n))

    def lance_update(n: int) -> None:
        lance.dataset(theirs).update({"txt": f"'caption {n}'"}, f"key IN {tuple(keys(100))}")

    def lance_delete(n: int) -> None:
        lance.dataset(theirs).delete(f"key IN {tuple(keys(10 * n))}")

    found, which = {}, f"10 {'scattered' if scattered else 'neighbouring'} samples of {count:,}"
    for verb, own, peers in [("Update", update, lance_update), ("Delete", delete, lance_delete)]:
        before = _bytes_in(ours)
        row = found[f"{verb} {which}"] = medians({OURS: own, "Lance": peers})
        row["Bytes that we write"] = (_bytes_in(ours) - before) / _ROUNDS
    return found


def _appending(folder: Path, times: int) -> dict[str, float]:
    """Appends of 10 samples to a new dataset."""
    pieces = [list(islice(_captions(start), 10)) for start in range(0, 10 * times, 10)]

    def ours() -> None:
        for piece in pieces:
            with shards.Writer(folder / "appended", mode="append") as writer:
                for sample in piece:
                    writer.write(sample)

    def theirs() -> None:
        for piece in pieces:
            lance.write_dataset(
                pa.Table.from_pylist(piece), folder / "appended.lance", mode="append"
            )

    seconds = {OURS: seconds_of(ours), "Lance": seconds_of(theirs)}
    return seconds | {"Bytes that we write": _bytes_in(folder / "appended")}


def choose(url: Path, work: str) -> dict[str, float]:
    """In a fresh process, from the path on. The memory is what the work adds to the imports'."""
    data, before = Dataset(url), peak_bytes()
    seconds = seconds_of(partial(_CHOICES[work], data))
    return {"Seconds": seconds, "Peak MB, above the imports": (peak_bytes() - before) / 1e6}


def measure(inputs: Inputs) -> dict[str, Any]:
    """Splitting and weighting captions with long-tailed classes, and then changing them."""
    folder, fewer = inputs.scratch, 10_000 * inputs.scaled(10)
    count, times = 10 * fewer, inputs.scaled(300)
    copies = {size: _both(folder, size) for size in (fewer, count)}
    chosen = {
        f"{work}, of {size:,} samples": processes.call(f"{__name__}:choose", ours, work)
        for work in _CHOICES
        for size, (ours, _) in copies.items()
    }
    seconds = {}
    for size, scattered in [(fewer, False), (count, False), (count, True)]:
        seconds |= _changing(*copies[size], size, scattered)
    seconds[f"Add a column to {count:,} samples"] = _adding_a_column(*copies[count])
    seconds[f"Append 10 samples, {times} times"] = _appending(folder, times)
    return {"Seconds to": seconds, "Choosing": chosen}
