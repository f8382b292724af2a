"""Which columns of a table go into the index, under which names and with which values."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shards.errors import OptionError
from shards.format import index, rows

from ..output.shard import for_writer
from .labels import value_type

_PREFIX = "table_"


class Indexed(NamedTuple):
    """One column of the index."""

    column: str  # Its name in the table.
    type: pa.DataType
    length: bool = False  # Whether it holds the number of characters in place of the text.


def choose(
    schema: pa.Schema, asked: Sequence[str], taken: Collection[str], notes: list[str]
) -> dict[str, Indexed]:
    """Choose the index columns, by name. A name that is `taken` or reserved gets a prefix."""
    direct, lengths = {}, {}
    for field in schema:
        kind = value_type(field.type)
        number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
        hidden = field.name.startswith("__")  # Such as the row numbers that pandas saves.
        if field.name in asked or ((number or types.is_boolean(kind)) and not hidden):
            direct[field.name] = Indexed(field.name, _index_type(field.name, kind))
        if rows.is_text(kind) and not hidden and field.metadata != rows.ANY_JSON:
            lengths[f"{field.name}_length"] = Indexed(field.name, pa.int64(), length=True)
    chosen: dict[str, Indexed] = {}
    for wanted, entry in [*direct.items(), *lengths.items()]:
        name = wanted
        if name in ("width", "height") and name not in taken and types.is_integer(entry.type):
            chosen[name] = entry._replace(type=pa.int64())
            continue
        while (
            name in taken
            or name in chosen
            or name in ("", *index.SAMPLE_SCHEMA.names)
            or name.startswith("__")
            or (name != wanted and name in direct)
        ):
            name = _PREFIX + name
        if name != wanted:
            notes.append(f"The index has {wanted!r} as {name!r}, since that name is taken.")
        chosen[name] = entry
    return chosen


def values(array: pa.Array, entry: Indexed) -> list[Any]:
    """Return the index's values for one column of the table."""
    array = rows.plain(array)
    if entry.length:
        return pc.utf8_length(array).to_pylist()
    return for_writer(array.cast(entry.type, safe=not types.is_floating(entry.type)))


def _index_type(column: str, kind: pa.DataType) -> pa.DataType:
    if types.is_decimal(kind):
        return pa.float64()
    if types.is_float16(kind):
        return pa.float32()
    if rows.is_text(kind):
        return pa.string()
    if rows.is_bytes(kind):
        return pa.binary()
    if rows.is_list(kind) and not types.is_nested(kind.value_type):
        return pa.list_(_index_type(column, value_type(kind.value_type)))
    if types.is_nested(kind):
        raise OptionError(
            f"--index takes columns of single values or lists of them, but {column!r} holds "
            f"{kind}. Leave the option out: the column is in json anyway."
        )
    return kind
