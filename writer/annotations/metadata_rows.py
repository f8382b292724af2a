"""The rows of `metadata.csv` and `metadata.jsonl` files, matched to the files that they name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from shards.errors import SourceError
from shards.format import codecs, media, splits
from shards.format.features import text_column
from shards.storage import Storage

from ..files import names
from ..files.source_files import Files, head_of
from ..jobs.tasks import Problem
from ..options import Options
from ..tables import times
from ..tables.media_columns import is_transcript_column
from ..tables.table_files import rows_of

_TABLE = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)(\.(gz|bz2|xz|zstd?))?", re.IGNORECASE)
_HEAD_BYTES = 1 << 14
_IN_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.\w+)/", re.IGNORECASE)
FILE_NAME = re.compile(r"\s*file[-_ ]?name\s*", re.IGNORECASE)


class Row(NamedTuple):
    """What a list says of one file."""

    json: bytes | None = None
    text: str | None = None
    label: str | None = None
    split: str | None = None
    columns: dict[str, Any] | None = None


# For each line: its place, the names that its file may have, and its row or an error message.
Lines = Iterator[tuple[str, list[str], Row | str]]


class Rows(NamedTuple):
    by_file: dict[str, Row]
    problems: list[tuple[str, Problem]]  # Each with the path that its row names.
    notes: list[str]


def is_table(name: str) -> bool:
    """Whether a file describes the files beside and below it."""
    return _TABLE.fullmatch(posixpath.basename(name)) is not None


def lists_segments(files: Files, options: Options) -> bool:
    """Whether the first of these tables has times, which make it a list of segments."""
    for name in [entry.name for entry in files.non_images if is_table(entry.name)][:1]:
        is_plain = names.extension(name) in ("csv", "tsv", "jsonl")
        head = head_of(files.storage, name, _HEAD_BYTES, options.encoding).replace("\0", "")
        if options.segments and (not is_plain or times.START.search(head)):
            with suppress(SourceError):  # It is reported when the table is read.
                return _has_times(next(rows_of(files.storage, name, options), {}))
    return False


def _has_times(row: dict[str, Any]) -> bool:
    found = times.find_columns(row)
    return found is not None and found.start is not None


def read(
    storage: Storage,
    tables: list[str],
    medium: media.Medium,
    paths: Iterable[str],
    options: Options,
) -> Rows:
    """Read the tables. A row that names no file, or one that another row names, is a problem."""
    rows = Rows({}, [], [])
    if not tables:
        return rows
    exact = {name: name for name in paths}
    loosely = {names.folded(name): name for name in exact}
    below = defaultdict(list)  # A row may leave out the folder of the archive that holds its file.
    depth = len(_IN_ARCHIVE.findall(storage.url(tables[0])))
    for name in (n for n in exact if len(_IN_ARCHIVE.findall(storage.url(n))) > depth):
        folders = name.split("/")
        for at in range(len(folders) - 1):
            below[names.folded("/".join(folders[:at] + folders[at + 1 :]))].append(name)
    for table in tables:
        folder, url = posixpath.dirname(table), storage.url(table)
        for number, row in enumerate(
            rows_of(storage, table, options, rows.notes, is_transcript_column), 1
        ):
            if number == 1 and medium is not media.IMAGE and options.segments and _has_times(row):
                raise SourceError(
                    f"{url} has times. For those parts of its files, give --format table, and for "
                    "the whole files --no-segments."
                )
            column = _file_name_column(row, medium, url, number)
            given = row[column]
            path = names.cleaned(posixpath.join(folder, str(given or "").strip()))
            file = exact.get(path) or loosely.get(names.folded(path))
            if file is None and len(deeper := below.get(names.folded(path), [])) == 1:
                file = deeper[0]
            if file is None:
                reason = f"{column} is {given!r}, which is not among the source's {medium.noun}s"
            elif file in rows.by_file:
                reason = f"an earlier row names {given!r} too"
            else:
                row[column] = posixpath.relpath(f"/{file}", f"/{folder}")
                cell = None if medium is media.IMAGE else row.get(text_column(row) or "")
                text = None if cell is None else str(cell).strip()
                rows.by_file[file] = Row(codecs.encode("json", row), text, split=_split_in(row))
                continue
            rows.problems.append((file or path, Problem(f"{url}, row {number}", reason)))
    return rows


def _split_in(row: dict[str, Any]) -> str | None:
    cell = row.get("split", row.get("Split"))
    return splits.of_folder(cell.strip()) if isinstance(cell, str) else None


def _file_name_column(row: dict[str, Any], medium: media.Medium, url: str, number: int) -> str:
    column = "file_name" if "file_name" in row else next(filter(FILE_NAME.fullmatch, row), None)
    if column is None and medium is not media.IMAGE:
        naming = [
            name
            for name, cell in row.items()
            if names.medium_of(str(cell)) in (medium, media.VIDEO)
        ]
        column = naming[0] if len(naming) == 1 else None
    if column is None:
        flag = "--image-column" if medium is media.IMAGE else "--format table"
        raise SourceError(
            f"{url}, row {number}: there is no file_name among {names.some(row, 8)}. Rename the "
            f"column of {medium.noun} paths, or convert this file as a table, with {flag}."
        )
    return column
