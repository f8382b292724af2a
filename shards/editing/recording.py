"""Recording the samples and values that an edit removes, so that `split` keeps its parts."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.format import origins
from shards.format.manifest import Origins
from shards.reader.dataset.store import Store
from shards.reader.order.arrays import Ints
from shards.writer.transaction import Transaction

from . import new_columns
from .changes import Changes, rows_within

_TINY_FILE_BYTES = 16 << 10


def next_origins(transaction: Transaction, store: Store, changes: Changes) -> Origins | None:
    """Write the origins of the version that `changes` make of `store`, and return them."""
    old = origins.of(store.manifest)
    gone = rows_within(changes.deleted, range(old.samples))
    # A dropped column's records end here, since a later column may reuse its name.
    ended = changes.dropped.intersection(store.names.indexed) - changes.inputs.keys()
    changed = dict(_changed_rows(store, changes, ended))
    if not (len(gone) or changed or (ended and store.manifest.origins)):
        return store.manifest.origins
    tables = [
        table for name, rows in changed.items() for table in _origin_records(store, rows, [name])
    ]
    if len(gone):
        names = [name for name in store.names.columns if name != "key" and name not in ended]
        tables += _origin_records(store, gone, names, deleted=True)
    files, new = list(old.files), pa.concat_tables([origins.SCHEMA.empty_table(), *tables])
    # Merge small files, so that there are few. If some records have ended, rewrite all.
    while files and (ended or files[-1].size <= max(_TINY_FILE_BYTES, 2 * new.nbytes)):
        earlier = origins.read(store.storage, [files.pop()])
        stays = pc.invert(pc.is_in(earlier["column"], pa.array(ended, pa.string())))
        new = pa.concat_tables([earlier.filter(stays), new])
    if len(new):
        files.append(transaction.write_index("origins", new))
    return Origins(old.samples - len(gone), files, sorted({*old.changed} - ended | changed.keys()))


def _changed_rows(store: Store, changes: Changes, ended: set[str]) -> Iterator[tuple[str, Ints]]:
    """Yield the rows in which each column changes. An all-null column has nothing to record."""
    for name, table_rows in changes.in_table.items():
        if store.names.is_in_blocks(name):
            yield name, np.array(sorted(table_rows), np.int64)
    for name in {*changes.columns, *changes.cells}.intersection(store.names.indexed) - ended:
        stored = store.columns([name], None)[name]
        if stored.null_count < len(stored):
            rows, new = changes.values_of(name, len(stored))
            if len(rows := rows[new_columns.rows_that_differ(stored.take(rows), new)]):
                yield name, rows


def _origin_records(
    store: Store, rows: Ints, names: list[str], deleted: bool = False
) -> list[pa.Table]:
    table = store.columns(["key", *names], rows)
    keys = origins.hashes(table["key"])
    found = [origins.records(keys, origins.DELETED, keys * 0)] if deleted else []
    for name in (name for name in names if origins.is_recorded(table[name].type)):
        if not deleted or table[name].null_count < len(rows):
            # For a deleted row, null is the default.
            found.append(origins.records(keys, name, origins.hashes(table[name])))
    return found
