"""The blocks of a columnar dataset. Each is one tar member: a Parquet or Arrow file of many rows.

Beside the table's own columns, a member has one for the keys and maybe one for `cls`. Its columns
are compressed one by one, so that a reader decodes only those that it asks for.
"""

import base64
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shards.errors import CorruptError
from shards.format import columns, index, manifest, rows, tar
from shards.format.blocks import Sample

NUMBER_DIGITS = 9  # Of a key that is a row's number.

# Parquet is smaller and quicker, but gives back only these types just as it got them.
_PARQUET_TYPES = (pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.binary(), pa.date32())


class Layout:
    """What a manifest says of its blocks, parsed."""

    def __init__(self, stored: manifest.Columnar) -> None:
        self.stored = stored
        self.schema = rows.schema_of({"schema": stored.schema})  # Of the table, as it was given.
        fields = [f.with_type(rows.plain_type(f.type)) for f in self.schema]
        fields.append(
            pa.field(stored.key, pa.string() if stored.key_digits is None else pa.int64())
        )
        if stored.label is not None:
            fields.append(pa.field(stored.label, pa.int64()))
        self.block_schema = pa.schema(field.with_nullable(True) for field in fields)
        self.is_parquet = all(
            "." not in field.name and (types.is_integer(field.type) or field.type in _PARQUET_TYPES)
            for field in fields
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.stored,)

    def encode(
        self, table: pa.Table, stem: str, compression: str, unique: Collection[str]
    ) -> bytes:
        """Some rows as a block's tar bytes. The columns in `unique` have few repeated values."""
        sink, codec = pa.BufferOutputStream(), None if compression == "none" else "zstd"
        table = table.combine_chunks().replace_schema_metadata()
        if self.is_parquet:
            kinds = {name: table[name].type for name in unique}
            encodings = {
                n: "BYTE_STREAM_SPLIT" for n, kind in kinds.items() if types.is_floating(kind)
            }
            encodings |= {
                n: "DELTA_BINARY_PACKED" for n, kind in kinds.items() if types.is_integer(kind)
            }
            pq.write_table(
                table,
                sink,
                compression=codec or "none",
                use_dictionary=[name for name in table.column_names if name not in unique],
                column_encoding=encodings,
                write_statistics=False,
                store_schema=False,
            )
        else:
            options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
            with pa.ipc.new_file(sink, table.schema, options=options) as file:
                file.write_table(table)
        name = f"{stem}.{'parquet' if self.is_parquet else 'arrow'}"
        return tar.pack([name.encode()], [sink.getvalue().to_pybytes()])

    def mostly_unique(self, table: pa.Table) -> list[str]:
        """The columns for which a dictionary would take more room than it saves."""
        names = table.column_names if self.is_parquet else []
        return [name for name in names if 2 * len(table[name].unique()) > len(table)]

    def decode(self, raw: bytes, count: int, names: Sequence[str] | None = None) -> pa.Table:
        """Some columns of a block's `count` rows, or all."""
        found = tar.members(raw, 0)
        if len(found.names) != 1:
            raise CorruptError(f"it holds {len(found.names)} members, and not one table")
        member = pa.py_buffer(raw)[found.starts[0] : found.ends[0]]
        wanted = self.block_schema
        if names is not None:
            wanted = pa.schema(map(wanted.field, names))
        try:
            # Without threads: Arrow's pool does not outlive a fork.
            if found.names[0].endswith(b".parquet"):
                table = pq.ParquetFile(pa.BufferReader(member)).read(
                    wanted.names, use_threads=False
                )
            else:
                places = sorted(map(self.block_schema.get_field_index, wanted.names))
                options = pa.ipc.IpcReadOptions(included_fields=places, use_threads=False)
                table = pa.ipc.open_file(member, options=options).read_all()
            table = table.select(wanted.names)
            table.validate(full=True)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise CorruptError(f"its table cannot be read ({error})") from None
        if len(table) != count or table.schema.types != wanted.types:
            raise CorruptError("its table does not have the rows and types that the manifest says")
        return pa.Table.from_arrays(table.columns, schema=wanted)

    def keys(self, table: pa.Table) -> pa.ChunkedArray:
        """The keys of some rows, as text."""
        return index.key_texts(table[self.stored.key], self.stored.key_digits)

    def field_counts(self, table: pa.Table) -> dict[str, int]:
        """How many of some rows have each field, when they are read as samples."""
        copies = {"cls": self.stored.label, "txt": self.stored.text}
        counts = {f: len(table) - table[c].null_count for f, c in copies.items() if c is not None}
        return {field: count for field, count in ({"json": len(table)} | counts).items() if count}

    def samples(self, table: pa.Table) -> list[Sample]:
        """Rows as the samples that they would be in a dataset that is not columnar."""
        stored, batches = self.stored, table.select(self.schema.names).combine_chunks().to_batches()
        spelled = [row for batch in batches for row in rows.spell(batch)]
        labels = [None] * len(table) if stored.label is None else table[stored.label].to_pylist()
        samples = []
        for key, label, row in zip(self.keys(table).to_pylist(), labels, spelled, strict=True):
            sample = {"__key__": key} | ({} if label is None else {"cls": b"%d" % label})
            sample["json"] = msgspec.json.encode(row)
            if stored.text is not None and (text := row[stored.text]) is not None:
                sample["txt"] = (text if isinstance(text, str) else json.dumps(text)).encode()
            samples.append(sample)
        return samples

    def as_given(self, table: pa.Table) -> pa.Table:
        """Rows with the columns and types of the table that was converted."""
        arrays = []
        for field in self.schema:
            column = table[field.name].combine_chunks()
            if types.is_dictionary(field.type):
                column = column.dictionary_encode()
            arrays.append(column if column.type == field.type else column.cast(field.type))
        return pa.Table.from_arrays(arrays, schema=self.schema)


