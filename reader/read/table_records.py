"""Table rows as records, from which any rows of any blocks are gathered into a batch at once.

Gathering a shuffled batch column by column would miss the processor's cache for every value. So
the wanted columns of a block are turned once into a record for each row, laid out like this:

    [record 0][record 1]...[the bytes of the values whose size varies]

A record holds the values of a fixed size, and for each other value where it starts and its size.
"""

import io
import math
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shards import native
from shards.errors import OptionError
from shards.format import pages, rows
from shards.format.columns import Columns

from ..order.arrays import Ints, edges_of
from ..transform.table_values import Keys, Ragged
from .table_outputs import Output

KEY = "__key__"
_SPAN = (np.int64, (2,))

Packed = bytes | np.ndarray  # The records of some rows, as flat bytes.


class Piece(NamedTuple):
    """Some rows to pack."""

    count: int
    columns: Mapping[str, pa.ChunkedArray]
    # The rows' `Records.number_columns` side by side, if the core has decoded those already.
    numbers: np.ndarray | None = None


class Records:
    """Packs and gathers the rows for some outputs. With `keyed`, also their keys.

    `in_blocks` names the columns that lie in the blocks, and not in the index.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        keyed: bool,
        key_digits: int | None,
        in_blocks: Collection[str],
    ) -> None:
        self._outputs, self._key_digits = list(outputs), key_digits
        if keyed:
            key = Output(KEY, (KEY,), False, "bytes", pa.string(), None, (), (None,))
            if key_digits is not None:
                key = key._replace(kind="fixed", type=pa.int64(), dtype=np.dtype(np.int64))
            self._outputs.insert(0, key)
        self._forms: list[tuple[Any, tuple[int, ...]]] = [
            (output.dtype, output.shape) if output.kind == "fixed" else _SPAN
            for output in self._outputs
        ]
        self._size = sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in self._forms)
        # The columns that the core can decode, those that it leaves, and where its outputs lie.
        self.number_columns: list[pages.NumberColumn] = []
        self.other_columns: set[str] = set()
        self._number_outputs: dict[str, slice] = {}
        end = 0
        for output in self._outputs:
            if numbers := _number_columns(output, in_blocks):
                start, end = end, end + len(numbers) * numbers[0].dtype.itemsize
                self._number_outputs[output.name] = slice(start, end)
                self.number_columns += numbers
            else:
                self.other_columns.update(output.columns)

    def pack(self, piece: Piece, where: Callable[[], str]) -> Packed:
        """The records for some rows. `where` names their file, for an error."""
        if piece.numbers is not None and len(self._number_outputs) == len(self._outputs):
            return piece.numbers.reshape(-1)
        size = piece.count * self._size
        fixed, tail = self._laid_out(piece, where, size)
        packed = pages.new_records(size + len(tail))
        _interleave(fixed, piece.count, packed.data, 0)
        packed.data[size:] = tail
        return packed

    def pack_all(self, pieces: Iterable[Piece], count: int, where: Callable[[], str]) -> Packed:
        """`pack` for `count` rows that come in pieces, of which only one is held at a time."""
        file, done = io.BytesIO(), 0  # It takes over and gives back bytes without copying them.
        whole = None
        for piece in pieces:
            if piece.count == count:
                whole = self.pack(piece, where)
                continue
            file = file if done else io.BytesIO(bytes(count * self._size))
            fixed, tail = self._laid_out(piece, where, file.seek(0, io.SEEK_END))
            file.write(tail)
            with file.getbuffer() as records:
                _interleave(fixed, piece.count, records, done * self._size)
            done += piece.count
        return file.getvalue() if whole is None else whole

    def _laid_out(
        self, piece: Piece, where: Callable[[], str], end: int
    ) -> tuple[tuple[np.ndarray, ...], bytes]:
        """What the records hold of each column, and the other values, which will lie at `end`."""
        arrays = {name: _one_array(column) for name, column in piece.columns.items()}
        fixed, varying = [], []
        for output in self._outputs:
            if piece.numbers is not None and (own := self._number_outputs.get(output.name)):
                fixed.append(np.ascontiguousarray(piece.numbers[:, own]))
                continue
            for column, fill in zip(output.columns, output.fills, strict=True):
                nulls = _Nulls(column, fill, where)
                if output.kind == "fixed":
                    fixed.append(np.ascontiguousarray(_numbers(arrays[column], output, nulls)))
                else:
                    data, starts, sizes = _spans(arrays[column], output, nulls)
                    fixed.append(np.stack([starts + end, sizes], axis=1))
                    varying.append(data.data)
                    end += len(data)
        return tuple(fixed), b"".join(varying)

    def narrowed(self, block: Packed, places: Ints) -> bytes:
        """The records of some of a block's rows."""
        records = np.empty((len(places), self._size), np.uint8)
        blocks, owners = (block,), np.zeros_like(places)
        gather_spans(blocks, places * self._size, None, (records,), owners)
        at, end, varying = 0, records.size, []
        for output, (kind, shape) in zip(self._outputs, self._forms, strict=True):
            width = np.dtype(kind).itemsize * math.prod(shape)
            if output.kind != "fixed":
                starts, sizes = records[:, at : at + width].view(np.int64).T
                edges = edges_of(sizes.clip(min=0))
                varying.append(np.empty(edges[-1], np.uint8))
                gather_spans(blocks, starts, sizes.clip(min=0), (varying[-1],), owners)
                starts[:], end = edges[:-1] + end, end + edges[-1]
            at += width
        return b"".join([records.data, *(each.data for each in varying)])

    def gather(self, blocks: Iterable[Packed], owners: Ints | None, places: Ints) -> Columns:
        """The outputs for row `places[n]` of `blocks[owners[n]]`, or of `blocks[n]`, for each n."""
        blocks, found = tuple(blocks), dict[str, Any]()
        parts = tuple(np.empty((len(places), *shape), kind) for kind, shape in self._forms)
        gather_spans(blocks, places * self._size, None, parts, owners)
        for output, fixed in zip(self._outputs, parts, strict=True):
            if output.kind == "fixed":
                found[output.name] = fixed
                continue
            starts, sizes = fixed.T
            data = np.empty(sizes.clip(min=0).sum(), np.uint8)
            gather_spans(blocks, starts, sizes.clip(min=0), (data,), owners)
            if output.kind == "ragged":
                lengths = sizes // max(np.dtype((output.dtype, output.shape)).itemsize, 1)
                values = data.view(np.dtype(output.dtype)).reshape(lengths.sum(), *output.shape)
                found[output.name] = Ragged(values, lengths)
            else:
                found[output.name] = _values(data, sizes, output)
        if KEY in found:
            found[KEY] = Keys(found[KEY], self._key_digits)
        return found


