"""The `lrc` format: list record caches, in which Split, Embed and Merge keeps pickled tables."""

from collections.abc import Iterator
from typing import IO, Any

from shards.errors import SourceError
from shards.format import bands, splits
from shards.storage import Storage

from ..annotations import companions, grids, structure
from ..files import names, pickles, splitting
from ..files.gallery import Gallery
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from . import Format

_NUMBER_BYTES = 8


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a cache. Song lyrics have the same extension, but start with text."""
    return any(files.storage.read(name, 0, 1) == b"\0" for name in _caches(files))


def claimed(files: Files, options: Options) -> set[str]:
    """The caches and the images."""
    return {*_caches(files), *companions.with_descriptions(files)}


def _caches(files: Files) -> list[str]:
    return names.ending_in(files.non_images, "lrc")


def read(files: Files, options: Options) -> Source:
    """Make a sample for each record. A first pass checks the files and finds their images."""
    caches = _caches(files) or [entry.name for entry in files.entries if len(files.entries) == 1]
    if not caches:
        raise SourceError(f"{files.storage.url()} holds no .lrc file. Check the path.")
    grouped = splitting.by_split(files, caches, "annotations")
    chosen = splits.select(grouped, options.split)
    parts = {
        split: [_part(files.storage, name) for name in listed if split in chosen]
        for split, listed in grouped.items()
    }
    return structure.source("lrc", files, Gallery(files), parts, _parse)


def _part(storage: Storage, name: str) -> structure.Part:
    paths, faults = [], {}
    for where, data in payloads(storage, name):
        try:
            record = pickles.loads(data)
            if not (isinstance(record, dict) and isinstance(record.get("image_path"), str)):
                raise SourceError("it is no dict with an image_path")
            paths.append(record["image_path"])
        except SourceError as error:
            faults[where] = str(error)
    records = (
        Problem(where, faults[where]) if where in faults else structure.RawRecord(where, len(d), d)
        for where, d in payloads(storage, name)
    )
    return structure.Part(name, paths, records, unreadable=len(faults))


def payloads(storage: Storage, name: str) -> Iterator[tuple[str, bytes]]:
    """Yield each record's location and bytes. A segment's index must agree with its records."""
    url, length = storage.url(name), storage.size(name)
    count = 0
    with storage.open(name) as file:
        while (start := file.tell()) < length or not start:
            offset = int.from_bytes(
                _read_exactly(file, _NUMBER_BYTES, length, f"{url}, record {count}")
            )
            if not offset:
                raise SourceError(
                    f"{url}: the segment from record {count} has no index, so its writer was not "
                    "closed and records may be missing. Write the file again."
                )
            found = []
            while file.tell() < start + offset:
                where = f"{url}, record {count}"
                data = _read_sized(file, min(length, start + offset), where)
                found.append([file.tell() - len(data) - start, len(data)])
                count += 1
                yield where, data
            _check_index(file, length, found, f"{url}, the index after {count:,} records")


def _check_index(file: IO[bytes], length: int, found: list[list[int]], where: str) -> None:
    data = _read_sized(file, length, where)
    try:
        if pickles.loads_as_json(data) != found:
            raise SourceError("it does not list the records where they lie")
    except SourceError as error:
        raise SourceError(f"{where}: {error}. Copy or write the file again.") from None


def _read_sized(file: IO[bytes], end: int, where: str) -> bytes:
    return _read_exactly(
        file, int.from_bytes(_read_exactly(file, _NUMBER_BYTES, end, where)), end, where
    )


def _read_exactly(file: IO[bytes], size: int, end: int, where: str) -> bytes:
    if size > (left := end - file.tell()):
        raise SourceError(
            f"{where}: it needs {size:,} bytes where {left:,} are left, so the file is cut short "
            "or damaged. Copy it again."
        )
    return file.read(size)


def _parse(data: bytes) -> grids.Table:
    record = pickles.loads_as_json(data)
    layout, cells, head = (record.get(name) for name in ("layout", "cells", "head_rows"))
    if layout is None:
        return grids.unlabelled()
    if (
        not (isinstance(layout, list) and all(map(_are_whole, layout)))
        or len({*map(len, layout)}) > 1
    ):
        raise SourceError("its layout is not a grid of whole numbers")
    numbers = {number for row in layout for number in row}
    if not isinstance(cells, list) or numbers != set(range(len(cells))):
        raise SourceError("its layout does not hold the number of each of its cells, and no other")
    if not _are_whole(head):
        raise SourceError(f"its head_rows must be a list of row numbers, got {head!r:.80}")
    return grids.table(bands.cell_spans(layout), cells, head)


def _are_whole(values: Any) -> bool:
    return isinstance(values, list) and all(type(v) in (int, float) and v % 1 == 0 for v in values)


FORMAT = Format(
    name="lrc",
    priority=32,
    evidence="a file is a list record cache",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
