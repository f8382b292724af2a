"""Samples that are stored temporarily, until their order, numbers or classes are known.

A task's samples become a *run*: hidden files of Arrow tables, its *pieces*. A row has a sample's
index columns and its fields, or a columnar dataset's values. Publishing removes the runs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import ConflictError, NotFoundError, StorageError
from shards.format import blocks, index, manifest
from shards.format.columnar import NUMBER_DIGITS, Layout
from shards.format.labels import Renumbering
from shards.storage import Storage

from ..jobs import receipts, tasks
from ..jobs.tasks import Item, Job, Problem, Record, Task
from ..output.columnar_shard import RowBlock
from ..output.encoding import Encoded
from ..output.shard import IndexRows, for_writer
from . import staged_recordings
from .staged_recordings import SHARD

RANK = "__rank__"  # A row's place in a random order.
_FIELDS, _SIZE, _INDEXED = "__fields__", "__size__", "__indexed__"
_ROWS_AT_ONCE = 4096
_IPC = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)

# Cuts some tables into pieces, each with its bucket. The first argument identifies the tables.
Arrange = Callable[[tuple[int | None, ...], Sequence[pa.Table]], Iterable[tuple[int, pa.Table]]]


class Correction(NamedTuple):
    """What must change in rows that were staged before the whole source was known."""

    first: int = 0  # The number of the section's first row, if its rows were numbered from 0.
    classes: tuple[int, ...] = ()  # The final number of each provisional class.


class Piece(NamedTuple):
    """One table in a run."""

    file: str
    offset: int
    stored_bytes: int
    checksum: int
    samples: int
    size: int  # The bytes that its samples take in a shard.
    bucket: int  # Which ranks it holds, in a run that is sorted by them.
    correction: Correction = Correction()


class Run(NamedTuple):
    """The pieces that one task has staged."""

    pieces: list[Piece]
    skipped: list[tuple[bytes, bytes]]
    block_rows: int  # The rows in its largest block, for a columnar dataset.

    def with_correction(self, correction: Correction) -> "Run":
        return self._replace(pieces=[each._replace(correction=correction) for each in self.pieces])

    def problems(self) -> list[Item]:
        """Return the skipped input as items, so that the task which writes the run reports it."""
        found = (Problem(where.decode(), why.decode()) for where, why in self.skipped)
        return [Item(problem.where, 0, problem, 0) for problem in found]


class Staged(NamedTuple):
    """The outcome of a task that has staged its samples."""

    label: tasks.Label
    name: str  # The name of its receipt.
    run: Run
    done: int


def load(storage: Storage, name: str) -> Run | None:
    """Load the run that a receipt describes, or return None if either is gone."""
    run = receipts.get(storage, name, Run)
    with suppress(NotFoundError):
        if run and all(map(storage.size, {each.file for each in run.pieces})):
            return cast(Run, run)
    return None


def stage(job: Job, arrange: Arrange | None, task: Task) -> Staged:
    """Make a task's samples and store them as a run, unless an earlier attempt has done so."""
    name = f"{tasks.receipt_name(job, task)}-staged"
    run = load(job.storage, name) if job.keeps_earlier_work else None
    if run is None or (run.skipped and not job.skip):
        skipped: list[tuple[str, str]] = []
        unnumbered = replace(job, renumbering=Renumbering(), first_number=0)
        pieces, largest = [], 0
        with closing(tasks.encode_samples(unnumbered, task, skipped)) as samples:
            for number, tables in enumerate(_tables_by_portion(job, name, samples)):
                largest = max(largest, *map(len, tables))
                cut = arrange((*task.label, number), tables) if arrange else enumerate(tables)
                pieces += store(job, cut)
        run = Run(pieces, receipts.encode_skipped(skipped), largest)
        receipts.put(job.storage, name, run)
    return Staged(task.label, name, run, sum(item.samples for item in task.items))


def store(job: Job, tables: Iterable[tuple[int, pa.Table]]) -> list[Piece]:
    """Write tables, each with its bucket, to a file that is named by its contents."""
    streams, pieces, offset = [], [], 0
    for bucket, table in tables:
        streams.append(data := receipts.table_to_ipc(table, _IPC))
        size = pc.sum(table[_SIZE]).as_py() if job.layout is None else table.nbytes
        pieces.append(Piece("", offset, len(data), blocks.checksum(data), len(table), size, bucket))
        offset += len(data)
    name = f"{job.name}-run-{manifest.combine([str(each.checksum) for each in pieces])}"
    if pieces:
        with suppress(ConflictError), job.storage.create(name) as file:
            file.writelines(streams)
    return [each._replace(file=name) for each in pieces]


