"""A description of an edit, before anything is written. Rows are those of the old version."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.format import index
from shards.format.computed import Layer
from shards.reader.order.arrays import Ints

Fields = dict[str, Any]  # A sample's "__key__", and new bytes by field. None removes a field.


class Cells(NamedTuple):
    """New values for some rows of a column."""

    rows: Ints  # In ascending order.
    values: pa.ChunkedArray

    def within(self, rows: range) -> "Cells":
        """Return the cells that lie in a range of rows, counted from its start."""
        low, high = self.rows.searchsorted([rows.start, rows.stop])
        return Cells(self.rows[low:high] - rows.start, self.values[low:high])

    def put_into(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the column with these values."""
        if len(self.rows) in (0, len(column)):
            return self.values if len(self.rows) else column
        places = np.arange(len(column))
        places[self.rows] = len(column) + np.arange(len(self.rows))
        both = index.stack([pa.table({"value": column}), pa.table({"value": self.values})])
        return both["value"].take(places)


class ComputedField(NamedTuple):
    """Shards that have been written for a field. They replace the values of `rows`."""

    rows: Ints  # In ascending order.
    runs: dict[int, Layer]  # Keyed by the number of the first sample block that each covers.


@dataclass(kw_only=True)
class Changes:
    """The changes apply in this order: drops, whole columns, single values, deletions."""

    metadata: dict[str, Any]
    dropped: set[str] = field(default_factory=set)  # Columns and computed fields.
    columns: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    cells: dict[str, Cells] = field(default_factory=dict)
    computed: dict[str, ComputedField] = field(default_factory=dict)
    samples: dict[int, Fields] = field(default_factory=dict)
    deleted: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # In ascending order.
    # By name: the rows whose value the user has set, and the rows where a table's column changes.
    given: dict[str, set[int]] = field(default_factory=dict)
    in_table: dict[str, set[int]] = field(default_factory=dict)
    # What each computed result depends on.
    inputs: dict[str, set[str]] = field(default_factory=dict)

    def values_of(self, name: str, count: int) -> Cells:
        """Return all the new values of a column, in a dataset of `count` rows."""
        if name not in self.columns:
            return self.cells[name]
        column = self.columns[name]
        column = self.cells[name].put_into(column) if name in self.cells else column
        return Cells(np.arange(count), column)


def rows_within(rows: Ints, span: range) -> Ints:
    """Return those of some ascending rows that lie in a span, counted from its start."""
    return rows[slice(*rows.searchsorted([span.start, span.stop]))] - span.start
