"""The rows of `metadata.csv` and `metadata.jsonl` files, matched to the images that they name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from shards.errors import SourceError
from shards.format import codecs
from shards.storage import Storage

from ....jobs.tasks import Problem
from ...base import Options
from ...files import names
from ..table import rows_of

_TABLE = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)(\.(gz|bz2|xz|zstd?))?", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.\w+)/", re.IGNORECASE)
_FILE_NAME = re.compile(r"\s*file[-_ ]?name\s*", re.IGNORECASE)


class Rows(NamedTuple):
    by_image: dict[str, bytes]  # As JSON.
    problems: list[tuple[str, Problem]]  # Each with the path that its row names.
    notes: list[str]


def is_table(name: str) -> bool:
    """Whether a file describes the images beside and below it."""
    return _TABLE.fullmatch(posixpath.basename(name)) is not None


def read(storage: Storage, tables: list[str], images: Iterable[str], options: Options) -> Rows:
    """Read the tables. A row that names no image, or one that another row names, is a problem."""
    rows = Rows({}, [], [])
    if not tables:
        return rows
    exact = {name: name for name in images}
    loosely = {names.folded(name): name for name in exact}
    below = defaultdict(list)  # A row may leave out the folder of the archive that holds its image.
    depth = len(_IN_ARCHIVE.findall(storage.url(tables[0])))
    for name in (n for n in exact if len(_IN_ARCHIVE.findall(storage.url(n))) > depth):
        folders = name.split("/")
        for at in range(len(folders) - 1):
            below[names.folded("/".join(folders[:at] + folders[at + 1 :]))].append(name)
    for table in tables:
        folder, url = posixpath.dirname(table), storage.url(table)
        for number, row in enumerate(rows_of(storage, table, options, rows.notes), 1):
            column = _column(row, url, number)
            given = row[column]
            path = names.cleaned(posixpath.join(folder, str(given or "").strip()))
            image = exact.get(path) or loosely.get(names.folded(path))
            if image is None and len(deeper := below.get(names.folded(path), [])) == 1:
                image = deeper[0]
            if image is None:
                reason = f"{column} is {given!r}, which is not among the source's images"
            elif image in rows.by_image:
                reason = f"an earlier row names {given!r} too"
            else:
                row[column] = posixpath.relpath(f"/{image}", f"/{folder}")
                rows.by_image[image] = codecs.encode("json", row)
                continue
            rows.problems.append((image or path, Problem(f"{url}, row {number}", reason)))
    return rows


def _column(row: dict[str, Any], url: str, number: int) -> str:
    column = "file_name" if "file_name" in row else next(filter(_FILE_NAME.fullmatch, row), None)
    if column is None:
        raise SourceError(
            f"{url}, row {number}: there is no file_name among {names.some(row, 8)}. Rename the "
            "column of image paths, or convert this file as a table, with --image-column."
        )
    return column
