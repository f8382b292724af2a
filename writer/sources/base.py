"""What a source format is given, and what it gives back."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from dataclasses import field as default
from typing import Any

import pyarrow as pa

from shards.checks import whole
from shards.errors import OptionError
from shards.format import images
from shards.format.columnar import Layout

from ..jobs.tasks import Item, Make
from ..media_fields import Picture
from ..shard import Packing
from .files.account import Account
from .unique import UniqueKeys

# The options that say what a table's columns are for.
COLUMN_OPTIONS = ("image_column", "label_column", "text_column", "key_column", "field", "index")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `convert` that say how to read the source."""

    format: str | None = None
    split: str | None = None
    shuffle: bool = True
    seed: int = 0
    images: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    key_column: str | None = None
    field: Mapping[str, str] | Sequence[str] | None = None
    index: Sequence[str] | None = None
    columnar: bool = False
    tokenizer: Any = None
    chat: bool = False
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str | None = None
    max_side: int | None = None
    quality: int | None = None
    storage_options: Mapping[str, Any] | None = None
    packing: Packing | None = None  # For a source that cuts its own blocks.

    def __post_init__(self) -> None:
        whole("seed", self.seed, 0)
        if self.chat and self.tokenizer is None:
            raise OptionError("--chat needs a --tokenizer, whose template it applies.")
        for name in ("columnar", "image_column", "images", "field", "max_side", "quality"):
            if self.tokenizer is not None and name in self.given():
                raise OptionError(f"--{name.replace('_', '-')} cannot go with --tokenizer.")
        if self.header is not None:
            whole("header", self.header, 0)
        if self.max_side is not None:
            whole("max_side", self.max_side)
        if self.quality is not None and whole("quality", self.quality) > 100:
            raise OptionError(f"quality must be from 1 to 100, got {self.quality}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise OptionError(
                "--encoding must name an encoding, such as cp1252 or utf-16; "
                f"got {self.encoding!r}."
            ) from None

    def given(self) -> list[str]:
        """The names of the options that the user has set."""
        return [
            f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [], (), {})
        ]


@dataclass(frozen=True, kw_only=True)
class Split:
    """The makings of one dataset.

    `items` is read once, lazily, in the main process. `make` runs in the workers, so it must be
    picklable; it gets an item's `value` and yields (sample, columns) pairs. For input that is bad,
    it raises SourceError or SampleError, or yields a Problem and goes on: `--on-error skip` leaves
    those out. An error raised by `items` always ends the conversion.
    """

    name: str  # "" for a source without splits.
    items: Iterable[Item]
    make: Make
    count: int | None = None  # Of samples, if it is known.
    metadata: Mapping[str, Any] = default(default_factory=dict)
    schema: pa.Schema | None = None  # Fixed column types, starting with index.SAMPLE_SCHEMA's.
    may_be_empty: bool = False
    unique: UniqueKeys | None = None  # What renames its repeated keys, if they may be renamed.
    names_files: bool = False  # Whether the account is complete only once `items` has been read.
    stamp: str = ""  # Changes when what makes its samples does, such as a tokenizer.
    layout: Layout | None = None  # With one, `make` yields whole blocks of a columnar dataset.


@dataclass(frozen=True, kw_only=True)
class Source:
    """A source as it was understood."""

    format: str
    splits: list[Split]
    notes: list[str] = default(default_factory=list)  # What was found or assumed.
    stamp: str = ""  # Changes when anything does that `make` reads and items do not show.
    unreadable: str | None = None  # Something that `make` uses and `stamp` could not cover.
    why: str = ""  # This format was chosen.
    account: Account = default(default_factory=Account)
    is_whole: bool = True  # Or else only one split was asked for.


def picture(data: bytes) -> Picture:
    """Checked image bytes, to put under "image" in a sample. SampleError if they are unreadable."""
    return Picture(data, images.check(data))
