"""The order in which a source's samples came up under planners 1 and 2, and what was left of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shards.lazy import cached_property

from ..order.arrays import Ints, Purpose, counting, edges_of, generator, scramble
from ..order.catalog import Catalog
from ..order.passes import ARRANGEMENTS

_STRIDES = (2147483647, 2147483629, 2147483587, 2147483579, 2147483563, 2147483549, 2147483543)
_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False)
class Pass:
    """One run through a source, block by block. `left` marks the samples that are still due."""

    catalog: Catalog
    source: int
    number: int
    seed: int | None  # None keeps the stored order.
    arrangement: int
    blocks_before: int  # Planner 1 numbered the blocks through all sources, and planner 2 in each.
    left: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.catalog.span(self.source)) if self.left is None else int(self.edges[-1])

    @cached_property
    def _shuffle(self) -> tuple[np.ndarray, int, int]:
        """The order of the blocks, and the stride and the key that order the rows within each."""
        blocks = self.catalog.sources[self.source]
        order = np.arange(blocks.start, blocks.stop, dtype=np.int32)
        if self.seed is None:
            return order, 1, 0
        rng = generator(self.seed, Purpose.BLOCK_ORDER, self.source, self.arrangement)
        rng.shuffle(order[:-1] if blocks.stop - 1 in self.catalog.last else order)
        return order, _STRIDES[rng.randint(len(_STRIDES))], int(rng.randint(1 << 31))

    @property
    def blocks(self) -> np.ndarray:
        """The source's blocks in this pass's order."""
        return self._shuffle[0]

    @cached_property
    def edges(self) -> Ints:
        """How many due samples come before each of `blocks`, and then how many there are."""
        blocks = self.catalog.sources[self.source]
        starts = self.catalog.starts[blocks.start : blocks.stop + 1]
        counts = np.diff(starts).astype(np.int32)
        if self.left is not None:
            for low in range(0, len(blocks), 1024):  # In pieces, since reduceat widens its input.
                piece = starts[low : low + 1025] - starts[0]
                marks = self.left[piece[0] : piece[-1]]
                counts[low : low + 1024] = np.add.reduceat(marks, piece[:-1] - piece[0], dtype=int)
        return edges_of(counts[self.blocks - blocks.start])

    def ids(self, low: int, high: int) -> Ints:
        """Return the due samples from the `low`th to before the `high`th."""
        _, stride, key = self._shuffle
        first = self.edges.searchsorted(low, "right") - 1
        blocks = self.blocks[first : self.edges.searchsorted(high)]
        starts = self.catalog.starts[blocks]
        sizes = self.catalog.starts[blocks + 1] - starts
        inside = counting(sizes)
        if self.seed is not None:
            # Walk each block with a prime stride from a random start, so that where ranks or
            # workers share a block, each gets another scattering of it in every pass.
            base = self.catalog.sources[self.source].start - self.blocks_before
            offsets = (scramble(blocks - base, key) >> np.uint64(33)).astype(np.int64)
            inside = (inside * stride + np.repeat(offsets, sizes)) % np.repeat(sizes, sizes)
        positions = inside + np.repeat(starts, sizes)
        if self.left is not None:
            positions = positions[self.left[positions - self.catalog.span(self.source).start]]
        skip = low - self.edges[first]
        return positions[skip : skip + high - low] + self.number * self.catalog.rows


class Stretch(NamedTuple):
    """Consecutive due samples of a pass."""

    of: Pass
    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high - self.low

    def ids(self) -> Ints:
        return self.of.ids(self.low, self.high)

    def chunks(self) -> Iterator[Ints]:
        """Yield `ids` in pieces, so that a stretch of any length takes little memory."""
        for low in range(self.low, self.high, _CHUNK):
            yield self.of.ids(low, min(low + _CHUNK, self.high))

    def by_block(self) -> tuple[Ints, np.ndarray]:
        """Return how many samples each of its blocks gives, and the bytes of a sample in each."""
        edges = self.of.edges
        first, stop = edges.searchsorted(self.low, "right") - 1, edges.searchsorted(self.high)
        counts = np.diff(edges[first : stop + 1].clip(self.low, self.high))
        return counts, self.of.catalog.sample_bytes[self.of.blocks[first:stop]].astype(np.int64)


Draw = list[Stretch]  # Samples of one source, in order.


def size_of(draw: Draw) -> int:
    return sum(stretch.size for stretch in draw)


def slice_draw(draw: Draw, low: int, high: int) -> Draw:
    """Return a draw's samples from the `low`th to before the `high`th."""
    sliced = []
    for stretch in draw:
        start, stop = max(low, 0), min(high, stretch.size)
        if start < stop:
            sliced.append(Stretch(stretch.of, stretch.low + start, stretch.low + stop))
        low, high = low - stretch.size, high - stretch.size
    return sliced


