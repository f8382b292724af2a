"""Making the next version from the receipts of a computation's tasks."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from shards.checks import counted
from shards.errors import ConflictError, OptionError, SampleError, SourceError
from shards.format import index
from shards.reader.dataset.store import Store
from shards.storage import Storage
from shards.threads import in_threads
from shards.writer.jobs import receipts
from shards.writer.jobs.tasks import Problem
from shards.writer.reports import PartReport, latest_job_reports
from shards.writer.run import Result
from shards.writer.transaction import Transaction

from .. import new_columns
from ..changes import Cells, Changes, ComputedField
from ..next_version import NextVersion
from . import results, tasks

FORMAT = "computed"
SHARE = "-share-"  # In the name of a part's report.

Done = Sequence[tuple[int, str]]  # The first block and the digest of each task, in stored order.


class Report(PartReport):
    """A finished part of a computation."""

    identity: str
    base: str  # A digest of the manifest that it found.
    replace: bool
    tasks: list[tuple[int, Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]]]


def commit(storage: Storage, found: list[Report]) -> Result:
    """Publish the computation that was worked on last. Raise if one of its parts is missing."""
    reports = latest_job_reports(storage, found)
    transaction = Transaction(storage, reports[0].identity, in_parts=True)
    if transaction.base != reports[0].base:
        raise _conflict_error(storage)
    store = Store.open(storage, version=transaction.old_version)
    transaction.require_guard()
    done = sorted(task for report in reports for task in report.tasks)
    return publish(transaction, store, done, reports[0].replace)


def publish(transaction: Transaction, store: Store, done: Done, replace: bool) -> Result:
    """Publish finished tasks as the version after `store`."""
    storage = transaction.storage
    loaded = in_threads(lambda task: tasks.load(transaction, task[1]), done)
    found = {first: each for (first, _), each in zip(done, loaded, strict=True) if each is not None}
    if len(found) < len(done):
        if Transaction(storage).base != transaction.base:
            raise _conflict_error(storage)
        raise SourceError(
            f"{storage.url()} has lost some of what was computed. Run compute again: it keeps "
            "the rest."
        )
    changes, count = _changes_from_receipts(store, found, replace)
    computed = {
        shard.path
        for field in changes.computed.values()
        for run in field.runs.values()
        for shard in run.shards
    }
    names = ", ".join([*changes.computed, *changes.cells])
    description = f"Computed {names} for {counted(count, 'sample')}."
    transaction.unpublished |= computed
    try:
        new = transaction.publish(NextVersion(transaction, store, changes).write(description))
    except BaseException as error:
        transaction.abandon(sparing=computed)
        if isinstance(error, ConflictError):
            raise _conflict_error(storage) from None
        raise
    skipped = [
        text.decode().partition(": ")[::2] for each in found.values() for text in each.skipped
    ]
    return Result(
        format=FORMAT,
        datasets={storage.url(): new.samples},
        skipped=list(map(Problem._make, skipped)),
        notes=[f"{new.change} That is version {new.revision} of {storage.url()}."],
    )


def _conflict_error(storage: Storage) -> ConflictError:
    return ConflictError(
        f"{storage.url()} was changed by another writer meanwhile, so compute published nothing. "
        "Open the dataset again and run it again: what it has computed is kept."
    )


def _changes_from_receipts(
    store: Store, found: dict[int, tasks.Receipt], replace: bool
) -> tuple[Changes, int]:
    """Return the changes that the receipts describe, and the number of samples with results."""
    offsets = [np.frombuffer(each.rows, "<i8") for each in found.values()]
    rows = np.concatenate(
        [block_rows + store.first_rows[n] for n, block_rows in zip(found, offsets, strict=True)]
    )
    tables = [receipts.table_from_ipc(each.columns) for each in found.values()]
    names_by_task = [
        [*t.column_names, *each.fields] for t, each in zip(tables, found.values(), strict=True)
    ]
    names = max(names_by_task, key=len)
    if not names:
        raise SampleError("No sample passed the stream's stages, so nothing was published.")
    for others in filter(None, names_by_task):
        check_same_names(names, others)
    results.check_names(store, names, rows, replace)
    inputs = {name for each in found.values() for name in each.inputs}.difference(names)
    changes = Changes(metadata=store.manifest.metadata, inputs=dict.fromkeys(names, inputs))
    for name in filter(results.is_field, names):
        written = {first: each.fields.get(name) for first, each in found.items()}
        runs = {first: field.layer() for first, field in written.items() if field is not None}
        changes.computed[name] = ComputedField(rows, runs)
    for name in (name for name in names if name not in changes.computed):
        pieces = [table.select([name]) for table in tables if table.num_columns]
        values = new_columns.to_index_type(name, index.stack(pieces)[name])
        if name in store.manifest.columns:
            old = store.columns([name], None)[name]
            others = len(old) - len(rows) - (old.null_count - old.take(rows).null_count)
            if others:  # Samples without a result keep their values, so the column keeps its type.
                values = new_columns.cast_exactly(name, values, old.type)
            elif name not in index.SAMPLE_SCHEMA.names:
                changes.dropped.add(name)
        changes.cells[name] = Cells(rows, values)
    return changes, len(rows)


def check_same_names(names: Sequence[str], others: Sequence[str]) -> None:
    """Refuse results whose names differ from batch to batch."""
    if set(names) != set(others):
        raise OptionError(
            f"The function gave {', '.join(map(repr, names))} for one batch and "
            f"{', '.join(map(repr, others))} for another. Give the same names for all, with None "
            "where a sample has no value."
        )
