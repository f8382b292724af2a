"""From the values of a label column to class numbers."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any
from unicodedata import normalize

import pyarrow as pa

from shards.errors import OptionError, SampleError
from shards.format import rows

from ..files.division import Span
from .base import Batch, Read, Table, format_names

_MOST_CLASSES = 1_000_000


def class_names(
    table: Table, column: str, feature: Mapping[str, Any], notes: list[str]
) -> list[str] | None:
    """Return Hugging Face's class names, or the sorted labels of all files. None for numbers."""
    kind = value_type(table.schema.field(column).type)
    if pa.types.is_integer(kind):
        return feature.get("names")
    if pa.types.is_boolean(kind):
        return ["false", "true"]
    if pa.types.is_floating(kind) or pa.types.is_null(kind):
        return None
    if not rows.is_text(kind):
        raise OptionError(
            f"--label-column takes whole numbers or text, but {column!r} holds {kind}. "
            "Leave the option out: the column is in json anyway."
        )
    found: set[str] = set()
    topic = "labels", column, table.schema.field(column).metadata
    look = partial(_distinct_labels, table.read_span, column)
    for span_labels in table.division.gather_findings(topic, look, set[str]).values():
        found |= span_labels
        _check_count(found, column)
    classes = sorted(found - {""})
    first: dict[str, str] = {}
    if twins := [name for name in classes if first.setdefault(_fold(name), name) != name]:
        pairs = [name for twin in twins for name in (first[_fold(twin)], twin)]
        notes.append(f"These are separate classes, though they look alike: {format_names(pairs)}.")
    return classes


def class_number(label: Any, classes: Mapping[str, int] | None) -> int | None:
    """Return a row's class, or None if it has no label. `classes` is for a column of text."""
    if classes is not None:
        return classes.get(_label_text(label))
    if label is None or label == "NaN":
        return None
    if isinstance(label, str) or label != int(label):
        raise SampleError(f"its label is {label}, which is not a whole number")
    return int(label)


def value_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of a column's values, however they are encoded."""
    if isinstance(kind, pa.BaseExtensionType):
        return value_type(kind.storage_type)
    return value_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _label_text(label: Any) -> str:
    if label is None:
        return ""
    return normalize("NFC", label.strip()) if isinstance(label, str) else json.dumps(label)


def _fold(name: str) -> str:
    return normalize("NFKC", name).casefold().rstrip(".")


def _distinct_labels(read: Read, column: str, span: Span) -> set[str]:
    found: set[str] = set()
    for batch in read(span, [column]):
        if isinstance(batch, Batch):
            values = rows.plain(batch.rows[0]).unique()
            distinct = pa.record_batch(
                [values], pa.schema([batch.rows.schema[0].with_type(values.type)])
            )
            found.update(_label_text(row[column]) for row in rows.spell(distinct))
            _check_count(found, column)
    return found


def _check_count(found: set[str], column: str) -> None:
    if len(found) > _MOST_CLASSES:
        raise OptionError(
            f"{column!r} has over {_MOST_CLASSES:,} different labels. For text that is no "
            "class, use --text-column."
        )
