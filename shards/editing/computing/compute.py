"""`compute`: a model's results for every sample, stored with the dataset."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace as changed
from typing import Any

import numpy as np
import pyarrow as pa

from shards.checks import counted, whole
from shards.errors import ConflictError, OptionError, ShardsError
from shards.format import manifest
from shards.format.column_digests import digest_of
from shards.progress import progress_bar
from shards.reader.dataset.store import Store
from shards.reader.dataset.view import View
from shards.reader.order.arrays import run_edges
from shards.reader.stream.stream import Stream
from shards.threads import in_threads
from shards.writer.jobs import function_record, receipts
from shards.writer.run import Result, check_part
from shards.writer.transaction import Transaction

from . import publishing, results, tasks, team
from .running import Run

# With buckets, a rare bucket's batch draws on distant samples, which keeps their tasks open.
_TASKS_WITH_BUCKETS = 16

_log = logging.getLogger("shards")


def compute(
    stream: Stream,
    fn: Callable[[Any], Any],
    *,
    num_workers: int = 0,
    replace: bool = False,
    part: Sequence[int] | None = None,
    fn_version: str | None = None,
    progress: bool | None = None,
) -> Result:
    """Run a function on every batch of a stream, and publish its results as a new version.

    A result whose name has a known extension, such as "latent.npy", becomes a field with shards of
    its own. Any other becomes an index column. After a failure, a kill or a lost race, the same
    call keeps the finished work and does the rest. Under torchrun every rank calls this, and all
    return once the result is published.

    Args:
        stream: A batched Stream over one stored dataset or a view of it. Every sample is read
            once, whatever its `shuffle`, `drop_last` and `steps_per_epoch`.
        fn: Takes a batch, and returns a dict with a tensor, an array or a list for each name,
            which has a value for each sample. It runs in this process, so it can use the GPU. If
            it sorts the samples, it also returns their keys as "__key__".
        num_workers: The processes that read and decode, as for a Loader.
        replace: Whether values that these samples already have may be replaced. Samples that get
            no result keep theirs.
        part: `(i, n)` does the ith of n shares, as in an array job. `shards.commit` then publishes.
        fn_version: Names the function and the stream's own functions for a rerun. Without it, work
            is kept only if they and all that they use, such as a model's weights, are the same.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        What was published, with the samples that `on_error="skip"` left without a value.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=64, fields=("image",))
        >>> stream = stream.decode(shards.CenterCrop(224))
        >>> shards.compute(stream, lambda b: {"brightness": b["image"].float().mean((1, 2, 3))})
    """
    _check_arguments(stream, fn)
    check_part(part)
    workers = whole("num_workers", num_workers, 0)
    rank, size = (0, 1) if part is not None else stream._rank()
    if size > 1 and (stream._given_rank is not None or not team.can_meet()):
        _log.warning("These ranks cannot wait for one another. Publish with `shards commit`.")
        part, rank, size = (rank, size), 0, 1
    with team.meeting(rank, size) as ranks:
        record = ranks.share(_function_record(stream, fn, fn_version))[0]
        job = _Job(stream, fn, record, replace=bool(replace), in_parts=part is not None)
        try:
            if part is not None:
                return job.run_part(int(part[0]), int(part[1]), workers, progress)
            return job.run_whole(ranks, workers, progress)
        except BaseException as error:
            job.stop(error, alone=part is None and size == 1)
            raise


def _check_arguments(stream: Stream, fn: Callable[[Any], Any]) -> None:
    if not isinstance(stream, Stream) or not stream._work.batched or not callable(fn):
        raise OptionError(
            "compute takes a Stream with batch_size or buckets, and a function of one batch."
        )
    schedule = stream._schedule
    if schedule.is_mix or len(schedule.selection.views[0].stores) > 1:
        raise OptionError("compute takes one dataset, not a mix or a concat. Call it for each.")
    if schedule.gatherer.catalog.weighting is not None:
        raise OptionError("compute reads every sample once, so its Stream takes no weights.")
    if schedule.gatherer.pack:
        raise OptionError("compute stores a value for each document, so its Stream takes no pack.")
    if not schedule.gatherer.catalog.rows:
        raise OptionError("The stream has no samples, so there is nothing to compute.")


def _function_record(
    stream: Stream, fn: Any, fn_version: str | None
) -> function_record.FunctionRecord:
    """Digest all that the results depend on, apart from the data."""
    work, pipeline = stream._work, stream._work.pipeline
    settings = repr((stream._schedule.settings_of_samples, pipeline.skip))
    if fn_version is None:
        return function_record.record((settings, fn, pipeline, work.collate))
    decoders = [stage.on_columns for stage in pipeline.stages if stage.expands]
    return function_record.record((settings, str(fn_version), decoders))._replace(unreadable=None)


def _has_same_inputs(latest: Store, view: View, columns: Mapping[str, pa.ChunkedArray]) -> bool:
    """Whether the latest version still has the samples and the columns that a view gives."""
    (read,) = view.stores
    if latest.manifest == read.manifest:
        return True
    ids = {
        manifest.content_id(found.shards, found.parts, read.computed_fields)
        for found in (latest.manifest, read.manifest)
    }
    if len(ids) > 1 or not set(latest.names.columns) >= columns.keys():
        return False
    names = [*columns, "cls"] if read.fills_labels or latest.fills_labels else list(columns)
    old, new = (View((store,), view.rows) for store in (read, latest))
    return all(digest_of(old.columns([n])[n]) == digest_of(new.columns([n])[n]) for n in names)


class _Job:
    """A computation on the version that is the latest when it starts."""

    def __init__(
        self,
        stream: Stream,
        fn: Any,
        record: function_record.FunctionRecord,
        *,
        replace: bool,
        in_parts: bool,
    ) -> None:
        self._stream, self._fn, self._record, self._replace = stream, fn, record, replace
        selection = stream._schedule.selection
        view, columns = selection.views[0], selection.entries.from_index
        if view.segments is not None:
            raise OptionError(
                "The stream reads windows or segments, which have no rows to store results in. "
                "Store them first, with shards.convert(view, DST)."
            )
        if selection.gatherer.rows.repeats_rows:
            assert view.rows is not None
            firsts = run_edges(view.rows)[:-1]
            view, columns = view.take(firsts), {n: c.take(firsts) for n, c in columns.items()}
        (read_store,) = view.stores
        manifest.check_not_parquet(read_store.manifest, read_store.storage.url())
        self._view: View = view
        self._transaction = Transaction(read_store.storage, f"compute {record.digest}", in_parts)
        self._store = Store.open(read_store.storage, version=self._transaction.old_version or None)
        self._transaction.require_guard()
        stored = {name: column for name, column in columns.items() if name not in view.joined}
        if not _has_same_inputs(self._store, view, stored):
            raise ConflictError(
                f"The stream reads version {read_store.version} of {read_store.storage.url()}, "
                "whose values have changed since. Open the dataset again and run compute again: "
                "what it has computed for unchanged samples is kept."
            )
        self._tasks = tasks.cut(view, columns)
        self._names: list[str] | None = None
        self._notes: list[str] = []

    def run_whole(self, ranks: team.Team, workers: int, progress: bool | None) -> Result:
        """Do this rank's share, and publish when all ranks have done theirs."""
        found = set(self._transaction.found)
        have_receipts = [self._receipt_name(task) in found for task in self._tasks]
        by_rank = ranks.share((self._agreement_digest(ranks.size), have_receipts))
        if len({agreement for agreement, _ in by_rank}) > 1:
            raise OptionError(
                "The ranks have different data. Give compute the same view of the same version on "
                "every rank: it shares out the samples itself."
            )
        assigned = []
        for finished in (True, False):
            # Deal out finished and unfinished tasks separately, so that both are even.
            pairs = zip(self._tasks, by_rank[0][1], strict=True)
            assigned += [task for task, has_receipt in pairs if has_receipt == finished][
                ranks.rank :: ranks.size
            ]
        self._run_tasks(
            sorted(assigned, key=lambda t: t.blocks.start),
            workers,
            False if ranks.rank else progress,
        )
        notes = [note for notes in ranks.share(self._notes) for note in notes]
        outcome: Result | ShardsError | None = None
        if not ranks.rank:
            done = [(task.blocks.start, task.digest) for task in self._tasks]
            try:
                outcome = publishing.publish(self._transaction, self._store, done, self._replace)
            except ShardsError as error:
                outcome = error
        shared = ranks.share(outcome)[0]
        if isinstance(shared, ShardsError):
            raise outcome if isinstance(outcome, ShardsError) else shared
        return changed(shared, notes=notes + shared.notes)

    def run_part(self, number: int, count: int, workers: int, progress: bool | None) -> Result:
        """Do every nth task, and leave a report for `commit`."""
        assigned, transaction = self._tasks[number::count], self._transaction
        self._run_tasks(assigned, workers, progress)
        report = publishing.Report(
            number=number,
            count=count,
            finished=time.time(),
            agreement=manifest.combine([self._agreement_digest(count), transaction.job]),
            identity=transaction.identity,
            base=transaction.base,
            replace=self._replace,
            tasks=[(task.blocks.start, task.digest) for task in assigned],
        )
        receipts.put(transaction.storage, f"{transaction.job}{publishing.SHARE}{number}", report)
        message = f"Part {number} of {count} is computed. When all are, publish with shards commit."
        return Result(
            format=publishing.FORMAT, datasets={}, skipped=[], notes=[*self._notes, message]
        )

    def stop(self, error: BaseException, alone: bool) -> None:
        """Keep the finished tasks for the next run. If there are none, leave nothing behind."""
        storage, job = self._transaction.storage, self._transaction.job
        with suppress(ShardsError):
            if alone and not storage.names(f"{job}-task"):
                self._transaction.abandon()
            else:
                self._transaction.stop("waiting" if isinstance(error, ConflictError) else "failed")

    def _agreement_digest(self, count: int) -> str:
        digests = (task.digest for task in self._tasks)
        return manifest.combine([self._transaction.base, f"{count} {self._replace}", *digests])

    def _receipt_name(self, task: tasks.Task) -> str:
        return tasks.receipt_name(self._transaction.job, task.digest)

    def _run_tasks(self, assigned: list[tasks.Task], workers: int, progress: bool | None) -> None:
        self._transaction.begin()
        todo = self._unfinished_tasks(assigned)
        total, left = (
            sum(t.positions.stop - t.positions.start for t in x) for x in (assigned, todo)
        )
        if left < total:
            self._notes.append(
                f"Kept an earlier run's results for {counted(total - left, 'sample')}."
            )
        bucketed = self._stream._schedule.buckets is not None
        size = _TASKS_WITH_BUCKETS * max(workers, 1) if bucketed else max(len(todo), 1)
        with progress_bar(progress) as bar:
            row, shown = bar.add_task("samples", total=total, completed=total - left), 0.0
            for start in range(0, len(todo), size):
                run = Run(self._stream, self._view, todo[start : start + size], self._transaction)
                with closing(run.batches(self._fn, workers, self._check_names)) as batches:
                    for count in batches:
                        bar.advance(row, count)
                        if time.monotonic() - shown > 0.1:
                            bar.refresh()
                            shown = time.monotonic()

    def _unfinished_tasks(self, assigned: list[tasks.Task]) -> list[tasks.Task]:
        transaction, found = self._transaction, set(self._transaction.found)
        if self._record.unreadable:
            _log.warning(
                "The function uses a %s, which cannot be compared with an earlier run's. So a "
                "rerun starts afresh. Give fn_version to keep finished work.",
                self._record.unreadable,
            )
            return assigned

        def is_done(task: tasks.Task) -> bool:
            has_receipt = self._receipt_name(task) in found
            return has_receipt and tasks.load(transaction, task.digest) is not None

        return [
            task
            for task, done in zip(assigned, in_threads(is_done, assigned), strict=True)
            if not done
        ]

    def _check_names(self, names: list[str]) -> None:
        """Refuse wrong names at the first batch, and not after all the work."""
        if self._names is None:
            rows = self._view.rows_at(np.arange(len(self._view)))
            results.check_names(self._store, names, rows, self._replace)
            self._names = names
        elif names != self._names:
            publishing.check_same_names(self._names, names)
