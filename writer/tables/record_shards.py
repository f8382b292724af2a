"""Shards of records that an `index.json` lists, as Mosaic and litdata write them, as a table.

Only the indexes and the first records are read beforehand. An item names a shard and a range of its
records, and the worker that gets it reads them.
"""

import math
import posixpath
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shards.errors import NotFoundError, SampleError, SourceError
from shards.format import label_maps, limits, tar
from shards.storage import Entry, Storage

from ..files import compression, names, splitting
from ..files.division import Division, Span
from ..files.source_files import Files, head_of, text_of
from ..jobs.tasks import Item, Make, Problem
from ..options import COLUMN_OPTIONS, Options
from ..source import Section, Sections, Source, Split
from . import record_columns, table_splits, text
from .base import Batch, RowCount, Table
from .items import Piece, batch_to_ipc
from .record_columns import Column

OPTIONS = ("images", "columnar", "tokenizer", "chat", *COLUMN_OPTIONS)
MOST_BYTES = 1 << 32  # Of a shard, whose offsets have 32 bits.

_HEAD_BYTES = 1 << 16
_PROBES = 16
_MOST_RECORDS_IN_BYTE = 100  # A bound for damaged indexes: even the offsets compress no further.
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError),
    *(struct.error, pa.ArrowException, SampleError, SourceError, *compression.DAMAGE),
)


class Shard(NamedTuple):
    """What an index says of one file."""

    entry: Entry
    records: int
    size: int  # Its approximate size after decompression.
    columns: tuple[Column, ...]
    # Yields some records with their sizes, and a ValueError for a bad one. It can be pickled.
    read: Callable[[Storage, str, range], Iterator[tuple[int, Any]]]
    is_seekable: bool = True  # Whether some records can be read without the file's other bytes.


class _Range(NamedTuple):
    shard: Shard
    records: range
    first: int  # The number of its first record in the split.


def _indexes(files: Files) -> list[str]:
    """List the indexes, outermost first, since those give the order of the ones below them."""
    found = (e.name for e in files.non_images if posixpath.basename(e.name) == "index.json")
    return sorted(found, key=lambda name: name.count("/"))


def heads(files: Files) -> Iterator[str]:
    """Yield the start of each index, for recognising a format even in UTF-16."""
    for name in _indexes(files):
        yield head_of(files.storage, name, _HEAD_BYTES, files.options.encoding).replace("\0", "")


def claimed(files: Files, is_shard: Callable[[str], Any]) -> list[str]:
    """Return the indexes, and the files that are named as shards."""
    return [*_indexes(files), *filter(is_shard, (entry.name for entry in files.non_images))]


