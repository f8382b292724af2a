"""The values that pass between a planner, a reader and a checkpoint."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from .arrays import Ints

# Any change to the order needs a new version, and a migration for the states of the old one.
PLANNER_VERSION = 3

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Few = Annotated[int, Meta(ge=1, le=2**20)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Layout(Struct, frozen=True, array_like=True):
    """What may differ between a run and the one that resumes it."""

    ranks: Few
    batch_size: Count  # With a budget this is the most, or 0 for no limit.
    budget: float
    window: Annotated[int, Meta(ge=1)]
    drop_last: bool


class Source(Struct, frozen=True, array_like=True):
    """One dataset or view in a mix."""

    name: str  # A digest of its content.
    lineage: str  # A digest that its other views share, also after an append or an edit.
    samples: Count


class Entry(Struct, frozen=True, array_like=True):
    """The shares of a mix's sources from some position on."""

    start: Count
    shares: tuple[Share, ...]


class Leg(Struct, frozen=True, array_like=True):
    """A bucketed round, or the rest of one, as planned for one layout."""

    layout: Layout
    starts: tuple[Count, ...]  # How many samples each source had given before it.
    stops: tuple[Count, ...]  # And will have given after it.
    arrangement: Count
    length: Count  # In steps. 0 until the rest of a round is planned.
    taken: Count = 0
    whole: bool = True  # Whether it is a whole round.


class Position(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A place in training. A round is a pass over a dataset, or as many samples of a mix."""

    epoch: Count = 0
    step: Count = 0  # Within the epoch.
    # How many samples each source has given. With buckets, before the legs that are under way.
    given: tuple[Count, ...]
    stop: Count = 0  # How many all will have given when the round ends.
    # Every source that a mix has had. The other tuples follow this order.
    sources: tuple[Source, ...] = ()
    entries: tuple[Entry, ...] = ()  # Added to the mix's schedule during the run.
    earlier: str = ""  # The state of an earlier planner or Pack, until its leftovers have come.

    # With a fixed batch size: the window, and the lanes that it has given each source.
    window: Count = 0
    lanes: tuple[Few, ...] = ()
    # Changes of lanes within a pass that goes on: the source, its count then, and the old lanes.
    recuts: tuple[tuple[Count, Count, Few], ...] = ()

    # With buckets.
    round: Count = 0
    past: tuple[Leg, ...] = ()  # Legs that were left unfinished. Replaying them gives the rest.
    leg: Leg | None = None  # None until the round is planned.
    spreads: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = ()  # A mix's first `Packer.spreads`.

    @property
    def offset(self) -> int:
        """The number of the next sample in the run's one sequence."""
        return sum(self.given)


class Seat(NamedTuple):
    """Whose steps are wanted: a rank's, or every nth of them for a plain DataLoader's worker."""

    rank: int
    worker: int = 0
    workers: int = 1


class Portion(NamedTuple):
    """Some consecutive steps of one seat."""

    sizes: Ints  # Of each batch. 0 where the rank has run out of samples.
    ids: Ints  # Of their samples, batch after batch.
    kept: Ints  # The first id of each block that later portions may need.
    padding: int  # The row from which to look for a sample that fills an empty batch.
