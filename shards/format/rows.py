"""Rows of an Arrow table as JSON values, and back. docs/format.md specifies these spellings.

They are part of format version 1: whatever was stored with them must read the same for ever.
"""

import base64
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shards.errors import CorruptError, SourceError
from shards.format import media

METADATA = "__table__"
# Optional in the metadata: index columns whose edited values override those in `json`.
EDITED = "__edited__"
# Marks a text column that holds JSON of no one type. A row has the value, not its text.
ANY_JSON = {b"shards.json": b"true"}

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY_SECONDS = 86_400
_ERA_DAYS = 146_097  # The calendar repeats every 400 years.
_EPOCH = date(1970, 1, 1).toordinal()
_DATE = re.compile(r"([+-]?\d{4,})-(\d\d)-(\d\d)")
_TIME = re.compile(r"(\d\d):(\d\d):(\d\d)(?:\.(\d+))?Z?")


class _Spelling(NamedTuple):
    """How a value that is not null is written and read. Dates and times count their unit."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    plain = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return plain or types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind,
        pa.ListType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType,
    ) and not types.is_map(kind)


def plain(array: pa.Array) -> pa.Array:
    """Undo extensions, dictionaries and views, so that a slice does not hold the whole array."""
    if isinstance(array.type, pa.BaseExtensionType):
        return plain(array.storage)
    if types.is_dictionary(array.type):
        return plain(array.dictionary_decode())
    whole = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return array.cast(whole[array.type]) if array.type in whole else array


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that `plain` gives for values of this one."""
    return plain(pa.nulls(0, kind)).type


def key_text(value: Any) -> str:
    """The key that a spelled value stands for."""
    if isinstance(value, float) and value.is_integer():  # As pandas has them once one is missing.
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def check(schema: pa.Schema, where: str) -> None:
    """Refuse a schema whose values would not come back as they are."""
    for field in schema:
        if schema.names.count(field.name) > 1:
            raise SourceError(f"{where} has two columns named {field.name!r}. Rename one.")
        try:
            _build_array([None], field)
        except (TypeError, pa.ArrowException):
            raise SourceError(
                f"{where}: column {field.name!r} has the type {field.type}, which cannot be "
                "stored and given back unchanged. Cast the column to another type, or drop it."
            ) from None


def describe(
    schema: pa.Schema, key: str | None, fields: Mapping[str, str], index: Mapping[str, str]
) -> dict[str, Any]:
    """Make a dataset's METADATA entry. `key`, `fields` and `index` say which column filled what."""
    return {
        "schema": base64.b64encode(schema.serialize()).decode(),
        "key": key,
        "fields": dict(sorted(fields.items())),
        "index": dict(index),
    }


def is_length(name: str, column: str) -> bool:
    """Whether an index column holds the length of a table's text, and not a copy of its value."""
    return name.endswith(f"{column}_length")


def fields_beyond(fields: Iterable[str], description: Mapping[str, Any]) -> list[str]:
    """Return those of a dataset's fields that did not come from its table."""
    filled = {"json", *description.get("fields", ())}
    fields = list(fields)
    for medium in media.MEDIA:  # A main file is stored under its format's extension.
        filled.update(medium.extensions if medium.name in filled else ())
        filled.update(medium.list_fields(fields) if medium.plural in filled else ())
    return [field for field in fields if field not in filled]


def schema_of(description: Mapping[str, Any]) -> pa.Schema:
    """The schema that `describe` was given."""
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(description["schema"])))
    except (KeyError, TypeError, ValueError, OSError, pa.ArrowException) as error:
        raise CorruptError(
            f"The metadata {METADATA!r} holds no Arrow schema ({error}). Convert the table again."
        ) from None


