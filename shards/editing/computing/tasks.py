"""Cutting a computation into tasks, and the receipts that finished tasks leave for reruns.

A task is a run of blocks in one shard. Its receipt is named by a digest of what it reads, so it
stays valid for any number of ranks or batch size, and after an edit of other samples.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from shards.errors import NotFoundError
from shards.format import index, manifest
from shards.format.computed import Layer
from shards.reader.dataset.view import View
from shards.reader.order.arrays import Ints, counting, run_edges, slices
from shards.writer.jobs import receipts
from shards.writer.transaction import Transaction

_MOST_BLOCKS = 64  # In a task, whose results wait in memory until it is finished.


class Task(NamedTuple):
    blocks: slice  # Among the dataset's sample blocks.
    positions: slice  # In the view.
    digest: str


class WrittenField(Struct):
    """A task's shard for one field."""

    shard: manifest.Shard
    blocks: bytes  # Rows of BLOCK_ROW, one for each of the task's blocks.
    present: bytes  # A byte for each row of these blocks.

    def layer(self) -> Layer:
        blocks = np.frombuffer(self.blocks, index.BLOCK_ROW)
        return Layer([self.shard], blocks, np.frombuffer(self.present, bool))


class Receipt(Struct):
    rows: bytes  # The rows with results, as int64, counted from the task's first row.
    columns: bytes  # An Arrow stream, with a row for each of them.
    fields: dict[str, WrittenField | None]  # None where no sample got a value.
    skipped: list[bytes]
    inputs: list[str]  # The fields and columns that the results come from.


def cut(view: View, columns: Mapping[str, pa.ChunkedArray]) -> list[Task]:
    """Cut a view in stored order into tasks. `columns` are those that the function gets."""
    (store,) = view.stores
    table, starts = store.sample_blocks, store.first_rows
    # Blocks in a task: about the square root of all, as a power of two that edits seldom change.
    size = min(1 << len(table).bit_length() // 2, _MOST_BLOCKS)
    within_shard = counting(np.diff(run_edges(table["shard"])))
    edges = np.append(np.flatnonzero(within_shard % size == 0), len(table))
    bounds = starts[edges] if view.rows is None else view.rows.searchsorted(starts[edges])
    tasks = []
    for blocks, positions in zip(slices(edges), slices(bounds), strict=True):
        if positions.start < positions.stop:
            places = np.arange(positions.start, positions.stop)
            inputs = [table, *(layer.blocks for layer in store.layers.values())]
            pieces = [each["checksum"][blocks].tobytes() for each in inputs]
            pieces.append(rows_of(view, blocks, positions).tobytes())
            if columns:
                task_columns = pa.table(
                    {name: column[positions] for name, column in columns.items()}
                )
                pieces.append(receipts.table_to_ipc(task_columns.take(places - positions.start)))
            tasks.append(Task(blocks, positions, manifest.combine(map(manifest.digest, pieces))))
    return tasks


def rows_of(view: View, blocks: slice, positions: slice) -> Ints:
    """Return the rows at some positions, counted from the first row of these blocks."""
    rows = view.rows_at(np.arange(positions.start, positions.stop))
    return (rows - view.stores[0].first_rows[blocks.start]).astype("<i8")


def receipt_name(job: str, digest: str) -> str:
    return f"{job}-task-{digest}"


def load(transaction: Transaction, digest: str) -> Receipt | None:
    """Load a task's receipt, or return None if it is damaged or its shards may be gone."""
    storage = transaction.storage
    receipt = receipts.get(storage, receipt_name(transaction.job, digest), Receipt)
    with suppress(NotFoundError):
        if receipt is not None and all(
            storage.size(field.shard.path) == field.shard.size
            and field.shard.path not in transaction.condemned
            for field in filter(None, receipt.fields.values())
        ):
            return receipt
    return None
