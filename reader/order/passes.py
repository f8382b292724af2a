"""A source's samples block after block, pass after pass, and what is left of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shards import native
from shards.lazy import cached_property

from .arrays import Ints, Purpose, edges_of, key_of, permuted, scramble
from .catalog import Catalog

ARRANGEMENTS = 8  # Of a pass. A bucketed epoch takes the first in which its batches fit.

# With more blocks than this, neighbours are shuffled together, so that planning stays quick.
_MOST_SHUFFLED_RUNS = 1 << 20
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass over a source: its blocks in a random order, and the rows of each in another.

    Index it like an array of ids. Any sample is found without going through those before it.
    """

    catalog: Catalog
    source: int
    number: int
    seed: int | None  # None keeps the view's order.
    arrangement: int

    def __len__(self) -> int:
        return self.catalog.size(self.source)

    def __getitem__(self, indices: Ints) -> Ints:
        if self.seed is not None:
            rows = self._shuffled(indices, self.seed)
        else:
            rows = indices + self._starts[0]
        rows = rows if self._rows is None else self._rows[rows]
        rows += self.number * self.catalog.rows
        return rows

    @property
    def fixed_tail(self) -> int:
        """How many samples at its end must stay there."""
        return int(self.catalog.sources[self.source].stop - 1 in self.catalog.last)

    @cached_property
    def _rows(self) -> Ints | None:
        """The pass's rows before shuffling, or None if those are all rows in stored order."""
        rows = self.catalog.view_orders.get(self.catalog.sources[self.source].start)
        if self.catalog.weighting is None:
            return rows
        due = self.catalog.weighting.due(self.arrangement)
        return np.flatnonzero(due) if rows is None else rows[due[rows]]

    @cached_property
    def _starts(self) -> Ints:
        """Where each block starts, among `_rows` if there are any."""
        blocks = self.catalog.sources[self.source]
        starts = self.catalog.starts[blocks.start : blocks.stop + 1]
        if self._rows is None:
            return starts
        return np.zeros(1, np.int64) if self.seed is None else self._rows.searchsorted(starts)

    @cached_property
    def _runs(self) -> tuple[Ints, Ints]:
        """The first block of each shuffled run, and how many samples come before each run."""
        count = len(self._starts) - 1 - self.fixed_tail
        firsts = np.arange(0, count, -(-count // _MOST_SHUFFLED_RUNS) or 1)
        firsts = np.append(firsts, np.arange(count, len(self._starts)))
        key = key_of(self.seed or 0, Purpose.BLOCK_ORDER, self.source, self.arrangement)
        order = np.arange(len(firsts) - 1)
        moving = order[: len(order) - self.fixed_tail]
        moving[:] = scramble(moving, key).argsort()  # No two hashes are equal, so any sort will do.
        return firsts[order], edges_of(np.diff(self._starts[firsts])[order])

    def _shuffled(self, indices: Ints, seed: int) -> Ints:
        (firsts, edges), starts = self._runs, self._starts
        key, out = (
            key_of(seed, Purpose.SAMPLE_ORDER, self.source, self.arrangement),
            np.empty_like(indices),
        )
        if native.core and native.core.shuffled_rows(indices, edges, firsts, starts, key, out):
            return out
        runs = edges.searchsorted(indices, "right") - 1
        blocks, inside = firsts[runs], indices - edges[runs]
        if len(firsts) < len(starts) - 1:
            rows = starts[blocks] + inside
            blocks = starts.searchsorted(rows, "right") - 1
            inside = rows - starts[blocks]
        first_rows = starts[blocks]
        return first_rows + permuted(inside, starts[blocks + 1] - first_rows, scramble(blocks, key))


@dataclass(frozen=True, eq=False)
class Backlog:
    """A source's endless order: some samples that are left over, and then its passes.

    Samples are counted from the start of the run. The leftovers are those just before `resumes`.
    """

    catalog: Catalog
    source: int
    seed: int | None
    leftovers: tuple[Ints, ...] = ()  # Ids, each array from one pass and block after block.
    resumes: int = 0

    @property
    def given(self) -> int:
        """The count of the first sample that is left."""
        return self._edges.item(0)

    @cached_property
    def _edges(self) -> Ints:
        edges = edges_of(np.array([len(ids) for ids in self.leftovers], np.int64))
        return edges + (self.resumes - edges[-1])

    def locate(self, count: int) -> tuple[int, int]:
        """The counts at which the leftovers or the pass that hold a sample start and stop."""
        if count >= self.resumes:
            size = self.catalog.size(self.source)
            return count - count % size, count - count % size + size
        number = self._edges.searchsorted(count, "right")
        return self._edges.item(number - 1), self._edges.item(number)

    def ids_around(self, count: int, arrangement: int | None = None) -> Pass | Ints:
        """The leftovers or the pass that hold a sample."""
        if count >= self.resumes:
            number = count // self.catalog.size(self.source)
            arrangement = number * ARRANGEMENTS if arrangement is None else arrangement
            return Pass(self.catalog, self.source, number, self.seed, arrangement)
        return self.leftovers[self._edges.searchsorted(count, "right") - 1]

    def draw(self, start: int, stop: int, arrangement: int | None = None) -> Iterator[Ints]:
        """The ids from one count to another, in an array for each pass."""
        while start < stop:
            low, high = self.locate(start)
            ids = self.ids_around(start, arrangement)
            found = np.arange(start - low, min(high, stop) - low)
            for at in range(0, len(found), _CHUNK):
                found[at : at + _CHUNK] = ids[found[at : at + _CHUNK]]
            yield found
            start += len(found)

    def with_leftovers(self, leftovers: list[Ints], stop: int) -> "Backlog":
        """The backlog after a draw up to `stop`, of which these ids were not delivered."""
        kept = (*leftovers, *self.draw(stop, self.resumes))
        return replace(self, leftovers=tuple(filter(len, kept)), resumes=max(stop, self.resumes))
