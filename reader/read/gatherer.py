"""From a planner's ids to a batch of columns, through a list of sources of columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from shards.format.columns import Columns
from shards.format.pixel_inputs import PixelInputs

from ..dataset import recordings
from ..dataset.usage import UsageMeter
from ..order.arrays import Ints, scramble
from ..order.catalog import Catalog
from ..order.options import Pack
from ..transform.batch import Batch
from .stored_rows import StoredRows, transform_key


class Picks(NamedTuple):
    """A batch's samples. The nth is place `places[n]` of what was scanned as `scanned[n]`."""

    rows: Ints  # In the catalog.
    reads: Any  # A list of what was scanned for each sample, or an array that `owners` indexes.
    places: Ints
    release: bool  # Whether none of them will be gathered again.
    owners: Ints | None = None

    @property
    def scanned(self) -> list[Any]:
        return self.reads if self.owners is None else self.reads.take(self.owners).tolist()


class ColumnSource(Protocol):
    """Gives some entries of every sample, such as stored fields, a table's columns or tokens."""

    reads_blocks: bool  # If not, `scan` is never called.

    def scan(self, block: int, rows: Ints, turn: int, meter: UsageMeter | None) -> Any:
        """Fetch and check what some ascending rows of one block need in one pass, and hold it."""

    def gather(self, picks: Picks) -> tuple[Columns, bool]:
        """A column for each entry, and whether any holds MISSING."""


@runtime_checkable
class Narrowing(Protocol):
    """A source whose blocks can be large."""

    def narrowed(self, scanned: Any, places: Ints) -> Any:
        """A copy of some of what `scan` gave, in which these places are 0, 1, 2 and so on."""


@dataclass(frozen=True, eq=False)
class Gatherer:
    """Everything that a stream reads. With `pack`, the catalog's rows are sequences of tokens."""

    rows: StoredRows
    catalog: Catalog
    sources: Sequence[ColumnSource]
    threads: int  # How many reads at once keep the storage busy.
    pack: Pack | None = None
    pixels: PixelInputs | None = None  # What the images of packed chats become.

    def scan(self, block: int, ids: Ints, meter: UsageMeter | None = None) -> list[Any]:
        """What each source holds for some ascending ids of one block and one pass."""
        turn = ids.item(0) // self.catalog.rows
        rows = ids - turn * self.catalog.rows
        return [s.scan(block, rows, turn, meter) if s.reads_blocks else None for s in self.sources]

    @property
    def can_narrow(self) -> bool:
        return all(isinstance(each, Narrowing) for each in self.sources if each.reads_blocks)

    def narrowed(self, scanned: list[Any], places: Ints) -> list[Any]:
        """Some places of what `scan` gave, which no longer hold the rest of their block."""
        pairs = zip(self.sources, scanned, strict=True)
        return [
            s.narrowed(own, places) if isinstance(s, Narrowing) and s.reads_blocks else None
            for s, own in pairs
        ]

    def batch(
        self,
        ids: Ints,
        scanned: Iterable[Any],
        places: Ints,
        seed: int | None,
        release: bool,
        owners: Ints | None = None,
    ) -> Batch:
        """Take samples out of their blocks. `scanned` has each source's `Picks.reads`.

        With a `seed`, each sample gets one of its own.
        """
        passes = ids // self.catalog.rows  # NumPy divides several times as fast as `%`.
        rows, found, has_gaps = ids - passes * self.catalog.rows, dict[str, Any](), False
        for source, own in zip(self.sources, scanned, strict=True):
            columns, gaps = source.gather(Picks(rows, own, places, release, owners))
            found, has_gaps = found | columns, has_gaps or gaps
        keys = found["__key__"] if self.pack is None else [own[0] for own in found["__key__"]]
        seeds = [] if seed is None else self._seeds(passes, rows, seed)
        excerpts = recordings.metered(found) if self.rows.has_excerpts else []
        return Batch(found, keys, has_gaps, seeds, rows, excerpts=excerpts)

    def _seeds(self, passes: Ints, rows: Ints, seed: int) -> list[int]:
        numbers = sorted(set(passes.tolist()))
        keys = np.array([transform_key(seed, number) for number in numbers], np.uint64)
        keys = keys[np.searchsorted(numbers, passes)]
        return (scramble(rows, keys) if self.pack else self.rows.seeds(rows, keys)).tolist()
