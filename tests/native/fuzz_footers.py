"""A damaged Parquet footer gives the same column chunks, or is refused, on both paths."""

import io
import random
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq

from shards.format.parquet import chunks, thrift
from tests.native.fuzz import damaged
from tests.native.paths import on_both_paths

# Thrift for the end of a struct, long lists, the largest numbers, and deep nesting.
PIECES = [b"\0", b"\x19\xfc\x7f", b"\x19\xf1\x40", b"\xff" * 9, b"\xfe\xff\xff\xff\x0f"]
PIECES += [b"\x1c" * 12, b"\x19" * 12, b"\x17", b"\x1b", b"\x18\x7f"]


@cache
def parquet_file(group_rows, has_page_index):
    """Nine rows of three leaves."""
    table, file = pa.table({"n": range(9), "pair": [{"a": "x", "b": [1.5]}] * 9}), io.BytesIO()
    pq.write_table(table, file, row_group_size=group_rows, write_page_index=has_page_index)
    return file


@cache
def row_groups_of(file):
    """The footer, from its list of row groups on."""
    reader = thrift.Reader(file.getvalue()[-8 - pq.read_metadata(file).serialized_size :])
    for number, kind in reader.fields():
        if number == 4:
            return reader.data[reader.at :]
        reader.field(kind)


def found_in(footer, leaves):
    reader = thrift.Reader(footer)
    try:
        return chunks.read(reader, leaves).tolist(), reader.at
    except thrift.FAULTS:
        return None


def case(seed):
    chance = random.Random(seed)
    whole = row_groups_of(parquet_file(chance.choice([3, 5, 9]), chance.random() < 0.5))
    footer = damaged(chance, whole, range(len(whole)), [chance.choice(PIECES)])
    ours, python = on_both_paths(found_in, footer, chance.choice([3] * 20 + [0, 1, 2, 4]))
    assert ours == python
    return "refused" if ours is None else "read"
