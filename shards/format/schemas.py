"""One schema for a table's files, with the columns that lie in the names of their folders."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import pyarrow as pa

from shards.errors import SourceError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")


def joined(first: pa.Schema, second: pa.Schema, url: str) -> pa.Schema:
    """Return the narrowest schema that holds the rows of both. `url` names the second's file."""
    try:
        schema = pa.unify_schemas([first, second], promote_options="permissive")
    except pa.ArrowException as error:
        raise SourceError(
            f"{url} does not fit the files before it ({error}). Take it by itself."
        ) from None
    shared = set(first.names) & set(second.names)
    fields = [field if field.name in shared else field.with_nullable(True) for field in schema]
    return pa.schema(fields, schema.metadata)


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Give some rows a schema's columns and types. Columns that they lack are null."""
    present = set(batch.schema.names)
    arrays = []
    for field in schema:
        array = batch[field.name] if field.name in present else pa.nulls(len(batch), field.type)
        array.validate(full=True)
        arrays.append(array if array.type == field.type else array.cast(field.type))
    return pa.record_batch(arrays, schema)


def partition_values(name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the columns in a file's path, as in `label=cat/part-0.parquet`, each with its text."""
    for folder in name.split("/")[:-1]:
        column, equals, value = folder.partition("=")
        if column and equals:
            yield unquote(column), None if value == _NULL else unquote(value)


def partition_fields(values: Mapping[str, Mapping[str, str | None]]) -> list[pa.Field]:
    """Infer the types of the columns in files' paths, given each file's `partition_values`."""
    fields = []
    for column in dict.fromkeys(column for of_file in values.values() for column in of_file):
        texts = [text for of_file in values.values() if (text := of_file.get(column)) is not None]
        fields.append(
            pa.field(column, pa.int64() if all(map(_WHOLE.fullmatch, texts)) else pa.string())
        )
    return fields
