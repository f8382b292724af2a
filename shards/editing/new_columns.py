"""Checking and casting the values of the index columns that an edit stores."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from shards.errors import OptionError, SampleError
from shards.format import index, rows

_UNUSABLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def to_index_type(name: str, column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
    """Cast a column to the type that the Writer would give it, so that appends still fit."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    try:
        column = pa.chunked_array([rows.plain(c) for c in chunks or [pa.nulls(0, column.type)]])
        if name in index.SAMPLE_SCHEMA.names:
            return cast_exactly(name, column, index.SAMPLE_SCHEMA.field(name).type)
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
    except (SampleError, *_UNUSABLE) as error:
        raise OptionError(
            f"Column {name!r} is {column.type!s:.200}, which the index cannot hold ({error}). "
            "Cast it."
        ) from None
    return column


def array_of(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """Turn the user's values for a column into an Arrow array."""
    try:
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else index.array_of(values)
    except _UNUSABLE as error:
        raise OptionError(
            f"The values for {name!r} are not all of one plain type: {error}."
        ) from None


def cast_exactly(name: str, values: Any, kind: pa.DataType) -> Any:
    """Cast an array to its column's type, or raise if values would change. Floats may round."""
    try:
        common = index.unify([pa.schema({name: kind}), pa.schema({name: values.type})])
        cast = values.cast(common.field(0).type if types.is_null(kind) else kind)
        if count_infinities(cast) > count_infinities(values):
            raise OverflowError
        return cast
    except (SampleError, *_UNUSABLE):
        example = next((value.as_py() for value in values[:100] if value.is_valid), None)
        raise OptionError(
            f"Column {name!r} is {kind}, and cannot hold {values.type} such as {example!r:.80}. "
            "Give values of its type, or replace the whole column."
        ) from None


def count_infinities(values: pa.Array | pa.ChunkedArray) -> int:
    """Count the infinite floats at any depth. A cast turns too large a number into one."""
    if isinstance(values, pa.ChunkedArray):
        return sum(map(count_infinities, values.chunks))
    if types.is_floating(values.type):
        return int(pc.sum(pc.is_inf(values.cast(pa.float64())), min_count=0).as_py())
    if types.is_struct(values.type):
        return sum(map(count_infinities, values.flatten()))
    if types.is_map(values.type):
        return count_infinities(values.values)
    return count_infinities(values.flatten()) if rows.is_list(values.type) else 0


def rows_that_differ(old: pa.ChunkedArray, new: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the rows in which two columns differ. Two NaNs or two nulls are equal."""
    try:
        both_nan = pc.and_(pc.not_equal(old, old), pc.not_equal(new, new))
        equal = pc.or_(pc.equal(old, new), both_nan).fill_null(False)
        return ~pc.or_(equal, pc.and_(old.is_null(), new.is_null())).to_numpy()
    except pa.ArrowException:  # Arrow compares neither nested values nor unlike types.
        return np.array([a.as_py() != b.as_py() for a, b in zip(old, new, strict=True)], bool)