class _Nulls:
    """What becomes of one column's nulls."""

    def __init__(self, column: str, fill: Any, where: Callable[[], str]) -> None:
        self._column, self._fill, self._where = column, fill, where

    def filling(self) -> Any:
        if isinstance(self._fill, OptionError):
            raise OptionError(f"{self._where()} has nulls. {self._fill}")
        if self._fill is None:
            raise OptionError(
                f"Column {self._column!r} has nulls in {self._where()}. Say what stands for them "
                f"with fill={{{self._column!r}: ...}}, or filter those rows out."
            )
        return self._fill

    def number(self, dtype: Any) -> Any:
        return np.nan if dtype.kind == "f" and self._fill is None else self.filling()


def _number_columns(output: Output, in_blocks: Collection[str]) -> list[pages.NumberColumn]:
    """An output's columns if each has one number for a row and lies in the blocks, or else none."""
    dtype, is_flat = output.dtype, output.is_matrix or not output.shape
    if dtype is None or output.kind != "fixed" or not is_flat:
        return []
    if not all(name == KEY or name in in_blocks for name in output.columns):
        return []
    missing = np.nan if dtype.kind == "f" else None
    fills = [
        missing if fill is None else None if isinstance(fill, OptionError) else fill
        for fill in output.fills
    ]
    return [
        pages.NumberColumn(n, dtype, fill) for n, fill in zip(output.columns, fills, strict=True)
    ]


