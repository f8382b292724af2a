"""Where a footer says that each leaf of each row group lies."""

from typing import Any

import numpy as np

from shards import native
from shards.format.parquet import thrift

# The numbers of a chunk, in the order in which the core writes them. Absent ones are 0.
CHUNK = np.dtype(
    [
        ("rows", np.int64),  # Of its row group.
        ("codec", np.int64),
        ("values", np.int64),
        ("raw_size", np.int64),
        ("size", np.int64),
        ("data_offset", np.int64),
        ("dictionary_offset", np.int64),
        ("index_offset", np.int64),  # Of its page index.
        ("index_size", np.int64),
        ("dictionary_pages", np.int64),  # How many of its data pages use the dictionary.
    ]
)

_LEAST_CHUNK_BYTES = 8  # In a footer. Its required fields take more.
_DATA_PAGES, _DICTIONARY_ENCODINGS = (0, 3), (2, 8)


def read(reader: thrift.Reader, leaves: int) -> np.ndarray:
    """Read the list of row groups at the reader's place, as [groups, leaves] of CHUNK."""
    groups, _ = reader.list_head()
    rest = memoryview(reader.data)[reader.at :]
    if groups * leaves * _LEAST_CHUNK_BYTES > len(rest):
        raise ValueError("it has too few bytes for its row groups")
    found = np.zeros((groups, leaves), CHUNK)
    if native.core and (size := native.core.scan_row_groups(rest, groups, leaves, found)):
        reader.at += size
        return found
    for of_group in found:
        group = reader.struct()
        if len(group[1]) != leaves:
            raise ValueError("a row group does not fit its schema")
        of_group[:] = [_chunk_record(chunk, group.get(3, 0)) for chunk in group[1]]
    return found


def _chunk_record(chunk: dict[int, Any], rows: int) -> tuple[int, ...]:
    """Return a ColumnChunk's numbers in the order of CHUNK. Its keys are Thrift's field numbers."""
    if chunk.get(1) or 8 in chunk:
        raise ValueError("a column lies in another file, or is encrypted")
    metadata = chunk.get(3, {})
    pages = sum(
        stats.get(3, 0)
        for stats in metadata.get(13, ())
        if stats.get(1, 0) in _DATA_PAGES and stats.get(2) in _DICTIONARY_ENCODINGS
    )
    numbers = (metadata.get(field, 0) for field in (4, 5, 6, 7, 9, 11))
    return (rows, *numbers, chunk.get(4, 0), chunk.get(5, 0), pages)
