"""The lines of a text file, and records gathered into batches."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from shards.errors import OptionError, SourceError
from shards.storage import Storage

from ....jobs.tasks import Problem
from ...base import Options
from ...files import compression, names
from .base import BATCH_BYTES, BATCH_ROWS


class Record(NamedTuple):
    line: int  # Where it starts.
    size: int
    values: Any


def lines(storage: Storage, name: str, options: Options, most: int = -1) -> Iterator[str]:
    """Every line with its own ending, or else pieces of `most` characters."""
    count = 0
    with storage.open(name) as file:
        data: Any = (
            file if name == names.uncompressed(name) else compression.decompressed_strictly(file)
        )
        try:
            text = io.TextIOWrapper(data, options.encoding or "utf-8-sig", newline="")
        except LookupError:
            raise OptionError(
                f"--encoding {options.encoding!r} is unknown. Give one such as cp1252 or utf-16."
            ) from None
        try:
            for line in text if most < 0 else iter(partial(text.read, most), ""):
                count += 1 if most < 0 else line.count("\n")
                yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # Text is decoded ahead of the lines.
                count += error.object[: error.start].count(b"\n")
            raise SourceError(
                f"{storage.url(name)}, line {count + 1}: this is not {options.encoding or 'UTF-8'} "
                "text. Name its encoding with --encoding, such as cp1252 or utf-16."
            ) from None
        except compression.DAMAGE as error:
            raise SourceError(
                f"{storage.url(name)}, line {count + 1}: the compressed data is cut or damaged "
                f"({error}). Copy the file again."
            ) from None


def grouped(records: Iterable[Record | Problem]) -> Iterator[list[Record] | Problem]:
    """Gather the records between problems into batches of bounded size."""
    group: list[Record] = []
    size = 0
    for record in records:
        bad = isinstance(record, Problem)
        if group and (bad or len(group) == BATCH_ROWS or size >= BATCH_BYTES):
            yield group
            group, size = [], 0
        if isinstance(record, Problem):
            yield record
        else:
            group.append(record)
            size += record.size
    if group:
        yield group