@lru_cache(maxsize=1024)
def layout_of(stored: manifest.Columnar) -> Layout:
    return Layout(stored)


def describe(schema: pa.Schema, key_digits: int | None, labelled: bool, text: str | None) -> Layout:
    """The layout for a table. With `key_digits` its keys are stored as whole numbers."""

    def free(name: str) -> str:
        return free(f"_{name}") if name in schema.names else name

    encoded = base64.b64encode(schema.serialize()).decode()
    label = free("__cls__") if labelled else None
    return layout_of(manifest.Columnar(encoded, free("__key__"), key_digits, label, text))


def are_all_rows(rows: np.ndarray, count: int) -> bool:
    """Whether some ascending rows are each of `count` rows once."""
    return len(rows) == count and bool((rows[1:] != rows[:-1]).all())


def taken(table: pa.Table, rows: np.ndarray | None) -> pa.Table:
    """Some ascending rows of a table, or all. All are not copied."""
    return table if rows is None or are_all_rows(rows, len(table)) else table.take(rows)


def picked(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Any few rows of a column. Arrow's `take` would first copy all its chunks into one."""
    if column.num_chunks == 1:
        return column.take(rows)
    edges = np.cumsum([0, *map(len, column.chunks)])
    order = rows.argsort(kind="stable")
    pieces = np.split(rows[order], rows[order].searchsorted(edges[1:-1]))
    taken = [column.chunk(n).take(own - edges[n]) for n, own in enumerate(pieces) if len(own)]
    return pa.chunked_array(taken, column.type).take(order.argsort())


class MakesSamples(Protocol):
    """A Layout, or what takes its place for Parquet that is read where it lies."""

    def samples(self, table: pa.Table) -> list[Sample]: ...


@dataclass(frozen=True, eq=False)
class TableRows:
    """Rows of a block that wait to become samples, which takes many times their memory."""

    table: pa.Table
    layout: MakesSamples
    selector: columns.Selector

    def __sizeof__(self) -> int:
        return self.table.nbytes

    def _rows(self, rows: np.ndarray) -> pa.Table:
        if self.table.column(0).num_chunks == 1:
            return self.table.take(rows)
        found = [picked(column, rows) for column in self.table.columns]
        return pa.Table.from_arrays(found, schema=self.table.schema)

    @classmethod
    def gather(cls, scanned: list[Self], rows: np.ndarray, release: bool) -> columns.Gathered:
        """Make the samples, all of one layout at once. A block is freed only as a whole."""
        asked: dict[MakesSamples, dict[Self, list[int]]] = {}
        for place, block in enumerate(scanned):
            asked.setdefault(block.layout, {}).setdefault(block, []).append(place)
        found: dict[int, Sample] = {}
        for layout, own in asked.items():
            table = pa.concat_tables(block._rows(rows[at]) for block, at in own.items())
            order = (place for at in own.values() for place in at)
            found.update(zip(order, layout.samples(table), strict=True))
        made = columns.SampleList(
            columns.selected(found[place], block.selector) for place, block in enumerate(scanned)
        )
        return columns.gather([made] * len(made), np.arange(len(made)), release=False)
