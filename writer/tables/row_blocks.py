"""A table cut into the blocks of a columnar dataset, without a Python object for any row."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shards.errors import OptionError, SampleError
from shards.format import columnar, images, limits, rows
from shards.format.columnar import Layout

from ..files.division import Span
from ..jobs import receipts
from ..jobs.tasks import Item, Problem
from ..options import Options
from ..output.columnar_shard import RowBlock
from ..output.shard import Packing
from . import labels
from .base import MOST_ROWS, Batch, Read, RowCount, Table
from .roles import Roles, only_asked

_LEAST_ROWS, _LEAST_BLOCKS = 1 << 10, 32  # A small table gets smaller blocks, to shuffle well.
_SHRINKAGE = 4  # About how much smaller a block's member is than its rows are in memory.
_HINT_ROWS = 100_000


def columnar_hint(table: Table, roles: Roles) -> list[str]:
    """Suggest --columnar for a large table of plain values."""
    count = sum(each.rows for each in table.row_counts.values())
    if count < _HINT_ROWS or roles.fields.keys() - {"cls"} or any(map(_has_bytes, table.schema)):
        return []
    return [
        f"These {count:,} rows hold only plain values. With --columnar (columnar=True) they would "
        "convert and stream many times faster, and take less room."
    ]


def block_rows(count: int) -> int:
    """Return the most rows in a block, for a table of about `count` rows."""
    return min(max(-(-count // _LEAST_BLOCKS), _LEAST_ROWS), MOST_ROWS)


def _has_bytes(field: pa.Field) -> bool:
    inner = map(field.type.field, range(field.type.num_fields))
    return rows.is_bytes(field.type) or any(map(_has_bytes, inner))


def columnar_roles(roles: Roles, options: Options, notes: list[str]) -> Roles:
    """Keep the roles that a columnar dataset has: key, label, text and asked index columns."""
    for name in ("image_column", "images", "field", "max_side", "quality"):
        if name in options.given():
            raise OptionError(
                f"--{name.replace('_', '-')} cannot go with --columnar, whose rows have no files "
                "beside them. Leave one of the two out."
            )
    if "txt" in roles.fields and roles.fields["txt"].holding != "text":
        column = roles.fields["txt"].column
        raise OptionError(f"With --columnar, --text-column must hold text. {column!r} does not.")
    picture, roles = roles.fields.get(images.MAIN), only_asked(roles, options, notes)
    if picture is not None:
        notes.append(
            f"Column {picture.column!r} holds images, which stay a column of bytes. To decode and "
            "crop them in a Stream, convert without --columnar."
        )
    return roles


def layout_for(schema: pa.Schema, roles: Roles) -> Layout:
    digits: int | None = columnar.NUMBER_DIGITS
    if roles.key is not None:
        kind = labels.value_type(schema.field(roles.key).type)
        digits = 0 if types.is_integer(kind) and kind != pa.uint64() else None
    text = roles.fields["txt"].column if "txt" in roles.fields else None
    return columnar.describe(schema, digits, "cls" in roles.fields, text)


class _Groups(NamedTuple):
    """Consecutive row groups of a Parquet file, which a worker reads by itself."""

    span: Span
    first: int  # The number of their first row in the split.
    most: int  # The most rows in a block.


class _Rows(NamedTuple):
    """The rows of one block, on their way to a worker."""

    data: bytes  # An Arrow stream.
    first: int


@dataclass(frozen=True, kw_only=True)
class Cutter:
    """Makes one split's items, and in a worker their blocks."""

    roles: Roles
    layout: Layout
    where: Callable[[str], str]  # Names a file in messages.
    packing: Packing
    read_groups: Read | None  # If workers can read spans by themselves.

    def items(
        self, read: Read, row_counts: Mapping[Span, RowCount], max_rows: int, number: int
    ) -> Iterator[Item]:
        """Yield an item for each span. If spans are huge or tiny, yield single blocks instead."""
        count = sum(each.rows for each in row_counts.values())
        largest = max(s.weight for s in row_counts)
        fitting = 0 < largest <= 8 * self.packing.shard_bytes and count >= 4 * max_rows * len(
            row_counts
        )
        if self.read_groups is None or not fitting:
            batches = ((s.name, b) for s in row_counts for b in read(s, self.layout.schema.names))
            yield from map(self._item, self._blocks(batches, number, max_rows))
            return
        for span, (count, _) in row_counts.items():
            where = f"{self.where(span.name)}, rows {number + 1:,} to {number + count:,}"
            yield Item(where, span.weight, _Groups(span, number, max_rows), count)
            number += count

    def __call__(self, item: _Groups | _Rows | Problem) -> Iterator[RowBlock | Problem]:
        if isinstance(item, _Groups):
            assert self.read_groups is not None
            read = self.read_groups(item.span, self.layout.schema.names)
            blocks = self._blocks(zip(repeat(item.span.name), read), item.first, item.most)
            yield from map(self._with_index_columns, blocks)
        elif isinstance(item, _Rows):
            yield self._with_index_columns(
                RowBlock(receipts.table_from_ipc(item.data), item.first, {})
            )
        else:
            yield item

    def _item(self, block: RowBlock | Problem) -> Item:
        if isinstance(block, Problem):
            return Item(block.where, 0, block, 0)
        data, count = receipts.table_to_ipc(block.table), len(block.table)
        where = f"Rows {block.first + 1:,} to {block.first + count:,}"
        return Item(where, len(data), _Rows(data, block.first), count)

    def _with_index_columns(self, block: RowBlock | Problem) -> RowBlock | Problem:
        if isinstance(block, Problem):
            return block
        columns = {
            name: block.table[entry.column].cast(entry.type, safe=not types.is_floating(entry.type))
            for name, entry in self.roles.index.items()
        }
        return dataclasses.replace(block, indexed=columns)

    def _blocks(
        self, batches: Iterable[tuple[str, Batch | Problem]], number: int, max_rows: int
    ) -> Iterator[RowBlock | Problem]:
        """Cut rows into blocks. A bad row takes a number too, so mending it moves no key."""
        waiting, first, size = self.layout.block_schema.empty_table(), number, 1
        for name, batch in batches:
            if isinstance(batch, Problem):
                yield batch
                number += 1
                continue
            stored, faults = _with_keys_and_labels(batch, number, self.roles, self.layout)
            for place, reason in sorted(faults.items()):
                yield Problem(f"{self.where(name)}, {batch.unit} {batch.places[place]}", reason)
            if faults:
                stored = stored.filter(~np.isin(np.arange(len(stored)), list(faults)))
            number += len(batch.rows)
            if len(stored):
                room = _SHRINKAGE * self.packing.block_bytes
                size = min(max(room * len(stored) // stored.nbytes, 1), max_rows)
                waiting = pa.concat_tables([waiting, stored]) if len(waiting) else stored
            while len(waiting) >= size:
                yield RowBlock(waiting[:size], first, {})
                waiting, first = waiting[size:], first + size
        if len(waiting):
            yield RowBlock(waiting, first, {})


def _with_keys_and_labels(
    batch: Batch, first: int, roles: Roles, layout: Layout
) -> tuple[pa.Table, dict[int, str]]:
    """Add the keys and the labels to some rows, and give the reason for each bad row."""
    arrays = dict(zip(batch.rows.schema.names, map(rows.plain, batch.rows.columns), strict=True))
    columns, faults = list(arrays.values()), {}
    if roles.key is None:
        columns.append(pa.array(np.arange(first, first + len(batch.rows))))
    else:
        columns.append(keys := _keys(arrays[roles.key], layout))
        bad = keys.is_null()
        if layout.stored.key_digits is None:
            blank = pc.equal(pc.utf8_trim_whitespace(keys), "")
            bad = pc.or_(blank, pc.greater(pc.binary_length(keys), limits.KEY_BYTES)).fill_null(
                True
            )
        reason = f"it has no key of 1 to {limits.KEY_BYTES:,} bytes in column {roles.key!r}"
        faults = dict.fromkeys(pc.indices_nonzero(bad).to_pylist(), reason)
    if "cls" in roles.fields:
        values = arrays[roles.fields["cls"].column].dictionary_encode()
        numbers: list[int | None] = []
        for code, label in enumerate(_json_values(values.dictionary)):
            try:
                numbers.append(
                    pa.scalar(labels.class_number(label, roles.class_numbers), pa.int64()).as_py()
                )
            except (SampleError, OverflowError) as error:
                numbers.append(None)
                places = pc.indices_nonzero(pc.equal(values.indices, code).fill_null(False))
                faults |= dict.fromkeys(places.to_pylist(), str(error))
        columns.append(pa.array(numbers, pa.int64()).take(values.indices))
    return pa.Table.from_arrays(columns, schema=layout.block_schema), faults


def _json_values(array: pa.Array) -> list[Any]:
    return [row["value"] for row in rows.spell(pa.record_batch([array], ["value"]))]


def _keys(array: pa.Array, layout: Layout) -> pa.Array:
    """Return the keys that the rows would have in a dataset that is not columnar."""
    if layout.stored.key_digits is not None:
        return array.cast(pa.int64())
    if rows.is_text(array.type) or types.is_integer(array.type):
        return array.cast(pa.string())
    return pa.array(
        [None if v is None else rows.key_text(v) for v in _json_values(array)], pa.string()
    )
