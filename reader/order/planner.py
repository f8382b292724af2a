"""What the planners of fixed and of bucketed batches have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from shards.errors import OptionError

from .catalog import Catalog
from .passes import Backlog
from .position import Entry, Layout, Portion, Position, Seat, Source


@dataclass(frozen=True, eq=False, kw_only=True)
class Planner(ABC):
    """Says which samples each step holds, and how a position advances.

    Every method is a pure function of its arguments, so no rank needs to hear from another.
    """

    catalog: Catalog
    seed: int | None  # None keeps the view's order.
    schedule: tuple[Entry, ...] = (Entry(0, (1.0,)),)
    ramp: bool = False
    steps_per_epoch: int | None = None
    sources: tuple[Source, ...] = ()  # Of a mix.
    inherited: Sequence[Backlog] = ()  # What `Position.earlier` has left of the first sources.

    def origin(self) -> Position:
        """Return the position at which a new run starts."""
        given = (0,) * len(self.catalog.sources)
        return Position(given=given, stop=self.catalog.samples, sources=self.sources)

    def at_epoch(self, position: Position, layout: Layout, epoch: int) -> Position:
        """Return the start of an epoch, counting on from `position` if the epoch lies ahead."""
        if epoch <= position.epoch:
            chosen = tuple(Entry(0, entry.shares) for entry in position.entries[-1:])
            position = replace(self.origin(), entries=chosen)
        if epoch == position.epoch:
            return position
        between = epoch - position.epoch - 1
        if self.steps_per_epoch is None:
            position = self._rounds_later(position, layout, between)
        else:
            steps = self.remaining(position, layout) + between * self.steps_per_epoch
            position = self.advanced(position, layout, steps)
        return replace(position, epoch=epoch, step=0)

    def with_shares(self, position: Position, shares: tuple[float, ...]) -> Position:
        """Return the same position, with other shares for the sources from there on."""
        return replace(position, entries=(Entry(position.offset, shares),))

    @abstractmethod
    def settled(self, position: Position, layout: Layout) -> Position:
        """Return the same position, with its lanes or its leg planned for this layout."""

    @abstractmethod
    def remaining(self, position: Position, layout: Layout) -> int:
        """Count the steps that are left in the epoch."""

    @abstractmethod
    def filled(self, position: Position, layout: Layout, rank: int) -> int:
        """Count the remaining steps in which a rank has samples, and so needs no padding."""

    @abstractmethod
    def advanced(self, position: Position, layout: Layout, steps: int) -> Position:
        """Return the position after some more steps of the same epoch."""

    @abstractmethod
    def portions(self, position: Position, layout: Layout, seat: Seat) -> Iterator[Portion]:
        """Yield a seat's batches for the rest of the epoch, some steps at a time."""

    @abstractmethod
    def _rounds_later(self, position: Position, layout: Layout, rounds: int) -> Position:
        """Return the position after the present round and `rounds` more."""

    def _backlogs(self, position: Position) -> list[Backlog]:
        inherited = list(self.inherited) if position.earlier else []
        others = range(len(inherited), len(self.catalog.sources))
        return inherited + [Backlog(self.catalog, source, self.seed) for source in others]

    def _without_finished_leftovers(self, position: Position) -> Position:
        """Drop the earlier state from a position once all its leftovers have been delivered."""
        pairs = zip(position.given, self.inherited, strict=False)
        if position.earlier and all(given >= backlog.resumes for given, backlog in pairs):
            return replace(position, earlier="")
        return position

    def _padding_row(self, shares: Sequence[float]) -> int:
        """Return the first row of a source that is being drawn from."""
        return self.catalog.span(next(n for n, share in enumerate(shares) if share)).start

    def _no_step(self, layout: Layout) -> OptionError:
        return OptionError(
            f"{self.catalog.samples:,} samples leave no step for {layout.ranks} ranks"
            + (f" with full batches of {layout.batch_size}." if layout.drop_last else ".")
            + " Use more data, a smaller batch_size, or drop_last=False."
        )
