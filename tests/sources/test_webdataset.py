"""Converting other writers' tars, our own datasets, and views."""

import datetime
import gzip
import tarfile
import tempfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shards
from shards.writer.index_tars import index_tars
from tests.support.common import files_of, image_bytes, numbered
from tests.support.sources import converted, lay_out, pack, refused
from tests.support.tars import pairs, stock, write_tar

PNG = image_bytes()


def without_keys(samples):
    return [{name: v for name, v in sample.items() if name != "__key__"} for sample in samples]


@pytest.mark.parametrize(("name", "count"), [("sample.tgz", 90), ("compressed.tar", 3)])
def test_real_tars_give_what_webdataset_reads(real_data, tmp_path, name, count):
    done = shards.convert(real_data / "webdataset" / name, tmp_path, workers=1)
    assert (done.format, *done.datasets.values()) == ("webdataset", count)
    assert list(shards.Dataset(tmp_path)) == stock(real_data / "webdataset" / name)


def test_repeated_keys_are_kept_under_the_name_of_their_tar(real_data, tmp_path):
    done = shards.convert(real_data / "webdataset" / "image{1..4}.tar", tmp_path, workers=1)
    dataset = shards.Dataset(tmp_path)
    expected = stock(*sorted((real_data / "webdataset").glob("image*.tar")))
    assert len(dataset) == 11
    assert without_keys(dataset) == without_keys(expected)
    assert dataset["123_456"]["jpg"] == dataset["image3/123_456"]["jpg"]
    assert "4 under a new key" in done.notes[-1]
    assert "'image3/123_456'" in done.notes[-1]


def test_a_key_that_repeats_within_a_tar_is_numbered(tmp_path):
    write_tar(tmp_path / "a.tar", [*pairs([1, 1, 1, 2, 1]), *pairs([1], "a/")])
    found = converted(tmp_path / "a.tar", tmp_path / "out")
    assert list(found) == ["0001", "a/0001", "a/0001#2", "0002", "a/0001#3", "a/a/0001"]


