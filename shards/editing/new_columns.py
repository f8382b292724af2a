"""The names and values of the index columns that an edit stores, checked."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shards.errors import OptionError, SampleError
from shards.format import index, media, rows

_UNUSABLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def check_name(name: Any, fields: Collection[str], tabled: Collection[str] = ()) -> None:
    """Refuse a name that no index column may have beside these fields and a table's columns."""
    if not isinstance(name, str) or name in ("", "key") or name.startswith("__"):
        raise OptionError(f"{name!r} cannot name a new column: 'key' and '__...' are reserved.")
    if name in tabled:
        raise OptionError(
            f"{name!r} is a column in the table's blocks. Change its rows with update, or give the "
            "new column another name."
        )
    main = media.IMAGE.main_field(fields)
    if name in fields or name in media.aliases(tuple(fields)):
        raise OptionError(
            f"{name!r} is a field, which is stored in the samples. Change it with update, or give "
            "the column another name."
        )
    if main and name in ("width", "height"):
        raise OptionError(f"The column {name!r} comes from the images. Choose another name.")


def storable(name: str, column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
    """The same values in the type that the Writer would give them, so that more can be appended."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    try:
        column = pa.chunked_array([rows.plain(c) for c in chunks or [pa.nulls(0, column.type)]])
        if name in index.SAMPLE_SCHEMA.names:
            return fitted(name, column, index.SAMPLE_SCHEMA.field(name).type)
        if types.is_float16(column.type):
            return column.cast(pa.float32())
        if types.is_large_string(column.type) and column.nbytes < 1 << 31:
            return column.cast(pa.string())
        if not (types.is_integer(column.type) or types.is_floating(column.type)):
            # Parquet lacks a few types, such as unions, and gives others back in a finer unit.
            stored = index.encode(pa.table({name: column[:1]}))
            return column.cast(pq.read_schema(pa.BufferReader(stored)).field(0).type)
    except OptionError:
        raise
    except _UNUSABLE as error:
        raise OptionError(
            f"Column {name!r} is {column.type}, which the index cannot hold ({error}). Cast it."
        ) from None
    return column


def array_of(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """The user's values for a column, as an Arrow array."""
    try:
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else index.array_of(values)
    except _UNUSABLE as error:
        raise OptionError(
            f"The values for {name!r} are not all of one plain type: {error}."
        ) from None


def fitted(name: str, values: Any, kind: pa.DataType) -> Any:
    """An Arrow array in the type of the column that it is for. Only floats may be rounded."""
    try:
        common = index.unify([pa.schema({name: kind}), pa.schema({name: values.type})])
        return values.cast(common.field(0).type if types.is_null(kind) else kind)
    except (SampleError, *_UNUSABLE):
        example = next((value.as_py() for value in values[:100] if value.is_valid), None)
        raise OptionError(
            f"Column {name!r} is {kind}, and cannot hold {values.type} such as {example!r:.80}. "
            "Give values of its type, or replace the whole column."
        ) from None
