"""The table of media: images, sounds and videos, and the names under which a sample holds them.

A file is stored under its format's extension, and the medium's name stands for a sample's main one.
Several files in order are the fields `images.0.jpg`, `images.1.png` and so on, for which the plural
stands.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from shards.format import images, sounds, videos


@dataclass(frozen=True, eq=False)
class Medium:
    """One kind of file."""

    name: str
    noun: str  # For messages.
    extensions: tuple[str, ...]  # In the order of preference for a sample's main file.
    # These give a header, which has `extension` and each of `columns`, or raise SampleError.
    read_header: Callable[[bytes], Any]
    check: Callable[[bytes], Any]  # Also makes sure that the file is whole.
    columns: dict[str, pa.DataType]

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def plural(self) -> str:
        return f"{self.name}s"

    @property
    def count_column(self) -> str:
        """The index column that has the length of a sample's list."""
        return f"{self.name}_count"

    def holds(self, field: str) -> bool:
        """Whether a field's name says that it holds such a file."""
        return of_field(field) is self

    def main_field(self, fields: Iterable[str]) -> str | None:
        """The field of a sample's main file: `jpg` before `png`, and both before `mask.png`."""
        return _main_field(self, tuple(fields))

    def list_fields(self, fields: Iterable[str]) -> tuple[str, ...]:
        """The fields of a sample's list of such files, in its order."""
        return _list_fields(self, tuple(fields))

    def columns_of(self, header: Any) -> dict[str, Any]:
        """The index columns that a file gives."""
        return {name: getattr(header, name) for name in self.columns}


_SIZE = {"width": pa.int64(), "height": pa.int64()}
IMAGE = Medium(images.MAIN, "image", (*images.EXTENSIONS,), images.read_header, images.check, _SIZE)
AUDIO = Medium(
    "audio",
    "sound",
    sounds.EXTENSIONS,
    sounds.read_header,
    sounds.read_header,
    {"duration": pa.float64(), "sample_rate": pa.int64(), "channels": pa.int64()},
)
VIDEO = Medium(
    "video",
    "video",
    videos.EXTENSIONS,
    videos.read_header,
    videos.read_header,
    {"duration": pa.float64(), "frames": pa.int64(), "fps": pa.float64(), **_SIZE},
)
MEDIA = (AUDIO, VIDEO, IMAGE)  # Where two of a sample's files give one column, the later counts.
RECORDED = (AUDIO, VIDEO)
BY_NAME = {medium.name: medium for medium in MEDIA}
BY_PLURAL = {medium.plural: medium for medium in MEDIA}
BY_EXTENSION = {extension: medium for medium in MEDIA for extension in medium.extensions}

_BY_ENDING = BY_NAME | BY_EXTENSION
_RANKS = {name: rank for rank, name in enumerate(_BY_ENDING)}
_IN_LIST = re.compile(r"([a-z]+)\.(0|[1-9][0-9]{0,5})\.[a-z0-9]+")


def of_field(field: str) -> Medium | None:
    """The medium that a field's name says it holds."""
    return _BY_ENDING.get(field.rpartition(".")[2].lower())


@lru_cache(maxsize=1024)
def aliases(fields: tuple[str, ...]) -> dict[str, str]:
    """Map each medium's name to the field that it stands for among `fields`."""
    return {medium.name: main for medium in MEDIA if (main := medium.main_field(fields))}


def lists_in(fields: Collection[str], columns: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The fields of each list that a dataset has, by its plural. A list always has its count."""
    return {
        medium.plural: listed
        for medium in MEDIA
        if medium.count_column in columns
        and medium.plural not in fields
        and (listed := medium.list_fields(fields))
    }


def column_types(fields: Collection[str]) -> dict[str, pa.DataType]:
    """The index columns that the files in these fields give."""
    types: dict[str, pa.DataType] = {}
    for medium in MEDIA:
        if medium.main_field(fields):
            types |= medium.columns
        if medium.list_fields(fields):
            types[medium.count_column] = pa.int64()
    return types


@lru_cache(maxsize=1024)
def _main_field(medium: Medium, fields: tuple[str, ...]) -> str | None:
    return min(
        filter(medium.holds, fields),
        key=lambda field: (_RANKS.get(field.lower(), len(_RANKS)), field),
        default=None,
    )


@lru_cache(maxsize=1024)
def _list_fields(medium: Medium, fields: tuple[str, ...]) -> tuple[str, ...]:
    matches = filter(None, map(_IN_LIST.fullmatch, filter(medium.holds, fields)))
    numbered = [(int(match[2]), match[0]) for match in matches if match[1] == medium.plural]
    return tuple(field for _, field in sorted(numbered))
