"""The classes in a batch of data that is sorted by class, beside a full shuffle and litdata."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import litdata
import numpy as np

import shards
from benchmarks import samples
from benchmarks.inputs import Inputs

_CLASSES, _BATCH = 100, 256


def _sorted_samples(count: int) -> Iterator[dict[str, object]]:
    for n, (key, text, _) in enumerate(samples.small(count)):
        yield {"__key__": key, "txt": text, "cls": n * _CLASSES // count}


def _classes(batches: Iterable[Iterable[int]]) -> float:
    return round(mean(len(set(map(int, labels))) for labels in batches), 1)


def _ours(folder: Path, workers: int, ranks: int = 1) -> list[list[int]]:
    """The labels in each step. A function of the user's makes the workers real processes."""
    steps = []
    for rank in range(ranks):
        options = {"batch_size": _BATCH // ranks, "rank": rank, "world_size": ranks}
        stream = shards.Stream(folder, shuffle=True, fields="cls", **options).decode()
        steps.append(list(shards.Loader(stream.map_batch(_labels), workers)))
    return [[label for batch in step for label in batch] for step in zip(*steps, strict=True)]


def _labels(batch: dict) -> list[int]:
    return batch["cls"].tolist()


def measure(inputs: Inputs) -> dict[str, Any]:
    count = inputs.scaled(200_000, 10_000)
    ours, theirs = inputs.scratch / "ours", str(inputs.scratch / "litdata")
    cache = litdata.streaming.Cache(theirs, chunk_bytes="64MB")
    with shards.Writer(ours) as writer:
        for number, sample in enumerate(_sorted_samples(count)):
            writer.write(sample)
            cache[number] = sample
    cache.done()
    cache.merge()
    labels = np.random.default_rng(0).permutation(count) * _CLASSES // count
    data = litdata.StreamingDataset(theirs, shuffle=True)
    loader = litdata.StreamingDataLoader(data, batch_size=_BATCH, num_workers=2)
    found = {
        "A full shuffle": _classes(np.array_split(labels, count // _BATCH)),
        "shardstream, 2 workers": _classes(_ours(ours, 2)),
        "shardstream, as a step of 8 ranks with no workers": _classes(_ours(ours, 0, 8)),
        "litdata's default shuffle, 2 workers": _classes(batch["cls"] for batch in loader),
    }
    return {f"Classes in a batch, of {count:,} texts that are sorted into {_CLASSES}": found}
