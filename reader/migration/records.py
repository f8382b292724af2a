"""What a state of planner 1 or 2 holds."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..order import position
from ..order.position import Count, Few, Share, Source


class Layout(Struct, frozen=True, array_like=True):
    ranks: Few
    workers: Few
    batch_size: Count
    budget: float
    window: Annotated[int, Meta(ge=1)]  # For each worker.
    drop_last: bool

    def without_workers(self) -> position.Layout:
        return position.Layout(
            self.ranks, self.batch_size, self.budget, self.window, self.drop_last
        )


class Leg(Struct, frozen=True, array_like=True):
    """A round, or the rest of one, as it was planned for one layout."""

    layout: Layout
    starts: tuple[Count, ...]  # How many samples each source had given before it.
    stops: tuple[Count, ...]  # And would have given after it.
    arrangement: Count
    length: Count  # In steps.
    taken: Count = 0


class EarlierPosition(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The legs of a round so far. Replaying them tells which samples are left."""

    planner: Literal[1, 2]
    epoch: Count = 0
    step: Count = 0
    round: Count = 0
    starts: tuple[Count, ...]  # How many samples each source had given before this round.
    weights: tuple[Share, ...]
    past: tuple[Leg, ...] = ()
    leg: Leg | None = None  # None until the round was planned.
    sources: tuple[Source, ...] = ()  # Only planner 2 named them.
    spreads: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = ()
    # After `set_weights`: a digest of the mix as it was made, and the shares that were set.
    mix: str = ""
    shares: tuple[Share, ...] = ()

    @property
    def legs(self) -> tuple[Leg, ...]:
        return self.past + ((self.leg,) if self.leg else ())

    def is_consistent(self, sizes: Sequence[int], bucketed: bool) -> bool:
        """Whether the counts agree with one another, and with the sizes of the sources."""
        count, least = len(self.starts), 1 if self.sources else len(self.starts)
        leg_starts = [leg.starts for leg in self.legs] + ([] if self.leg else [self.starts])
        return (
            least <= count <= len(sizes)
            and any(self.weights)
            and len(self.weights) <= count
            and (self.leg is None or len(self.weights) == len(self.leg.starts))
            and leg_starts == sorted(leg_starts)
            and all(
                least <= len(leg.starts) == len(leg.stops) <= count
                and leg.taken <= leg.length
                and (leg.layout.batch_size or (bucketed and leg.layout.budget > 0))
                and (len(leg.starts) > 1 or leg.stops[0] - leg.starts[0] <= sizes[0])
                and all(
                    start == stop or (start < stop and size)
                    for start, stop, size in zip(leg.starts, leg.stops, sizes, strict=False)
                )
                for leg in self.legs
            )
        )
