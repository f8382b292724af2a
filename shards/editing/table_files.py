"""Edits from a file of keys and values, which is read as `convert` reads a table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import OptionError, SourceError
from shards.format import codecs, rows
from shards.writer.options import Options
from shards.writer.tables.base import find_column, format_names
from shards.writer.tables.table_files import read_whole

from . import matching
from .editor import Editor

_ROW_NUMBERS = ("column_1", "Unnamed: 0")  # The names that pandas' unnamed index ends up with.


class TableFile:
    """A file, and notes on what was assumed in reading it."""

    def __init__(self, path: str, options: Options) -> None:
        self.path, self.options = path, options
        self.notes: list[str] = []

    def read(self, on: str, is_text: Callable[[str], bool]) -> pa.Table:
        """Read the rows, and rename the matching column to `on`.

        In a CSV file, the columns whose names `is_text` accepts stay text.
        """
        spellings = [self.options.key_column] if self.options.key_column else [on, f"__{on}__"]

        def verbatim(name: str) -> bool:
            return is_text(on if any(find_column(each, [name]) for each in spellings) else name)

        table, notes = read_whole(self.path, self.options, verbatim)
        found = next(
            filter(None, (find_column(each, table.column_names) for each in spellings)), None
        )
        if found is None:
            raise SourceError(
                f"{self.path} has no column {spellings[0]!r}. It has "
                f"{format_names(table.column_names)}. Name the one that says which sample a row is "
                "for with --key-column."
            )
        self.notes += notes
        for name in set(_ROW_NUMBERS).intersection(table.column_names[:1]) - {found}:
            if pa.types.is_integer(table[name].type):
                self.notes.append(f"Left out the row numbers in the first column of {self.path}.")
                table = table.drop_columns(name)
        if found != on and on in table.column_names:
            raise SourceError(f"{self.path} has both {found!r} and {on!r}. Rename {on!r}.")
        table = table.rename_columns([on if name == found else name for name in table.column_names])
        if table[on].null_count or (is_text(on) and "" in table[on].unique().to_pylist()):
            raise SourceError(f"{self.path} has rows without a {on}. Fill them in, or delete them.")
        return table


def add_columns(edit: Editor, file: TableFile, on: str, replacing: bool) -> None:
    """Add all of a file's other columns."""
    ours = edit._columns.column(on)
    table = file.read(on, lambda name: name == on and rows.is_text(ours.type))
    table = table.rename_columns(
        [find_column(n, list(edit._names.indexed)) or n for n in table.column_names]
    )
    edit.add_columns(_match_key_spelling(table, on, ours), on, replace=replacing)


def update(edit: Editor, file: TableFile) -> None:
    """Set the values that a file has for fields and index columns."""
    known = sorted({*edit._names.fields, *edit._names.columns})

    def is_field(name: str) -> bool:
        return name in edit._names.fields or (
            name not in edit._names.columns and codecs.has_codec(name)
        )

    def is_text(name: str) -> bool:
        name = find_column(name, known) or name
        return is_field(name) or (
            name in edit._names.columns and rows.is_text(edit._columns.column(name).type)
        )

    keys = edit._columns.column("key")
    table = _match_key_spelling(file.read("key", is_text), "key", keys)
    names = [find_column(name, known) or name for name in table.column_names]
    if len(names) < 2 or len(set(names)) < len(names):
        raise SourceError(f"{file.path} needs one column for each field or column to be set.")
    for name in names:
        if not is_field(name) and name not in edit._names.columns:
            raise OptionError(
                f"{file.path} has a column {name!r}, but the dataset's fields and columns are "
                f"{format_names(known, 30)}. Rename it, or add it with `shards add-columns`."
            )
    # In stored order, so that each block is read once.
    order = matching.match_rows(keys, table["key"], "key", edit._names.url).drop_null()
    classes = edit.metadata.get("classes")
    for batch in table.rename_columns(names).take(order).to_batches(4096):
        for row in batch.to_pylist():
            given = {name: value for name, value in row.items() if value not in (None, "")}
            key = given.pop("key")
            fields = {n: _field_value(n, v, classes) for n, v in given.items() if is_field(n)}
            edit.update(key, fields, columns={n: v for n, v in given.items() if n not in fields})


def delete(edit: Editor, file: TableFile) -> None:
    """Delete the samples that a file names in a column, or in a plain list."""
    try:
        table = file.read("key", lambda name: True)
    except SourceError:
        if file.options.header is not None or file.options.key_column is not None:
            raise
        table, _ = read_whole(file.path, replace(file.options, header=0), lambda name: True)
        if table.num_columns != 1:
            raise
        table = table.rename_columns(["key"])
    edit.delete(_match_key_spelling(table, "key", edit._columns.column("key"))["key"])


def _match_key_spelling(table: pa.Table, on: str, ours: pa.ChunkedArray) -> pa.Table:
    """Spell the table's keys as the dataset does, whatever their type, spaces and accents."""
    if not rows.is_text(ours.type):
        return table
    theirs = rows.plain(table[on].combine_chunks())
    if pa.types.is_integer(theirs.type) or rows.is_text(theirs.type):
        theirs = theirs.cast(ours.type)
        if not pc.all(known := pc.is_in(theirs, ours), min_count=0).as_py():
            places = pc.index_in(_normalise_keys(theirs), _normalise_keys(ours))
            theirs = pc.if_else(known, theirs, pc.coalesce(ours.take(places), theirs))
    return table.set_column(table.column_names.index(on), on, theirs)


def _normalise_keys(keys: Any) -> Any:
    return pc.utf8_normalize(pc.utf8_trim_whitespace(keys), "NFD")


def _field_value(field: str, value: Any, classes: Any) -> Any:
    """Convert a cell for a field: a class name to its number, and a list to an array."""
    if field == "cls" and isinstance(value, str) and isinstance(classes, list):
        name = find_column(value, list(map(str, classes)))
        if name is not None:
            number = list(map(str, classes)).index(name)
            if value.strip().isdecimal() and number != int(value) < len(classes):
                raise OptionError(
                    f"The cls {value!r} could be that class's name or another's number. Give the "
                    "numbers in a Parquet file."
                )
            return number
        if not value.strip().lstrip("-").isdecimal():
            raise OptionError(
                f"The cls {value!r} is neither a number nor one of the classes "
                f"{format_names(list(map(str, classes)))}."
            )
    return np.asarray(value) if field.endswith("npy") and isinstance(value, list) else value
