"""Turning a block's extents into few requests, and holding their bytes while they are decoded."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import StorageError
from shards.format.parquet.extents import LARGEST_BYTES
from shards.threads import in_threads

_GAP_DIVISOR = 50  # Unwanted bytes between wanted ones are fetched up to this part of those.
_AT_ONCE_BYTES = 32 << 20
_MEMORY_BYTES = _AT_ONCE_BYTES  # A larger block waits in a file, or it would be held twice.
_BUDGET_BYTES = 2 * _AT_ONCE_BYTES


class Range(NamedTuple):
    """One request."""

    shard: int
    offset: int
    size: int
    extents: np.ndarray  # The numbers of those that lie in it.


Fetch = Callable[[Range], bytes]


class Budget:
    """Limits the stored bytes that a process's threads hold while they decode them."""

    def __init__(self) -> None:
        self._changed, self._held = threading.Condition(), 0

    @contextmanager
    def holding(self, requests: list[Range]) -> Iterator[None]:
        size = min(sum(request.size for request in requests), _AT_ONCE_BYTES)
        with self._changed:
            self._changed.wait_for(lambda: self._held + size <= _BUDGET_BYTES)
            self._held += size
        try:
            yield
        finally:
            with self._changed:
                self._held -= size
                self._changed.notify_all()


def ranges(shard: int, table: np.ndarray, numbers: np.ndarray) -> list[Range]:
    """Plan the requests for some rows of the table of extents. The smallest gaps are bridged."""
    if not len(numbers):
        return []
    offsets, sizes = table["offset"][numbers], table["size"][numbers]
    ends = offsets + sizes
    gaps = offsets[1:] - ends[:-1]
    gaps[gaps < 0] = LARGEST_BYTES
    order = gaps.argsort(kind="stable")
    apart = gaps >= LARGEST_BYTES
    apart[order] |= gaps[order].cumsum() > sizes.sum() // _GAP_DIVISOR
    apart |= np.diff((sizes.cumsum() - 1) // LARGEST_BYTES) > 0
    edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(numbers)]
    return [
        Range(shard, offsets.item(low), ends.item(high - 1) - offsets.item(low), numbers[low:high])
        for low, high in pairwise(edges)
    ]


def pieces(table: np.ndarray, request: Range, data: bytes) -> Iterator[memoryview]:
    """Yield the bytes of each extent in a request's answer."""
    view, extents = memoryview(data), table[request.extents]
    for start, size in zip(
        (extents["offset"] - request.offset).tolist(), extents["size"].tolist(), strict=True
    ):
        yield view[start : start + size]


def fetch_to_file(
    table: np.ndarray, requests: list[Range], fetch: Fetch, threads: int
) -> pa.NativeFile:
    """Fetch the requests' extents into a file, one after another.

    pyarrow gets a file of its own. With one of Python's it would call back while it decodes, and
    abort a program that exits meanwhile.
    """
    total = sum(request.size for request in requests)
    if total <= _MEMORY_BYTES:
        buffer = pa.allocate_buffer(total)
        _fetch_and_write(table, requests, fetch, threads, pa.FixedSizeBufferWriter(buffer).write)
        return pa.BufferReader(buffer)
    try:
        with tempfile.TemporaryFile() as file:
            _fetch_and_write(table, requests, fetch, threads, file.write)
            file.flush()
            return pa.OSFile(os.dup(file.fileno()))
    except OSError as error:
        raise StorageError(
            f"A row group of {total >> 20:,} MiB cannot be held in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a folder with room for a few."
        ) from None


def _fetch_and_write(
    table: np.ndarray,
    requests: list[Range],
    fetch: Fetch,
    threads: int,
    write: Callable[[memoryview], object],
) -> None:
    before = np.cumsum([0, *(request.size for request in requests)]) // _AT_ONCE_BYTES
    for _, numbers in groupby(range(len(requests)), before.item):
        together = [requests[number] for number in numbers]
        for request, data in zip(together, in_threads(fetch, together, threads), strict=True):
            for piece in pieces(table, request, data):
                write(piece)
