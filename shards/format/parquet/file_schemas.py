"""How a file declares its columns, and footers that describe some of its pages to pyarrow.

A column of the table is stored as one *leaf*, or as one for each member if it holds structs.
"""

import base64
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shards.format import manifest
from shards.format.features import HUGGING_FACE
from shards.format.parquet import thrift
from shards.format.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, binary, number

MAGIC = b"PAR1"

_PHYSICAL_TYPES = [
    "BOOLEAN",
    "INT32",
    "INT64",
    "INT96",
    "FLOAT",
    "DOUBLE",
    "BYTE_ARRAY",
    "FIXED_LEN_BYTE_ARRAY",
]
_WIDTHS = [1, 4, 8, 8, 4, 8, 4, 0]  # Of a value in memory, beside any bytes of its own.


class Chunk(NamedTuple):
    """Consecutive pages of one leaf, after their dictionary if they have one."""

    offset: int
    size: int
    codec: int
    values: int  # No fewer than the pages hold.


class FileSchema:
    """What the manifest keeps of a file's schema, parsed."""

    def __init__(self, stored: manifest.ParquetSchema) -> None:
        self._elements = base64.b64decode(stored.elements)
        arrow = thrift.struct_of(
            (1, BINARY, binary(b"ARROW:schema")), (2, BINARY, binary(stored.arrow.encode()))
        )
        self._arrow = thrift.list_of(STRUCT, [arrow])
        self._created_by = stored.created_by.encode()  # Readers allow for known faults.
        empty = pq.ParquetFile(pa.BufferReader(self.footer([])))
        self.arrow: pa.Schema = empty.schema_arrow
        self.paths: list[list[str]] = empty.reader.column_paths  # Of each leaf, from its column on.
        kinds = [_PHYSICAL_TYPES.index(leaf.physical_type) for leaf in empty.schema]
        self.widths = [
            _WIDTHS[kind] or leaf.length for kind, leaf in zip(kinds, empty.schema, strict=True)
        ]
        self.int96 = {leaf for leaf, kind in enumerate(kinds) if _PHYSICAL_TYPES[kind] == "INT96"}
        self._kinds = list(map(number, kinds))
        self._absent = [self._encode_chunk(leaf, Chunk(0, 0, 0, 0)) for leaf in range(len(kinds))]
        self.leaves: dict[str, list[int]] = {}  # Of each column.
        for leaf, path in enumerate(self.paths):
            self.leaves.setdefault(path[0], []).append(leaf)

    def is_separable(self, leaf: int) -> bool:
        """Whether a leaf can be read apart from its column's others, and be put beside them."""
        column = self.paths[leaf][0]
        return len(self.leaves[column]) == 1 or _is_separable(self.arrow.field(column).type)

    def footer(self, groups: Sequence[tuple[int, Mapping[int, Chunk]]]) -> bytes:
        """Make a Parquet file without data, from each row group's rows and some leaves' chunks."""
        encoded = []
        for rows, chunks in groups:
            columns = self._absent.copy()
            for leaf, chunk in chunks.items():
                columns[leaf] = self._encode_chunk(leaf, chunk)
            listed = thrift.list_of(STRUCT, columns)
            encoded.append(
                thrift.struct_of((1, LIST, listed), (2, I64, number(0)), (3, I64, number(rows)))
            )
        total = sum(rows for rows, _ in groups)
        return _file_without_data(self._elements, total, encoded, self._arrow, self._created_by)

    def _encode_chunk(self, leaf: int, chunk: Chunk) -> bytes:
        """Encode a ColumnChunk, with empty encodings and path, since pyarrow uses neither."""
        offset, size, codec, values = map(number, chunk)
        numbers = self._kinds[leaf], codec, values, size, size, offset
        # Written out, since small row groups of wide tables need hundreds of thousands a second.
        return b"\x26\0\x1c\x15%b\x19\x05\x19\x08\x15%b\x16%b\x16%b\x16%b\x26%b\0\0" % numbers


@lru_cache(maxsize=256)
def parsed(stored: manifest.ParquetSchema) -> FileSchema:
    return FileSchema(stored)


@lru_cache(maxsize=256)
def from_footer(
    elements: bytes, metadata: bytes, created_by: bytes
) -> tuple[manifest.ParquetSchema, bytes | None]:
    """Return the schema to keep of a footer's encoded fields, and Hugging Face's features."""
    file = pq.ParquetFile(
        pa.BufferReader(_file_without_data(elements, 0, [], metadata, created_by))
    )
    arrow = file.schema_arrow
    if len(set(arrow.names)) < len(arrow):
        raise ValueError("two of its columns have one name")
    stored = manifest.ParquetSchema(
        elements=base64.b64encode(elements).decode(),
        arrow=base64.b64encode(arrow.remove_metadata().serialize()).decode(),
        created_by=created_by.decode(errors="replace"),
    )
    return _intern(stored), (arrow.metadata or {}).get(HUGGING_FACE)


@lru_cache(maxsize=256)
def _intern(stored: manifest.ParquetSchema) -> manifest.ParquetSchema:
    """Return one object for all the files with this schema, whatever their other metadata."""
    return stored


def _file_without_data(
    elements: bytes, rows: int, groups: list[bytes], metadata: bytes, created_by: bytes
) -> bytes:
    footer = thrift.struct_of(
        (1, I32, number(2)),
        (2, LIST, elements),
        (3, I64, number(rows)),
        (4, LIST, thrift.list_of(STRUCT, groups)),
        (5, LIST, metadata),
        (6, BINARY, binary(created_by)),
    )
    return MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC


def _is_separable(kind: pa.DataType) -> bool:
    if types.is_struct(kind) or types.is_list(kind) or types.is_large_list(kind):
        return all(_is_separable(kind.field(n).type) for n in range(kind.num_fields))
    return not kind.num_fields and not isinstance(kind, pa.BaseExtensionType)
