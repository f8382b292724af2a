"""Changing rows within the blocks of a columnar dataset."""

import json
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from shards.errors import SampleError
from shards.format import rows
from shards.format.blocks import Sample
from shards.format.columnar import Layout

from .changes import Cells, Fields


def check_fields(sample: Sample, computed: Collection[str], layout: Layout) -> None:
    """Refuse a field that a row has no place for."""
    copies = {"cls": layout.stored.label, "txt": layout.stored.text}
    for name in sample.keys() - {"__key__", "json", *computed}:
        if copies.get(name) is None:
            raise SampleError(
                f"a row of a columnar dataset has no field {name!r}. Add it with compute"
            )
    if unknown := json.loads(sample["json"]).keys() - set(layout.schema.names):
        raise SampleError(f"the table has no column {min(unknown)!r}. Add it with add_columns")


def apply_updates(
    table: pa.Table, updates: Mapping[int, Fields], kept: np.ndarray, layout: Layout
) -> pa.Table:
    """Apply updates to a block's rows, given by position, and drop the rows not `kept`."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, cells in _updated_cells(updates, layout).items():
        columns[name] = cells.put_into(columns[name])
    if (label := layout.stored.label) and (
        places := sorted(p for p in updates if "cls" in updates[p])
    ):
        labels = [updates[place]["cls"] and int(updates[place]["cls"]) for place in places]
        cells = Cells(np.array(places), pa.chunked_array([labels], pa.int64()))
        columns[label] = cells.put_into(columns[label])
    return pa.Table.from_arrays(list(columns.values()), schema=layout.block_schema).filter(kept)


def updated_column(
    name: str, column: pa.ChunkedArray, updates: Mapping[int, Fields], layout: Layout
) -> pa.ChunkedArray:
    """Return one of the table's columns, with the values that some updates give it."""
    cells = _updated_cells(updates, layout).get(name)
    return column if cells is None else cells.put_into(column)


def _updated_cells(updates: Mapping[int, Fields], layout: Layout) -> dict[str, Cells]:
    """Return the values of the updated rows, for each of the table's columns."""
    places = np.array(sorted(place for place in updates if "json" in updates[place]), np.int64)
    description = {"schema": layout.stored.schema, "fields": {}}
    table = rows.restore([updates[place] for place in places.tolist()], description)
    return {
        name: Cells(places, pa.chunked_array([rows.plain(table[name].combine_chunks())]))
        for name in table.column_names
    }
