"""Batches of similar samples, with the same number of steps on every rank.

1. Each rank gets an equal load of the blocks, and cuts it into windows.
2. It packs each window's samples into batches.
3. It halves batches until it has as many as every other rank.
4. It orders them by cost within short runs, so that all ranks cost about the same at each step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Ints, Purpose, counting, edges_of, generator, narrow, order_by
from .bucket_packing import Packer
from .catalog import Catalog
from .position import Layout

_LONGEST_RUN = 256  # The most batches that are ordered by cost together.
_CHUNK = 1 << 18


class Batches(NamedTuple):
    """A rank's batches: runs of `ids`, which need not be in order."""

    ids: Ints
    windows: np.ndarray  # Of each id.
    starts: Ints
    sizes: Ints

    def pick(self, batches: np.ndarray | slice) -> "Batches":
        return self._replace(starts=self.starts[batches], sizes=self.sizes[batches])

    def in_order(self) -> Ints:
        """The ids, batch after batch."""
        return self.ids[np.repeat(self.starts, self.sizes) + counting(self.sizes)]


class BucketPlan:
    """The batches of every rank in one leg.

    `draws` has some arrays of ids for each source, each of which is divided among all ranks.
    `arrangement` decides which samples share a batch, and `turn` the order of the batches. Without
    a `length`, the plan has the fewest steps that this arrangement allows.
    """

    def __init__(
        self,
        catalog: Catalog,
        draws: Sequence[Sequence[Ints]],
        packer: Packer,
        layout: Layout,
        seed: int | None,
        arrangement: int,
        turn: int,
        length: int | None = None,
    ) -> None:
        self._catalog, self._packer, self._layout = catalog, packer, layout
        self._arrangement, self._turn = arrangement, turn
        # What drop_last leaves out must change from one epoch to the next, even without shuffling.
        self._seed = 0 if seed is None and layout.drop_last else seed
        self._spans = [self._divide_among_ranks(source, draw) for source, draw in enumerate(draws)]
        sizes = [[sum(map(len, arrays)) for arrays in spans] for spans in self._spans]
        self.samples = np.sum(sizes, axis=0)  # Of each rank.
        pieces = (piece for draw in draws for ids in draw for piece in _chunks(ids))
        self._bytes = sum(int(self._bytes_of(piece).sum()) for piece in pieces)
        if length is None:
            counts = [len(self._pack(rank).sizes) for rank in range(layout.ranks)]
            length = min(counts) if layout.drop_last else max(counts)
        self.length = length

    def filled(self, rank: int) -> int:
        """How many of a rank's steps have samples. The empty ones come last."""
        return min(self.length, int(self.samples[rank]))

    def batches(self, rank: int) -> Batches:
        """A rank's batches, in the order of its steps."""
        return self._order_by_cost(self._fit_to_length(rank), 0)

    def _rows(self, ids: Ints) -> Ints:
        return ids % max(self._catalog.rows, 1)

    def _bytes_of(self, ids: Ints) -> Ints:
        return self._catalog.sample_bytes[self._catalog.blocks_of(ids)].astype(np.int64)

    def _divide_among_ranks(self, source: int, draw: Sequence[Ints]) -> list[list[Ints]]:
        """Give each rank an equal load of each array."""
        ranks = self._layout.ranks
        spans: list[list[Ints]] = [[] for _ in range(ranks)]
        for number, ids in enumerate(draw):
            before, at = np.zeros(len(ids) + 1, np.int64), 1
            for piece in _chunks(ids) if ranks > 1 else ():
                before[at : at + len(piece)] = self._packer.loads(self._rows(piece), self._layout)
                at += len(piece)
            np.cumsum(before, out=before)
            cuts = np.append(before.searchsorted(np.arange(ranks) * before[-1] // ranks), len(ids))
            # Where samples are few, every rank gets one before any gets two.
            if len(ids) < ranks:
                cuts = np.arange(ranks + 1).clip(max=len(ids))
            else:
                spare = np.maximum.accumulate(cuts - np.arange(ranks + 1))
                cuts = spare.clip(max=len(ids) - ranks) + np.arange(ranks + 1)
            first = (number * len(ids) + source) % ranks
            for place in np.flatnonzero(np.diff(cuts)).tolist():
                spans[(first + place) % ranks].append(ids[cuts[place] : cuts[place + 1]])
        return spans

    def _assign_windows(self, rank: int) -> tuple[Ints, np.ndarray]:
        """Return a rank's ids, and the window of each.

        A window takes an equal part of every source.
        """
        draws = [np.concatenate(spans[rank]) for spans in self._spans if spans[rank]]
        edges = [edges_of(self._bytes_of(ids)) for ids in draws]
        count = -(-sum(before.item(-1) for before in edges) // self._layout.window)
        windows = [
            narrow((before[:-1] * (count / before.item(-1))).astype(np.int64)) for before in edges
        ]
        return np.concatenate(draws), np.concatenate(windows)

    def _pack(self, rank: int) -> Batches:
        """Pack a rank's samples into batches, window by window."""
        if not self.samples[rank]:
            return Batches(*np.zeros((4, 0), np.int64))
        ids, windows = self._assign_windows(rank)
        phase = 0.0
        if self._seed is None:
            order = order_by(windows)
        else:
            rng = generator(self._seed, Purpose.BUCKETING, self._arrangement, rank)
            order, phase = rng.permutation(len(ids)), rng.random_sample()
            order = order[order_by(windows[order])]
        ids, windows = ids[order], windows[order]
        order, sizes = self._packer.pack(self._rows(ids), windows, self._layout, phase)
        batches = Batches(ids[order], windows[order], edges_of(sizes)[:-1], sizes)
        return batches.pick(sizes == self._layout.batch_size) if self._layout.drop_last else batches

    def _costs(self, batches: Batches) -> np.ndarray:
        return self._packer.costs(self._rows(batches.in_order()), batches.sizes)

    def _fit_to_length(self, rank: int) -> Batches:
        """Pack a rank's batches, halve or drop some to fit the length, and sort by window."""
        batches = self._pack(rank)
        while (lacking := self.filled(rank) - len(batches.sizes)) > 0:
            # With a budget, halve the costliest batches; without one, those that are short anyway.
            preference = -self._costs(batches) if self._layout.budget else batches.sizes
            chosen = order_by(batches.sizes < 2, preference)[:lacking]
            chosen = chosen[batches.sizes[chosen] > 1]
            sizes = batches.sizes.copy()
            sizes[chosen] -= (halves := sizes[chosen] // 2)
            starts = np.append(batches.starts, batches.starts[chosen] + sizes[chosen])
            batches = batches._replace(starts=starts, sizes=np.append(sizes, halves))
        if self._seed is None:
            batches = batches.pick(order_by(batches.starts))
        else:
            rng = generator(self._seed, Purpose.BATCH_ORDER, self._turn, rank)
            batches = batches.pick(rng.permutation(len(batches.sizes))[: self.length])
        return batches.pick(order_by(batches.windows[batches.starts + batches.sizes - 1]))

    def _order_by_cost(self, batches: Batches, salt: int) -> Batches:
        """Order a rank's batches so that all ranks have a similar cost at each step."""
        ranks, count = self._layout.ranks, len(batches.sizes)
        if ranks == 1 or not count:
            return batches
        # A run is at most half a window long, which bounds what must be held for it.
        windows = -(-self._bytes // (ranks * self._layout.window))
        longest = min(max(self.length // (2 * windows - 1), 1), _LONGEST_RUN)
        runs = np.arange(count) * -(-count // longest) // count
        order = order_by(runs, self._costs(batches))
        if self._seed is not None:
            shuffled = generator(self._seed, Purpose.STEP_ORDER, self._turn, salt).permutation(
                count
            )
            order = order[shuffled[order_by(runs[shuffled])]]
        return batches.pick(order)


def _chunks(ids: Ints) -> Iterator[Ints]:
    return (ids[low : low + _CHUNK] for low in range(0, len(ids), _CHUNK))
