"""Keeping a dataset that was converted from a table consistent when it is edited.

Such a sample holds its whole row in `json`, from which `export` restores the table. Its other
fields and its index columns are copies of that row's values.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import CorruptError, SampleError
from shards.format import codecs, rows
from shards.format.blocks import Sample

from . import new_columns

_COPIED = ("cls", "json", "npy")  # Fields with these extensions, and texts, repeat a row's value.


def set_row_values(
    sample: Sample, values: Mapping[str, Any], given: Collection[str], metadata: Mapping[str, Any]
) -> dict[str, bytes | None]:
    """Set some columns in a sample's row, and return the fields that change with them.

    The fields that are `given` by the user are left alone.
    """
    description = metadata[rows.METADATA]
    schema, before = rows.schema_of(description), json.loads(sample["json"])
    after = dict(before)
    for name, value in values.items():
        field = schema.field(name)
        field = field.with_type(rows.plain_type(field.type)).with_nullable(True)
        array = new_columns.cast_exactly(name, new_columns.array_of(name, [value]), field.type)
        after |= rows.spell(pa.record_batch([array], pa.schema([field])))[0]
    fields: dict[str, bytes | None] = (
        {"json": msgspec.json.encode(after)} if after != before else {}
    )
    for name, column in description["fields"].items():
        if name not in given and after.get(column) != before.get(column):
            fields[name] = _field_for_cell(
                name, sample, before.get(column), after[column], metadata
            )
    return fields


def _field_for_cell(
    name: str, sample: Sample, before: Any, after: Any, metadata: Mapping[str, Any]
) -> bytes | None:
    """Return a field's new bytes after the cell that it repeats has changed."""
    classes = metadata.get("classes") or []
    if _is_copy(name, sample.get(name), before):
        if after is None:
            return None
        if name != "cls":
            return codecs.encode(name, np.asarray(after) if name.endswith("npy") else after)
        if isinstance(after, str) and after in classes:
            return b"%d" % classes.index(after)
        if type(after) is int and (before is None or before == int(sample["cls"])):
            return b"%d" % after
    raise SampleError(f"the field {name!r} does not follow from the column's new value: give both")


def sync_row(old: Sample, new: Sample, metadata: Mapping[str, Any]) -> dict[str, pa.Array]:
    """Update `json` in `new` to match its other fields, and return the changed index columns."""
    description = metadata.get(rows.METADATA)
    if not isinstance(description, dict) or "json" not in old:
        return {}
    try:
        before = json.loads(old["json"])
        after = json.loads(new["json"]) if "json" in new else None
        if not isinstance(after, dict):
            raise ValueError("it must be a JSON object")
        for field, column in description["fields"].items():
            if _is_copy(field, old.get(field), before.get(column)):
                row_changed = after.get(column) != before.get(column)
                if new.get(field) != old.get(field) and not row_changed:
                    after[column] = _cell_for_field(field, old, new, before.get(column), metadata)
                    new["json"] = msgspec.json.encode(after)
                elif row_changed and new.get(field) == old.get(field):
                    raise SampleError(
                        f"its column {column!r} is also the field {field!r}: give both"
                    )
        table = rows.restore([new], description)
        for column in (column for column in after if after[column] != before.get(column)):
            spelled = json.dumps(after[column]).lower().count("inf")
            if (
                column in table.column_names
                and new_columns.count_infinities(table[column]) > spelled
            ):
                raise ValueError(f"{column!r} is {table[column].type}, which cannot hold so much")
    except (CorruptError, ValueError) as error:
        raise SampleError(
            f"its json must stay a row of the table that it came from ({error})"
        ) from None
    copies = {}
    for name, column in description["index"].items():
        if after.get(column) != before.get(column):
            values = table[column].combine_chunks()
            length = rows.is_length(name, column)
            copies[name] = pc.utf8_length(values.cast(pa.large_string())) if length else values
    return copies


def changed_columns(old: Sample, new: Sample) -> list[str]:
    """Return the columns in which two rows differ."""
    before, after = json.loads(old["json"]), json.loads(new["json"])
    return [name for name in before | after if before.get(name) != after.get(name)]


def _is_copy(field: str, data: bytes | None, cell: Any) -> bool:
    """Whether a field repeats its column's value, and is not the file that the value names."""
    if field.rpartition(".")[2] in _COPIED:
        return True
    if isinstance(cell, str) and data is not None:
        return cell.encode() == data
    return codecs.codec_of(field) is codecs.codec_of("txt")


def _cell_for_field(
    field: str, old: Sample, new: Sample, cell: Any, metadata: Mapping[str, Any]
) -> Any:
    """Return the row's new cell after the field that repeats it has changed."""
    if field not in new:
        return None
    if field != "cls":
        value = codecs.decode(field, new[field])
        value = value.tolist() if hasattr(value, "tolist") else value
        return value.decode() if isinstance(value, bytes) else value
    label, classes = int(new[field]), metadata.get("classes") or []
    if "cls" in old and cell == int(old["cls"]):
        return type(cell)(label)
    if isinstance(cell, str | None) and 0 <= label < len(classes):
        return classes[label]
    raise SampleError(f"the table has no spelling for the class {label}: give its json too")
