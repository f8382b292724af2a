"""Columns that are kept in the names of folders, as in `label=cat/part-0.parquet`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from shards.format.schemas import partition_fields, partition_values

from ..files.division import Span
from ..jobs.tasks import Problem
from .base import Batch, Table, format_names


def with_partition_columns(table: Table) -> Table:
    """Add a column for each name in the files' folders that the table lacks."""
    stored = set(table.schema.names)
    values = {
        name: {c: v for c, v in partition_values(name) if c not in stored}
        for name in table.division.names
    }
    fields = partition_fields(values)
    if not fields:
        return table
    schema = pa.schema([*table.schema, *fields], table.schema.metadata)

    read_stored, stored_columns = table.read_span, table.columns

    def read(span: Span, columns: Sequence[str]) -> Iterator[Batch | Problem]:
        name, wanted = span.name, pa.schema(map(schema.field, columns))
        own = [column for column in columns if column in stored] or stored_columns[name][:1]
        for batch in read_stored(span, own):
            if isinstance(batch, Batch):
                arrays = [
                    batch.rows[f.name]
                    if f.name in stored
                    else pa.repeat(
                        pa.scalar(values[name].get(f.name), pa.string()).cast(f.type),
                        len(batch.rows),
                    )
                    for f in wanted
                ]
                batch = batch._replace(rows=pa.record_batch(arrays, wanted))
            yield batch

    table.notes.append(f"Took {format_names([f.name for f in fields])} from the folders' names.")
    columns = {name: [*own, *values[name]] for name, own in table.columns.items()}
    return replace(table, schema=schema, columns=columns, read_span=read, in_workers=False)