def read(
    format: str,
    files: Files,
    schema: type,
    shards_in: Callable[[Any, Callable[..., Entry]], Iterator[Shard]],
    is_shard: Callable[[str], Any],
) -> Source:
    """Read the indexes, which msgspec decodes as `schema`, and make a source of their shards.

    `shards_in` gets a decoded index, and a function that finds the first existing file among some
    names.
    """
    storage, shards = files.storage, dict[str, Shard]()
    listed = {entry.name: entry for entry in files.entries}
    for name in _indexes(files):
        try:
            data = text_of(storage, name, files.options.encoding).encode()
            limits.check_nesting(data)
            find = partial(_find_file, storage, listed, name)
            for shard in shards_in(msgspec.json.decode(data, type=schema), find):
                most = min(MOST_BYTES // 4, _MOST_RECORDS_IN_BYTE * shard.entry.size)
                if not (0 <= shard.records <= most and 0 <= shard.size <= MOST_BYTES):
                    raise ValueError(f"{shard.entry.name} cannot hold as much as it says")
                shards.setdefault(shard.entry.name, shard)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise SourceError(
                f"{storage.url(name)} is damaged, or is no index of the format {format}: {error}. "
                "Copy it again."
            ) from None
    if not any(shard.records for shard in shards.values()):
        raise SourceError(f"{storage.url()} has no index.json that lists a sample. Check the path.")
    files.account.use("lists of shards", storage, _indexes(files))
    groups = splitting.by_split(files, list(shards), "rows")
    beside = (name for name in filter(is_shard, listed) if names.stem(name) in shards)
    files.account.leave_out("that are compressed copies", storage, beside, "")
    remedy = "Finish writing the dataset, or merge its indexes."
    files.account.leave_out("in no index.json", storage, filter(is_shard, listed), remedy)
    return _make_source(format, files, groups, shards)


def _find_file(storage: Storage, listed: Mapping[str, Entry], index: str, *given: str) -> Entry:
    if any(name.startswith(("/", "../")) or "://" in name for name in map(names.cleaned, given)):
        raise ValueError(f"it names {given[0]!r:.200}, which lies outside its folder")
    paths = [posixpath.join(names.folder(index), names.cleaned(name)) for name in given]
    for path in filter(listed.__contains__, paths):
        return listed[path]
    for path in paths if len(listed) == 1 else ():  # SRC names the index alone.
        with suppress(NotFoundError):
            return storage.entry(path)
    raise SourceError(
        f"{storage.url(index)} lists {given[-1]!r:.200}, which is missing or left out. "
        "Copy the dataset again, or convert the folder of one of its own indexes."
    )


def _make_source(
    format: str,
    files: Files,
    groups: Mapping[str, Sequence[str]],
    shards: dict[str, Shard],
) -> Source:
    storage, notes = files.storage, list[str]()
    shards, first = _unify_column_kinds(
        storage, {n: shards[n] for group in groups.values() for n in group}
    )
    columns = list({c.name: c for shard in shards.values() for c in shard.columns}.values())
    schema = pa.schema(map(record_columns.field_of, columns))
    options = record_columns.with_usual_roles(files.options, columns, first, notes)
    entries = [shard.entry for shard in shards.values()]
    division = Division.of(replace(files, entries=entries), groups)
    division.cut(lambda name: _cut_into_spans(shards[name], division.shard_bytes, options))
    storage = division.storage
    table = Table(
        schema=schema,
        division=division,
        row_counts={span: RowCount(len(span.groups or ())) for span in division.spans},
        columns={name: [column.name for column in s.columns] for name, s in shards.items()},
        read_span=partial(_read_span, storage, shards, schema),
        notes=notes,
        typed=True,
        in_workers=True,
    )
    # Rows can name other files only if there are media. Then they are read as any table's are.
    has_media = any(names.medium_of(entry.name) for entry in files.seen)
    has_masks = any(pair.startswith(f"{label_maps.FIELD}=") for pair in options.field or ())
    masks = {label_maps.METADATA: [label_maps.FIELD]} if has_masks else {}
    splits = []
    for split in table_splits.splits_of(
        table, files if has_media else replace(files, seen=entries), options
    ):
        if split.layout is None and not has_media:
            split = _read_by_workers(split, table, storage, shards)
        splits.append(replace(split, metadata={**split.metadata, **masks}))
    return Source(format=format, splits=splits, notes=notes)


def _unify_column_kinds(
    storage: Storage, shards: dict[str, Shard]
) -> tuple[dict[str, Shard], dict[str, Any]]:
    """Give each column one kind in all shards, and return each one's first non-empty value."""
    kinds: dict[str, tuple[str, str]] = {}
    first: dict[str, Any] = {}
    for name, shard in shards.items():
        new = [column for column in shard.columns if column.name not in kinds]
        for column in shard.columns:
            kind, other = kinds.setdefault(column.name, (column.kind, name))
            if kind != column.kind:
                raise SourceError(
                    f"Column {column.name!r:.80} holds {kind} in {storage.url(other)}, but "
                    f"{column.kind} in {storage.url(name)}. Convert their folders one at a time."
                )
        first |= _first_values(storage, shard, new) if new else {}
    typed = {}
    for name, shard in shards.items():
        columns = [record_columns.refine_kind(c, first.get(c.name)) for c in shard.columns]
        typed[name] = shard._replace(columns=(*record_columns.with_token_count(columns, first),))
    return typed, first


def _first_values(storage: Storage, shard: Shard, columns: list[Column]) -> dict[str, Any]:
    """Read each column's first non-empty value. Damage is reported when samples are made."""
    found: dict[str, Any] = {}
    some = range(min(shard.records, _PROBES))
    with suppress(*_DAMAGE):
        for _, record in shard.read(storage, shard.entry.name, some):
            for column in (column for column in columns if column.name not in found):
                with suppress(*_DAMAGE):
                    value = column.decode(record)
                    if not (value is None or (isinstance(value, bytes | list) and not value)):
                        found[column.name] = value
    return found


def _cut_into_spans(shard: Shard, shard_bytes: float, options: Options) -> list[Span]:
    """Cut a shard by records. One that cannot seek stays whole unless it is very large."""
    filled = (
        options.image_column,
        options.label_column,
        options.text_column,
        *(options.field or ()),
    )
    size = shard.size + 2 * tar.RECORD * (1 + sum(map(bool, filled))) * shard.records
    count = min(math.ceil(size / shard_bytes / (1 if shard.is_seekable else 2)), shard.records) or 1
    ends = (shard.records * n // count for n in range(count + 1))
    # The records' bytes are not known, so a part of a job copies the whole file.
    return [Span(shard.entry.name, None, range(*two), size // count) for two in pairwise(ends)]


def _read_by_workers(
    split: Split, table: Table, storage: Storage, shards: Mapping[str, Shard]
) -> Split:
    """Return the split with an item for each span, so that workers read the rows themselves."""

    def sections() -> list[Section]:
        found = []
        section_spans = table.division.by_split()[split.name]
        for section, (_, spans, _) in zip(split.sections(), section_spans, strict=True):
            number, items = section.first, []
            for name, _, records, size in (span for span in spans if span.groups):
                assert records is not None
                where = f"{storage.url(name)}, samples {records.start + 1:,} to {records.stop:,}"
                items.append(Item(where, size, _Range(shards[name], records, number), len(records)))
                number += len(records)
            found.append(replace(section, items=items.copy))
        return found

    make = partial(_make, storage, table.schema, split.make)
    return replace(split, items=Sections(sections), make=make)


def _read_span(
    storage: Storage,
    shards: Mapping[str, Shard],
    schema: pa.Schema,
    span: Span,
    columns: Sequence[str],
) -> Iterator[Batch | Problem]:
    wanted = pa.schema(map(schema.field, columns))
    return _batches(storage, shards[span.name], span.groups, wanted) if span.groups else iter(())


def _make(storage: Storage, schema: pa.Schema, make: Make, item: _Range) -> Iterator[Any]:
    """Make the samples of a range. A bad record takes a number too, so mending it moves no key."""
    for batch in _batches(storage, item.shard, item.records, schema):
        if isinstance(batch, Problem):
            yield batch
            continue
        first = item.first + batch.places[0] - 1 - item.records.start
        name = item.shard.entry.name
        yield from make(Piece(batch_to_ipc(batch.rows), name, first, batch.unit, batch.places, []))


def _batches(
    storage: Storage, shard: Shard, wanted: range, schema: pa.Schema
) -> Iterator[Batch | Problem]:
    url = storage.url(shard.entry.name)
    for group in text.in_batches(_rows(storage, shard, wanted, schema)):
        if isinstance(group, Problem):
            yield group
            continue
        try:
            cells = zip(schema, zip(*(row.values for row in group), strict=True), strict=True)
            rows = pa.record_batch(
                [pa.array(values, field.type) for field, values in cells], schema
            )
        except _DAMAGE as error:
            where = f"{url}, samples {group[0].line:,} to {group[-1].line:,}"
            yield Problem(where, f"a value is not of its column's type ({error})")
        else:
            yield Batch(rows, "sample", [row.line for row in group])


def _rows(
    storage: Storage, shard: Shard, wanted: range, schema: pa.Schema
) -> Iterator[text.Record | Problem]:
    url, number = storage.url(shard.entry.name), wanted.start
    columns = list(map({column.name: column for column in shard.columns}.get, schema.names))
    try:
        for number, (size, record) in enumerate(
            shard.read(storage, shard.entry.name, wanted), wanted.start + 1
        ):
            if isinstance(record, ValueError):
                yield Problem(f"{url}, sample {number:,}", f"it is damaged ({record})")
                continue
            cells = []
            try:
                for column in columns:
                    cells.append(column and record_columns.cell_of(column, record))
            except _DAMAGE as error:
                reason = f"column {schema.names[len(cells)]!r:.80} cannot be read: {error!s:.300}"
                yield Problem(f"{url}, sample {number:,}", reason)
            else:
                yield text.Record(number, size, cells)
    except _DAMAGE as error:
        where = f"{url}, samples {min(number + 1, wanted.stop):,} to {wanted.stop:,}"
        yield Problem(where, f"the file is cut short or damaged ({error!s:.300})")