def read(storage: Storage, layout: Layout | None, pieces: Sequence[Piece]) -> list[pa.Table]:
    """Read the tables of some pieces, and give them their final row and class numbers."""
    with ThreadPoolExecutor(storage.concurrency) as pool:
        fetched = pool.map(partial(_read_piece, storage), pieces)
        return [
            _apply_correction(receipts.table_from_ipc(data), piece.correction, layout)
            for piece, data in zip(pieces, fetched, strict=True)
        ]


def as_items(run: Run) -> list[Item]:
    """Return the items of a task that writes a run's samples in their present order."""
    items = [Item(each.file, each.size, each, each.samples) for each in run.pieces]
    return run.problems() + items


def unstage(
    storage: Storage, layout: Layout | None, piece: Piece | Problem
) -> Iterator[Record | RowBlock | Problem]:
    """Yield the samples of one item of `as_items`."""
    if isinstance(piece, Problem):
        yield piece
        return
    (table,) = read(storage, layout, [piece])
    first = int((table.schema.metadata or {}).get(b"first", 0)) + piece.correction.first
    yield from samples_of(storage, table, layout, first)


def samples_of(
    storage: Storage, table: pa.Table, layout: Layout | None, first: int
) -> Iterator[Record | RowBlock]:
    """Turn staged rows back into samples, or into the block that starts at row `first`."""
    if layout is not None:
        values = table.select(range(len(layout.block_schema))).columns
        extra_columns = table.column_names[len(values) :]
        indexed = {
            n.removeprefix(_INDEXED): table[n] for n in extra_columns if n.startswith(_INDEXED)
        }
        yield RowBlock(pa.Table.from_arrays(values, schema=layout.block_schema), first, indexed)
        return
    names = [name for name in table.column_names if name != "key" and name[:2] != "__"]
    for batch in table.to_batches(_ROWS_AT_ONCE):
        columns = zip(*(for_writer(batch[name]) for name in names), strict=True)
        keys, fields = batch["key"].to_pylist(), batch[_FIELDS].to_pylist()
        shards = batch[SHARD].to_pylist() if SHARD in table.column_names else [None] * len(keys)
        for key, packed, values, shard in zip(keys, fields, columns, shards, strict=True):
            sample, row = msgspec.msgpack.decode(packed), dict(zip(names, values, strict=True))
            if row["cls"] is not None and int(sample.get("cls", row["cls"])) != row["cls"]:
                sample["cls"] = row["cls"]
            sample = (
                staged_recordings.resolve_references(storage, shard, sample) if shard else sample
            )
            sample["__key__"] = key
            yield sample, {name: value for name, value in row.items() if value is not None}


def _tables_by_portion(
    job: Job, name: str, samples: Iterable[Encoded | RowBlock]
) -> Iterator[list[pa.Table]]:
    """Yield a task's samples as tables, at most a shard's worth at a time, to bound memory."""
    size: Any = staged_recordings.bytes_in_memory if job.layout is None else attrgetter("size")
    items = (Item("", size(made), made) for made in samples)
    for number, portion in enumerate(tasks.cut(items, job.packing.shard_bytes)):
        values = [item.value for item in portion]
        if job.layout is None:
            yield [_rows_table(job, f"{name}-{number}-recordings", values)]
        else:
            yield list(map(_block_table, values))


def _block_table(block: RowBlock) -> pa.Table:
    table = block.table.replace_schema_metadata({"first": str(block.first)})
    for name, column in block.indexed.items():
        table = table.append_column(_INDEXED + name, column)
    return table


def _rows_table(job: Job, name: str, samples: list[Encoded]) -> pa.Table:
    rows = IndexRows(job.schema)
    rows.add([s.key for s in samples], [s.cls for s in samples], [s.columns for s in samples])
    table = rows.table().append_column(_SIZE, pa.array([each.size for each in samples], pa.int64()))
    for added in staged_recordings.store_recordings(job.storage, name, samples).items():
        table = table.append_column(*added)
    fields = (dict(zip(each.shape.fields, each.contents, strict=True)) for each in samples)
    return table.append_column(
        _FIELDS, pa.array(map(msgspec.msgpack.encode, fields), pa.large_binary())
    )


def _read_piece(storage: Storage, piece: Piece) -> bytes:
    data = storage.read(piece.file, piece.offset, piece.stored_bytes)
    if blocks.checksum(data) != piece.checksum:
        raise StorageError(
            f"{storage.url(piece.file)} fails its checksum. Delete it, and run the job again."
        )
    return data


def _apply_correction(table: pa.Table, correction: Correction, layout: Layout | None) -> pa.Table:
    key, label = (layout.stored.key, layout.stored.label) if layout else ("key", "cls")
    changed = {}
    if correction.first:
        numbers = pc.add(table[key].cast(pa.int64()), correction.first)
        changed[key] = numbers if layout else index.key_texts(numbers, NUMBER_DIGITS)
    if correction.classes and label is not None:
        changed[label] = pa.array(np.array(correction.classes, np.int64)).take(table[label])
    for name, column in changed.items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table
