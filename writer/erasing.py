"""Overwriting the blocks of patched shards that no version uses any more.

The other blocks keep their places, so a job that is reading a version that stays notices nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shards.errors import ConflictError, NotFoundError
from shards.format import blocks, index, manifest, tar
from shards.format.manifest import Manifest, Shard
from shards.storage import Storage

from . import file_names

_SKIPPABLE_FRAME = (0x184D2A50).to_bytes(4, "little")
_LEAST_BLOCK_BYTES = 32  # Less than any block takes, and more than end markers differ by.


class _FileUsage(NamedTuple):
    """What the versions use of one file."""

    size: int
    compression: str
    ranges: set[tuple[int, int]]  # The start and the stop of each block.


def erase(storage: Storage, kept_versions: list[Manifest], end: float) -> None:
    """Erase what none of these versions uses, in the files with numbers below `end`."""
    try:
        usage = _usage_by_file(storage, kept_versions)
    except NotFoundError:
        # Another cleaner is removing one of these versions, and will do the erasing.
        return
    for path, use in usage.items():
        if 0 <= file_names.number_of(path) < end:
            with suppress(NotFoundError):
                _erase_gaps(storage, path, use)


def _usage_by_file(storage: Storage, kept_versions: list[Manifest]) -> dict[str, _FileUsage]:
    """Find the used ranges of each file that no version has as an unpatched shard."""
    shards = [shard for found in kept_versions for shard in manifest.all_shards(found)]
    unpatched = {shard.path for shard in shards if shard.patches is None}
    uses = {
        file.path: _FileUsage(file.size, shard.compression, set())
        for shard in shards
        for file in shard.files
        if file.path not in unpatched
    }
    for found in kept_versions:
        for table_shards, table in _patched_block_tables(storage, found):
            patched = [
                number for number, shard in enumerate(table_shards) if shard.patches is not None
            ]
            rows = table[np.isin(table["shard"], patched)]
            for number, offset, size in rows[["shard", "offset", "size"]].tolist():
                path, start = blocks.place_of(table_shards[number], offset)
                if path in uses:
                    uses[path].ranges.add((start, start + size))
    return uses


def _patched_block_tables(
    storage: Storage, found: Manifest
) -> Iterator[tuple[list[Shard], np.ndarray]]:
    """Yield the block tables that have a patched shard, each with the shards that it numbers."""
    if any(shard.patches is not None for shard in found.shards):
        yield found.shards, index.read_blocks(storage, found)
    for field in (field for part in found.parts for field in part.computed.values()):
        if any(shard.patches is not None for shard in field.shards):
            counts = sum(shard.samples for shard in field.shards), len(field.shards)
            yield field.shards, index.read_block_file(storage, field.blocks, *counts)


def _erase_gaps(storage: Storage, path: str, use: _FileUsage) -> None:
    def is_blank(start: int, stop: int) -> bool:
        head = _filler(start, stop, use)[: tar.RECORD]
        return storage.read(path, start, len(head)) == head

    least = len(_end_marker(use)) + _LEAST_BLOCK_BYTES
    gaps = [(a, b) for a, b in _gaps(use.ranges, use.size) if b < use.size or b - a >= least]
    while not all(is_blank(*gap) for gap in gaps):
        new = bytearray(old := storage.read(path, 0, use.size + 1))
        if len(old) != use.size:  # It is damaged, which `verify` reports.
            return
        for start, stop in gaps:
            new[start:stop] = _filler(start, stop, use)
        with suppress(ConflictError):
            return storage.swap(path, old, bytes(new))


def _gaps(ranges: Iterable[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    at = 0
    for start, stop in [*sorted(ranges), (size, size)]:
        if at < start:
            yield at, start
        at = max(at, stop)


def _end_marker(use: _FileUsage) -> bytes:
    return blocks.compress(tar.END_MARKER, use.compression)


def _filler(start: int, stop: int, use: _FileUsage) -> bytes:
    """Return bytes for a gap, which zstd and tar skip. The last gap also holds the end marker."""
    if use.compression == "none":  # A comment must be followed by a member.
        return bytes(stop - start) if stop == use.size else tar.comment(stop - start)
    ending = _end_marker(use) if stop == use.size else b""
    size = stop - start - len(ending)
    return _SKIPPABLE_FRAME + (size - 8).to_bytes(4, "little") + bytes(size - 8) + ending
