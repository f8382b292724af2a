"""Stored `npy` arrays of tokens, cut into pieces without decoding any of them by itself."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shards import native
from shards.errors import SampleError
from shards.format import arrays
from shards.format.blocks import Bytes
from shards.format.columns import ScannedBlock

from ..order.arrays import Ints
from .spare_memory import SpareMemory
from .table_records import gather_spans

_START = 32  # Bytes of an `npy` file that hold its header's size and its type.


class JoinedPieces(NamedTuple):
    """Some pieces of documents, one after another."""

    values: Bytes
    dtype: str
    keys: bytes  # Of each piece's document, in UTF-8.
    key_sizes: bytes  # An int64 for each piece.


def joined_from_blocks(
    scanned: Sequence[ScannedBlock], field: str, lengths: Ints, spans: Ints, memory: SpareMemory
) -> JoinedPieces | None:
    """`joined` for all rows of some scanned blocks, or None if the core declines them."""
    arguments = tuple(scanned), field, lengths.tobytes(), spans.tobytes(), memory.take
    found = native.core and native.core.join_pieces(*arguments)
    return JoinedPieces(*found) if found else None


def joined(
    field: str, keys: Sequence[str], values: Sequence[bytes], lengths: Ints, spans: Ints
) -> JoinedPieces:
    """Check one field of some documents against the index's `lengths`, and cut pieces out of it.

    `spans` has three rows: each piece's document, its start in that, and its size.
    """
    if (found := _one_header(values, lengths)) is None:
        decoded = [_decoded(field, *each) for each in zip(keys, values, lengths, strict=True)]
        values, found = [each.astype(np.int64).tobytes() for each in decoded], (np.dtype("i8"), 0)
    (dtype, offset), (places, starts, sizes) = found, spans
    pieces, width = np.empty(sizes.sum(), dtype), dtype.itemsize
    documents = tuple(values[place] for place in places.tolist())
    gather_spans(documents, starts * width + offset, sizes * width, (pieces,))
    names = [keys[place].encode() for place in places.tolist()]
    name_sizes = np.fromiter(map(len, names), np.int64, len(names))
    return JoinedPieces(pieces.tobytes(), dtype.str, b"".join(names), name_sizes.tobytes())


def _one_header(values: Sequence[bytes], lengths: Ints) -> tuple[np.dtype, int] | None:
    """The type and the header's size, if all arrays share them and have the expected sizes."""
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    if sizes.min() < _START or not values[0].startswith(b"\x93NUMPY\x01\x00"):
        return None
    starts = np.empty((len(values), _START), np.uint8)
    gather_spans(tuple(values), np.zeros(len(values), np.int64), None, (starts,))
    file = io.BytesIO(values[0][8:])
    try:
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    except ValueError:
        return None
    offset = 8 + file.tell()
    plain = len(shape) == 1 and dtype.kind in "biu" and dtype.isnative
    alike = (
        plain and (starts == starts[0]).all() and (sizes == offset + lengths * dtype.itemsize).all()
    )
    return (dtype, offset) if alike else None


def _decoded(field: str, key: str, value: bytes, length: int) -> np.ndarray:
    try:
        array = arrays.decode_numpy(value)
    except (ValueError, OSError, EOFError) as error:
        raise SampleError(f"Sample {key!r}: {field} is no array of tokens ({error}).") from None
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "biu"
        or array.shape != (length,)
    ):
        found = (
            f"{array.dtype} {list(array.shape)}" if isinstance(array, np.ndarray) else "no array"
        )
        raise SampleError(
            f"Sample {key!r}: the index says that it has {length:,} tokens, but its {field} is "
            f"{found}. The epoch was planned from the index, so mend one with shards.Editor."
        )
    return array
