"""Computed fields, which lie in shards of their own.

Each block of such a field holds the values for one block of the samples. So the two are read side
by side, and a change to some samples touches the same few blocks of both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shards.format import index
from shards.format.manifest import Part, Shard
from shards.storage import Storage


class Layer(NamedTuple):
    """Where the samples' own fields, or one computed field, are stored."""

    shards: list[Shard]
    # A row of BLOCK_ROW for each block of the samples. Where none of them has the field, it is 0.
    blocks: np.ndarray
    present: np.ndarray  # For each sample, whether it has the field.


def presence_table(present: np.ndarray) -> pa.Table:
    """The index file that says which of a part's samples have a field."""
    return pa.table({"present": present})


def counts_by_block(present: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How many samples have a field in each of some blocks, which hold `sizes` samples."""
    return np.add.reduceat(present, sizes.cumsum() - sizes, dtype=np.int64)


def read(storage: Storage, part: Part, field: str, sizes: np.ndarray) -> Layer:
    """A computed field in one part, whose blocks hold `sizes` samples."""
    blocks = np.zeros(len(sizes), index.BLOCK_ROW)
    if (stored := part.computed.get(field)) is None:
        return Layer([], blocks, np.zeros(part.samples, bool))
    present = np.ones(part.samples, bool)
    if stored.present is not None:
        table = index.read_file(storage, stored.present, ["present"])
        if table.schema.types != [pa.bool_()] or len(table) != part.samples or table[0].null_count:
            raise index.damaged(storage, stored.present, "does not agree with the manifest")
        present = table[0].to_numpy()
    counts = counts_by_block(present, sizes)
    samples = sum(shard.samples for shard in stored.shards)
    rows = index.read_block_file(storage, stored.blocks, samples, len(stored.shards))
    if not np.array_equal(rows["samples"], counts[counts > 0]):
        raise index.damaged(storage, stored.blocks, "does not agree with the samples' blocks")
    blocks[counts > 0] = rows
    return Layer(list(stored.shards), blocks, present)


def read_all(storage: Storage, parts: Sequence[Part], field: str, sizes: np.ndarray) -> Layer:
    """A computed field in all parts, with its shards numbered straight through them."""
    shards: list[Shard] = []
    blocks, present = [np.zeros(0, index.BLOCK_ROW)], [np.zeros(0, bool)]
    for part, span in zip(parts, index.blocks_by_part(parts, sizes), strict=True):
        layer = read(storage, part, field, sizes[span])
        layer.blocks["shard"] += len(shards)
        shards += layer.shards
        blocks.append(layer.blocks)
        present.append(layer.present)
    return Layer(shards, np.concatenate(blocks), np.concatenate(present))
