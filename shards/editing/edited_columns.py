"""A dataset's columns, with the edits that an Editor has made so far."""

from typing import Any

import numpy as np
import pyarrow as pa

from shards.errors import OptionError
from shards.format.names import Names
from shards.reader.dataset.store import Store

from . import columnar_blocks, new_columns
from .changes import Cells, Changes


class EditedColumns:
    """Records new columns in `changes` and `names`, and holds the edits of single values."""

    def __init__(self, store: Store, names: Names, changes: Changes) -> None:
        self._store, self._names, self._changes = store, names, changes
        self._stored: dict[str, pa.ChunkedArray] = {}  # The stored columns that have been read.
        self._cells: dict[str, dict[int, pa.Array]] = {}  # Each is an array of one value.
        self._types: dict[str, pa.DataType] = {}  # The types of the columns with edited values.

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a column with its edits so far. Deleted samples are still in it."""
        if (layout := self._store.layout) and self._names.is_in_blocks(name):
            return columnar_blocks.updated_column(
                name, self._base_column(name), self._changes.samples, layout
            )
        self.check_known(name)
        column = self._base_column(name)
        return self._cells_of(name).put_into(column) if name in self._cells else column

    def value(self, name: str, row: int) -> Any:
        """Return one value of an index column, with any edit."""
        cell = self._cells.get(name, {}).get(row)
        return (self._base_column(name)[row] if cell is None else cell[0]).as_py()

    def has_values(self, name: str) -> bool:
        """Whether an index column has, or has had in this edit, any value that is not null."""
        column = self._base_column(name)
        return name in self._cells or column.null_count < len(column)

    def cast_to_column(self, name: str, values: pa.Array) -> pa.Array:
        """Cast one value to its column's type. If the column has none yet, the value decides."""
        column_type = self._type_of(name)
        if pa.types.is_null(column_type):
            values = new_columns.to_index_type(name, values).combine_chunks()
        return new_columns.cast_exactly(name, values, column_type)

    def put(self, name: str, column: pa.ChunkedArray) -> None:
        """Add or replace a whole column."""
        self._forget(name)
        self._changes.columns[name] = column
        self._names.indexed[name] = str(column.type)

    def set(self, name: str, row: int, cell: pa.Array) -> None:
        """Set one value, which comes from `cast_to_column`."""
        if name not in self._names.indexed:  # The dataset's first sound, video or list.
            self.put(name, pa.chunked_array([pa.nulls(self._store.manifest.samples, cell.type)]))
        self._cells.setdefault(name, {})[row] = cell
        if not pa.types.is_null(cell.type):
            self._types[name] = cell.type

    def drop(self, name: str) -> None:
        self._forget(name)
        self._changes.columns.pop(name, None)
        self._names.indexed.pop(name, None)

    def cells(self) -> dict[str, Cells]:
        """Return the single values that have been set."""
        return {name: self._cells_of(name) for name in self._cells}

    def check_known(self, name: str) -> None:
        if name not in self._names.indexed:
            raise OptionError(
                f"The index has no column {name!r}. It has {', '.join(self._names.indexed)}, and "
                "add_columns adds others."
            )

    def _forget(self, name: str) -> None:
        self._cells.pop(name, None)
        self._types.pop(name, None)

    def _type_of(self, name: str) -> pa.DataType:
        if name not in self._types:
            self._types[name] = (
                self._base_column(name).type if name in self._names.indexed else pa.null()
            )
        return self._types[name]

    def _cells_of(self, name: str) -> Cells:
        rows, kind = sorted(self._cells[name]), self._type_of(name)
        cells = (self._cells[name][row] for row in rows)
        values = pa.concat_arrays([c if c.type == kind else pa.nulls(1, kind) for c in cells])
        return Cells(np.array(rows, np.int64), pa.chunked_array([values]))

    def _base_column(self, name: str) -> pa.ChunkedArray:
        """Return a column as it was stored or added, without the edits of single values."""
        if name in self._changes.columns:
            return self._changes.columns[name]
        if name not in self._stored:
            self._stored[name] = self._store.columns([name], None)[name]
        return self._stored[name]
