"""Writing the files and the manifest of the next version, one index part at a time."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shards.format import computed, index, manifest
from shards.format.computed import Layer
from shards.format.manifest import File, Manifest, Part
from shards.reader.dataset.store import Store
from shards.reader.order.arrays import edges_of
from shards.writer.output import earlier, merging
from shards.writer.output.new_files import write_field
from shards.writer.transaction import Transaction

from . import clearing, recording
from .changes import Changes, Fields, rows_within
from .rewriting import Rewrite, join_layers

_INDEX_THREADS = 2


class NextVersion:
    """Writes the files that `changes` need. `store` is the version that is being changed."""

    def __init__(self, transaction: Transaction, store: Store, changes: Changes) -> None:
        self._transaction, self._store, self._changes = transaction, store, changes
        self._cleared = clearing.clear_outdated(store, changes)
        old = self._old = store.manifest
        self._columns = {n: kind for n, kind in old.columns.items() if n not in changes.dropped}
        self._columns |= {name: str(column.type) for name, column in changes.columns.items()}
        self._columns |= {name: str(cells.values.type) for name, cells in changes.cells.items()}
        before = store.names.computed
        self._computed = (before - changes.dropped) | changes.computed.keys()
        self._fields = Counter({n: count for n, count in old.fields.items() if n not in before})
        self._updated = np.array(sorted(changes.samples), np.int64)
        self._shards: list[manifest.Shard] = []

    def write(self, description: str) -> Manifest:
        """Write the new files, and return the manifest for the transaction to publish."""
        old, parts = self._old, self._write_parts()
        for field in self._computed:
            self._fields[field] += sum(shard.samples for shard in manifest.shards_of(parts, field))
        fields = dict(sorted((+self._fields).items()))
        return replace(
            old,
            content_id=manifest.content_id(self._shards, parts),
            samples=sum(part.samples for part in parts),
            fields=fields,
            columns=self._columns,
            metadata=self._changes.metadata,
            parts=parts,
            shards=self._shards,
            lineage=manifest.lineage_of(old),
            change=f"{description} {self._cleared}".strip(),
            origins=recording.next_origins(self._transaction, self._store, self._changes),
            next_key=self._next_key(),
            inputs=self._recorded_inputs({*fields, *self._columns}) or None,
        )

    def _write_parts(self) -> list[Part]:
        """Write each part. Small neighbours are merged if a new column needs a file for each."""
        runs = [[part] for part in self._old.parts]
        if self._changes.columns or self._changes.inputs:
            runs = merging.runs_of_small(self._old.parts)
        sizes = [replace(run[0], samples=sum(part.samples for part in run)) for run in runs]
        spans = index.blocks_by_part(sizes, self._store.sample_blocks["samples"])
        found: list[tuple[Part, Future[list[File]]]] = []
        start = 0
        self._transaction.begin()  # Begin once here, so that the threads do not race to do it.
        with ThreadPoolExecutor(_INDEX_THREADS, "shards-index") as threads:
            for run, merged, span in zip(runs, sizes, spans, strict=True):
                rows = range(start, start := start + merged.samples)
                kept = np.ones(len(rows), bool)
                kept[rows_within(self._changes.deleted, rows)] = False
                files = threads.submit(self._write_index, run, rows, kept)
                found.append((self._write_part(run, rows, span, kept), files))
        return [replace(part, index=files.result()) for part, files in found if part.samples]

    def _next_key(self) -> int | None:
        """Return the next row number, so that deleted or undone rows' numbers are not reused."""
        latest, storage = self._transaction.old or self._old, self._store.storage
        if latest == self._old and not len(self._changes.deleted):
            return latest.next_key
        if (next_key := earlier.next_key(storage, self._old)) is None or latest == self._old:
            return next_key
        return max(next_key, earlier.next_key(storage, latest) or 0)

    def _recorded_inputs(self, names: set[str]) -> dict[str, list[str]]:
        """Return the inputs of the results among `names`.

        A replaced column is no longer a result.
        """
        changes = self._changes
        gone = changes.dropped - changes.columns.keys() - changes.cells.keys()
        found = {
            name: set(inputs) - gone
            for name, inputs in clearing.recorded_inputs(self._store).items()
            if name not in changes.dropped and name not in changes.columns
        }
        for name, inputs in changes.inputs.items():
            found[name] = found.get(name, set()) | inputs
        return {name: sorted(inputs) for name, inputs in sorted(found.items()) if name in names}

    def _write_part(self, run: list[Part], rows: range, span: slice, kept: np.ndarray) -> Part:
        """Rewrite some parts as one, with new shards. `_write_index` makes its index."""
        part = run[0]
        table = self._store.sample_blocks[span].copy()
        first_shard = int(table["shard"].min(initial=len(self._old.shards)))
        table["shard"] -= first_shard
        shards = self._old.shards[first_shard : first_shard + table["shard"].max(initial=-1) + 1]
        samples = after = Layer(shards, table, np.ones(len(rows), bool))
        if (updates := self._updates_in(rows, None)) or not kept.all():
            rewrite = Rewrite(
                transaction=self._transaction,
                samples=samples,
                old=samples,
                is_computed=False,
                layout=self._store.layout,
                kept=kept,
                updates=updates,
            )
            after = rewrite.run()
            self._fields.update(rewrite.gains)
        if not kept.any():
            return replace(part, samples=0)
        blocks = part.blocks
        if len(run) > 1 or after is not samples or first_shard != len(self._shards):
            table = after.blocks.copy()
            table["shard"] += len(self._shards)
            blocks = self._transaction.write_index("blocks", index.block_table(table))
        self._shards += after.shards
        fields = {
            f: self._write_computed_field(f, run, rows, span, samples, kept)
            for f in sorted(self._computed)
        }
        present = {name: field for name, field in fields.items() if field is not None}
        return replace(part, samples=int(kept.sum()), blocks=blocks, computed=present)

    def _updates_in(self, rows: range, field: str | None) -> dict[int, Fields]:
        """Return the updates in some rows to a computed field, or with None to stored fields."""
        found = {}
        for row in rows_within(self._updated, rows).tolist():
            fields = self._changes.samples[rows.start + row]
            names = (
                fields.keys() & {field} if field else fields.keys() - self._computed - {"__key__"}
            )
            if names:
                found[row] = {name: fields[name] for name in ("__key__", *names)}
        return found

    def _write_computed_field(
        self,
        field: str,
        run: list[Part],
        rows: range,
        span: slice,
        samples: Layer,
        kept: np.ndarray,
    ) -> manifest.Computed | None:
        """Rewrite a computed field in one part. Return None if no sample there has it."""
        updates, new = self._updates_in(rows, field), self._changes.computed.get(field)
        outdated = np.zeros(len(rows), bool)
        if new is not None:
            outdated[rows_within(new.rows, rows)] = True
        if len(run) == 1 and not updates and kept.all() and not outdated.any():
            return run[0].computed.get(field)
        sizes = samples.blocks["samples"]
        after = Rewrite(
            transaction=self._transaction,
            samples=samples,
            old=computed.read_all(self._store.storage, run, field, sizes),
            is_computed=True,
            kept=kept,
            updates=updates,
            outdated=outdated,
            incoming=None if new is None else join_layers(new.runs, span, edges_of(sizes)),
        ).run()
        return write_field(self._transaction, after) if after.shards else None

    def _write_index(self, run: list[Part], rows: range, kept: np.ndarray) -> list[File]:
        """Write a part's index files. A file whose columns have not changed is reused."""
        changes = self._changes
        if len(run) > 1 or not kept.all():
            table = _without_rows(self._edited_table(run, rows, list(self._columns)), kept)
            return [self._transaction.write_index("index", table)] if len(table) else []
        changed = [name for name, cells in changes.cells.items() if len(cells.within(rows).rows)]
        changed = list(dict.fromkeys([*changes.columns, *changed]))
        files = [self._write_columns(self._edited_table(run, rows, changed))] if changed else []
        outdated = {*changed, *changes.dropped} & self._old.columns.keys()
        for file in run[0].index:
            # Old values must go, or dropping a column and appending to it would bring them back.
            if outdated and (file.columns is None or outdated.intersection(file.columns)):
                table = index.read_file(self._store.storage, file, list(self._old.columns))
                if staying := [name for name in table.column_names if name not in outdated]:
                    same = len(staying) == table.num_columns
                    files.append(file if same else self._write_columns(table.select(staying)))
            else:
                files.append(file)
        return files

    def _edited_table(self, run: list[Part], rows: range, names: list[str]) -> pa.Table:
        """Return some columns of a part with their new values, before any row is deleted."""
        changes = self._changes
        stored = [n for n in names if n in self._old.columns and n not in changes.dropped]
        table = index.stack(
            [index.read_part(self._store.storage, p, stored, as_stored=True) for p in run]
        )
        found = dict(zip(stored, table.columns, strict=True))
        found |= {name: column[rows.start : rows.stop] for name, column in changes.columns.items()}
        for name in names:
            found.setdefault(name, pa.chunked_array([pa.nulls(len(rows))]))
            if name in changes.cells:
                found[name] = changes.cells[name].within(rows).put_into(found[name])
        return pa.table({name: found[name] for name in names})

    def _write_columns(self, table: pa.Table) -> File:
        return replace(self._transaction.write_index("index", table), columns=table.column_names)


def _without_rows(table: pa.Table, kept: np.ndarray) -> pa.Table:
    # pa.array would import pandas to convert NumPy's booleans.
    bits = pa.py_buffer(np.packbits(kept, bitorder="little"))
    return table.filter(pa.Array.from_buffers(pa.bool_(), len(kept), [None, bits]))
