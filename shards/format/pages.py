"""Decoding a columnar block's columns of numbers in the core, straight into a record for each row.

`Layout.decode` is the general path, which reads whatever this declines or says what is wrong.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shards import native
from shards.format import tar
from shards.format.columnar import Layout


class NumberColumn(NamedTuple):
    """A column to decode. Without a `fill`, a block in which it has nulls is declined."""

    name: str
    dtype: np.dtype
    fill: Any


def new_records(size: int) -> np.ndarray:
    """Some bytes of memory for records.

    It comes from Arrow's pool, which has huge pages and uses them again. Memory from malloc would
    cost a fault for every 4 KiB, and a page walk for every shuffled row.
    """
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


class PageDecoder:
    """Decodes some columns of the blocks that have one layout."""

    def __init__(self, layout: Layout, columns: Sequence[NumberColumn]) -> None:
        self._schema = schema = layout.block_schema
        self._leaves = tuple(schema.get_field_index(column.name) for column in columns)
        self._forms = b"".join(_form(column, schema.field(column.name).type) for column in columns)
        self._size = sum(column.dtype.itemsize for column in columns)
        self._checked_schemas: set[bytes] = set()  # As footers spell them.

    def records(self, raw: bytes, count: int) -> np.ndarray | None:
        """A row of bytes for each of a block's `count` rows, or None to decline the block."""
        found = tar.members(raw, 0)
        if not native.core or len(found.names) != 1 or not found.names[0].endswith(b".parquet"):
            return None
        member = memoryview(raw)[found.starts[0] : found.ends[0]]
        if not (pages := native.core.find_pages(member, count, len(self._schema), self._leaves)):
            return None
        schema, frames, raw_size, places = pages
        try:
            if schema not in self._checked_schemas:
                if pq.ParquetFile(pa.BufferReader(member)).schema_arrow != self._schema:
                    return None
                self._checked_schemas.add(schema)
            data = pa.decompress(frames, raw_size, "zstd")
        except (pa.ArrowException, OSError, UnicodeError):
            return None
        records = new_records(count * self._size).reshape(count, self._size)
        decoded = native.core.decode_pages(member, data, places, self._forms, count, records)
        return records if decoded else None


def _form(column: NumberColumn, kind: pa.DataType) -> bytes:
    """A `Form` of page_values.c. Parquet stores booleans as bits, and small integers in 4 bytes."""
    size = column.dtype.itemsize
    fill = b"" if column.fill is None else np.array(column.fill, column.dtype).tobytes()
    return struct.pack(
        "3Q8s", 0 if types.is_boolean(kind) else max(size, 4), size, bool(fill), fill
    )
