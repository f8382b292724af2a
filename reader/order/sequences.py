"""Which tokens of which documents form each sequence of one source.

The sequences follow from the documents' lengths and from `Pack` alone, and not from the ranks,
workers or batch size. So the planner can treat them as its samples: to deliver every sequence once
is to deliver every token once, on any layout and after any resume.

Consecutive blocks form a *group*, which the planner shuffles and reads as if it were one block.
"""

from bisect import bisect_left, insort
from typing import NamedTuple, Protocol

import numpy as np

from shards import native

from .arrays import Ints, counting, edges_of, order_by, run_edges, scramble, slices

# A sequence that runs on into the next group needs a block of that too, which adds a tenth.
_GROUP_BLOCKS = 10
_LEAST_GROUPS = 8  # A small dataset gets smaller groups, so that ranks can share it.
_LEAST_GROUP_SEQUENCES = 200  # For whole documents, since a group's last one is half empty.


class Pieces(NamedTuple):
    """The parts of documents that fill some sequences, in order."""

    documents: Ints
    starts: Ints  # Within its document.
    sizes: Ints
    counts: Ints  # Of the pieces in each sequence.


class Remainder(NamedTuple):
    """Sequences made of what another packing has left of a pass.

    Each borrows the number of one of the source's own sequences, whose group reads about the same
    blocks. Should a group have too few, its numbers are used again with the source's size added.
    """

    numbers: Ints  # In ascending order.
    edges: Ints  # The first piece of each, and then the number of pieces.
    documents: Ints
    starts: Ints
    sizes: Ints

    def pieces(self, wanted: Ints) -> Pieces:
        """Return the pieces of the sequences with some numbers. An unknown number has none."""
        places = self.numbers.searchsorted(wanted)
        counts = self.edges[self.numbers.searchsorted(wanted, "right")] - self.edges[places]
        chosen = self.edges[places].repeat(counts) + counting(counts)
        return Pieces(self.documents[chosen], self.starts[chosen], self.sizes[chosen], counts)


class Sequences(Protocol):
    """One source's documents, packed into sequences."""

    edges: Ints  # The first sequence of each group, and then the number of sequences.
    tokens: int  # In all the sequences.

    def pieces(self, group: int, wanted: Ints, key: int | None) -> Pieces:
        """Return the pieces of some ascending sequences of a group.

        `key` differs from pass to pass.
        """

    def block_spans(self) -> Ints:
        """Return two rows: the first block that each group needs, and the one after its last."""

    def remainder(self, documents: Ints, starts: Ints, sizes: Ints) -> Remainder:
        """Pack some pieces of documents in the same way.

        Consecutive pieces should lie close together in the data, so that few blocks are read.
        """


