"""Extents, the pieces in which Parquet is fetched and checked, and cutting row groups into blocks.

An extent is some bytes of one leaf, and the rows of its row group that need them. A block is some
rows, so it needs those extents of the wanted leaves whose rows meet its own.

A row group with a page index is cut where its largest leaf begins a page. A page of another leaf,
or a dictionary, may then be needed by several blocks. So the blocks are made twice as large until
fetching those again adds little. The order follows from the blocks, so these rules cannot change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shards.format.parquet import thrift

EXTENT = np.dtype(
    [
        ("leaf", np.int32),
        ("offset", np.int64),
        ("size", np.int64),
        ("start", np.int32),  # The first row that needs it, counted within its row group.
        ("stop", np.int32),
        ("is_dictionary", np.uint8),
        ("codec", np.uint8),
        ("values", np.int64),  # In all of the leaf's chunk.
        ("checksum", np.uint64),  # Only a stored index has it.
    ]
)
LARGEST_BYTES = 4 << 20  # Of an extent, and of a request.

_LEAST_BLOCK_BYTES = 2 << 20
_LEAST_LEAF_BYTES = 256 << 10  # A block of pages takes a request for each leaf.
_MOST_BLOCKS = 1 << 20
_WASTE_DIVISOR = 32  # Cutting adds at most this part of a row group's bytes.


class PageIndex(NamedTuple):
    """What a file says of one chunk's pages."""

    encoded: bytes  # An OffsetIndex.
    dictionary_pages: int  # How many of its data pages use the dictionary, or 0 if it does not say.


def block_bytes(dataset_bytes: int) -> int:
    """Return the size that blocks of pages aim at. It grows once a dataset would have too many."""
    return max(_LEAST_BLOCK_BYTES, dataset_bytes // _MOST_BLOCKS)


def least_bytes(block_bytes: int, leaves: int) -> int:
    """Return the least size of a block of pages, in a file with so many leaves."""
    return max(block_bytes, _LEAST_LEAF_BYTES * leaves)


def split_into_pages(chunk: np.ndarray, pages: PageIndex | None) -> np.ndarray:
    """Split a chunk's extent into one for each page, unless its page index is absent or wrong."""
    if pages is None:
        return chunk
    try:
        offsets, sizes, starts = thrift.page_locations(pages.encoded).T
    except thrift.FAULTS:  # A page index has no checksum, and can be done without.
        return chunk
    first, size, rows = (chunk[name].item() for name in ("offset", "size", "stop"))
    ends, stops = np.append(offsets[1:], first + size), np.append(starts[1:], rows)
    if starts[0] or offsets[0] < first or ((offsets + sizes != ends) | (starts >= stops)).any():
        return chunk
    found = chunk.repeat(len(starts) + 1)
    found["offset"][1:], found["size"][1:] = offsets, sizes
    found["start"][1:], found["stop"][1:] = starts, stops
    found["size"][0], found["is_dictionary"][0] = offsets[0] - first, True
    # A writer whose dictionary has grown too large goes on without it for good.
    found["stop"][0] = stops[min(max(pages.dictionary_pages, 0), len(stops)) - 1]
    return found[found["size"] > 0]


def cut(leaves: Sequence[np.ndarray], least: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut a row group into blocks, given each leaf's pages.

    Returns the first row of each block and then the end, and the extents.

    1. A block may start wherever the largest leaf starts a page that needs no large dictionary.
    2. Choose starts about `least` bytes apart, and double that until few bytes are fetched twice.
    3. Join each leaf's consecutive pages that the same blocks need into one extent.
    """
    pages, largest = (
        np.concatenate(leaves, dtype=EXTENT),
        max(leaves, key=lambda leaf: leaf["size"].sum()),
    )
    total, rows = int(pages["size"].sum()), int(pages["stop"].max())
    places = largest["start"][largest["start"] > 0]
    if largest["is_dictionary"][0] and largest["size"][0] * _WASTE_DIVISOR > least:
        places = places[places >= largest["stop"][0]]
    before, size = bytes_before(pages, places), least
    while True:
        wanted = np.arange(1, count := total // size) * total // max(count, 1)
        chosen = np.unique(before.searchsorted(wanted))
        edges = np.concatenate([[0], places[chosen[chosen < len(places)]], [rows]])
        firsts, lasts = blocks_of(pages, edges)
        if pages["size"] @ (lasts - firsts) <= total // _WASTE_DIVISOR:
            break
        size *= 2
    marks = np.stack([pages["leaf"], firsts, lasts, pages["is_dictionary"]])
    runs = np.flatnonzero(np.append(True, (marks[:, 1:] != marks[:, :-1]).any(axis=0)))
    joined = pages[runs]
    joined["size"] = np.add.reduceat(pages["size"], runs)
    joined["stop"] = np.maximum.reduceat(pages["stop"], runs)
    return edges, joined


def blocks_of(extents: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last of a row group's blocks that need each extent."""
    firsts = edges.searchsorted(extents["start"], "right") - 1
    return firsts, edges.searchsorted(extents["stop"]) - 1


def bytes_before(extents: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The size of a row group's extents that start before each of some rows."""
    order = extents["start"].argsort(kind="stable")
    sums = np.append(0, extents["size"][order].cumsum())
    return sums[extents["start"][order].searchsorted(rows)]


def split_large(extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split extents that are over LARGEST_BYTES. Also return where each old one now starts."""
    counts = -(-extents["size"] // LARGEST_BYTES)
    found, firsts = extents.repeat(counts), counts.cumsum() - counts
    skipped = (np.arange(len(found)) - firsts.repeat(counts)) * LARGEST_BYTES
    found["offset"] += skipped
    found["size"] = np.minimum(found["size"] - skipped, LARGEST_BYTES)
    return found, firsts
