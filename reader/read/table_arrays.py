"""Converting a table's Arrow columns to the plain bytes that records hold, and back."""

import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shards.errors import OptionError
from shards.format import rows

from ..order.arrays import Ints, edges_of
from .table_outputs import KEY, Output


class Nulls:
    """Gives the fill for one column's nulls, or raises the error that it has none."""

    def __init__(self, column: str, fill: Any, where: Callable[[], str]) -> None:
        self._column, self._fill, self._where = column, fill, where

    def fill(self) -> Any:
        if isinstance(self._fill, OptionError):
            raise OptionError(f"{self._where()} has nulls. {self._fill}")
        if self._fill is None:
            raise OptionError(
                f"Column {self._column!r} has nulls in {self._where()}. Say what stands for them "
                f"with fill={{{self._column!r}: ...}}, or filter those rows out."
            )
        return self._fill

    def fill_number(self, dtype: Any) -> Any:
        return np.nan if dtype.kind == "f" and self._fill is None else self.fill()


def one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks != 1 and column.type in (pa.string(), pa.binary()):  # It may pass 2 GiB.
        column = column.cast(pa.large_string() if column.type == pa.string() else pa.large_binary())
    return rows.plain(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())


def numbers(array: pa.Array, output: Output, nulls: Nulls) -> np.ndarray:
    """Numbers, or fixed-size lists of them, as an array with their nulls filled."""
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        inner = array.values[array.offset * size : (array.offset + len(array)) * size]
        values = numbers(inner, output, nulls)
        values = values.reshape(len(array), size, *values.shape[1:])
    elif types.is_boolean(array.type):
        values = array.fill_null(False).to_numpy(zero_copy_only=False)
    else:
        buffer = array.buffers()[1] or b""
        values = np.frombuffer(buffer, output.dtype, array.offset + len(array))[array.offset :]
    if array.null_count:
        values = values.copy()
        values[array.is_null().to_numpy(zero_copy_only=False)] = nulls.fill_number(output.dtype)
    return values


def spans(array: pa.Array, output: Output, nulls: Nulls) -> tuple[np.ndarray, Ints, Ints]:
    """The bytes of values whose size varies, and the start and size of each. A None has size -1."""
    fill = nulls.fill() if array.null_count else None
    if output.kind == "ragged":  # A null list is an empty one.
        values = np.ascontiguousarray(numbers(array.flatten(), output, nulls))
        size = values.itemsize * math.prod(output.shape)
        sizes = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64) * size
        return values.reshape(-1).view(np.uint8), edges_of(sizes)[:-1], sizes
    if output.kind == "objects":  # These pickles never leave the process that makes them.
        array = pa.array(
            map(pickle.dumps, array.cast(rows.retyped(array.type, _as_count)).to_pylist()),
            pa.large_binary(),
        )
    array = array.cast(pa.large_binary())
    if isinstance(fill, str | bytes):
        array = array.fill_null(fill.encode() if isinstance(fill, str) else fill)
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64, array.offset + len(array) + 1)[array.offset :]
    sizes = np.where(array.is_null().to_numpy(zero_copy_only=False), -1, np.diff(edges))
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges[:-1] - edges[0], sizes


def _as_count(kind: pa.DataType) -> pa.DataType:
    """A count takes the place of a time, which Python's own would round or refuse."""
    if types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return kind


def values_of(data: np.ndarray, sizes: Ints, output: Output) -> Any:
    """The inverse of `spans` for text, bytes and objects."""
    valid = pa.py_buffer(np.packbits(sizes >= 0, bitorder="little"))
    buffers = [valid, pa.py_buffer(edges_of(sizes.clip(min=0))), pa.py_buffer(data)]
    kind = pa.large_string() if rows.is_text(output.type) else pa.large_binary()
    array = pa.Array.from_buffers(kind, len(sizes), buffers)
    if output.name == KEY:
        return array
    values = array.to_numpy(zero_copy_only=False).tolist()
    return list(map(pickle.loads, values)) if output.kind == "objects" else values
