"""Streaming some tasks' samples through the user's function, and storing each task as it ends."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shards.errors import OptionError, SampleError
from shards.format import computed, index
from shards.lazy import cached_property
from shards.reader.dataset.view import View
from shards.reader.loader import Loader
from shards.reader.order.arrays import Ints, edges_of, slices
from shards.reader.stream.stream import Stream, log_skipped
from shards.writer.jobs import receipts
from shards.writer.output.new_files import NewBlock, write_shard
from shards.writer.transaction import Transaction

from . import results, tasks
from .inputs import Inputs
from .results import Results

_WAITING_TASKS = 2  # How many finished tasks may wait to be stored.


@dataclass
class _OpenTask:
    """A task whose samples are still coming."""

    task: tasks.Task
    start: int  # Its first position in the run.
    left: int
    results: list[Results] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class Run:
    """One pass of a stream over the samples of some tasks."""

    def __init__(
        self, stream: Stream, view: View, todo: Sequence[tasks.Task], transaction: Transaction
    ) -> None:
        self._full_view, self._transaction = view, transaction
        sizes = np.array([task.positions.stop - task.positions.start for task in todo])
        self._edges = edges_of(sizes)
        self._view = view
        if self._edges[-1] < len(view):
            spans = [np.arange(task.positions.start, task.positions.stop) for task in todo]
            self._view = view.take(np.concatenate(spans))
        self._stream = stream._once_over(self._view)
        self._open = list(map(_OpenTask, todo, self._edges.tolist(), sizes.tolist()))
        self._schema, self._inputs = pa.schema({}), Inputs(stream)
        # Only the user's own functions on whole batches can change the samples' order.
        self._reorders = bool(stream._work.collate or stream._work.pipeline.batch_functions)

    def batches(
        self, fn: Callable[[Any], Any], workers: int, check_names: Callable[[list[str]], None]
    ) -> Generator[int, None, None]:
        """Run the function on each batch, and yield how many samples were read for it."""
        writing: deque[Future[None]] = deque()
        # Even after a failure the thread stores the finished tasks, for the next run.
        with ThreadPoolExecutor(1, "shards-store") as thread:
            for step in Loader(self._stream, workers)._launch()[0]:
                assert step.positions is not None
                kept, read = step.positions
                log_skipped(step.skipped)
                if step.batches:
                    computed_values = self._call_function(fn, step.batches[0], kept, check_names)
                    for open_task, places in self._group_by_task(computed_values.positions):
                        open_task.results.append(
                            computed_values if places is None else computed_values.pick(places)
                        )
                shares = list(self._group_by_task(read))
                shares[0][0].skipped += step.skipped
                for open_task, places in shares:
                    open_task.left -= len(read if places is None else places)
                    if not open_task.left:
                        writing.append(
                            thread.submit(self._store_task, open_task, self._inputs.names())
                        )
                while writing and (len(writing) > _WAITING_TASKS or writing[0].done()):
                    writing.popleft().result()
                yield len(read)
        for future in writing:
            future.result()

    def _call_function(
        self,
        fn: Callable[[Any], Any],
        batch: Any,
        positions: Ints,
        check_names: Callable[[list[str]], None],
    ) -> Results:
        keys = copy(batch.get("__key__")) if isinstance(batch, Mapping) else None
        try:
            returned = fn(self._inputs.watch(batch))
        except Exception as error:
            raise SampleError(
                f"The function of compute raised {error!r} on the batch that starts with "
                f"{self._view.key_at(positions[0])!r}. Nothing was published."
            ) from error
        returns_keys = isinstance(returned, Mapping) and "__key__" in returned
        if returns_keys or self._reorders:
            expected = self._keys.take(positions).to_pylist()
            keys = returned["__key__"] if returns_keys else keys
            positions = results.positions_of_keys(keys, positions, expected)
        encoded = results.encode_results(returned, positions, self._view.key_at)
        check_names([name for name in returned if name != "__key__"])
        for name, values in encoded.columns.items():
            if name not in self._schema.names or values.type != self._schema.field(name).type:
                try:
                    self._schema = index.unify([self._schema, pa.schema({name: values.type})])
                except SampleError:
                    raise OptionError(
                        f"The function gave {self._schema.field(name).type} for {name!r}, but "
                        f"{values.type} in the batch that starts with "
                        f"{self._view.key_at(positions[0])!r}. A column has one type."
                    ) from None
        return encoded

    def _group_by_task(self, positions: Ints) -> Iterator[tuple[_OpenTask, Ints | None]]:
        """Yield each task with the indices of its samples in `positions`, or None for all."""
        owners = self._edges.searchsorted(positions, "right") - 1
        if len(owners) and (owners == owners[0]).all():
            yield self._open[owners[0]], None
            return
        for owner in np.unique(owners):
            yield self._open[owner], np.flatnonzero(owners == owner)

    @cached_property
    def _keys(self) -> pa.Array:
        return self._view.columns(["key"])["key"].cast(pa.large_string()).combine_chunks()

    def _store_task(self, open_task: _OpenTask, inputs: list[str]) -> None:
        """Write a finished task's shards, and then its receipt."""
        batches, open_task.results = open_task.results, []
        rows = tasks.rows_of(self._full_view, open_task.task.blocks, open_task.task.positions)
        # For each of the task's samples, its place among the results, or -1.
        places = np.full(len(rows), -1)
        table, fields = pa.table({}), {}
        if batches:
            positions = np.concatenate([each.positions for each in batches])
            places[positions - open_task.start] = np.arange(len(positions))
            if batches[0].columns:
                table = index.stack([pa.table(each.columns) for each in batches])
                table = table.take(places[places >= 0])
            for name in batches[0].fields:
                values = [*(value for each in batches for value in each.fields[name]), None]
                fields[name] = self._write_field(
                    name, open_task, rows, [values[n] for n in places.tolist()]
                )
        skipped = [message.encode(errors="backslashreplace") for message in open_task.skipped]
        done = rows[places >= 0].tobytes()
        receipt = tasks.Receipt(done, receipts.table_to_ipc(table), fields, skipped, inputs)
        name = tasks.receipt_name(self._transaction.job, open_task.task.digest)
        receipts.put(self._transaction.storage, name, receipt)

    def _write_field(
        self, name: str, open_task: _OpenTask, rows: Ints, values: list[bytes | None]
    ) -> tasks.WrittenField | None:
        keys = self._keys[open_task.start : open_task.start + len(rows)].to_pylist()
        pairs = zip(keys, values, strict=True)
        samples = [{"__key__": key, name: value} for key, value in pairs if value is not None]
        if not samples:
            return None
        (store,) = self._view.stores
        blocks = store.sample_blocks[open_task.task.blocks]
        present = np.zeros(blocks["samples"].sum(), bool)
        present[rows] = [value is not None for value in values]
        counts = computed.counts_by_block(present, blocks["samples"])
        contents = (NewBlock.of(samples[span]) for span in slices(edges_of(counts[counts > 0])))
        compression = store.manifest.shards[blocks["shard"][0]].compression
        shard, written = write_shard(self._transaction, "field", compression, contents)
        table = np.zeros(len(blocks), index.BLOCK_ROW)
        table[counts > 0] = written
        return tasks.WrittenField(shard, table.tobytes(), present.tobytes())
