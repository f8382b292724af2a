"""`shards index` for Parquet: the block table, checksums and index columns, without the data."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shards.checks import choice, whole
from shards.errors import OptionError, SourceError
from shards.format import blocks, index, media, rows
from shards.format.parquet import SUFFIXES, fetching, finding
from shards.format.parquet.fetching import Range
from shards.format.parquet.fields import SampleMaker, with_numbered_files
from shards.format.parquet.files import ParquetFiles
from shards.format.parquet.survey import survey
from shards.storage import Location, is_on_hub, listing, open_storage

from .files import archives
from .jobs import engines
from .output import media_fields
from .output.publish import Publication
from .output.shard import Written
from .tables import indexing
from .tables.base import format_names


class Indexing(NamedTuple):
    """What was indexed."""

    dataset: str
    samples: int
    files: int
    notes: list[str]
    data: None = None  # The index records where the files are, so `Dataset` needs no `data`.


def holds_parquet(src: Location, options: Mapping[str, Any] | None) -> bool:
    """Whether a source is Parquet. Parquet files that lie beside tars are only their metadata."""
    names = [listing.Place.of(src).path]
    if not names[0].lower().endswith((*SUFFIXES, ".tar")):
        names = [entry.name for entry in listing.gather(src, options).entries]
    is_parquet = any(name.lower().endswith(SUFFIXES) for name in names)
    return is_parquet and not any(map(archives.is_tar, names))


def index_parquet(
    src: Location,
    dst: Location | None,
    *,
    config: str | None = None,
    split: str | None = None,
    field: Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
    mode: str = "create",
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Indexing:
    """Read each file once, and publish an index in `dst` that has a copy of `columns`."""
    choice("mode", mode, ("create", "overwrite"))
    workers = engines.cores() if workers is None else whole("workers", workers)
    storage, entries = finding.find(src, storage_options, config, split)
    # The Hub's options, such as its token, mean nothing to the place of the index.
    options = None if is_on_hub(storage.url()) else storage_options
    destination = None if dst is None else open_storage(dst, options)
    if (
        destination is None
        or destination.url() == storage.url()
        or destination.url().lower().endswith(SUFFIXES)
    ):
        raise OptionError(
            "An index of Parquet needs a folder of its own, or other programs would take its files "
            "for data: shards index 'PATTERN' DST, with the pattern in quotes."
        )
    files, notes = survey(storage, entries, field), list[str]()
    found = files.manifest
    if not found.samples:
        raise SourceError(f"The Parquet files in {storage.url()} have no rows. Check the path.")
    for shard in found.shards:
        if "\\" in shard.path or shard.path != shard.path.encode(errors="replace").decode():
            raise SourceError(f"A manifest cannot name {storage.url(shard.path)!r}. Rename it.")
    copied = _columns_to_copy(files, columns, notes)
    publication = Publication(destination, mode, columnar=found.columnar)
    publication.requires = found.requires
    description = found.metadata[rows.METADATA] | {
        "index": {n: e.column for n, e in copied.items()}
    }
    publication.describe(found.metadata | {rows.METADATA: description})
    extents = files.extents.copy()
    with ExitStack() as stack:
        stack.callback(publication.abandon)
        read = partial(_index_file, files, files.edges(whole_groups=True), copied)
        results = engines.in_order(read, range(len(found.shards)), workers)
        for written, checksums in stack.enter_context(closing(results)):
            first = written.blocks["offset"][0]
            extents["checksum"][first : first + len(checksums)] = checksums
            publication.add(written)
        stored = publication.write_index("extents", index.block_table(extents), 0)
        prepared = publication.prepare()
        in_blocks = {name: kind for name, kind in found.columns.items() if name not in copied}
        parquet = replace(files.stored, extents=stored)
        publication.publish(
            replace(prepared, parquet=parquet, columns=prepared.columns | in_blocks)
        )
    return Indexing(destination.url(), found.samples, len(found.shards), notes)


def _columns_to_copy(
    files: ParquetFiles, asked: Sequence[str], notes: list[str]
) -> dict[str, indexing.Indexed]:
    """Choose the index's columns: those that were asked for, and the lengths of texts."""
    schema = files.layout.schema
    for name in set(asked).difference(schema.names):
        raise OptionError(
            f"--index: the table has no column {name!r}, only {format_names(schema.names)}."
        )
    unasked = {field.name for field in schema} - set(asked)
    chosen = indexing.choose(schema, asked, {*files.manifest.fields, *unasked}, [])
    kept = {n: entry for n, entry in chosen.items() if entry.length or entry.column in asked}
    notes += [
        f"The index has {entry.column!r} as {name!r}, since that name is taken."
        for name, entry in kept.items()
        if not entry.length and name != entry.column
    ]
    return kept


