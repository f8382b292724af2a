"""Random columnar blocks of numbers, and what the core and the Python path make of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shards.format import columnar, tar
from shards.format.pages import NumberColumn, PageDecoder

_TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]


def random_column(chance, dtype, count):
    """Any bits, in runs, from a few or many values, or counting up. Some have nulls."""
    distinct = int(chance.choice([1, 2, 5, 200, 3000]))
    values = np.frombuffer(chance.bytes(8 * distinct), dtype)[chance.integers(0, distinct, count)]
    if chance.random() < 0.3:
        values = values.repeat(chance.choice([1, 1, 3, 9, 150], count))[:count]
    elif chance.random() < 0.2:
        values = chance.integers(0, chance.choice([2, 1000]), count).cumsum().astype(dtype)
    if dtype == "?":
        values = values.view("u1") % 2 == 1
    return pa.array(values, mask=chance.random(count) < chance.choice([0, 0, 0, 0.01, 0.5, 1]))


def random_block(chance, most_rows):
    """A layout, its rows as a Parquet file in any of our encodings, their number, and columns."""
    count = int(chance.choice([1, 8, 128, 129, chance.integers(1, most_rows)]))
    kinds = chance.choice(_TYPES, 3).repeat(chance.choice([1, 2, 5], 3)).tolist()
    table = pa.table({f"c{n}": random_column(chance, kind, count) for n, kind in enumerate(kinds)})
    table = table.append_column("text", pa.array(["a"] * count))
    layout = columnar.describe(table.schema, columnar.NUMBER_DIGITS, False, None)
    encodings = {"__key__": "DELTA_BINARY_PACKED"}
    for n, kind in enumerate(kinds):
        if kind != "?" and chance.random() < 0.3:
            usual = "BYTE_STREAM_SPLIT" if kind[0] == "f" else "DELTA_BINARY_PACKED"
            encodings[f"c{n}"] = str(chance.choice([usual, usual, "PLAIN"]))
    pq.write_table(
        table.append_column("__key__", pa.array(np.arange(count) + 2**40)),
        sink := pa.BufferOutputStream(),
        compression=str(chance.choice(["zstd", "none"])),
        data_page_version=str(chance.choice(["1.0", "2.0"])),
        use_dictionary=[name for name in table.column_names if name not in encodings],
        column_encoding=encodings,
        write_statistics=False,
        store_schema=False,
    )
    columns = [NumberColumn(f"c{n}", np.dtype(kind), 1) for n, kind in enumerate(kinds)]
    columns.insert(0, NumberColumn("__key__", np.dtype("i8"), None))
    if chance.random() < 0.3:
        columns = [columns[n] for n in chance.integers(0, len(columns), 4)]
    return layout, sink.getvalue().to_pybytes(), count, columns


def from_the_core(layout, parquet, count, columns):
    """The records' bytes, or None if the core declines."""
    records = PageDecoder(layout, columns).records(tar.pack([b"0.parquet"], [parquet]), count)
    return None if records is None else records.tobytes()


def from_pyarrow(layout, parquet, count, columns):
    names = list({column.name: None for column in columns})
    table = layout.decode(tar.pack([b"0.parquet"], [parquet]), count, names)
    arrays = []
    for name, dtype, fill in columns:
        filled = table[name] if fill is None else table[name].fill_null(dtype.type(fill).item())
        arrays.append(filled.to_numpy().reshape(count, 1).view(np.uint8))
    return np.hstack(arrays).tobytes()
