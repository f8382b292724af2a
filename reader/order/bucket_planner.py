"""Bucketed batches, which depend on the ranks, the budget and the window.

A round is planned as a whole. If the layout or a mix's shares change within it, its *leg* so far is
replayed to find the samples that are left, and those are planned as the next leg.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from operator import add, sub
from typing import cast

import numpy as np
from msgspec.structs import replace

from .arrays import Ints, edges_of, is_among, run_edges, slices
from .bucket_batches import BucketPlan
from .bucket_packing import Packer
from .passes import ARRANGEMENTS, Backlog
from .planner import Planner
from .position import Entry, Layout, Leg, Portion, Position, Seat

_TRIAL_SAMPLES = 1_000_000  # Up to this many are packed to settle an epoch's length.
_PORTION_SAMPLES = 1 << 16

Shares = tuple[float, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class BucketPlanner(Planner):
    """Plans bucketed epochs. All have one length, which trial packings of the first few settle."""

    packer: Packer
    _lengths: dict[tuple[Layout, Shares], tuple[int, bool]] = field(
        default_factory=dict, init=False
    )
    _last_round: dict[tuple[Position, Layout], Leg] = field(default_factory=dict, init=False)
    _last_replay: dict[object, list[Backlog]] = field(default_factory=dict, init=False)

    def origin(self) -> Position:
        return replace(super().origin(), spreads=self.packer.spreads if self.sources else ())

    def with_shares(self, position: Position, shares: Shares) -> Position:
        position, leg = replace(position, entries=(Entry(0, shares),)), position.leg
        if leg is None or (leg.whole and not leg.taken):
            return replace(position, leg=None)
        position, starts = self._interrupt_leg(position)
        stops = _add_counts(starts, divide_by_shares(sum(leg.stops) - sum(starts), shares))
        return with_rest_of_round(position, leg.layout, starts, stops)

    def settled(self, position: Position, layout: Layout) -> Position:
        leg = position.leg
        if leg is not None and leg.layout == layout and leg.length:
            return position
        if leg is None or (leg.whole and not leg.taken):
            return replace(position, leg=self._plan_round(position, layout))
        position, starts = self._interrupt_leg(position)
        position = with_rest_of_round(position, layout, starts, self._pad_counts(leg.stops))
        length = self._plan(position, _leg_of(position)).length
        return replace(position, leg=replace(_leg_of(position), length=length))

    def remaining(self, position: Position, layout: Layout) -> int:
        if self.steps_per_epoch is not None:
            return max(self.steps_per_epoch - position.step, 0)
        if position.leg is None:
            return self._round_length(layout, self._shares(position))[0]
        leg = _leg_of(self.settled(position, layout))
        return leg.length - leg.taken

    def filled(self, position: Position, layout: Layout, rank: int) -> int:
        remaining = self.remaining(position, layout)
        return sum(
            min(max(self._plan(start, leg, leg.length).filled(rank) - leg.taken, 0), count)
            for start, leg, count in self._legs_ahead(position, layout, remaining)
        )

    def advanced(self, position: Position, layout: Layout, steps: int) -> Position:
        for start, leg, count in self._legs_ahead(position, layout, steps):
            leg = replace(leg, taken=leg.taken + count)
            position = replace(start, step=start.step + count, leg=leg)
        return position

    def portions(self, position: Position, layout: Layout, seat: Seat) -> Iterator[Portion]:
        turn, padding = seat.worker, self._padding_row(self._shares(position))
        remaining = self.remaining(position, layout)
        for start, leg, count in self._legs_ahead(position, layout, remaining):
            counts = [len(range(worker, count, seat.workers)) for worker in range(seat.workers)]
            first = leg.taken + sum(counts[:turn])
            batches = self._plan(start, leg, leg.length).batches(seat.rank)
            batches = batches.pick(slice(first, first + counts[turn]))
            sizes = np.pad(batches.sizes, (0, counts[turn] - len(batches.sizes)))
            ids, turn = batches.in_order(), (turn - count) % seat.workers
            del batches
            yield from self._cut_into_portions(sizes, ids, layout, padding)

    def _cut_into_portions(
        self, sizes: Ints, ids: Ints, layout: Layout, pad: int
    ) -> Iterator[Portion]:
        """Cut a seat's batches into portions, each with the blocks that later ones still need.

        A block is kept from its first sample to its last, unless the view scatters those.
        """
        edges, scattered = edges_of(sizes), bool(self.catalog.view_orders)
        blocks, from_end = np.unique(self.catalog.first_ids(ids[::-1]), return_index=True)
        length = self.catalog.samples_in(layout.window) if scattered else _PORTION_SAMPLES
        for steps in slices(run_edges(edges[:-1] // length)):
            low, high = edges[steps.start], edges[steps.stop]
            kept = blocks[(from_end < len(ids) - high) & (not scattered)]
            yield Portion(sizes[steps], ids[low:high], kept, pad)

    def _legs_ahead(
        self, position: Position, layout: Layout, steps: int
    ) -> Iterator[tuple[Position, Leg, int]]:
        """Yield each leg of the next steps, with its position and how many of them it has."""
        while steps:
            position = self.settled(position, layout)
            leg = _leg_of(position)
            count = min(leg.length - leg.taken, steps)
            if count:
                yield position, leg, count
            steps -= count
            position = replace(self._next_round(position, leg.stops), step=position.step + count)

    def _rounds_later(self, position: Position, layout: Layout, rounds: int) -> Position:
        if position.leg is None:
            rounds += 1
        else:
            position = self._next_round(position, position.leg.stops)
        if len(position.given) == 1:
            starts = (position.offset + rounds * self.catalog.samples,)
            return self._next_round(position, starts, rounds)
        for _ in range(rounds):  # Each round of a mix draws as much as fits its length.
            position = self._next_round(position, self._plan_round(position, layout).stops)
        return position

    def _next_round(self, position: Position, starts: Sequence[int], rounds: int = 1) -> Position:
        given = self._pad_counts(starts)
        position = replace(position, round=position.round + rounds, given=given, leg=None)
        # Once every source has moved beyond what the unfinished legs drew, they no longer matter.
        if any(min(map(sub, given, leg.stops)) < 0 for leg in position.past):
            return position
        return self._without_finished_leftovers(replace(position, past=()))

    def _shares(self, position: Position) -> Shares:
        return (*self.schedule, *position.entries)[-1].shares

    def _pad_counts(self, counts: Sequence[int]) -> tuple[int, ...]:
        """Return a leg's counts, with 0 for the sources that have joined since."""
        return (*counts, *[0] * (len(self.catalog.sources) - len(counts)))

    def _quotas(self, shares: Shares, first: int, rounds: int = 1) -> tuple[int, ...]:
        """Count what each source gives in some rounds.

        Errors of rounding do not add up over them.
        """
        before, after = (
            divide_by_shares(n * self.catalog.samples, shares) for n in (first, first + rounds)
        )
        return tuple(map(sub, after, before))

    def _round_length(self, layout: Layout, shares: Shares) -> tuple[int, bool]:
        """Return the steps in a whole round, and whether every rank can have a sample in each.

        Most rounds must fit that length. So it is that of the worst of the first few rounds, with
        some slack if the data is too large to try several.
        """
        if (layout, shares) in self._lengths:
            return self._lengths[layout, shares]
        varies = self._passes_differ or len(shares) > 1
        trials = min(max(_TRIAL_SAMPLES // (self.catalog.samples or 1), 1), 8) if varies else 1
        lengths, fewest = [], []
        for number in range(trials):
            starts, stops = self._quotas(shares, 0, number), self._quotas(shares, 0, number + 1)
            plan = self._plan(self.origin(), Leg(layout, starts, stops, number * ARRANGEMENTS, 0))
            lengths.append(plan.length)
            fewest.append(int(plan.samples.min()))
            del plan
        length, slack = max(lengths), varies and trials < 4
        if layout.drop_last:
            length = min(lengths) - (slack and min(lengths) > 100)
        elif slack:
            length = max(length, min(length + math.isqrt(length) // 2, *fewest))
        if not length and (layout.drop_last or self.steps_per_epoch):
            raise self._no_step(layout)
        self._lengths[layout, shares] = found = length, layout.drop_last or min(fewest) >= length
        return found

    @property
    def _passes_differ(self) -> bool:
        """Whether the passes over a source differ, in their order or in their samples."""
        return self.seed is not None or self.catalog.weighting is not None

    def _plan_round(self, position: Position, layout: Layout) -> Leg:
        """Return the leg for a whole round that starts at `position`."""
        key, shares = (replace(position, epoch=0, step=0, leg=None), layout), self._shares(position)
        if (leg := self._last_round.get(key)) is None:
            stops = _add_counts(position.given, self._quotas(shares, position.round))
            length = self._round_length(layout, shares)[0]
            leg = Leg(layout, position.given, stops, position.round * ARRANGEMENTS, length)
            # The first round was among the trials for the length, so it is known to fit.
            leg = self._fit_leg(position, leg) if position.offset else leg
            self._last_round.clear()
            self._last_round[key] = leg
        return leg

    def _fit_leg(self, position: Position, leg: Leg) -> Leg:
        """Change a leg until its batches can be brought to its length.

        A single source tries other arrangements of its pass. A mix draws fewer samples, or with
        drop_last more.
        """
        shares, drop_last = self._shares(position), leg.layout.drop_last
        if len(shares) == 1:
            feeds_all_ranks = self._round_length(leg.layout, shares)[1]
            for attempt in range(ARRANGEMENTS if self._passes_differ else 0):
                tried = replace(leg, arrangement=leg.arrangement + attempt)
                plan = self._plan(position, tried)
                fits = plan.length >= leg.length if drop_last else plan.length <= leg.length
                if fits and (not feeds_all_ranks or plan.samples.min() >= leg.length):
                    return tried
            # The first round's batches always fit, and will come in another order.
            return replace(leg, arrangement=0) if self._passes_differ else leg
        while True:
            length = self._plan(position, leg).length
            if length >= leg.length if drop_last else length <= leg.length:
                return leg
            samples = (sum(leg.stops) - sum(leg.starts)) * leg.length / max(length, 0.5)
            count = math.ceil(samples) if drop_last else math.floor(samples)
            leg = replace(leg, stops=_add_counts(leg.starts, divide_by_shares(count, shares)))

    def _interrupt_leg(self, position: Position) -> tuple[Position, tuple[int, ...]]:
        """Move the position's leg to its past, and count what each source has given by now."""
        leg = _leg_of(position)
        if not leg.taken:
            return position, self._pad_counts(leg.starts)
        position = replace(position, past=(*position.past, leg))
        starts = list(self._pad_counts(leg.starts))
        for source, (start, stop) in enumerate(zip(leg.starts, leg.stops, strict=True)):
            if start < stop:
                starts[source] = self._replay_past_legs(position)[source].given
        return position, tuple(starts)

    def _replay_past_legs(self, position: Position) -> list[Backlog]:
        """Replay the unfinished legs, and return what they have left of each source."""
        key = position.earlier, position.past
        if (backlogs := self._last_replay.get(key)) is None:
            backlogs = self._backlogs(position)
            for leg in position.past:
                draws = self._draws(backlogs, leg)
                plan, taken = self._plan_of(draws, leg, leg.length), slice(leg.taken)
                ranks = range(leg.layout.ranks)
                delivered = np.concatenate([plan.batches(r).pick(taken).in_order() for r in ranks])
                delivered.sort()
                for source, draw in enumerate(draws):
                    if draw:
                        left = [ids[~is_among(ids, delivered)] for ids in draw]
                        backlogs[source] = backlogs[source].with_leftovers(left, leg.stops[source])
            self._last_replay.clear()
            self._last_replay[key] = backlogs
        return backlogs

    def _draws(self, backlogs: Sequence[Backlog], leg: Leg) -> list[list[Ints]]:
        """Return each source's ids in a leg, as arrays that are each divided among the ranks."""
        # A mix keeps its place within a pass, so the order of its passes cannot be redrawn.
        arrangement = None if len(leg.starts) > 1 else leg.arrangement
        spans = zip(backlogs, leg.starts, leg.stops, strict=False)
        draws = [list(backlog.draw(start, stop, arrangement)) for backlog, start, stop in spans]
        if self.seed is not None:
            return draws
        # All ranks go through an unshuffled source together, a window at a time.
        size = self.catalog.samples_in(leg.layout.window) * leg.layout.ranks
        return [
            [p for ids in draw for p in np.array_split(ids, -(-len(ids) // size))] for draw in draws
        ]

    def _plan(self, position: Position, leg: Leg, length: int | None = None) -> BucketPlan:
        return self._plan_of(self._draws(self._replay_past_legs(position), leg), leg, length)

    def _plan_of(self, draws: list[list[Ints]], leg: Leg, length: int | None) -> BucketPlan:
        turn = leg.arrangement // ARRANGEMENTS
        if len(leg.stops) == 1:
            turn = max(leg.stops[0] - 1, 0) // (self.catalog.size(0) or 1)
        settings = self.packer, leg.layout, self.seed, leg.arrangement, turn, length
        return BucketPlan(self.catalog, draws, *settings)


def with_rest_of_round(
    position: Position, layout: Layout, starts: tuple[int, ...], stops: tuple[int, ...]
) -> Position:
    """Give a position a leg from `starts` to `stops`, which is still to be planned."""
    leg = Leg(layout, starts, stops, position.round * ARRANGEMENTS, 0, whole=False)
    return replace(position, leg=leg)


def divide_by_shares(samples: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Divide samples between the sources. No source's part falls when `samples` grows."""
    weights = [Fraction(share) for share in shares]
    parts, remaining = [], sum(weights)
    for weight in weights:
        parts.append(math.floor(samples * weight / (remaining or 1) + Fraction(1, 2)))
        samples, remaining = samples - parts[-1], remaining - weight
    return tuple(parts)


def _leg_of(position: Position) -> Leg:
    return cast(Leg, position.leg)


def _add_counts(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(add, first, second))
