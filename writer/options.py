"""The options that say how to read a source."""

import codecs
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from shards.checks import choice, whole
from shards.errors import OptionError
from shards.format.splits import Answer

from .output.shard import Packing

# The options that say what a table's columns are for.
COLUMN_OPTIONS = ("image_column", "label_column", "text_column", "key_column", "field", "index")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `convert` that say how to read the source."""

    format: str | None = None
    split: str | None = None
    splits: bool = True
    default_split: str | None = None
    exclude: Sequence[str] = ()
    shuffle: bool | None = None  # By default, only what can be read in any order is shuffled.
    seed: int = 0
    images: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    key_column: str | None = None
    field: Mapping[str, str] | Sequence[str] | None = None
    index: Sequence[str] | None = None
    columnar: bool = False
    segments: bool = True  # Whether times in a table, or subtitles, cut the files they are for.
    tokenizer: Any = None
    processor: Any = None
    chat: bool = False
    chat_template: Any = None
    end_token: int | None = None
    token_type: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    totals: str | None = None
    encoding: str | None = None
    max_side: int | None = None
    quality: int | None = None
    storage_options: Mapping[str, Any] | None = None
    packing: Packing | None = None  # For a source that cuts its own blocks.

    def __post_init__(self) -> None:
        whole("seed", self.seed, 0)
        object.__setattr__(self, "exclude", _exclude_patterns(self.exclude))
        if not self.answer.splits and self.split is not None:
            raise OptionError("--split cannot go with --no-splits. Give one of the two.")
        self._check_tokenising()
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

    def _check_tokenising(self) -> None:
        if self.processor is not None:
            if self.tokenizer not in (None, self.processor):
                raise OptionError("--processor has a tokenizer of its own. Leave out --tokenizer.")
            object.__setattr__(self, "tokenizer", self.processor)
        if self.chat and self.tokenizer is None:
            raise OptionError("--chat needs a --tokenizer, whose template it applies.")
        for name in ("processor", "chat_template"):
            if getattr(self, name) is not None and not self.chat:
                raise OptionError(f"--{name.replace('_', '-')} needs --chat.")
        if self.end_token is not None:
            whole("end_token", self.end_token, 0)
        if self.token_type is not None:
            choice("token_type", self.token_type, ("uint16", "uint32", "int32", "int64"))
        flag = "tokenizer" if self.end_token is None else "end-token"
        refused = ["columnar", "field", "max_side", "quality"]
        refused += ["image_column", "images"] * (self.processor is None)
        for name in refused if self.tokenizer is not None or self.end_token is not None else ():
            if name in self.given():
                raise OptionError(f"--{name.replace('_', '-')} cannot go with --{flag}.")

    @property
    def answer(self) -> Answer:
        """What the options say about words that may name splits."""
        return Answer(splits=self.splits, default=self.default_split)

    def given(self) -> list[str]:
        """Return the names of the options that the user has set."""
        return [
            f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [], (), {})
        ]


def _exclude_patterns(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple | set) else [] if given is None else [given]
    if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
        raise OptionError(f"exclude takes a pattern or a list of them, got {given!r:.80}.")
    return tuple(sorted(map(os.fspath, listed)))
