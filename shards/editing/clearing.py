"""Clearing the results of `compute` for the samples whose inputs an edit changes."""

import logging
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from shards.checks import counted
from shards.format import media
from shards.reader.dataset.store import Store
from shards.reader.order.arrays import Ints

from . import new_columns
from .changes import Cells, Changes, ComputedField

_NO_ROWS = np.zeros(0, np.int64)

_log = logging.getLogger("shards")


def recorded_inputs(store: Store) -> dict[str, list[str]]:
    """Return the inputs of each result. A field without a record may depend on any other."""
    names = store.names
    unknown = dict.fromkeys(sorted(names.computed), sorted(names.fields - names.computed))
    return unknown | (store.manifest.inputs or {})


def clear_outdated(store: Store, changes: Changes) -> str:
    """Add to `changes` the clearing of every result that they outdate, and describe it."""
    renewed = {*changes.dropped, *changes.columns, *changes.inputs}
    results = {
        name: inputs for name, inputs in recorded_inputs(store).items() if name not in renewed
    }
    cleared = dict.fromkeys(results, _NO_ROWS)
    used = {name for inputs in results.values() for name in inputs}
    pending = list(_changed_rows(store, changes, used).items()) if results else []
    while pending:
        changed, rows = pending.pop()
        aliases = _aliases_of(changed, store.names.fields)
        for name in (name for name, inputs in results.items() if not aliases.isdisjoint(inputs)):
            given = np.fromiter(changes.given.get(name, ()), np.int64)
            new = np.setdiff1d(rows, np.concatenate([cleared[name], given, changes.deleted]))
            if len(new := _rows_with_value(store, name, new)):
                cleared[name] = np.union1d(cleared[name], new)
                pending.append((name, new))
    phrases = []
    for name, rows in cleared.items():
        if len(rows):
            _clear(store, changes, name, rows)
            phrases.append(f"Cleared {name} for {counted(len(rows), 'sample')}.")
    if phrases:
        _log.warning("%s What they were computed from has changed.", " ".join(phrases))
    return " ".join(phrases)


def _changed_rows(store: Store, changes: Changes, used: Collection[str]) -> Mapping[str, Ints]:
    """Return the rows in which each field, and each of the `used` columns, gets another value."""
    by_name = {name: set(rows) for name, rows in changes.in_table.items()}
    for row, fields in changes.samples.items():
        for name in fields:
            by_name.setdefault(name, set()).add(row)
    found = {name: np.array(sorted(rows), np.int64) for name, rows in by_name.items()}
    found |= {name: field.rows for name, field in changes.computed.items()}
    for name in {*changes.columns, *changes.cells}.intersection(used, store.names.indexed):
        rows, new = changes.values_of(name, store.manifest.samples)
        differing = new_columns.rows_that_differ(store.columns([name], rows)[name], new)
        found[name] = np.union1d(found.get(name, _NO_ROWS), rows[differing])
    return found


def _aliases_of(name: str, fields: Collection[str]) -> set[str]:
    """Return a field's name, and an alias such as "image" or "images" that stands for it."""
    if (medium := media.of_field(name)) is None:
        return {name}
    if medium.list_fields([name]):
        return {name, medium.plural}
    is_main = "." not in name or medium.main_field(sorted({*fields, name})) == name
    return {name, medium.name} if is_main else {name}


def _rows_with_value(store: Store, name: str, rows: Ints) -> Ints:
    if not len(rows):
        return rows
    if name in store.names.computed:
        return rows[store.layers[name].present[rows]]
    return rows[store.columns([name], rows)[name].is_valid().to_numpy()]


def _clear(store: Store, changes: Changes, name: str, rows: Ints) -> None:
    if name in store.names.computed:
        changes.computed[name] = ComputedField(rows, {})
        return
    nulls = pa.nulls(len(rows), store.columns([name], rows)[name].type)
    values = pa.chunked_array([nulls])
    if name in changes.cells:
        given = changes.cells[name]
        rows, values = np.append(rows, given.rows), pa.chunked_array([nulls, *given.values.chunks])
    order = rows.argsort()
    changes.cells[name] = Cells(rows[order], values.take(order))