def _index_file(
    files: ParquetFiles, edges: np.ndarray, copied: Mapping[str, indexing.Indexed], number: int
) -> tuple[Written, np.ndarray]:
    """Read one file, and return its index rows and the checksum of each of its extents."""
    low, high = files.blocks["shard"].searchsorted([number, number + 1])
    first = files.blocks["offset"][low]
    stop = files.blocks["offset"][high] if high < len(files.blocks) else len(files.extents)
    checksums, unread = np.zeros(stop - first, np.uint64), np.ones(stop - first, bool)

    def fetch(request: Range) -> bytes:
        pieces = fetching.pieces(files.extents, request, data := files.fetch(request))
        checksums[request.extents - first] = list(map(blocks.checksum, pieces))
        unread[request.extents - first] = False
        return data

    stored, layout = files.stored.fields, files.layout.stored
    maker = SampleMaker.of(
        files.layout, stored, [f for f in stored if media.of_field(f) or f in media.BY_PLURAL]
    )
    whole_columns = [*(entry.column for entry in copied.values()), *filter(None, [layout.label])]
    projection, tables = {**maker.projection, **dict.fromkeys(whole_columns)}, []
    file_edges = edges[slice(*edges.searchsorted([low, high + 1]))].tolist()
    for run in map(slice, file_edges, file_edges[1:]):
        for table in files.tables(run, projection, fetch):
            found = {"key": table[layout.key]}
            found |= {"cls": table[layout.label]} if layout.label else {}
            for name, entry in copied.items():
                values = indexing.values(table[entry.column].combine_chunks(), entry)
                found[name] = pa.array(values, entry.type)
            with files.naming(run):
                tables.append(pa.table(_media_columns(maker, table) | found))
    for request in fetching.ranges(number, files.extents, np.flatnonzero(unread) + first):
        fetch(request)
    shard = files.manifest.shards[number]
    fields = dict.fromkeys(files.manifest.fields, shard.samples)
    return Written(shard, files.blocks[low:high], index.stack(tables), fields), checksums


def _media_columns(maker: SampleMaker, table: pa.Table) -> dict[str, pa.Array]:
    """Measure the sizes and durations of some rows' files, unless the table has such columns."""
    kinds, found = dict[str, pa.DataType](), []
    for medium in media.MEDIA:
        if medium.plural in maker.wanted:
            kinds[medium.count_column] = pa.int64()
        if medium.plural in maker.wanted or medium.main_field(maker.wanted):
            kinds |= medium.columns
    for sample in maker.samples(table) if kinds else ():
        row = {m.count_column: len(sample[m.plural]) for m in media.MEDIA if m.plural in sample}
        sample = with_numbered_files(sample)
        for fields in media_fields.indexed_fields(tuple(sample)).values():
            row |= media_fields.columns_of({field: sample[field] for field in fields}, {})
        found.append(row)
    return {
        name: pa.array([row.get(name) for row in found], kind)
        for name, kind in kinds.items()
        if name not in maker.layout.schema.names
    }