class Backlog:
    """The endless order of a source, without the samples that have been delivered."""

    def __init__(
        self,
        catalog: Catalog,
        source: int,
        seed: int | None,
        delivered: int,
        blocks_before: int = 0,
    ) -> None:
        self._blocks_before = blocks_before
        self._catalog, self._source, self._seed = catalog, source, seed
        self._span, self._size = catalog.span(source), catalog.size(source)
        self.delivered = delivered
        self._prefix = delivered  # Every sample before this count has been delivered.
        self._left: dict[int, np.ndarray] = {}  # By pass, marks for the rows that are still due.
        self._first_arrangements: dict[int, int] = {}  # They decide which copies a pass has.

    @classmethod
    def for_removed_source(
        cls, samples: int, source: int, seed: int | None, delivered: int
    ) -> "Backlog":
        """Make a stand-in for a source that has left the mix.

        It has the real counts, but no data.
        """
        starts = np.append(np.arange(0, samples, _CHUNK), samples)
        blocks = [range(len(starts) - 1)] * (source + 1)
        return cls(Catalog(starts, np.ones(len(starts) - 1), blocks), source, seed, delivered)

    def end_of_passes(self, count: int) -> int:
        """Return the first count from `count` on at which every pass that has begun is complete."""
        passes = max([-(-count // max(self._size, 1)), *(number + 1 for number in self._left)])
        return passes * self._size

    def draw(self, count: int, arrangement: int | None = None) -> Draw:
        """Return the next `count` samples, without marking them as delivered."""
        stretches = []
        number, low = divmod(self._prefix, max(self._size, 1))
        while count:
            if arrangement is not None:
                self._first_arrangements.setdefault(number, arrangement)
            current = self._pass(number, arrangement)
            low = 0 if number in self._left else low
            high = min(len(current), low + count)
            if low < high:
                stretches.append(Stretch(current, low, high))
            count, number, low = count - (high - low), number + 1, 0
        return stretches

    def deliver(self, ids: Ints) -> None:
        """Mark some samples of this source as delivered."""
        numbers, positions = np.divmod(ids, self._catalog.rows)
        for number in range(numbers.min(), numbers.max() + 1) if len(ids) else ():
            self._undelivered(number)[positions[numbers == number] - self._span.start] = False
        self.delivered += len(ids)

    def deliver_until(self, delivered: int) -> None:
        """Mark the next samples as delivered, until `delivered` are in all."""
        for stretch in self.draw(delivered - self.delivered):
            if stretch.high == len(stretch.of):
                self._left.pop(stretch.of.number, None)
                self._prefix = (stretch.of.number + 1) * self._size
                self.delivered += stretch.size
            else:
                for ids in stretch.chunks():
                    self.deliver(ids)

    def _pass(self, number: int, arrangement: int | None = None) -> Pass:
        left = self._left.get(number)
        arrangement = number * ARRANGEMENTS if arrangement is None else arrangement
        frozen = self._weighted_rows(number) if left is None else left.copy()
        return Pass(
            self._catalog,
            self._source,
            number,
            self._seed,
            arrangement,
            self._blocks_before,
            frozen,
        )

    def _weighted_rows(self, number: int) -> np.ndarray | None:
        """Mark the rows that the weights put in a pass.

        None without weights, where it has them all.
        """
        if self._catalog.weighting is None:
            return None
        arrangement = self._first_arrangements.get(number, number * ARRANGEMENTS)
        return self._catalog.weighting.due(arrangement)

    def _undelivered(self, number: int) -> np.ndarray:
        """Return a mark for each row that a pass has still to deliver. The caller clears them."""
        if number not in self._left:
            due = self._weighted_rows(number)
            marks = np.ones(len(self._span), bool) if due is None else due.copy()
            delivered = max(self._prefix - number * self._size, 0)
            for ids in Stretch(self._pass(number), 0, delivered).chunks():
                marks[ids % self._catalog.rows - self._span.start] = False
            self._left[number] = marks
        return self._left[number]
