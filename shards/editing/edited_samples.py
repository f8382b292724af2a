"""Working out all that follows from updating one sample, before any of it is applied."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import OptionError, SampleError
from shards.format import images, manifest
from shards.format.blocks import Sample
from shards.format.names import Names
from shards.reader.dataset.dataset import Dataset

from . import columnar_blocks, new_columns, table_rows, updates
from .changes import Changes
from .edited_columns import EditedColumns


class Update(NamedTuple):
    """The change to one sample."""

    row: int
    key: str
    fields: dict[str, bytes | None]  # The fields that get new bytes, or None where one is removed.
    cells: dict[str, pa.Array]  # New values for index columns.
    given: list[str]  # The names that the user has set, even to the values that they had.
    in_table: list[str]  # The columns that change in its row of a table.


class EditedSamples:
    """Plans updates against the samples as earlier `changes` left them. It changes nothing."""

    def __init__(
        self, dataset: Dataset, names: Names, changes: Changes, columns: EditedColumns
    ) -> None:
        self._dataset, self._names, self._changes, self._columns = dataset, names, changes, columns
        (self._store,) = dataset._view.stores

    def update(
        self, row: int, key: str, fields: dict[str, Any], columns: dict[str, Any], classes: Any
    ) -> Update:
        """Plan what `Editor.update` does. `classes` are those in the metadata."""
        names, given = self._names, [*fields, *columns]
        self._place_label(key, fields, columns)
        table_values = {}
        for name in list(columns):
            names.check_unambiguous(name)
            if (column := names.table_column(name)) is not None:
                table_values[column] = (
                    columns.pop(name) if names.is_in_blocks(name) else columns[name]
                )
            else:
                self._columns.check_known(name)
                names.check_new_column(name)
        cells = {
            n: self._columns.cast_to_column(n, new_columns.array_of(n, [v]))
            for n, v in columns.items()
        }
        update = Update(row, key, {}, {}, [], [])
        if fields or table_values:
            update = self._plan_field_update(row, fields, table_values)
        # The user's value for a column wins, unless the table's row had to round it.
        copied = {name: cell for name, cell in update.cells.items() if name in names.copies}
        update = update._replace(cells=update.cells | cells | copied, given=given)
        _check_label(update, classes)
        return update

    def updates_for_columns(
        self, columns: Mapping[str, pa.ChunkedArray], alive: np.ndarray
    ) -> list[Update]:
        """Plan the updates that keep a table's rows equal to new index copies of its columns."""
        copies = {name: self._names.copies[name] for name in columns if name in self._names.copies}
        changed = np.zeros(len(alive), bool)
        for name in copies:
            stored = name in self._names.indexed
            changed |= (
                new_columns.rows_that_differ(self._columns.column(name), columns[name])
                if stored
                else True
            )
        found = []
        for row in np.flatnonzero(changed & alive).tolist():
            table_values = {column: columns[name][row].as_py() for name, column in copies.items()}
            update = self._plan_field_update(row, {}, table_values)
            found.append(
                update._replace(cells={n: c for n, c in update.cells.items() if n not in copies})
            )
        return found

    def check_editable(self) -> None:
        if manifest.FOREIGN in self._store.manifest.requires:
            raise OptionError(
                f"{self._names.url} indexes another writer's tars, whose samples cannot be changed "
                "or deleted. Convert it first, or add a column and filter by that."
            )

    def _place_label(self, key: str, fields: dict[str, Any], columns: dict[str, Any]) -> None:
        """Move a new label to where the dataset keeps its labels: the field, or only a column."""
        if "cls" in self._names.fields:
            source, target = columns, fields
        elif "cls" in fields and (self._names.is_in_blocks("cls") or self._has_labels()):
            source, target = fields, columns
        else:
            return
        if "cls" in source:
            if source is columns:
                self._names.check_unambiguous("cls")
            label = source.pop("cls")
            if target.setdefault("cls", label) != label:
                raise OptionError(f"Sample {key!r}: the field cls and the column cls differ.")
            if target is columns and isinstance(label, bytes | str) and label.strip().isdigit():
                columns["cls"] = int(label)

    def _has_labels(self) -> bool:
        return self._columns.has_values("cls")

    def _plan_field_update(
        self, row: int, fields: dict[str, Any], table_values: dict[str, Any]
    ) -> Update:
        self.check_editable()
        names, metadata, old = self._names, self._store.manifest.metadata, self._read_sample(row)
        try:
            for name in fields.keys() & set(names.columns) - names.fields - {"cls", images.MAIN}:
                raise SampleError(f"{name!r} is a column. Give it under columns=")
            new = updates.apply_fields(old, fields, names.computed)
            if table_values:
                new |= table_rows.set_row_values(new, table_values, fields, metadata)
                new = {name: data for name, data in new.items() if data is not None}
            updates.check_image_tokens(old, new, metadata)
            copies = table_rows.sync_row(old, new, metadata)
            if layout := self._store.layout:
                columnar_blocks.check_fields(new, names.computed, layout)
            value = partial(self._columns.value, row=row)
            columns = updates.recount_columns(old, new, value, names.indexed)
        except SampleError as error:
            raise SampleError(f"Sample {old['__key__']!r}: {error}.") from error.__cause__
        columns |= {name: values for name, values in copies.items() if name in names.indexed}
        for name, values in updates.derived_columns(old, new, names.computed).items():
            # A column of another type is the user's own, such as a duration in milliseconds.
            fits = names.indexed.get(name, "null") in ("null", str(values.type))
            if fits and (name in names.indexed or name not in names.omitted):
                columns.setdefault(name, values)
        changed = {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
        cells = {
            name: self._columns.cast_to_column(name, values) for name, values in columns.items()
        }
        in_table = (
            table_rows.changed_columns(old, new) if names.tabled and "json" in changed else []
        )
        return Update(row, old["__key__"], changed, cells, [], in_table)

    def _read_sample(self, row: int) -> Sample:
        dropped = self._changes.dropped & self._store.names.computed
        sample = self._dataset._rows.sample(row)  # Its long recordings stay where they are.
        stored = {name: data for name, data in sample.items() if name not in dropped}
        found = stored | self._changes.samples.get(row, {})
        return {name: data for name, data in found.items() if data is not None}


def _check_label(update: Update, classes: Any) -> None:
    label = update.cells["cls"][0].as_py() if "cls" in update.cells else None
    # A negative label is the usual mark of a sample that has none.
    if label is not None and isinstance(classes, list) and label >= len(classes):
        raise SampleError(
            f"Sample {update.key!r}: there is no class {label} among the {len(classes)} in the "
            "metadata. Add its name to metadata['classes'] first."
        )
