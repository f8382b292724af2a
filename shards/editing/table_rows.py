"""Keeping a dataset that was converted from a table consistent when it is edited.

Such a sample holds its whole row in `json`, from which `export` restores the table. Its other
fields and its index columns are copies of that row's values.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import CorruptError, SampleError
from shards.format import codecs, rows
from shards.format.blocks import Sample

_COPIED = ("cls", "json", "npy")  # Fields with these extensions, and texts, repeat a row's value.


def noting_edits(metadata: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """The metadata, with a note of those columns that may now differ from the rows in `json`."""
    description = metadata.get(rows.METADATA)
    if not isinstance(description, dict):
        return metadata
    edited = set(columns).intersection(description.get("index", ()))
    edited.update(metadata.get(rows.EDITED, ()))
    return metadata | {rows.EDITED: sorted(edited)} if edited else metadata


def follow(old: Sample, new: Sample, metadata: Mapping[str, Any]) -> dict[str, pa.Array]:
    """Bring `json` in `new` into line with its other fields. Give the index's changed copies."""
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
                    after[column] = _cell(field, old, new, before.get(column), metadata)
                    new["json"] = msgspec.json.encode(after)
                elif row_changed and new.get(field) == old.get(field):
                    raise SampleError(
                        f"its column {column!r} is also the field {field!r}: give both"
                    )
        table = rows.restore([new], description)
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


def _is_copy(field: str, data: bytes | None, cell: Any) -> bool:
    """Whether a field repeats its column's value, unlike the bytes of a file that it names."""
    if field.rpartition(".")[2] in _COPIED:
        return True
    if isinstance(cell, str) and data is not None:
        return cell.encode() == data
    return codecs.codec_of(field) is codecs.codec_of("txt")


def _cell(field: str, old: Sample, new: Sample, cell: Any, metadata: Mapping[str, Any]) -> Any:
    """What the row must hold for a field's new value."""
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
