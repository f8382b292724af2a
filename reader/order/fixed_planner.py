"""Batches of a fixed size. The run is one sequence, and a step is its next positions."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from .arrays import Ints
from .lanes import SourceOrder, lane_count
from .mixing import Dealer
from .planner import Planner
from .position import Entry, Layout, Portion, Position, Seat
from .sharing import Sharing

_MOST_RECUTS = 12  # Of one pass for new shares, after which a source's lanes can only grow.


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedPlanner(Planner):
    """The order follows from the data, the seed and the window, and never from the layout."""

    _last_dealer: dict[tuple[Entry, ...], Dealer] = field(default_factory=dict, init=False)

    def settled(self, position: Position, layout: Layout) -> Position:
        if position.window == layout.window and len(position.lanes) == len(position.given):
            return position
        return self._with_lanes(position, layout.window)

    def with_shares(self, position: Position, shares: tuple[float, ...]) -> Position:
        position = super().with_shares(position, shares)
        return self._with_lanes(position, position.window) if position.window else position

    def remaining(self, position: Position, layout: Layout) -> int:
        size = layout.ranks * layout.batch_size
        if self.steps_per_epoch is not None and self.catalog.samples:
            return max(self.steps_per_epoch - position.step, 0)
        if self.steps_per_epoch or (layout.drop_last and self.catalog.samples < size):
            raise self._no_step(layout)
        full, rest = divmod(max(position.stop - position.offset, 0), size)
        return full + bool(rest and not layout.drop_last)

    def filled(self, position: Position, layout: Layout, rank: int) -> int:
        last = self._last_steps(position, layout)
        return self.remaining(position, layout) - sum(size <= rank for size in last)

    def advanced(self, position: Position, layout: Layout, steps: int) -> Position:
        last, size = self._last_steps(position, layout), layout.ranks * layout.batch_size
        within_last = min(max(steps + len(last) - self.remaining(position, layout), 0), len(last))
        count = (steps - within_last) * size + sum(last[:within_last])
        position = self._after(self.settled(position, layout), count)
        if self.steps_per_epoch and position.offset >= position.stop:
            left = (position.stop - position.offset) % self.catalog.samples or self.catalog.samples
            position = replace(position, stop=position.offset + left)
        return replace(position, step=position.step + steps)

    def portions(self, position: Position, layout: Layout, seat: Seat) -> Iterator[Portion]:
        position = self.settled(position, layout)
        orders = self._orders(position)
        dealer, last = self._dealer(position), self._last_steps(position, layout)
        sharing = Sharing(self.catalog, orders, dealer, position, layout, seat, self.seed)
        padding = self._padding_row(dealer.shares_at(position.offset).tolist())
        for sizes, ids, kept in sharing.steps(self.remaining(position, layout) - len(last), last):
            yield Portion(sizes, ids, kept, padding)

    def rest_of_passes(self, position: Position, layout: Layout) -> list[Ints]:
        """The ids that each source has still to give before it starts a new pass."""
        position, found = self.settled(position, layout), []
        pairs = zip(self._orders(position), self._backlogs(position), strict=True)
        for source, (order, backlog) in enumerate(pairs):
            given, size = position.given[source], self.catalog.size(source)
            stop = -(-max(given, backlog.resumes) // size) * size if size else given
            spans = [
                lanes[np.arange(own.start, own.stop)] for lanes, own in order.spans(given, stop)
            ]
            found.append(np.concatenate([np.zeros(0, np.int64), *spans]))
        return found

    def rest_of_round(self, position: Position) -> Ints:
        """How many samples each source has still to give in the round."""
        return self._dealer(position).counts(position.offset, max(position.stop, position.offset))

    def _orders(self, position: Position) -> list[SourceOrder]:
        recuts: list[list[tuple[int, int]]] = [[] for _ in position.given]
        for source, count, lanes in position.recuts:
            recuts[source].append((count, lanes))
        return list(map(SourceOrder, self._backlogs(position), position.lanes, recuts))

    def _last_steps(self, position: Position, layout: Layout) -> list[int]:
        """The samples in each step at the epoch's end that is not full.

        Where a rank would end on a single sample or none, the last two steps are evened out.
        """
        size, left = layout.ranks * layout.batch_size, max(position.stop - position.offset, 0)
        if self.steps_per_epoch is not None or layout.drop_last or not (rest := left % size):
            return []
        second = (size + rest) // (2 * layout.ranks) * layout.ranks
        if left < size or rest // layout.ranks >= min(second // layout.ranks, 2):
            return [rest]
        return [size + rest - second, second]

    def _rounds_later(self, position: Position, layout: Layout, rounds: int) -> Position:
        left = max(position.stop - position.offset, 0)
        position = self._after(self.settled(position, layout), left + rounds * self.catalog.samples)
        return replace(position, stop=position.offset + self.catalog.samples)

    def _after(self, position: Position, count: int) -> Position:
        """Advance by some samples, and drop the recuts and entries that no longer apply."""
        stop = position.offset + count
        given = (self._dealer(position).counts(position.offset, stop) + position.given).tolist()
        backlogs = self._backlogs(position) if position.recuts else []
        recuts = tuple(
            (source, at, lanes)
            for source, at, lanes in position.recuts
            if not self.catalog.sources[source] or given[source] < backlogs[source].locate(at)[1]
        )
        begun = max(entry.start for entry in self._entries(position) if entry.start <= stop)
        entries = tuple(entry for entry in position.entries if entry.start >= begun)
        position = replace(position, given=tuple(given), recuts=recuts, entries=entries)
        return self._without_finished_leftovers(position)

    def _entries(self, position: Position) -> list[Entry]:
        """Merge the mix's own schedule with the entries that the run has added."""
        by_start = {entry.start: entry for entry in (*self.schedule, *position.entries)}
        return [by_start[start] for start in sorted(by_start)]

    def _dealer(self, position: Position) -> Dealer:
        if (dealer := self._last_dealer.get(position.entries)) is None:
            entries = self._entries(position)
            dealer = Dealer(entries, self.ramp, self.catalog.samples, self.seed or 0)
            self._last_dealer.clear()
            self._last_dealer[position.entries] = dealer
        return dealer

    def _with_lanes(self, position: Position, window: int) -> Position:
        """Divide the window among the sources, by the largest share that each is still to have."""
        entries, offset = self._entries(position), position.offset
        begun = max(entry.start for entry in entries if entry.start <= offset)
        largest = np.max([entry.shares for entry in entries if entry.start >= begun], axis=0)
        total, backlogs = sum(largest.tolist()), self._backlogs(position)
        lanes, recuts = [], list(position.recuts)
        for source, share in enumerate(largest.tolist()):
            wanted = lane_count(self.catalog, source, window * share / total)
            lanes.append(1 if self.seed is None else wanted)
            if source >= len(position.lanes) or lanes[-1] == (had := position.lanes[source]):
                continue
            given = position.given[source]
            own = [at for number, at, _ in position.recuts if number == source]
            # For other shares alone, lanes are kept unless they are far too few or too many.
            worthwhile = wanted >= 4 * had or (had >= 8 * wanted and len(own) < _MOST_RECUTS)
            if not self.catalog.sources[source]:
                lanes[-1] = had
            elif given in own or backlogs[source].locate(given)[0] == given:
                pass  # No sample has come from the present lanes.
            elif worthwhile or window != position.window:
                recuts.append((source, given, had))
            else:
                lanes[-1] = had
        return replace(position, window=window, lanes=tuple(lanes), recuts=tuple(recuts))
