"""The names of the files that we write, and telling them from anybody else's."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from shards.checks import whole
from shards.errors import NotFoundError
from shards.format import index, manifest, tar, versions
from shards.storage import Entry, Location, Storage, open_storage

JOB = ".job-"  # Starts the name of every note that an unfinished writer keeps.
FAILED = "-failed"  # Ends the name of the note by which a job says that it is no longer running.

_NUMBERED = re.compile(
    r"(?:shard|field|index|blocks)-(\d{6,18})(?:_\d+)?(?:-\d+)?\.(?:tar|tar\.zst|parquet)"
)
_SCRATCH = re.compile(r"\.job-[0-9a-f]{16}(-[0-9a-z-]+)?|\.[0-9a-f]{32}\.tmp")


def jobs_among(names: Iterable[str]) -> set[str]:
    """The unfinished jobs that have files with these names."""
    return {name for name in names if re.fullmatch(r"\.job-[0-9a-f]{16}", name)}


def attempts(plain: bool) -> Iterator[int]:
    """Numbers to add to a file's name until one is free. The first, 0, adds nothing.

    Unless `plain`, they are numbers that no rival has: for where a clash would do harm.
    """
    return count() if plain else iter(lambda: secrets.randbelow(10**15) + 1, None)


def number_of(name: str) -> int:
    """The number in the name of a shard or an index file; -1 for any other name."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else -1


def named_by(found: manifest.Manifest | None) -> set[str]:
    """The files of a dataset."""
    if found is None:
        return set()
    files = [file.path for file in manifest.index_files(found)]
    return {*files, *(shard.path for shard in manifest.all_shards(found))}


def among(
    storage: Storage, entries: Iterable[Entry], needed: set[str], first: int = 0
) -> list[Entry]:
    """Our files that are not `needed`: notes, drafts, and those numbered from `first`."""
    return [
        entry
        for entry in sorted(entries)
        if _SCRATCH.fullmatch(entry.name)
        or (entry.name not in needed and number_of(entry.name) >= first and _ours(storage, entry))
    ]


def clean(
    location: Location,
    *,
    remove: bool,
    keep: int = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Entry]:
    """The files that we wrote and none of the latest `keep` versions needs."""
    keep = whole("keep", keep)
    storage = open_storage(location, storage_options)
    entries = list(storage.list(recursive=False))  # First: a manifest may land meanwhile.
    names = [entry.name for entry in entries]
    # Without a manifest or a job, the shards may be all that is left of a dataset.
    unpublished = any(name.startswith(JOB) for name in names) and not manifest.current(storage)
    spared = {} if unpublished else versions.kept(storage, keep)
    others = {
        versions.name_of(version)
        for version in versions.among(names)
        if version not in spared and version < max(spared, default=0)
    }
    # Their manifests go first, so that no version opens without its files.
    found = [entry for entry in sorted(entries) if entry.name in others]
    found += among(storage, entries, set().union(*map(named_by, spared.values())))
    for entry in found if remove else ():
        storage.delete(entry.name)
    return found


def _ours(storage: Storage, entry: Entry) -> bool:
    """Other programs name their tars as we do, so look inside."""
    try:
        with storage.open(entry.name) as file:
            if entry.name.endswith(".parquet"):
                return index.MARK.items() <= (pq.read_schema(file).metadata or {}).items()
            packed = entry.name.endswith(".zst")
            start = zstandard.ZstdDecompressor().stream_reader(file) if packed else file
            return tar.is_ours(start.read(tar.RECORD))
    except (NotFoundError, pa.ArrowException, zstandard.ZstdError):
        return False