class RunOn:
    """The documents are laid end to end, and cut every `length` tokens.

    Each pass shuffles the documents within their blocks, which gives other cuts and neighbours but
    leaves every sequence in the same blocks. A short last sequence is a group of its own.
    """

    def __init__(self, lengths: np.ndarray, blocks: Ints, length: int) -> None:
        self._lengths, self._blocks, self._length = lengths, blocks, length
        self._before = edges_of(_tokens_by_block(lengths, blocks))
        self.tokens = int(self._before[-1])
        firsts = -(-self._before[:: _blocks_in_a_group(blocks)] // length)
        self.edges = np.unique([*firsts.tolist(), self.tokens // length, -(-self.tokens // length)])

    def pieces(self, group: int, wanted: Ints, key: int | None) -> Pieces:
        lows, highs = wanted * self._length, np.minimum((wanted + 1) * self._length, self.tokens)
        first = self._before.searchsorted(lows[0], "right") - 1
        blocks = self._blocks[first : self._before.searchsorted(highs[-1]) + 1]
        documents = np.arange(blocks[0], blocks[-1])
        if key is not None:
            block_numbers = np.arange(len(blocks) - 1, dtype=np.uint64).repeat(np.diff(blocks))
            sort_keys = block_numbers << np.uint64(32) | scramble(documents, key) >> np.uint64(32)
            documents = documents[sort_keys.argsort(kind="stable")]
        documents = documents[self._lengths[documents] > 0]
        edges = edges_of(self._lengths[documents]) + self._before[first]
        firsts = edges.searchsorted(lows, "right") - 1
        counts = edges.searchsorted(highs) - firsts
        places = firsts.repeat(counts) + counting(counts)
        starts = np.maximum(edges[places], lows.repeat(counts))
        stops = np.minimum(edges[places + 1], highs.repeat(counts))
        return Pieces(documents[places], starts - edges[places], stops - starts, counts)

    def block_spans(self) -> Ints:
        cuts = np.minimum(self.edges * self._length, self.tokens)
        firsts = self._before.searchsorted(cuts[:-1], "right") - 1
        return np.stack([firsts, self._before.searchsorted(cuts[1:])])

    def remainder(self, documents: Ints, starts: Ints, sizes: Ints) -> Remainder:
        edges = edges_of(sizes)
        ends = np.append(np.arange(0, edges[-1], self._length), edges[-1])
        cuts = np.union1d(edges, ends)
        places = edges.searchsorted(cuts[:-1], "right") - 1
        starts = starts[places] + cuts[:-1] - edges[places]
        numbers = np.arange(len(ends) - 1)
        return Remainder(numbers, cuts.searchsorted(ends), documents[places], starts, np.diff(cuts))


class Whole:
    """Within each group, the longest document goes first, into the fullest sequence that has room.

    No length may be over `length`. Every pass has the same sequences, since their number is fixed.
    """

    def __init__(self, lengths: np.ndarray, blocks: Ints, length: int) -> None:
        self._lengths, self._blocks, self._length = lengths, blocks, length
        before = edges_of(_tokens_by_block(lengths, blocks))
        self.tokens = int(before[-1])
        usual = self.tokens * _blocks_in_a_group(blocks) // max(len(blocks) - 1, 1)
        count = max(self.tokens // max(usual, _LEAST_GROUP_SEQUENCES * length), 1)
        cuts = np.unique(
            before[
                before.searchsorted(np.arange(count + 1) * (self.tokens / count)).clip(
                    max=len(before) - 1
                )
            ]
        )
        self._groups = blocks[before.searchsorted(np.union1d(cuts, [0, self.tokens]))]
        sizes = [self._fit_group(group)[1].max() + 1 for group in range(len(self._groups) - 1)]
        self.edges = edges_of(np.array(sizes, np.int64))

    def pieces(self, group: int, wanted: Ints, key: int | None) -> Pieces:
        documents, places = self._fit_group(group)
        counts = np.bincount(places)
        in_group = wanted - self.edges[group]
        chosen = edges_of(counts)[in_group].repeat(counts[in_group]) + counting(counts[in_group])
        documents = documents[order_by(places)[chosen]]
        sizes = self._lengths[documents].astype(np.int64)
        return Pieces(documents, np.zeros_like(sizes), sizes, counts[in_group])

    def block_spans(self) -> Ints:
        edges = self._blocks.searchsorted(self._groups)
        return np.stack([edges[:-1], edges[1:]])

    def remainder(self, documents: Ints, starts: Ints, sizes: Ints) -> Remainder:
        sizes = np.minimum(sizes, self._lengths[documents] - starts)
        groups = self._groups.searchsorted(documents, "right") - 1
        order = np.flatnonzero(sizes > 0)
        order = order[np.lexsort((-sizes[order], groups[order]))]
        numbers = np.empty_like(order)
        for run in slices(run_edges(groups[order])):
            first, stop = self.edges[groups[order[run.start]] :][:2]
            laps, places = np.divmod(best_fit(sizes[order[run]], self._length), stop - first)
            numbers[run] = laps * self.edges[-1] + first + places
        order, numbers = order[numbers.argsort(kind="stable")], np.sort(numbers)
        edges = run_edges(numbers)
        return Remainder(numbers[edges[:-1]], edges, documents[order], starts[order], sizes[order])

    def _fit_group(self, group: int) -> tuple[Ints, Ints]:
        """Return a group's documents from the longest on, and the sequence of each."""
        start, stop = self._groups[group : group + 2]
        lengths = self._lengths[start:stop]
        order = order_by(lengths.max() - lengths)[: np.count_nonzero(lengths)]
        return order + start, best_fit(lengths[order].astype(np.int64), self._length)


def best_fit(sizes: Ints, length: int) -> Ints:
    """Place each size in turn in the fullest sequence that has room, and return their numbers.

    Among equally full sequences, it takes the one that was added to last.
    """
    places = np.empty_like(sizes)
    if native.core and native.core.best_fit(sizes, length, places):
        return places
    rooms: list[tuple[int, int, int]] = []  # The room, minus the time, and the sequence.
    opened = 0
    for number, size in enumerate(sizes.tolist()):
        if (at := bisect_left(rooms, (size,))) < len(rooms):
            room, _, sequence = rooms.pop(at)
        else:
            room, sequence, opened = length, opened, opened + 1
        places[number] = sequence
        if room > size:
            insort(rooms, (room - size, -number, sequence))
    return places


def _blocks_in_a_group(blocks: Ints) -> int:
    return min(max((len(blocks) - 1) // _LEAST_GROUPS, 1), _GROUP_BLOCKS)


def _tokens_by_block(lengths: np.ndarray, blocks: Ints) -> Ints:
    """Sum the tokens in each block. It works in pieces, since reduceat widens its input."""
    sums = np.zeros(len(blocks) - 1, np.int64)
    for low in range(0, len(sums), 1024):
        edges = blocks[low : low + 1025]
        piece = lengths[edges[0] : edges[-1]]
        sums[low : low + 1024] = np.add.reduceat(piece, edges[:-1] - edges[0], dtype=np.int64)
    return sums
