"""Table rows as records, from which any rows of any blocks are gathered into a batch at once.

Gathering a shuffled batch column by column would miss the processor's cache for every value. So
the wanted columns of a block are turned once into a record for each row, laid out like this:

    [record 0][record 1]...[the bytes of the values whose size varies]

A record holds the values of a fixed size, and for each other value where it starts and its size.
"""

import io
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards import native
from shards.errors import OptionError
from shards.format import pages
from shards.format.columns import Columns

from ..order.arrays import Ints, edges_of
from ..transform.table_values import Keys, Ragged
from . import table_arrays
from .table_outputs import KEY, Output

_SPAN = (np.int64, (2,))

Packed = bytes | np.ndarray  # The records of some rows, as flat bytes.


class Piece(NamedTuple):
    """Some rows to pack."""

    length: int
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
        size = piece.length * self._size
        fixed, tail = self._laid_out(piece, where, size)
        packed = pages.new_records(size + len(tail))
        _interleave(fixed, piece.length, packed.data, 0)
        packed.data[size:] = tail
        return packed

    def pack_all(self, pieces: Iterable[Piece], count: int, where: Callable[[], str]) -> Packed:
        """`pack` for `count` rows that come in pieces, of which only one is held at a time."""
        file, done = io.BytesIO(), 0  # It takes over and gives back bytes without copying them.
        whole = None
        for piece in pieces:
            if piece.length == count:
                whole = self.pack(piece, where)
                continue
            file = file if done else io.BytesIO(bytes(count * self._size))
            fixed, tail = self._laid_out(piece, where, file.seek(0, io.SEEK_END))
            file.write(tail)
            with file.getbuffer() as records:
                _interleave(fixed, piece.length, records, done * self._size)
            done += piece.length
        return file.getvalue() if whole is None else whole

    def _laid_out(
        self, piece: Piece, where: Callable[[], str], end: int
    ) -> tuple[tuple[np.ndarray, ...], bytes]:
        """Split a piece into its fixed-size values and the others, which will lie at `end`."""
        arrays = {name: table_arrays.one_array(column) for name, column in piece.columns.items()}
        fixed, varying = [], []
        for output in self._outputs:
            if piece.numbers is not None and (own := self._number_outputs.get(output.name)):
                fixed.append(np.ascontiguousarray(piece.numbers[:, own]))
                continue
            for column, fill in zip(output.columns, output.fills, strict=True):
                nulls = table_arrays.Nulls(column, fill, where)
                if output.kind == "fixed":
                    fixed.append(
                        np.ascontiguousarray(table_arrays.numbers(arrays[column], output, nulls))
                    )
                else:
                    data, starts, sizes = table_arrays.spans(arrays[column], output, nulls)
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
                found[output.name] = table_arrays.values_of(data, sizes, output)
        if KEY in found:
            found[KEY] = Keys(found[KEY], self._key_digits)
        return found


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
        spans: Iterable[tuple[Any, int, int]] = zip(
            blocks, starts.tolist(), stops.tolist(), strict=True
        )
        data = b"".join([block[start:stop] for block, start, stop in spans])
        output[...] = np.frombuffer(data, output.dtype).reshape(output.shape)
        starts = stops