@pytest.mark.parametrize("suffix", ["tar", "tgz", "tar.gz", "tar.zst"])
def test_any_compression_and_workers_give_the_same_bytes(tmp_path, monkeypatch, suffix):
    members = [dict(pairs(range(start, start + 100))) for start in (0, 100)]
    for number, part in zip((2, 10), members, strict=True):
        pack(tmp_path / "src" / f"part-{number}.{suffix}", part)
    write_tar(tmp_path / "one.tar", pairs(range(200)))
    shards.convert(tmp_path / "one.tar", tmp_path / "clean", workers=1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no scratch space"))
    for workers in (1, 2):
        shards.convert(tmp_path / "src", tmp_path / str(workers), workers=workers, shard_size=10**5)
    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")
    assert len(list((tmp_path / "1").glob("shard-*"))) > 2
    assert list(shards.Dataset(tmp_path / "1")) == list(shards.Dataset(tmp_path / "clean"))


def test_splits_and_the_files_that_img2dataset_leaves(tmp_path):
    for split, numbers in {"train": range(5), "val": range(2)}.items():
        write_tar(tmp_path / f"src/{split}/00000.tar", pairs(numbers))
        lay_out(tmp_path / "src" / split, {"00000.parquet": b"PAR1", "00000_stats.json": {}})
    done = shards.convert(tmp_path / "src", tmp_path / "out", workers=1)
    assert done.datasets == {f"{tmp_path}/out/train": 5, f"{tmp_path}/out/val": 2}
    again = shards.convert(tmp_path / "out", tmp_path / "again", workers=1)
    assert list(again.datasets.values()) == [5, 2]


@pytest.mark.parametrize(
    ("tars", "members", "format"),
    [
        (["x"], ["cat/a.png", "cat/b.png", "dog/c.png"], "images"),
        (["x"], ["a.png", "b.png"], "images"),
        (["x"], ["a.png", "b.png", "a.txt", "b.txt"], "images"),
        (["cats", "dogs"], ["a.png", "b.png"], "images"),
        (["n01440764", "n01443537"], ["a.png", "b.png"], "images"),
        (["x"], ["a.csv"], "table"),
        (["x-000000"], ["a.png", "b.png"], "webdataset"),
        (["x"], ["a.png", "a.txt", "b.png", "b.txt"], "webdataset"),
        (["x"], ["cat/a.cls", "cat/a.png", "dog/b.cls", "dog/b.png"], "webdataset"),
        (["x1", "x2"], ["cat/a.png", "cat/a.txt"], "webdataset"),
        (["x"], ["cat/a.png", "cat/a.txt", "dog/b.png", "dog/b.txt"], None),
        (["x1", "x2"], ["cat/a.png", "dog/b.png"], None),
    ],
)
def test_shards_are_told_from_packed_folders(tmp_path, tars, members, format):
    contents = {"png": PNG, "txt": b"text", "cls": b"1", "csv": b"a,b\nx,y\n"}
    for name in tars:
        write_tar(tmp_path / f"src/{name}.tar", [(m, contents[m[-3:]]) for m in members])
    if format is None:
        message = refused(tmp_path / "src", tmp_path / "out")
        assert "--format webdataset or --format images" in message
        assert "cat/a" in converted(tmp_path / "src", tmp_path / "out", format="webdataset")
    else:
        assert shards.convert(tmp_path / "src", tmp_path / "out", workers=1).format == format


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("length", [0, 100, 8 * 1024, 8 * 1024 + 200, 8 * 1024 + 513, 12 * 1024])
def test_a_cut_tar_is_an_error_that_names_it(tmp_path, length, compress):
    data = write_tar(tmp_path / "x", pairs(range(1, 7)), tarfile.GNU_FORMAT).read_bytes()
    path = tmp_path / ("x.tgz" if compress else "x.tar")
    path.write_bytes((gzip.compress if compress else bytes)(data[:length]))
    assert f"{path} is cut short" in refused(path, tmp_path / "out", on_error="skip")
    assert f"{path} is cut short" in refused(path, tmp_path / "out", format="webdataset")


def test_damage_that_only_shows_at_the_end(tmp_path):
    data = write_tar(tmp_path / "x.tar", pairs(range(5))).read_bytes()
    packed = gzip.compress(data)
    lay_out(tmp_path, {"crc.tgz": packed[:-8] + bytes(8), "cat.tar": data + data})
    assert "crc.tgz is cut short, damaged" in refused(tmp_path / "crc.tgz", tmp_path / "out")
    assert "cat.tar goes on after its end" in refused(tmp_path / "cat.tar", tmp_path / "out")


def test_a_bad_sample_can_be_left_out(tmp_path):
    path = write_tar(tmp_path / "x.tar", [*pairs([1, 2]), ("bad.cls", b"cat"), *pairs([3])])
    assert "x.tar: Sample 'bad'" in refused(path, tmp_path / "out")
    assert list(converted(path, tmp_path / "out", on_error="skip")) == ["0001", "0002", "0003"]


def test_our_dataset_keeps_its_columns_types_and_metadata(tmp_path):
    table = {
        "small": pa.array([1, None, 3], pa.int8()),
        "huge": pa.array([2**64 - 1, 0, None], pa.uint64()),
        "share": pa.array([0.1, None, 2.5], pa.float32()),
        "when": pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
        "tags": pa.array([[1, 2], [], None], pa.list_(pa.int16())),
    }
    with pa.ipc.new_file(tmp_path / "t.arrow", pa.table(table).schema) as file:
        file.write_table(pa.table(table))
    shards.convert(tmp_path / "t.arrow", tmp_path / "a", index=list(table), metadata={"by": "me"})
    done = shards.convert(tmp_path / "a", tmp_path / "b", compression="none", workers=1)
    old, new = shards.Dataset(tmp_path / "a"), shards.Dataset(tmp_path / "b")
    assert done.format == "webdataset"
    assert (list(new), new.metadata) == (list(old), old.metadata)
    assert new.index().equals(old.index())
    assert new.index("small").schema.types == [pa.int8()]


def test_our_dataset_has_its_blocks_checked(tmp_path):
    numbered(tmp_path / "a", 9, compression="none")
    old = numbered(tmp_path / "a", 9, start=9, prefix="a.b/", mode="append")
    shards.convert(tmp_path / "a", tmp_path / "b", workers=2, shard_size=20_000)
    assert list(shards.Dataset(tmp_path / "b")) == list(old)
    assert shards.Dataset(tmp_path / "b").index().equals(old.index())
    shard = tmp_path / "a/shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"text 5", b"text 6"))
    assert f"{shard}: " in refused(tmp_path / "a", tmp_path / "c", on_error="skip")


def test_indexed_tars_convert_like_any(tmp_path):
    for name in ("a", "b"):
        write_tar(tmp_path / f"src/{name}.tar", pairs([1, 2]))
    index_tars(tmp_path / "src", tmp_path / "apart", workers=1)
    index_tars(tmp_path / "src", workers=1)
    assert "Convert the tars" in refused(tmp_path / "apart", tmp_path / "out")
    assert list(converted(tmp_path / "src", tmp_path / "out")) == [
        "0001",
        "0002",
        "b/0001",
        "b/0002",
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_view_is_repacked_in_its_order_with_its_columns(tmp_path, workers):
    whole = numbered(tmp_path / "a", 300, metadata={"classes": ["x"]})
    more = {
        "key": whole.index("key")["key"],
        "group": pa.array(["odd", "even"] * 150).dictionary_encode(),
        "day": [datetime.date(2024, 1, 1 + n % 28) for n in range(300)],
        "box": [{"x": n, "tags": ["t"] * (n % 2) or None} for n in range(300)],
    }
    view = whole.join(more).filter(pc.field("cls") < 8)
    view = view.take(np.random.default_rng(0).permutation(len(view)))
    shards.convert(view, tmp_path / "b", workers=workers, shard_size=150_000)
    new = shards.Dataset(tmp_path / "b")
    assert (list(new), new.metadata) == (list(view), {"classes": ["x"]})
    assert new.index().to_pylist() == view.index().to_pylist()
    assert len(list((tmp_path / "b").glob("shard-*"))) == 4


def test_a_view_in_stored_order_reads_each_block_once(tmp_path, web):
    numbered(tmp_path / "a", 200)
    view = shards.Dataset(f"{web.url}/a").filter(pc.field("n") >= 100)
    shards.convert(view, tmp_path / "b", workers=1)
    reads = Counter(web.blocks_fetched())
    assert (len(reads), reads.total()) == (25, 25)


def test_a_view_may_repeat_rows_but_not_be_empty(tmp_path):
    whole = numbered(tmp_path / "a", 3)
    assert "no samples" in refused(whole.take([]), tmp_path / "b")
    assert list(converted(whole.take([1, 0, 1]), tmp_path / "b")) == ["00001", "00000", "00001#2"]


def test_a_view_can_be_shrunk_and_is_not_resumed_from_other_contents(tmp_path):
    for name, seed, last in (("a", 0, b"no image"), ("b", 1, PNG)):
        with shards.Writer(tmp_path / name) as writer:
            for key, data in enumerate([image_bytes(300, 200, seed=seed), last]):
                writer.write({"__key__": str(key), "png": data})
    options = {"max_side": 30, "shard_size": 1, "workers": 1}
    with pytest.raises(shards.ShardsError, match="not a readable image"):
        shards.convert(shards.Dataset(tmp_path / "a").take([0, 0, 0, 1]), tmp_path / "c", **options)
    for name in "cd":
        view = shards.Dataset(tmp_path / "b").take([0, 0, 0, 1])
        shards.convert(view, tmp_path / name, **options)
    assert list(shards.Dataset(tmp_path / "c")) == list(shards.Dataset(tmp_path / "d"))
    assert shards.Dataset(tmp_path / "c").index("width")["width"].to_pylist() == [30, 30, 30, 8]
