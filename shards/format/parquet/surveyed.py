"""The block table and the extents of files that have no stored index, from their footers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shards.format import index
from shards.format.parquet import extents
from shards.format.parquet.footers import Footer
from shards.lazy import cached_property
from shards.storage import Entry

_ROW_BYTES = 16  # About what is held for a row beside its columns.


@dataclass(frozen=True, eq=False)
class Surveyed:
    """Some files as they were listed. Their row groups are cut when blocks are first needed."""

    entries: Sequence[Entry]
    footers: Sequence[Footer]
    block_bytes: int

    @cached_property
    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The blocks, whose offsets are the first extent of their row group, and the extents."""
        blocks, found, first = [np.empty(0, index.BLOCK_ROW)], [np.empty(0, extents.EXTENT)], 0
        for number, footer in enumerate(self.footers):
            file_blocks, file_extents = _tables_of(footer, self.block_bytes)
            file_blocks["shard"] = number
            file_blocks["offset"] += first
            blocks.append(file_blocks)
            found.append(file_extents)
            first += len(file_extents)
        return np.concatenate(blocks), np.concatenate(found)


def _tables_of(footer: Footer, block_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one file's blocks and extents."""
    whole, leaves = footer.extents, len(footer.extents[0])
    sizes, least = whole["size"].sum(axis=1), extents.least_bytes(block_bytes, leaves)
    uncut = np.array([n for n in range(len(whole)) if n not in footer.page_indexes], int)
    # Each part has five arrays. For some blocks: their row groups, rows and sizes. For their
    # extents: their row groups, and the extents themselves.
    parts = [(uncut, footer.rows[uncut], sizes[uncut], uncut.repeat(leaves), whole[uncut].ravel())]
    for group, indexes in footer.page_indexes.items():
        pages = list(map(extents.split_into_pages, whole[group, :, None], indexes))
        edges, joined = extents.cut(pages, least)
        rows, shares = np.diff(edges), np.diff(extents.bytes_before(joined, edges))
        parts.append((np.full(len(rows), group), rows, shares, np.full(len(joined), group), joined))
    groups, rows, shares, owners, found = map(np.concatenate, zip(*parts, strict=True))
    order = owners.argsort(kind="stable")
    found, firsts = extents.split_large(found[order])
    blocks = np.zeros(len(groups), index.BLOCK_ROW)
    blocks["offset"] = firsts[owners[order].searchsorted(groups)]
    blocks["samples"], blocks["size"] = rows, shares
    blocks["raw_size"] = shares * (1024 * footer.memory // sizes)[groups] // 1024
    blocks["raw_size"] += rows * _ROW_BYTES
    return blocks[groups.argsort(kind="stable")], found
