"""Which samples and index rows a preview shows, and reading only those."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shards.format.blocks import Sample
from shards.format.parquet.fields import with_numbered_files
from shards.reader.dataset.dataset import Dataset, views_of

_SAMPLES_PER_BLOCK = 3
_CHARTED_SAMPLES = 4_000_000
_CHARTED_COLUMNS = 10
_NUMBER_TYPES = ("int", "uint", "float", "double", "halffloat")


class Selection:
    """A dataset, and the rows that were chosen from it."""

    def __init__(self, dataset: Dataset, count: int, seed: int) -> None:
        self._dataset = dataset
        (store,) = views_of([self._dataset])[0].stores
        self.manifest = store.manifest
        # A page gets passed around, so it shows only the last part of the dataset's location.
        self.name = store.storage.url().rstrip("/").rpartition("/")[2]
        self.seed = seed
        self._rows = choose(store.blocks["samples"], count, seed)
        self.blocks = len(self._rows)
        self._block_starts = np.append(0, store.blocks["samples"].cumsum())

    def samples(self) -> Iterator[Sample]:
        """Yield the chosen samples in stored order, with one block in memory at a time."""
        read = self._dataset._rows.sample
        return (with_numbered_files(read(row)) for rows in self._rows for row in rows)

    def numeric_columns(self) -> pa.Table:
        """Return the index's first numeric columns. A large index is sampled part by part."""
        kinds = self.manifest.columns
        names = [n for n in kinds if kinds[n].startswith(_NUMBER_TYPES) and not n.startswith("__")]
        shown = self._dataset
        if self.manifest.parquet:  # Its columns cost a request for each row group.
            blocks = self._block_starts.searchsorted([rows[0] for rows in self._rows], "right") - 1
            rows = [np.arange(*self._block_starts[n : n + 2]) for n in blocks]
            shown = shown.take(np.concatenate([blocks[:0], *rows]))
        elif self.manifest.samples > _CHARTED_SAMPLES:
            count = -(-len(self.manifest.parts) * _CHARTED_SAMPLES // self.manifest.samples)
            starts = np.cumsum([0, *(part.samples for part in self.manifest.parts)])
            parts = np.linspace(0, len(starts) - 2, count).round().astype(int)
            shown = shown.take(np.concatenate([np.arange(*starts[n : n + 2]) for n in parts]))
        return shown.index(names[:_CHARTED_COLUMNS])


def choose(sizes: np.ndarray, count: int, seed: int) -> list[list[int]]:
    """Choose `count` rows, grouped by block, given the blocks' sample counts.

    Few blocks are used, and they are spread evenly over the dataset.
    """
    count = min(count, int(sizes.sum()))
    if not count:
        return []
    rng = np.random.default_rng(seed)
    most = min(count, len(sizes))
    for stretches in range(min(math.ceil(count / _SAMPLES_PER_BLOCK), most), most + 1):
        edges = np.arange(stretches + 1) * len(sizes) // stretches
        blocks = rng.integers(edges[:-1], edges[1:])
        if sizes[blocks].sum() >= count:
            break
    # Each block gives a sample in turn, for as long as it has any.
    turns = np.nonzero(np.arange(count)[:, None] < sizes[blocks])[1][:count]
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    return [
        np.sort(starts[block] + rng.choice(sizes[block], share, replace=False)).tolist()
        for block, share in zip(blocks, np.bincount(turns), strict=False)
    ]
