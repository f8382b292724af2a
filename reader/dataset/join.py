"""Matching a table's rows to a dataset's samples by a column."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import choice
from shards.errors import OptionError
from shards.format import index, limits

from .view import View


def join(view: View, table: Any, on: str, missing: str, repeated: str) -> View:
    """Add a table's columns to a view. See `Dataset.join`."""
    choice("missing", missing, ("raise", "drop", "null"))
    choice("repeated", repeated, ("raise", "first", "last"))
    table = table_of(table, on)
    for name in table.column_names:
        taken = name in view.readable_columns or name in view.field_names or name.startswith("__")
        if name != on and taken:
            raise OptionError(f"The dataset already uses the name {name!r}. Rename that column.")
    ours, theirs = comparable(view.columns([on])[on], table[on], on)
    if repeated == "raise":
        counts = pc.value_counts(theirs.filter(pc.is_in(theirs, ours, skip_nulls=True)))
        twice = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        if len(twice):
            raise OptionError(
                f"{len(twice):,} values of {on!r} are repeated in the table, such as "
                f"{twice[0].as_py()!r}. Pass repeated='first' or 'last' to choose a row."
            )
    elif repeated == "last":
        backwards = np.arange(len(table))[::-1]
        table, theirs = table.take(backwards), theirs.take(backwards)
    matches = pc.index_in(ours, theirs, skip_nulls=True)
    if matches.null_count and missing == "raise":
        raise OptionError(
            f"{matches.null_count:,} of {len(view):,} samples have no row in the table, such as "
            f"{ours.filter(matches.is_null())[0].as_py()!r}. Pass missing='drop' or 'null'."
        )
    if matches.null_count and missing == "drop":
        view = view.take(np.flatnonzero(matches.is_valid().to_numpy()))
        matches = matches.drop_null()
    names = [name for name in table.column_names if name != on]
    return view.with_columns({name: table[name].take(matches) for name in names})


def table_of(table: Any, on: str) -> pa.Table:
    """Convert the user's table to Arrow, and check that it has the column `on`."""
    try:
        if hasattr(table, "select_dtypes"):  # A DataFrame.
            limits.check_depth(table.select_dtypes(object, exclude="string").to_numpy().flat)
        if isinstance(table, Mapping):
            table = {n: _from_array(values) for n, values in table.items()}
            sizes = {name: len(values) for name, values in table.items()}
            if uneven := [name for name in sizes if sizes[name] != sizes.get(on, sizes[name])]:
                raise ValueError(
                    f"{uneven[0]!r} has {sizes[uneven[0]]:,} values, but {on!r} {sizes[on]:,}."
                )
        table = pa.table(table)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise OptionError(
            "Give an Arrow table, a DataFrame or a dict of columns, each of one type and all of "
            f"one length: {error}"
        ) from None
    table = table.select(
        [n for n, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    )
    if on not in table.column_names:
        raise OptionError(
            f"The table has no column {on!r}. It has {', '.join(table.column_names)}."
        )
    if len(set(table.column_names)) < table.num_columns:
        raise OptionError(
            f"The table has two columns of one name: {', '.join(table.column_names)}."
        )
    return table


def _from_array(values: Any) -> Any:
    """Convert a tensor, or an array with several axes, neither of which Arrow takes."""
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        limits.check_depth(values)
    many_axes = isinstance(values, np.ndarray) and values.ndim > 1
    return index.array_of(values) if many_axes or hasattr(values, "detach") else values


def comparable(
    ours: pa.ChunkedArray, theirs: pa.ChunkedArray, on: str
) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Cast the dataset's column and the table's to one type."""
    if pa.types.is_dictionary(theirs.type):
        theirs = theirs.cast(theirs.type.value_type)
    texts = (pa.string(), pa.large_string(), pa.string_view())
    try:
        # The number 7 could mean the key "7" or "007", so numbers are not cast to text.
        if len(theirs) and (ours.type in texts) != (theirs.type in texts):
            raise pa.ArrowInvalid
        common = pa.large_string() if ours.type in texts else ours.type
        return ours.cast(common), theirs.cast(common)
    except pa.ArrowException:
        raise OptionError(
            f"Column {on!r} is {ours.type} in the dataset and {theirs.type} in the table. "
            "Cast the table's column."
        ) from None
