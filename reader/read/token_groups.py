"""A group of packed sequences while it is held, and a batch's tensors from some of its rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shards import native
from shards.format.blocks import Bytes
from shards.format.tokens import IGNORED

from ..order.arrays import Ints, counting, edges_of
from .token_arrays import JoinedPieces

_WIDENED_TYPES = tuple(map(np.dtype, ("u2", "u4", "i4", "i8")))  # Those that the core knows.


class SequenceGroup(NamedTuple):
    """Some sequences, one after another and without padding. The core reads all but `images`."""

    tokens: Bytes
    width: int  # The bytes of a token.
    is_signed: bool
    mask: bytes  # A byte for each token, which is 0 if it has no label. Empty if all have one.
    keys: bytes  # Of each piece's document.
    first_pieces: bytes  # An int64 for each sequence, and then the number of pieces.
    edges: bytes  # Two int64 for each piece and for the end: its place in `tokens` and in `keys`.
    padding: int
    images: list[list[bytes]]  # Of each piece's document. Empty if its source has none.

    def pieces_of(self, row: int) -> slice:
        """Which of the pieces make up one sequence."""
        return slice(*np.frombuffer(self.first_pieces, np.int64)[row : row + 2].tolist())


def grouped(
    tokens: JoinedPieces,
    mask: JoinedPieces | None,
    sizes: Ints,
    counts: Ints,
    padding: int,
    images: list[list[bytes]],
) -> SequenceGroup:
    """Hold sequences that have `counts` pieces each, of these `sizes`."""
    values, dtype, marks = tokens.values, np.dtype(tokens.dtype), b""
    if dtype not in _WIDENED_TYPES:
        values, dtype = np.frombuffer(values, dtype).astype(np.int64).tobytes(), np.dtype(np.int64)
    if mask is not None:
        marks = (np.frombuffer(mask.values, mask.dtype) != 0).tobytes()
    edges = np.stack([edges_of(sizes), edges_of(np.frombuffer(tokens.key_sizes, np.int64))], 1)
    tables = edges_of(counts).tobytes(), edges.tobytes()
    return SequenceGroup(
        values, dtype.itemsize, dtype.kind == "i", marks, tokens.keys, *tables, padding, images
    )


def filled(
    groups: Sequence[SequenceGroup], rows: Ints, length: int
) -> tuple[np.ndarray, list[list[str]], list[int]]:
    """The inputs, labels and positions of row `rows[n]` of `groups[n]` for each n.

    With them come the keys of each row's pieces, and each row's number of tokens.
    """
    out = np.empty((3, len(groups), length), np.int64)
    if native.core and (made := native.core.fill_sequences(tuple(groups), rows, out)):
        return out, *made
    keys, counts = [], []
    for inputs, labels, positions, group, row in zip(*out, groups, rows.tolist(), strict=True):
        pieces = group.pieces_of(row)
        edges = np.frombuffer(group.edges, np.int64).reshape(-1, 2)[pieces.start : pieces.stop + 1]
        span = slice(edges[0, 0], edges[-1, 0])
        ids = np.frombuffer(group.tokens, f"{'ui'[group.is_signed]}{group.width}")[span]
        inputs[: len(ids)], inputs[len(ids) :] = ids, group.padding
        # The padding counts its positions as a document would.
        positions[:] = counting(np.append(np.diff(edges[:, 0]), length - len(ids)))
        labels[:] = np.where(positions == 0, IGNORED, inputs)
        labels[np.flatnonzero(np.frombuffer(group.mask[span], np.uint8) == 0)] = IGNORED
        labels[len(ids) :] = IGNORED
        keys.append([group.keys[low:high].decode() for low, high in pairwise(edges[:, 1].tolist())])
        counts.append(len(ids))
    return out, keys, counts
