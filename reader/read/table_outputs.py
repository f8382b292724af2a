"""What `Stream(columns=...)` asks for: the columns and type of each entry of a batch."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shards.errors import OptionError
from shards.format import rows

KEY = "__key__"

Wanted = Mapping[str, str | Sequence[str]] | Sequence[str] | str

# A "fixed" value has one shape in every row, and a "ragged" one is a list of those. "bytes" are
# text or binary, and "objects" are whatever no tensor holds.
Kind = Literal["fixed", "ragged", "bytes", "objects"]


class Output(NamedTuple):
    """One entry of a batch."""

    name: str
    columns: tuple[str, ...]
    is_matrix: bool
    kind: Kind
    type: pa.DataType  # Of its first column.
    dtype: np.dtype | None  # Of its numbers, if it has any.
    shape: tuple[int, ...]  # Of one row, or of one element of a ragged list.
    fills: tuple[Any, ...]  # For each column, what stands for a null. None or an error refuses it.


def names_in(wanted: Wanted) -> dict[str, str | list[str]]:
    """The column or columns for each entry. A plain list of columns gives an entry for each."""
    try:
        if not isinstance(wanted, Mapping):
            wanted = {name: name for name in ([wanted] if isinstance(wanted, str) else wanted)}
        found = {name: own if isinstance(own, str) else list(own) for name, own in wanted.items()}
        texts = all(isinstance(n, str) for own in found.values() for n in own)
        if found and texts and all(found.values()) and all(isinstance(n, str) for n in found):
            return found
    except TypeError:
        pass
    raise OptionError(
        'columns takes a dict such as {"dense": ["i1", "i2"], "label": "clicked"}, or a list of '
        f"names; got {wanted!r:.100}."
    )


def columns_in(wanted: Wanted) -> list[str]:
    """The columns of all entries, each once."""
    groups = ([own] if isinstance(own, str) else own for own in names_in(wanted).values())
    return list(dict.fromkeys(name for own in groups for name in own))


def outputs_for(
    wanted: dict[str, str | list[str]], kinds: Mapping[str, pa.DataType], fill: Any, url: str
) -> list[Output]:
    """The entries of a batch, given the type of each column."""
    outputs = [_output(name, own, kinds, fill, url) for name, own in wanted.items()]
    for name in fill if isinstance(fill, Mapping) else ():
        if name not in wanted and name not in kinds:
            raise OptionError(f"fill names {name!r}, which is not among the columns asked for.")
    lengths = [f"{output.name}_lengths" for output in outputs if output.kind == "ragged"]
    for name in wanted:
        if name.startswith("__") or name in lengths:
            raise OptionError(f"A batch uses the name {name!r} itself. Choose another in columns=.")
    return outputs


def _output(
    name: str, own: str | list[str], kinds: Mapping[str, pa.DataType], fill: Any, url: str
) -> Output:
    columns = (own,) if isinstance(own, str) else tuple(own)
    kind, dtype, shape = _form(first := kinds[columns[0]])
    if not isinstance(own, str):
        for column in columns:
            if _form(kinds[column])[::2] != ("fixed", ()):
                raise OptionError(
                    f"{name!r} is a matrix of numbers, but column {column!r} of {url} is "
                    f"{kinds[column]}. Ask for that column under a name of its own."
                )
            if kinds[column] != first:
                raise OptionError(
                    f"{name!r} would mix column {columns[0]!r}, which is {first}, with {column!r}, "
                    f"which is {kinds[column]}, in {url}. Ask for them under two names."
                )
        shape = (len(columns),)
    fills = tuple(_fill_for(fill, name, column, dtype) for column in columns)
    return Output(name, columns, not isinstance(own, str), kind, first, dtype, shape, fills)


def _form(kind: pa.DataType) -> tuple[Kind, np.dtype | None, tuple[int, ...]]:
    """Find the kind, dtype and shape of the output that a column of this type gives."""
    if rows.is_text(kind) or rows.is_bytes(kind):
        return "bytes", None, ()
    ragged = rows.is_list(kind) and not types.is_fixed_size_list(kind)
    inner, shape = kind.value_type if ragged else kind, []
    while types.is_fixed_size_list(inner):
        shape.append(inner.list_size)
        inner = inner.value_type
    if types.is_temporal(inner):  # torch has no times, so they come as counts of their unit.
        dtype = np.dtype(f"i{inner.bit_width // 8}")
    elif types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner):
        dtype = np.dtype(inner.to_pandas_dtype())
    else:
        return "objects", None, ()
    return "ragged" if ragged else "fixed", dtype, tuple(shape)


def _fill_for(fill: Any, name: str, column: str, dtype: np.dtype | None) -> Any:
    """Choose a column's fill. A null float stays NaN unless a dict of fills names its column."""
    named = isinstance(fill, Mapping)
    value = fill.get(column, fill.get(name)) if named else fill
    if value is None or dtype is None:
        return value
    if dtype.kind == "f" and not named:
        return np.nan
    if isinstance(value, Real | np.bool_):
        with np.errstate(all="ignore"):
            stored = np.array(value).astype(dtype).item()
        if stored == value or (
            dtype.kind == "f" and np.isfinite(stored) == np.isfinite(float(value))
        ):
            return stored
    error = OptionError(
        f"Column {column!r} is {dtype}, which cannot hold the fill {value!r}. Give each column a "
        f"value of its own, as in fill={{{column!r}: 0}}."
    )
    if named:
        raise error
    return error  # One value for all need only suit the columns that have nulls.