def _interleave(fixed: tuple[np.ndarray, ...], count: int, out: memoryview, at: int) -> None:
    """Write each of `count` rows' values side by side, from byte `at` on."""
    if not (native.core and native.core.write_records(fixed, count, out, at)):
        records = np.hstack([each.reshape(count, -1).view(np.uint8) for each in fixed]).ravel()
        out[at : at + len(records)] = records.data


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks != 1 and column.type in (pa.string(), pa.binary()):  # It may pass 2 GiB.
        column = column.cast(pa.large_string() if column.type == pa.string() else pa.large_binary())
    return rows.plain(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())


def _numbers(array: pa.Array, output: Output, nulls: _Nulls) -> np.ndarray:
    """Numbers, or fixed-size lists of them, as an array with their nulls filled."""
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        inner = array.values[array.offset * size : (array.offset + len(array)) * size]
        values = _numbers(inner, output, nulls)
        values = values.reshape(len(array), size, *values.shape[1:])
    elif types.is_boolean(array.type):
        values = array.fill_null(False).to_numpy(zero_copy_only=False)
    else:
        buffer = array.buffers()[1] or b""
        values = np.frombuffer(buffer, output.dtype, array.offset + len(array))[array.offset :]
    if array.null_count:
        values = values.copy()
        values[array.is_null().to_numpy(zero_copy_only=False)] = nulls.number(output.dtype)
    return values


def _spans(array: pa.Array, output: Output, nulls: _Nulls) -> tuple[np.ndarray, Ints, Ints]:
    """The bytes of values whose size varies, and the start and size of each. A None has size -1."""
    fill = nulls.filling() if array.null_count else None
    if output.kind == "ragged":  # A null list is an empty one.
        values = np.ascontiguousarray(_numbers(array.flatten(), output, nulls))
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


def _values(data: np.ndarray, sizes: Ints, output: Output) -> Any:
    """The inverse of `_spans` for text, bytes and objects."""
    valid = pa.py_buffer(np.packbits(sizes >= 0, bitorder="little"))
    buffers = [valid, pa.py_buffer(edges_of(sizes.clip(min=0))), pa.py_buffer(data)]
    kind = pa.large_string() if rows.is_text(output.type) else pa.large_binary()
    array = pa.Array.from_buffers(kind, len(sizes), buffers)
    if output.name == KEY:
        return array
    values = array.to_numpy(zero_copy_only=False).tolist()
    return list(map(pickle.loads, values)) if output.kind == "objects" else values


def gather_spans(
    blocks: tuple[Packed, ...],
    starts: Ints,
    sizes: Ints | None,
    outputs: tuple[np.ndarray, ...],
    owners: Ints | None = None,
) -> None:
    """Fill a row of every output from each start. With `sizes`, join the spans in one output.

    Span n lies in `blocks[owners[n]]`, or without owners in `blocks[n]`.
    """
    size_bytes, owner_bytes = (None if own is None else own.tobytes() for own in (sizes, owners))
    core = native.core
    if core and core.gather_records(blocks, starts.tobytes(), size_bytes, outputs, owner_bytes):
        return
    if owners is not None:
        blocks = tuple(blocks[owner] for owner in owners.tolist())
    for output in outputs:
        stops = starts + (output.nbytes // len(starts) if sizes is None else sizes)
        spans = zip(blocks, starts.tolist(), stops.tolist(), strict=True)
        data = b"".join([block[start:stop] for block, start, stop in spans])
        output[...] = np.frombuffer(data, output.dtype).reshape(output.shape)
        starts = stops
