"""A table cut into the blocks of a columnar dataset, without a Python object for any row."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shards.errors import OptionError, SampleError
from shards.format import columnar, images, limits, rows
from shards.format.columnar import Layout

from ....columnar_shard import RowBlock
from ....jobs import receipts
from ....jobs.tasks import Item, Problem
from ...base import Options
from . import indexing, labels
from .base import MOST_ROWS, Batch, Table, named
from .roles import Roles

_LEAST_ROWS, _LEAST_BLOCKS = 1 << 10, 32  # A small table gets smaller blocks, to shuffle well.
_SHRINKAGE = 4  # About how much smaller a block's member is than its rows are in memory.
_HINT_ROWS = 100_000


def hint(table: Table, roles: Roles) -> list[str]:
    """A note for a large table of plain values, which would be far better off as columns."""
    count = sum(table.counts.values())
    if count < _HINT_ROWS or roles.fields.keys() - {"cls"} or any(map(_has_bytes, table.schema)):
        return []
    return [
        f"These {count:,} rows hold only plain values. With --columnar (columnar=True) they would "
        "convert and stream many times faster, and take less room."
    ]


def _has_bytes(field: pa.Field) -> bool:
    inner = map(field.type.field, range(field.type.num_fields))
    return rows.is_bytes(field.type) or any(map(_has_bytes, inner))


def restricted(roles: Roles, options: Options, notes: list[str]) -> Roles:
    """The roles that a columnar dataset has: a key, a label, a text and the asked index columns."""
    for name in ("image_column", "images", "field", "max_side", "quality"):
        if name in options.given():
            raise OptionError(
                f"--{name.replace('_', '-')} cannot go with --columnar, whose rows have no files "
                "beside them. Leave one of the two out."
            )
    fields = dict(roles.fields)
    if (picture := fields.pop(images.MAIN, None)) is not None:
        notes[:] = [note for note in notes if f"fills {images.MAIN}." not in note]
        notes.append(
            f"Column {picture.column!r} holds images, which stay a column of bytes. To decode and "
            "crop them in a Stream, convert without --columnar."
        )
    if "txt" in fields and fields["txt"].holding != "text":
        raise OptionError(
            f"With --columnar, --text-column must hold text. {fields['txt'].column!r} does not."
        )
    asked = [options.index] if isinstance(options.index, str) else options.index or ()
    columns = [entry.column for entry in roles.index.values() if not entry.length]
    wanted = {named(str(name), list(dict.fromkeys(columns))) for name in asked}
    index = {
        n: entry for n, entry in roles.index.items() if entry.column in wanted and not entry.length
    }
    unused = tuple(f"as {name!r}, since that name is taken." for name in roles.index.keys() - index)
    notes[:] = [note for note in notes if not note.endswith(unused) and "stays in json" not in note]
    return dataclasses.replace(roles, fields=fields, index=index)


def layout_for(schema: pa.Schema, roles: Roles) -> Layout:
    digits: int | None = columnar.NUMBER_DIGITS
    if roles.key is not None:
        kind = labels.value_type(schema.field(roles.key).type)
        digits = 0 if types.is_integer(kind) and kind != pa.uint64() else None
    text = roles.fields["txt"].column if "txt" in roles.fields else None
    return columnar.describe(schema, digits, "cls" in roles.fields, text)


def items(
    table: Table,
    names: Sequence[str],
    roles: Roles,
    layout: Layout,
    urls: dict[str, str],
    block_bytes: int,
) -> Iterator[Item]:
    """An item for each block. A bad row takes a number too, so mending it moves no key."""
    count = sum(table.counts[name] for name in names)
    most = min(max(-(-count // _LEAST_BLOCKS), _LEAST_ROWS), MOST_ROWS)
    waiting, number, written = layout.block_schema.empty_table(), 0, 0

    def blocks(where: str, ending: bool) -> Iterator[Item]:
        nonlocal waiting, written
        while len(waiting):
            size = min(
                max(_SHRINKAGE * block_bytes * len(waiting) // max(waiting.nbytes, 1), 1), most
            )
            if len(waiting) < size and not ending:
                return
            block, waiting = waiting[:size], waiting[size:]
            data = receipts.packed(block)
            yield Item(where, len(data), (written, data), len(block))
            written += len(block)

    for name in names:
        for batch in table.read(name, table.schema.names):
            if isinstance(batch, Problem):
                yield Item(batch.where, 0, batch, 0)
                number += 1
                continue
            stored, faults = _as_stored(batch, number, roles, layout)
            for place, reason in sorted(faults.items()):
                where = f"{urls[name]}, {batch.unit} {batch.places[place]}"
                yield Item(where, 0, Problem(where, reason), 0)
            if faults:
                stored = stored.filter(~np.isin(np.arange(len(stored)), list(faults)))
            number += len(batch.rows)
            waiting = pa.concat_tables([waiting, stored]) if len(waiting) else stored
            yield from blocks(urls[name], False)
    yield from blocks(urls[names[-1]], True)


def _as_stored(
    batch: Batch, first: int, roles: Roles, layout: Layout
) -> tuple[pa.Table, dict[int, str]]:
    """Rows with their keys and labels, and the reason for each place that holds a bad row."""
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
        for code, label in enumerate(_spelled(values.dictionary)):
            try:
                numbers.append(
                    pa.scalar(labels.number(label, roles.class_numbers), pa.int64()).as_py()
                )
            except (SampleError, OverflowError) as error:
                numbers.append(None)
                places = pc.indices_nonzero(pc.equal(values.indices, code).fill_null(False))
                faults |= dict.fromkeys(places.to_pylist(), str(error))
        columns.append(pa.array(numbers, pa.int64()).take(values.indices))
    return pa.Table.from_arrays(columns, schema=layout.block_schema), faults


def _spelled(array: pa.Array) -> list[Any]:
    return [row["value"] for row in rows.spell(pa.record_batch([array], ["value"]))]


def _keys(array: pa.Array, layout: Layout) -> pa.Array:
    """The same keys as a dataset that is not columnar would have."""
    if layout.stored.key_digits is not None:
        return array.cast(pa.int64())
    if rows.is_text(array.type) or types.is_integer(array.type):
        return array.cast(pa.string())
    return pa.array([None if v is None else rows.key_text(v) for v in _spelled(array)], pa.string())


@dataclass(frozen=True)
class Maker:
    """Turns an item back into its rows, in a worker."""

    index: dict[str, indexing.Indexed]

    def __call__(self, item: tuple[int, bytes] | Problem) -> Iterator[RowBlock | Problem]:
        if isinstance(item, Problem):
            yield item
            return
        table = receipts.unpacked(item[1])
        index = {
            name: table[entry.column].cast(entry.type, safe=not types.is_floating(entry.type))
            for name, entry in self.index.items()
        }
        yield RowBlock(table, item[0], index)
