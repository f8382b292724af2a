"""Computing a field from photos, and reading such a field without its photos, beside Lance."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.sampler import ShardedBatchSampler

import shards
from benchmarks.editing import medians, seconds_of
from benchmarks.inputs import Inputs
from benchmarks.loaders import lance_storage_options
from benchmarks.reporting import OURS
from benchmarks.works import s3_server
from shards import Dataset, Loader, Stream
from shards.format.index import array_of

_FIELD = "embedding.npy"


def _photos(folder: Path, count: int) -> Iterator[dict[str, Any]]:
    files = cycle(path.read_bytes() for path in sorted(folder.iterdir()))
    return ({"__key__": f"{n:09d}", "jpg": next(files), "cls": n % 10} for n in range(count))


def _write(samples: Iterator[dict[str, Any]], dst: Path | str) -> None:
    with shards.Writer(dst) as writer:
        for sample in samples:
            writer.write(sample)


def _computing(url: Path, count: int) -> dict[str, float]:
    """Samples a second, from the call to the published version, with two workers."""
    stream = Stream(url, batch_size=64).decode(shards.CenterCrop(224))

    def compute(result: str) -> None:
        shards.compute(stream, lambda batch: {result: batch["cls"] + 1}, num_workers=2)

    works = {
        "Streaming alone": lambda: deque(Loader(stream, 2), 0),
        "`compute`, a column": partial(compute, "next"),
        "`compute`, a field": partial(compute, "later.npy"),
    }
    return {name: count / seconds_of(work) for name, work in works.items()}


def _embeddings(count: int) -> np.ndarray:
    return np.random.default_rng().standard_normal((count, 512), "f4")


def _our_epoch(shares: list[float], seed: int) -> None:
    data = Dataset("s3://data/ours")
    loader = Loader(Stream(data, batch_size=256, shuffle=True, seed=seed, fields=_FIELD).decode())
    deque(loader, 0)
    stored = sum(shard.size for shard in data._view.stores[0].layers[_FIELD].shards)
    shares.append(loader.stats.bytes_fetched / stored)


def _lance_epoch(by_row: bool, seed: int) -> None:
    data = lance.dataset("s3://data/lance", storage_options=lance_storage_options())
    if by_row:
        order = np.random.default_rng(seed).permutation(data.count_rows())
        batches = (data.take(order[n : n + 256], ["vector"]) for n in range(0, len(order), 256))
    else:
        sampler = ShardedBatchSampler(0, 1, randomize=True, seed=seed)
        batches = (pa.table(each) for each in sampler(data, batch_size=256, columns=["vector"]))
    for batch in batches:
        batch["vector"].combine_chunks().flatten().to_numpy().reshape(len(batch), -1).copy()


def _one_field(photos: Path, count: int) -> dict[str, float]:
    """Samples a second in a shuffled epoch over one field from S3, as tensors in one process."""
    _write(_photos(photos, count), "s3://data/ours")
    labels = Stream("s3://data/ours", batch_size=256, fields="cls")
    shards.compute(labels, lambda batch: {_FIELD: _embeddings(len(batch["cls"]))})
    table = pa.Table.from_pylist(list(_photos(photos, count)))
    table = table.append_column("vector", array_of(_embeddings(count)))
    lance.write_dataset(table, "s3://data/lance", storage_options=lance_storage_options())
    shares: list[float] = []
    works = {
        OURS: partial(_our_epoch, shares),
        "Lance, shuffled rows": partial(_lance_epoch, True),
        "Lance, whole batches in random order": partial(_lance_epoch, False),
    }
    rates = {name: count / seconds for name, seconds in medians(works).items()}
    return rates | {"We fetch, over the field's bytes": max(shares)}


def measure(inputs: Inputs) -> dict[str, Any]:
    few, many = inputs.scaled(4000, 128), inputs.scaled(10_000)
    _write(_photos(inputs.photos, few), inputs.scratch / "photos")
    computing = _computing(inputs.scratch / "photos", few)
    with s3_server(inputs) as server:
        server.client().create_bucket(Bucket="data")
        reading = _one_field(inputs.photos, many)
    return {
        f"Samples a second, {few:,} photos cropped by 2 workers": computing,
        f"Samples a second from MinIO, an embedding of 2 KiB beside {many:,} photos": reading,
    }
