"""A source as a format describes it: its splits, their sections and their items."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from dataclasses import field as default
from functools import partial
from typing import Any

import pyarrow as pa

from shards.format import images
from shards.format.columnar import Layout

from .files.account import Account
from .files.unique import UniqueKeys
from .jobs.tasks import Item, Make
from .output.media_fields import Picture


@dataclass(frozen=True, kw_only=True)
class Section:
    """Some consecutive items of a split, which can be read without the others."""

    items: Callable[[], Iterable[Item]]  # It may be called on another machine.
    readers: range | None = None  # The parts of a job that read it, or None for all.
    first: int = 0  # The number of its first row, if the keys number the rows.
    # Whether `first` or the classes are only guesses, because findings are missing.
    is_provisional: bool = False
    stamp: str = ""  # A digest of anything else that its items take from other sections.


@dataclass(frozen=True)
class Sections:
    """The items of a split whose files can be divided among readers."""

    listed: Callable[[], list[Section]]

    def __iter__(self) -> Iterator[Item]:
        return (item for section in self.listed() for item in section.items())


@dataclass(frozen=True, kw_only=True)
class Split:
    """The items of one dataset, and how to make samples of them.

    `items` is read once, lazily, in the main process. `make` runs in the workers, so it must be
    picklable; it gets an item's `value` and yields (sample, columns) pairs. For input that is bad,
    it raises SourceError or SampleError, or yields a Problem and goes on: `--on-error skip` leaves
    those out. An error raised by `items` always ends the conversion.
    """

    name: str  # "" for a source without splits.
    items: Iterable[Item]
    make: Make
    count: int | None = None  # The number of samples, if it is known.
    metadata: Mapping[str, Any] = default(default_factory=dict)
    schema: pa.Schema | None = None  # Fixed column types, starting with index.SAMPLE_SCHEMA's.
    may_be_empty: bool = False
    unique: UniqueKeys | None = None  # Renames its repeated keys, if they may be renamed.
    stamp: str = ""  # A digest of what `make` uses besides the items, such as a tokenizer.
    layout: Layout | None = None  # With one, `make` yields whole blocks of a columnar dataset.
    basis: str = ""  # A description of what `make` has learnt from other sections, such as types.
    seed: int | None = None  # With one, its samples are shuffled after they are made.

    def sections(self) -> list[Section]:
        """Return the split's sections. Plain items are one section, which every part reads."""
        if isinstance(self.items, Sections):
            return self.items.listed()
        return [Section(items=partial(iter, self.items))]

    def with_each_item(self, change: Callable[[Item], Item]) -> "Split":
        """Return the same split, with `change` applied to each item."""
        if not isinstance(self.items, Sections):
            return replace(self, items=map(change, self.items))

        def changed(section: Section) -> Section:
            return replace(section, items=lambda: map(change, section.items()))

        return replace(self, items=Sections(lambda: list(map(changed, self.sections()))))


@dataclass(frozen=True, kw_only=True)
class Source:
    """A source after its format has been recognised and its files inspected."""

    format: str
    splits: list[Split]
    notes: list[str] = default(default_factory=list)  # What was found or assumed.
    stamp: str = ""  # A digest of whatever `make` reads that the items do not show.
    unreadable: str | None = None  # Something that `make` uses and `stamp` could not cover.
    why: str = ""  # Why this format was chosen.
    account: Account = default(default_factory=Account)
    is_shuffled: bool = False  # Whether the format has already applied `shuffle` and `seed`.
    is_whole: bool = True  # False if only one split was asked for.

    @property
    def chosen(self) -> list[str] | None:
        """The names of the splits, if they are not all that the source has."""
        return None if self.is_whole else [split.name for split in self.splits]


def picture(data: bytes) -> Picture:
    """Check image bytes, and wrap them for a sample's "image". SampleError if they are bad."""
    return Picture(data, images.check(data))
