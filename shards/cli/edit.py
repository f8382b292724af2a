"""`shards add-columns`, `shards update`, `shards delete`, `shards drop` and `shards restore`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from shards.cli.common import (
    JsonFlag,
    StorageOptions,
    WrittenDatasetArgument,
    option,
    say,
    storage_options,
)
from shards.errors import OptionError

if TYPE_CHECKING:
    from shards.editing.editor import Editor
    from shards.editing.table_files import TableFile

TableArgument = Annotated[
    str, typer.Argument(help="A CSV, Parquet or JSON Lines file with a column of keys.")
]
KeyColumn = Annotated[str | None, option("The file's column of keys, if it is not named 'key'.")]
Delimiter = Annotated[str | None, option("A CSV file's separator.")]
Decimal = Annotated[str | None, option("A CSV file's decimal mark: . or ,")]
Header = Annotated[int | None, option("The line of a CSV file's header.", metavar="LINE", min=1)]
Encoding = Annotated[str | None, option("The encoding of a text file, if not UTF-8.")]


def add_columns(
    dataset: WrittenDatasetArgument,
    table: TableArgument,
    on: Annotated[str, option("The index column that matches rows to samples.")] = "key",
    replace: Annotated[bool, option("Replace columns that exist already.", "--replace")] = False,
    key_column: KeyColumn = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    header: Header = None,
    encoding: Encoding = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a file's columns to the index."""
    from shards.editing import table_files

    with _open_editor(dataset, storage_option) as edit:
        file = _table_file(table, key_column, delimiter, decimal, header, encoding, storage_option)
        table_files.add_columns(edit, file, on, replace)
    _print_result(edit, file.notes, as_json)


def update(
    dataset: WrittenDatasetArgument,
    table: TableArgument,
    key_column: KeyColumn = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    header: Header = None,
    encoding: Encoding = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Set the fields and columns that a file names. An empty cell changes nothing."""
    from shards.editing import table_files

    with _open_editor(dataset, storage_option) as edit:
        file = _table_file(table, key_column, delimiter, decimal, header, encoding, storage_option)
        table_files.update(edit, file)
    _print_result(edit, file.notes, as_json)


def delete(
    dataset: WrittenDatasetArgument,
    table: Annotated[
        str | None, typer.Argument(help="A file with a column of keys, or with one on each line.")
    ] = None,
    key: Annotated[list[str] | None, option("A key to delete. Repeatable.")] = None,
    key_column: KeyColumn = None,
    delimiter: Delimiter = None,
    header: Header = None,
    encoding: Encoding = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove samples by their keys. Only their blocks are written again."""
    from shards.editing import table_files

    if table is None and not key:
        raise OptionError("Say which samples to delete: give a file of keys, or --key.")
    notes = []
    with _open_editor(dataset, storage_option) as edit:
        if table is not None:
            file = _table_file(table, key_column, delimiter, None, header, encoding, storage_option)
            table_files.delete(edit, file)
            notes = file.notes
        if key:
            edit.delete(key)
    _print_result(edit, notes, as_json)


def drop(
    dataset: WrittenDatasetArgument,
    names: Annotated[list[str], typer.Argument(help="Index columns and computed fields.")],
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove index columns, and fields that were computed."""
    with _open_editor(dataset, storage_option) as edit:
        edit.drop(*names)
    _print_result(edit, [], as_json)


def restore(
    dataset: WrittenDatasetArgument,
    version: Annotated[int, typer.Argument(help="One that `shards history` lists.", min=1)],
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Go back to an earlier version, as a new one. This also brings back a lost manifest."""
    with _open_editor(dataset, storage_option) as edit:
        edit.restore(version)
    _print_result(edit, [], as_json)


def _open_editor(dataset: str, options: list[str] | None) -> "Editor":
    from shards.editing.editor import Editor

    return Editor(dataset, storage_options=storage_options(options))


def _table_file(
    table: str,
    key_column: str | None,
    delimiter: str | None,
    decimal: str | None,
    header: int | None,
    encoding: str | None,
    options: list[str] | None,
) -> "TableFile":
    from shards.editing.table_files import TableFile
    from shards.writer.options import Options

    reading = Options(
        key_column=key_column,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        encoding=encoding,
        storage_options=storage_options(options),
    )
    return TableFile(table, reading)


def _print_result(edit: "Editor", notes: list[str], as_json: bool) -> None:
    for note in notes:
        say(note)
    change = edit._published
    say(f"{change} That is version {edit.version}." if change else "There was nothing to change.")
    if as_json:
        print(json.dumps({"version": edit.version, "change": change, "notes": notes}, indent=2))
