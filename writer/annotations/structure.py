"""What the table-structure formats share: records that each describe the table in one image."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shards.errors import NotFoundError, SampleError, SourceError
from shards.format import bands, images, index, splits
from shards.storage import Entry, Storage

from ..files import names
from ..files.gallery import Gallery
from ..files.source_files import Files
from ..jobs.tasks import Item, Problem, Record
from ..source import Source, Split, picture
from . import grids

SCHEMA = pa.schema(
    [
        *index.SAMPLE_SCHEMA,
        *((name, pa.int64()) for name in ("rows", "cols", "cells")),
        (bands.COLUMN, pa.bool_()),
    ]
)

_ITEM_BYTES = 1 << 20
_FIELDS_BYTES = 2048


class RawRecord(NamedTuple):
    """A record, for a worker to parse."""

    where: str
    size: int
    value: Any


class Part(NamedTuple):
    """The records of one split in one file or folder."""

    name: str
    paths: list[str]  # The path of each record's image.
    records: Iterable[RawRecord | Problem]  # Read lazily. A Problem has no place in `paths`.
    stems: bool = False  # Whether an image may have another extension than its path.
    unreadable: int = 0  # How many of the records are Problems.


Parse = Callable[[Any], grids.Table]
_Located = tuple[RawRecord, str, str] | Problem  # A record, its key and its image.


def source(
    format: str, files: Files, gallery: Gallery, parts: Mapping[str, list[Part]], parse: Parse
) -> Source:
    """Make a source with a sample for each record of the wanted splits."""
    result, bad_records = Source(format=format, splits=[]), 0
    for split in splits.select(sorted(parts), files.options.split):
        entries = [e for part in parts[split] for e in _find_images(gallery, part, split, files)]
        found = list(dict.fromkeys(entry.name for entry in entries if entry))
        bad_records += len(entries) - len(found) + sum(part.unreadable for part in parts[split])
        folder = posixpath.commonpath([posixpath.dirname(name) for name in found] or [""])
        relative = [name[len(folder) :].lstrip("/") for name in found]
        keys = dict(zip(found, names.keys_of(relative), strict=True))
        result.notes.append(
            f"Read {names.some([part.name or '.' for part in parts[split]])}, "
            f"with images in {gallery.storage.url(folder)}."
        )
        result.splits.append(
            Split(
                name=split,
                items=_items(_pair_with_images(parts[split], entries, keys, gallery.storage)),
                make=partial(_make, gallery.storage, parse),
                count=len(entries),
                schema=SCHEMA,
            )
        )
        files.account.use("images", gallery.storage, found)
    gallery.leave_out_others(
        "that no record describes",
        gallery.sizes,
        all_splits=len(result.splits) == len(parts),
        bad_records=bad_records,
    )
    return result


def _find_images(gallery: Gallery, part: Part, split: str, files: Files) -> list[Entry | None]:
    entries = gallery.find(part.paths, part.name, split, stems=part.stems) if part.paths else []
    if entries and not any(entries):
        raise SourceError(
            f"None of the images of {files.storage.url(part.name)}, such as {part.paths[0]}, is in "
            f"{gallery.storage.url()}. Give their folder with --images, or pick another --split."
        )
    return entries


def _pair_with_images(
    parts: list[Part], entries: list[Entry | None], keys: dict[str, str], storage: Storage
) -> Iterator[_Located]:
    pictures = zip((path for part in parts for path in part.paths), entries, strict=True)
    for record in (record for part in parts for record in part.records):
        if isinstance(record, Problem):
            yield record
            continue
        path, entry = next(pictures, ("its image", None))  # The file may have grown meanwhile.
        if entry is None:
            yield Problem(record.where, f"{path} was not found in {storage.url()}")
        elif (key := keys.pop(entry.name, None)) is None:
            yield Problem(record.where, f"an earlier record has the same image, {entry.name}")
        else:
            yield record._replace(size=record.size + entry.size + _FIELDS_BYTES), key, entry.name


def _items(located: Iterable[_Located]) -> Iterator[Item]:
    group: list[_Located] = []
    where, size = "", 0
    for each in located:
        record = each if isinstance(each, Problem) else each[0]
        where = where or record.where
        size += _FIELDS_BYTES if isinstance(record, Problem) else record.size
        group.append(each)
        if size >= _ITEM_BYTES:
            yield Item(where, size, group, len(group))
            group, where, size = [], "", 0
    if group:
        yield Item(where, size, group, len(group))


def _make(storage: Storage, parse: Parse, group: list[_Located]) -> Iterator[Record | Problem]:
    for each in group:
        if isinstance(each, Problem):
            yield each
            continue
        record, key, name = each
        try:
            table = parse(record.value)
            text = msgspec.json.encode(table)
            image = picture(storage.read(name))
        except SampleError as error:
            yield Problem(record.where, f"{storage.url(name)} is {error}")
        except (SourceError, NotFoundError, msgspec.DecodeError, ValueError) as error:
            yield Problem(record.where, str(error))
        except RecursionError:
            yield Problem(record.where, "it is nested too deeply")
        else:
            sample = {"__key__": key, "image": image, "json": text}
            yield sample, _columns(table, image.header)


def _columns(table: grids.Table, header: images.Header) -> dict[str, Any]:
    if not (layout := table["layout"]):
        return {bands.COLUMN: False}
    rows, cols = len(layout), len(layout[0])
    banded = bands.of_table(table, header.width, header.height) is not None
    return {"rows": rows, "cols": cols, "cells": rows * cols, bands.COLUMN: banded}
