"""The `lsun` format: an LMDB of encoded images for each category and split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shards.errors import SampleError, SourceError
from shards.format import splits

from ..annotations import classic
from ..files import archives, names
from ..files.source_files import Files
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..source import Source, Split, picture
from . import Format

_NAME = re.compile(
    r"(?:(?P<category>[^/]+)_)?(?P<split>train|val|test)_lmdb(?P<file>/data\.mdb|/lock\.mdb|\.zip)"
    r"\Z",
    re.IGNORECASE,
)


class _Database(NamedTuple):
    url: str
    path: str  # On this machine.
    category: str  # "" for the test images, which have none.
    cls: int


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a database that is named as LSUN's are, or its zip."""
    return bool(_databases(files))


def claimed(files: Files, options: Options) -> set[str]:
    """The databases, their locks and their zips."""
    return set(_match_names(files))


def _match_names(files: Files) -> dict[str, re.Match[str]]:
    """Match the files' URLs and not their names, since SRC may be the database's own folder."""
    likely = classic.matching(files, r"(data|lock)\.mdb|.*_lmdb\.zip")
    return {name: found for name in likely if (found := _NAME.search(files.storage.url(name)))}


def _databases(files: Files) -> dict[tuple[str, str], list[str]]:
    """Find the files of each split and category. A zip counts only if it is not unpacked."""
    found: dict[tuple[str, str], list[str]] = {}
    for wanted in (".zip", "/data.mdb"):
        grouped = defaultdict(list)
        for name, parts in _match_names(files).items():
            if parts["file"].lower() == wanted:
                grouped[parts["split"].lower(), parts["category"] or ""].append(name)
        found |= grouped
    return dict(sorted(found.items()))


def read(files: Files, options: Options) -> Source:
    """Make a sample for each image. Classes are numbered over the categories of all splits."""
    found = _databases(files)
    if not found:
        raise SourceError(
            f"{files.storage.url()} holds no LSUN database, such as bedroom_train_lmdb/data.mdb. "
            "Check the path and --format."
        )
    classes = sorted({category for _, category in found if category})
    numbers = {"": classic.UNLABELLED} | {name: number for number, name in enumerate(classes)}
    for (split, _), copies in found.items():
        files.account.use("LSUN databases", files.storage, copies, split)
    files.account.leave_out("of locks and packed copies", files.storage, _match_names(files), "")
    source = Source(format="lsun", splits=[])
    for split in splits.select(dict.fromkeys(split for split, _ in found), options.split):
        databases = [
            _Database(*_local_database(files, copies), category, numbers[category])
            for (its_split, category), copies in found.items()
            if its_split == split
        ]
        source.splits.append(
            Split(
                name=split,
                items=_items(databases),
                make=_make,
                count=sum(map(_count, databases)),
                metadata={"classes": classes} if classes else {},
            )
        )
    return source


def _local_database(files: Files, copies: list[str]) -> tuple[str, str]:
    """Return a database's URL and local path. LMDB maps it, so a remote or zipped one is copied."""
    if len(copies) == 1 and names.extension(zipped := copies[0]) == "zip":
        files = classic.only(files, copies).unpacked
        if not (copies := classic.matching(files, r"data\.mdb")):
            raise classic.damaged(zipped, "it holds no data.mdb")
    if len(copies) > 1:
        raise SourceError(
            f"{names.some([*map(files.storage.url, copies)])} are of one category and split. "
            "Name only one of them as the source."
        )
    files.account.use("LSUN databases", files.storage, copies)
    url = files.storage.url(copies[0])
    if os.path.isfile(url):
        return url, url
    with files.storage.open(copies[0]) as file:
        kept = archives.Scratch(files.stack).keep(file)
    return url, kept.storage.url(kept.file)


@contextmanager
def _transaction(database: _Database) -> Iterator[Any]:
    try:
        import lmdb
    except ImportError:
        raise SourceError(
            f"{database.url} is an LMDB, and reading one needs the package lmdb. "
            "Install it with: pip install 'shardstream[formats]'"
        ) from None
    try:
        with lmdb.open(database.path, subdir=False, readonly=True, lock=False) as opened:
            needed = (opened.info()["last_pgno"] + 1) * opened.stat()["psize"]
            if (size := os.path.getsize(database.path)) < needed:  # It would end in a bus error.
                raise classic.damaged(database.url, f"it has {size:,} of its {needed:,} bytes")
            with opened.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        raise classic.damaged(database.url, f"LMDB cannot read it ({error})") from None


def _count(database: _Database) -> int:
    with _transaction(database) as transaction:
        return transaction.stat()["entries"]


def _items(databases: list[_Database]) -> Iterator[Item]:
    for database in databases:
        first, size, run = 0, 0, []
        with _transaction(database) as transaction:
            count = transaction.stat()["entries"]
            for key, data in transaction.cursor():
                run.append((key, data))
                size += len(data) + 2048
                if size >= classic.RUN_BYTES or first + len(run) == count:
                    where = f"{database.url}, from record {first}"
                    yield Item(where, size, (database, first, run), len(run))
                    first, size, run = first + len(run), 0, []
        if (found := first + len(run)) != count:
            raise classic.damaged(database.url, f"it has {found:,} records, but says {count:,}")


def _make(value: tuple[_Database, int, list[tuple[bytes, bytes]]]) -> Iterator[Record | Problem]:
    database, first, run = value
    for number, (stored, data) in enumerate(run, first):
        name = stored.decode(errors="backslashreplace")
        try:
            image = picture(data)
        except SampleError as error:
            yield Problem(f"{database.url}, record {number} ({name})", str(error))
        else:
            key = f"{database.category}/{name}" if database.category else name
            yield {"__key__": key, "image": image, "cls": database.cls}, None


FORMAT = Format(
    name="lsun",
    priority=14,
    evidence="a database is named as LSUN's are",
    recognise=recognise,
    read=read,
    claimed=claimed,
)
