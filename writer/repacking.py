"""Reading one of our datasets, or a view of some, as a source. Index columns are kept."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from shards.errors import OptionError, SourceError
from shards.format import blocks, computed, index, manifest, tar
from shards.format.blocks import Block, Sample
from shards.format.columnar import Layout, layout_of
from shards.format.recordings import excerpt, framing
from shards.format.rows import plain, plain_type
from shards.storage import Storage

from .files import archives
from .files.unique import UniqueKeys
from .jobs.tasks import Item, Record
from .options import Options
from .output import long_files
from .output.shard import for_writer
from .source import Source, Split
from .tables.items import ITEM_BYTES, batch_from_ipc, batch_to_ipc

_PROBES = 32  # A view does not tell its samples' sizes, so a few are read to learn them.
_ROWS_PER_PROBE = 200


class _BlockLocation(NamedTuple):
    shard: manifest.Shard
    block: Block
    foreign: bool
    having: list[int] | None  # For a computed field, which of the block's samples have it.


class _Piece(NamedTuple):
    place: Any  # Tells a worker which samples to read.
    keys: list[str]
    columns: bytes  # An Arrow stream.


def of_dataset(storage: Storage, folder: str, name: str, notes: list[str]) -> Split:
    """Make a split of the dataset in `folder`, which is empty or ends with a slash."""
    url = storage.url(folder + manifest.NAME)
    found = _prefix_paths(manifest.decode(storage.read(folder + manifest.NAME), url), folder)
    manifest.check_not_parquet(found, url)
    if manifest.ELSEWHERE in found.requires:
        raise SourceError(f"{url} is only an index of tars that lie elsewhere. Convert the tars.")
    foreign = manifest.FOREIGN in found.requires
    names = list(found.columns)
    layout = layout_of(found.columnar) if found.columnar else None
    if layout is not None:
        notes.append(f"{url} is columnar, but this copy of it has a tar member for each row.")
    schema = _plain_schema(index.read_part(storage, part, names).schema for part in found.parts)

    def items() -> Iterator[Item]:
        """Join the blocks of a shard with segments, so that they stay with their recordings."""
        for shard, group in groupby(block_items(), _shard_of_segments):
            if shard is None:
                yield from group
            else:
                yield _join_items(list(group))

    def block_items() -> Iterator[Item]:
        unique = UniqueKeys()
        for part in found.parts:
            rows = index.read_part(storage, part, names)
            table = index.read_blocks(storage, replace(found, parts=[part]))
            layers = [computed.read(storage, part, f, table["samples"]) for f in part.computed]
            start = 0
            for number, row in enumerate(table.tolist()):
                block = Block(*row)
                shard = found.shards[block.shard]
                places = [_BlockLocation(shard, block, foreign, None)]
                for layer in layers:
                    if (beside := Block(*layer.blocks[number].item())).samples:
                        having = layer.present[start : start + block.samples].nonzero()[0].tolist()
                        places.append(
                            _BlockLocation(layer.shards[beside.shard], beside, False, having)
                        )
                group = rows.slice(start, block.samples)
                start += block.samples
                keys = group["key"].to_pylist()
                if foreign:
                    keys = unique.of(keys, archives.SUFFIX.sub("", shard.path[len(folder) :]))
                piece = _Piece(places, keys, _pack_columns(group, schema))
                size = sum(place.block.raw_size for place in places)
                size += block.samples * (tar.RECORD + 3 * shard.row_bytes) if shard.row_bytes else 0
                size += (
                    shard.recordings.size * block.samples // shard.samples
                    if shard.recordings
                    else 0
                )
                yield Item(storage.url(shard.path), size, [piece], block.samples)
        notes.extend(unique.notes())

    return Split(
        name=name,
        items=items(),
        make=partial(_make, partial(_read_blocks, storage, layout)),
        count=found.samples,
        metadata=found.metadata,
        schema=schema,
        may_be_empty=not found.samples,
    )


def _shard_of_segments(item: Item) -> str | None:
    shard = item.value[0].place[0].shard
    return shard.path if shard.recordings and shard.recordings.segments else None


def _join_items(items: list[Item]) -> Item:
    pieces = [piece for item in items for piece in item.value]
    return Item(items[0].where, sum(i.size for i in items), pieces, sum(i.samples for i in items))


def read_view(dataset: Any, options: Options) -> Source:
    """Make a source of a `shards.Dataset`, in its order and with all its columns."""
    if options.index:
        raise OptionError("--index cannot add a column to a dataset of ours. Leave it out.")
    notes: list[str] = []
    split = _split_of_view(dataset, notes)
    stamp = manifest.digest(pickle.dumps(dataset))  # It holds the content ids and the rows.
    return Source(format="webdataset", splits=[split], notes=notes, stamp=stamp)


def _split_of_view(dataset: Any, notes: list[str]) -> Split:
    """Make a split of a `shards.Dataset`. Each worker reads its own rows."""
    rows = dataset.index()
    schema = _plain_schema([rows.schema])
    size = _mean_tar_bytes(dataset) if len(rows) else 1
    step = max(ITEM_BYTES // size, 1)
    starts: Sequence[int] = range(0, len(rows), step)
    if dataset._view.shows_segments and "recording" in rows.column_names:
        order, starts = _group_by_recording(rows["recording"])
        if (np.diff(order) < 0).any():
            dataset, rows = dataset.take(order), rows.take(order)
            notes.append("The segments of each recording are stored together, in their order.")

    def items() -> Iterator[Item]:
        unique = UniqueKeys()
        for start, stop in pairwise([*starts, len(rows)]):
            item_rows = rows[start:stop]
            keys = unique.of(item_rows["key"].to_pylist())
            piece = _Piece(
                range(start, start + len(item_rows)), keys, _pack_columns(item_rows, schema)
            )
            where = f"Rows {start:,} to {start + len(item_rows) - 1:,} of {dataset!r}"
            yield Item(where, size * len(item_rows), [piece], len(item_rows))
        notes.extend(unique.notes())

    return Split(
        name="",
        items=items(),
        make=partial(_make, partial(_read_rows, dataset)),
        count=len(rows),
        metadata=dataset.metadata,
        schema=schema,
    )


def _group_by_recording(recordings: pa.ChunkedArray) -> tuple[np.ndarray, list[int]]:
    """Return an order that groups the rows by recording, and where each group starts.

    A row without a recording is a group by itself.
    """
    firsts = pc.index_in(recordings, recordings, skip_nulls=True).fill_null(-1).to_numpy()
    firsts = np.where(firsts < 0, np.arange(len(firsts)), firsts)
    order = firsts.argsort(kind="stable")
    return order, np.flatnonzero(np.diff(firsts[order], prepend=-1)).tolist()


def _read_rows(dataset: Any, rows: range) -> Iterator[Sample]:
    """Read some rows. Segments of one recording share its object, so that it is parsed once."""
    known: dict[object, excerpt.Recording] = {}
    for sample in map(dataset._rows.sample, rows):
        for part in excerpt.among(sample.values()):
            part.recording = known.setdefault(part.recording.identity, part.recording)
        yield sample


def _prefix_paths(found: manifest.Manifest, folder: str) -> manifest.Manifest:
    """Return the manifest with `folder` put before each of its paths."""

    def below(file: Any) -> Any:
        if patches := getattr(file, "patches", None):
            file = replace(file, patches=tuple(map(below, patches)))
        return file and replace(file, path=folder + file.path)

    def field_below(field: manifest.Computed) -> manifest.Computed:
        shards = list(map(below, field.shards))
        return manifest.Computed(shards, below(field.blocks), below(field.present))

    parts = [
        replace(
            part,
            blocks=below(part.blocks),
            index=list(map(below, part.index)),
            computed={name: field_below(field) for name, field in part.computed.items()},
        )
        for part in found.parts
    ]
    return replace(found, parts=parts, shards=list(map(below, found.shards)))


def _plain_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    plain_schemas = [
        pa.schema((field.name, plain_type(field.type)) for field in schema) for schema in schemas
    ]
    return index.unify([index.SAMPLE_SCHEMA, *plain_schemas])


def _pack_columns(rows: pa.Table, schema: pa.Schema) -> bytes:
    arrays = {
        field.name: plain(rows[field.name].combine_chunks()).cast(field.type, safe=False)
        for field in schema
        if field.name != "key" and field.name in rows.column_names
    }
    return batch_to_ipc(pa.record_batch(arrays))


def _mean_tar_bytes(dataset: Any) -> int:
    probes = min(len(dataset) // _ROWS_PER_PROBE + 1, _PROBES)
    total = 0
    for probe in range(probes):
        sample = dataset._rows.sample((2 * probe + 1) * len(dataset) // (2 * probes))
        del sample["__key__"]
        total += sum(map(long_files.tar_size, sample.values()))
    return total // probes


def _read_blocks(
    storage: Storage, layout: Layout | None, places: list[_BlockLocation]
) -> list[Sample]:
    """Read the samples of a block, with their computed fields."""
    samples: list[Sample] = []
    for shard, block, foreign, having in places:
        _, raw = blocks.read(storage, shard, block, foreign)
        with blocks.naming(storage, shard, block, foreign):
            if layout is not None and having is None:
                found = layout.samples(layout.decode(raw, block.samples))
            else:
                found = blocks.samples(raw, block.samples, foreign=foreign)
        if shard.recordings:
            found = list(map(framing.plain_shelf(storage, shard).resolved, found))
        if having is None:
            samples = found
        else:
            for row, values in zip(having, found, strict=True):
                samples[row] |= values
    return samples


def _make(read: Callable[[Any], Iterable[Sample]], pieces: list[_Piece]) -> Iterator[Record]:
    for piece in pieces:
        batch = batch_from_ipc(piece.columns)
        values = {name: for_writer(batch[name]) for name in batch.schema.names}
        for at, sample in enumerate(read(piece.place)):
            sample["__key__"] = piece.keys[at]
            yield sample, {name: column[at] for name, column in values.items()}
