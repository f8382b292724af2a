"""The core decodes a block's numbers as pyarrow does, and declines whatever is unusual."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shards
from shards import native
from shards.format import columnar
from shards.format.pages import NumberColumn, PageDecoder
from tests.native import paths
from tests.native.fuzz_pages import case as damaged_case
from tests.native.page_cases import from_pyarrow, from_the_core, random_block


def test_every_type_and_encoding_gives_the_values_of_pyarrow():
    for seed in range(100):
        block = random_block(np.random.default_rng(seed), 16_384 if seed < 10 else 700)
        assert from_the_core(*block) == from_pyarrow(*block), seed


def test_a_damaged_block_is_declined_or_read_as_pyarrow_reads_it():
    assert {"read", "declined"} <= set(map(damaged_case, range(200)))


def test_blocks_that_differ_from_the_manifest_or_from_our_writers_are_declined():
    table = pa.table({"a": np.arange(3000) % 7, "b": np.ones(3000, int), "__key__": range(3000)})
    layout = columnar.describe(table.select(["a", "b"]).schema, 9, False, None)

    def accepts(table=table, count=3000, **options):
        options = {"compression": "zstd", "store_schema": False} | options
        pq.write_table(table, sink := pa.BufferOutputStream(), **options)
        columns = [NumberColumn("a", np.dtype("i8"), None)]
        return from_the_core(layout, sink.getvalue().to_pybytes(), count, columns) is not None

    assert accepts()
    for wrong in [
        {"count": 2999},
        {"table": table.select(["b", "a", "__key__"])},
        {"table": table.set_column(0, "a", table["a"].cast("float64"))},
        {"table": table.set_column(0, "a", pa.array([1, None] * 1500))},
        {"compression": "snappy"},
        {"row_group_size": 1500},
        {"data_page_size": 100},
    ]:
        assert not accepts(**wrong), wrong


def test_pages_are_decoded_only_within_their_buffers():
    pq.write_table(
        pa.table({"a": [5, 6]}),
        sink := pa.BufferOutputStream(),
        compression="zstd",
        store_schema=False,
        data_page_version="2.0",  # Its levels stay in the file, uncompressed.
    )
    parquet, form = sink.getvalue(), np.array([8, 8, 0, 0]).tobytes()
    assert all(native.core.find_pages(parquet, 2, 1, (leaf,)) is None for leaf in (-1, 1))
    _, frames, size, places = native.core.find_pages(parquet, 2, 1, (0,))
    data, out = pa.decompress(frames, size, "zstd"), np.zeros(2, np.int64)
    assert native.core.decode_pages(parquet, data, places, form, 2, out) and out.tolist() == [5, 6]
    for wrong in [
        (parquet, data[:-1], places, form, 2, out),
        (parquet[:8], data, places, form, 2, out),
        (parquet, data, places[:-8], form, 2, out),
        (parquet, data, places, np.array([8, 3, 0, 0]).tobytes(), 2, out),
        (parquet, data, places, form, 2, out[:1]),
    ]:
        assert not native.core.decode_pages(*wrong)


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_a_stream_is_the_same_on_both_paths(tmp_path, monkeypatch, compression):
    count, decoded, records = 2500, [], PageDecoder.records
    numbers = np.arange(count)
    table = {
        "a": numbers % 7,
        "b": pa.array(numbers**2, mask=numbers % 9 == 0),
        "x": pa.array(np.sqrt(numbers, dtype="f4"), mask=numbers % 5 == 0),
        "flag": numbers % 3 == 0,
        "day": pa.array(numbers.astype("i4")).cast(pa.date32()),
        "text": list(map(str, numbers)),
    }
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    shards.convert(
        tmp_path / "rows.parquet",
        tmp_path / "data",
        columnar=True,
        compression=compression,
        workers=1,
    )
    whole = shards.Dataset(tmp_path / "data")

    def noting(self, raw, count):
        decoded.append(found := records(self, raw, count))
        return found

    def batches(data, columns, fill):
        stream = shards.Stream(data, batch_size=700, shuffle=True, columns=columns, fill=fill)
        return repr(
            [{n: v.tolist() if hasattr(v, "tolist") else v for n, v in b.items()} for b in stream]
        )

    monkeypatch.setattr(PageDecoder, "records", noting)
    plain = {"ids": ["a", "b"], "x": "x", "flag": "flag", "day": "day"}
    for data in (whole, whole.take(numbers[::3])):
        for columns in (plain, {"a": "a", "text": "text", "again": ["b", "a"]}):
            decoded.clear()
            ours, python = paths.on_both_paths(batches, data, columns, -1)
            assert ours == python and ours.startswith("[{")
            assert all(each is not None for each in decoded[:3]) and decoded[-1] is None
    ours, python = paths.on_both_paths(batches, whole, plain, None)
    assert ours == python and "has nulls" in ours
    ours, python = paths.on_both_paths(batches, whole.take(numbers[1::9]), plain, None)
    assert ours == python and ours.startswith("[{")
