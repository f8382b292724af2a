"""Lanes: how many blocks feed the order at once, although each is read only once.

A pass is cut into equal consecutive runs, its lanes, which take turns in giving a sample.

1. The lanes are visited in bit-reversed order, so any consecutive samples are spread evenly over
   them. A rank that takes a slice of each step, by lane, therefore keeps to the same lanes.
2. Odd lanes run backwards, so that two neighbours need the block that they share at one time.
3. If the number of lanes changes within a pass, what is left of the old lanes is cut anew.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from shards.lazy import cached_property

from .arrays import Ints, edges_of
from .catalog import Catalog
from .passes import Backlog, Pass

USUAL_WINDOW = 256 << 20
_LARGEST_DEFAULT_WINDOW = 4 << 30
_MOST_LANES = 1 << 14


def default_window(catalog: Catalog) -> int:
    """256 MiB, doubled each time that the data is four times as large, from 32 GiB to 2 TiB."""
    doublings = max((sum(catalog.source_bytes) >> 33).bit_length() - 1, 0) // 2
    return min(USUAL_WINDOW << doublings, _LARGEST_DEFAULT_WINDOW)


def lane_count(catalog: Catalog, source: int, window: float) -> int:
    """The power of two of a source's blocks that comes nearest to filling some bytes."""
    blocks, size = len(catalog.sources[source]), catalog.source_bytes[source]
    fitting = int(1.25 * window) * blocks // max(size, 1)
    most = min(2 * catalog.size(source) - 1, _MOST_LANES)
    return 1 << max(min(fitting, most), 1).bit_length() - 1


@cache
def _visiting_order(count: int) -> Ints:
    """0 to `count` - 1 with their bits reversed. This also gives the turn of each lane."""
    order = np.zeros(1, np.int64)
    while len(order) < count:
        order = np.concatenate([2 * order, 2 * order + 1])
    return order


class Lanes:
    """Some ids in `count` lanes. Index it by turn, like an array of ids."""

    def __init__(self, ids: "Pass | Ints | _Rest", count: int) -> None:
        self._ids, self.count = ids, count
        self.fixed_tail: int = getattr(ids, "fixed_tail", 0)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, turns: Ints) -> Ints:
        if self.count == 1:
            return self._ids[turns]
        within, indices = turns & self.count - 1, turns >> self.count.bit_length() - 1
        firsts, directions = self._by_turn
        indices *= directions.take(within)
        indices += firsts.take(within)
        if self.fixed_tail:
            indices = np.where(turns < self._edges[-1], indices, turns)
        return self._ids[indices]

    def consecutive(self, turns: range) -> Ints:
        """Look up consecutive turns, more quickly than indexing does."""
        if self.count == 1 or self.fixed_tail or len(turns) < self.count:
            return self[np.arange(turns.start, turns.stop)]
        firsts, directions = self._by_turn
        first_round, skipped = divmod(turns.start, self.count)
        indices = np.arange(first_round, -(-turns.stop // self.count))[:, None] * directions
        indices += firsts
        return self._ids[indices.ravel()[skipped : skipped + len(turns)]]

    def lanes_of(self, turns: Ints) -> Ints:
        return _visiting_order(self.count)[turns & self.count - 1]

    def rest(self, taken: int) -> "_Rest":
        """The ids that are left after some turns, lane after lane."""
        given = self._given(min(taken, self._edges[-1]))
        starts = self._edges[:-1] + given * (1 - np.arange(self.count) % 2)
        sizes = np.append(np.diff(self._edges) - given, self.fixed_tail)
        return _Rest(self._ids, np.append(starts, self._edges[-1]), sizes)

    def _given(self, turns: int) -> Ints:
        """Count the samples that each lane gives in the first turns."""
        return turns // self.count + (_visiting_order(self.count) < turns % self.count)

    @cached_property
    def _edges(self) -> Ints:
        return edges_of(self._given(len(self) - self.fixed_tail))

    @cached_property
    def _by_turn(self) -> tuple[Ints, Ints]:
        """The index of each lane's first sample, and the step to its next, in visiting order."""
        lanes = _visiting_order(self.count)
        return self._edges[lanes + lanes % 2] - lanes % 2, 1 - lanes % 2 * 2


class _Rest:
    """Some runs of ids, one after another."""

    def __init__(self, ids: "Pass | Ints | _Rest", starts: Ints, sizes: Ints) -> None:
        self._ids, self._starts, self._edges = ids, starts, edges_of(sizes)
        self.fixed_tail = int(sizes[-1])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, indices: Ints) -> Ints:
        runs = self._edges.searchsorted(indices, "right") - 1
        return self._ids[indices - self._edges[runs] + self._starts[runs]]


class SourceOrder:
    """The sample that a source gives at each count.

    It has `count` lanes. `earlier` has each count before which it had another number, with that
    number, as far as that matters to the present pass.
    """

    def __init__(self, backlog: Backlog, count: int, earlier: Sequence[tuple[int, int]]) -> None:
        self._backlog, self._count, self._earlier = backlog, count, earlier
        self._recent: dict[int, tuple[int, Lanes]] = {}  # By the start of the pass.

    def spans(self, start: int, stop: int) -> Iterator[tuple[Lanes, range]]:
        """The lanes of each pass between two counts, with their turns."""
        while start < stop:
            low, high = self._backlog.locate(start)
            first, lanes = self._lanes(low, high)
            yield lanes, range(start - first, min(high, stop) - first)
            start = high

    def _lanes(self, low: int, high: int) -> tuple[int, Lanes]:
        """Find a pass's present lanes, and the count of their first turn."""
        if low not in self._recent:
            ids: Pass | Ints | _Rest = self._backlog.ids_around(low)
            first = low
            for until, count in self._earlier:
                if low < until < high:
                    ids, first = Lanes(ids, count).rest(until - first), until
            self._recent = {low: (first, Lanes(ids, self._count))}
        return self._recent[low]