def spell(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return each row as a dict of values that strict JSON can hold."""
    columns = []
    for field, array in zip(batch.schema, batch.columns, strict=True):
        values = _spell(array)
        if field.metadata == ANY_JSON:
            values = _map_non_null(partial(json.loads, parse_constant=str), values)
        columns.append(values)
    return _columns_to_rows(batch.schema.names, columns, len(batch))


def restore(samples: Iterable[Mapping[str, Any]], description: Mapping[str, Any]) -> pa.Table:
    """Rebuild the rows that stored samples, with bytes by field, were made from."""
    schema = schema_of(description)
    try:
        rows = [_whole_row(sample, description["fields"], schema) for sample in samples]
        arrays = [_build_array([row[field.name] for row in rows], field) for field in schema]
        return pa.Table.from_arrays(arrays, schema=schema)
    except (LookupError, TypeError, ValueError, ArithmeticError, pa.ArrowException) as error:
        raise CorruptError(
            f"A sample does not fit the table's schema ({error!r}). "
            "Only samples that were converted from the table can be restored."
        ) from None


def _whole_row(
    sample: Mapping[str, Any], fields: Mapping[str, str], schema: pa.Schema
) -> dict[str, Any]:
    """Return the row in `json`, with the bytes that were moved to other fields put back."""
    row = json.loads(sample["json"])
    for name, column in fields.items():
        field = name if name in sample else media.aliases(tuple(sample)).get(name, name)
        if name in media.BY_PLURAL and name not in sample:
            files = [sample[each] for each in media.BY_PLURAL[name].list_fields(sample)]
            for cell, file in zip(row.get(column) or (), files, strict=False):
                if isinstance(cell, dict):
                    cell.setdefault("bytes", file)
        elif column not in row:
            row[column] = sample[field]
        elif row[column] and types.is_struct(kind := schema.field(column).type):
            row[column] |= {f.name: sample[field] for f in kind if f.name not in row[column]}
    return row


def _map_non_null(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else function(value) for value in values]


def _columns_to_rows(
    names: list[str], columns: list[list[Any]], count: int
) -> list[dict[str, Any]]:
    cells = zip(*columns, strict=True) if columns else [()] * count
    return [dict(zip(names, row, strict=True)) for row in cells]


def _spell(array: pa.Array) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _spell(array.storage)
    if types.is_dictionary(kind):
        return _spell(array.dictionary_decode())
    values: list[Any]
    if types.is_struct(kind):
        values = _columns_to_rows(
            [f.name for f in kind], list(map(_spell, array.flatten())), len(array)
        )
    elif types.is_map(kind):
        ends = array.offsets.to_pylist() if len(array) else [0]
        keys, items = map(_spell, array.values[ends[0] : ends[-1]].flatten())
        pairs = [[key, item] for key, item in zip(keys, items, strict=True)]
        values = [pairs[start - ends[0] : end - ends[0]] for start, end in pairwise(ends)]
    elif is_list(kind):
        flat = _spell(array.flatten())
        ends = accumulate(array.value_lengths().fill_null(0).to_pylist(), initial=0)
        values = [flat[start:end] for start, end in pairwise(ends)]
    else:
        spelling = _spelling(kind)
        if types.is_temporal(kind):
            array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        elif types.is_floating(kind):
            array = array.cast(pa.float64())
        return _map_non_null(spelling.write, array.to_pylist()) if spelling else array.to_pylist()
    if not array.null_count:
        return values
    valid = array.is_valid().to_pylist()
    return [value if present else None for value, present in zip(values, valid, strict=True)]


def _build_array(values: list[Any], field: pa.Field) -> pa.Array:
    if field.metadata == ANY_JSON:
        values = _map_non_null(
            partial(json.dumps, ensure_ascii=False, separators=(",", ":")), values
        )
    read = _reader(field.type)
    array = pa.array([read(value) for value in values], _storage_type(field.type))
    return array if array.type == field.type else array.cast(field.type)


def _storage_type(kind: pa.DataType) -> pa.DataType:
    """Return the type without extensions, inside which `pa.array` cannot build."""
    return retyped(kind, lambda leaf: leaf)


def retyped(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return a type without extensions, and with `change` applied to each of its leaves."""
    if isinstance(kind, pa.BaseExtensionType):
        return retyped(kind.storage_type, change)
    if not kind.num_fields:
        return change(kind)
    inner = [f.with_type(retyped(f.type, change)) for f in map(kind.field, range(kind.num_fields))]
    if all(field.type == kind.field(n).type for n, field in enumerate(inner)):
        return kind
    if types.is_map(kind):
        return pa.map_(*inner[0].type)
    return pa.struct(inner) if types.is_struct(kind) else pa.large_list(inner[0])


def _reader(kind: pa.DataType) -> Callable[[Any], Any]:
    """Return a function from a spelled value to what `pa.array` takes.

    Raises TypeError if the type has no spelling.
    """
    if isinstance(kind, pa.BaseExtensionType):
        return _reader(kind.storage_type)
    if types.is_dictionary(kind):
        return _reader(kind.value_type)
    if types.is_struct(kind):
        members = {field.name: _reader(field.type) for field in kind}
        if len(members) < kind.num_fields:
            raise TypeError(kind)
        return _or_null(lambda value: {name: read(value[name]) for name, read in members.items()})
    if types.is_map(kind):
        key, item = _reader(kind.key_type), _reader(kind.item_type)
        return _or_null(lambda pairs: [(key(k), item(v)) for k, v in pairs])
    if is_list(kind):
        element = _reader(kind.value_type)
        return _or_null(lambda values: list(map(element, values)))
    spelling = _spelling(kind)
    return _or_null(spelling.read) if spelling else lambda value: value


def _or_null(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else read(value)


def _spelling(kind: pa.DataType) -> _Spelling | None:
    """Return a type's spelling, or None if JSON holds its values as they are."""
    plain = (types.is_null, types.is_boolean, types.is_integer, types.is_duration, is_text)
    if any(test(kind) for test in plain):
        return None
    if types.is_floating(kind):
        return _Spelling(_write_float, np.float16 if types.is_float16(kind) else float)
    if is_bytes(kind):
        return _Spelling(lambda data: base64.b64encode(data).decode(), _read_bytes)
    if types.is_decimal(kind):
        return _Spelling("{:f}".format, Decimal)
    if types.is_date(kind):
        per_day = 1 if types.is_date32(kind) else _DAY_SECONDS * 1000
        return _Spelling(lambda n: _write_date(n // per_day), lambda s: _read_date(s) * per_day)
    if types.is_time(kind):
        digits = _DIGITS[kind.unit]
        return _Spelling(partial(_write_time, digits), partial(_read_time, digits))
    if types.is_timestamp(kind):
        digits, zone = _DIGITS[kind.unit], "Z" if kind.tz else ""
        return _Spelling(partial(_write_moment, digits, zone), partial(_read_moment, digits))
    raise TypeError(kind)


def _write_float(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)  # NaN, Infinity or -Infinity.


def _read_bytes(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else base64.b64decode(value, validate=True)


def _write_date(days: int) -> str:
    eras, rest = divmod(days, _ERA_DAYS)
    day = date.fromordinal(_EPOCH + rest)
    year = day.year + 400 * eras
    return f"{year:{'04' if 0 <= year <= 9999 else '+05'}}-{day.month:02}-{day.day:02}"


def _read_date(text: str) -> int:
    year, month, day = map(int, _match_groups(_DATE, text))
    eras, rest = divmod(year - 1970, 400)
    return date(1970 + rest, month, day).toordinal() - _EPOCH + eras * _ERA_DAYS


def _write_time(digits: int, count: int) -> str:
    seconds, fraction = divmod(count, 10**digits)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}.{fraction:0{digits}}" if digits else clock


def _read_time(digits: int, text: str) -> int:
    hours, minutes, seconds, fraction = _match_groups(_TIME, text)
    if len(fraction) != digits:
        raise ValueError(f"{text!r} should have {digits} decimals")
    return (int(hours) * 3600 + int(minutes) * 60 + int(seconds)) * 10**digits + int(fraction or 0)


def _write_moment(digits: int, zone: str, count: int) -> str:
    days, rest = divmod(count, _DAY_SECONDS * 10**digits)
    return f"{_write_date(days)}T{_write_time(digits, rest)}{zone}"


def _read_moment(digits: int, text: str) -> int:
    day, time = text.split("T")
    return _read_date(day) * _DAY_SECONDS * 10**digits + _read_time(digits, time)


def _match_groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if match := pattern.fullmatch(text):
        return match.groups("")
    raise ValueError(f"{text!r} is not a date or time as they are stored")
