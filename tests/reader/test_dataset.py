"""Datasets and their views, from every kind of storage, whole and damaged."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shards
from shards import Dataset, Loader, ShardsError, Stream
from shards.format import index
from tests.support.common import all_keys, keys, numbered


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("d"), 50, shard_size=30_000, metadata={"classes": [1]})


def numbers(dataset):
    found = [int(sample["__key__"]) for sample in dataset]
    assert found == dataset.index("n")["n"].to_pylist() and len(found) == len(dataset)
    return found


def test_samples_by_row_and_by_key(data):
    assert data[17] == data["00017"] == {"__key__": "00017", "cls": b"7", "txt": b"text 17"}
    assert data[-1] == data[np.int64(49)]
    assert "00017" in data and "17" not in data
    with pytest.raises(IndexError, match="no row 50"):
        data[50]
    with pytest.raises(KeyError, match="no sample with the key '17'"):
        data["17"]
    assert (data.fields, data.metadata) == (["cls", "txt"], {"classes": [1]})


def test_views_are_datasets(data):
    sevens = data.filter(pc.field("cls") == 7)
    assert numbers(sevens) == [7, 17, 27, 37, 47]
    assert numbers(sevens.take([3, 0, -1, 0])) == [37, 7, 47, 7]
    assert numbers(sevens.filter(np.arange(5) > 2)) == [37, 47]
    assert numbers(data.filter(pc.field("n") < 0)) == []
    both = shards.concat([sevens.take([1]), data.take(range(2)), sevens.take([])])
    assert numbers(pickle.loads(pickle.dumps(both))) == [17, 0, 1]
    assert "00018" not in sevens and sevens["00017"] == data[17]
    with pytest.raises(ShardsError, match="The index has key, cls"):
        data.filter(pc.field("colour") == 1)


def test_join_adds_columns_and_counts_what_does_not_match(data):
    few = data.take(range(4))
    table = pa.table({"key": ["00002", "00000", "00002", "other"], "score": [0.1, 0.2, 0.3, 0.4]})
    with pytest.raises(ShardsError, match=r"1 values of 'key' are repeated.*'00002'"):
        few.join(table)
    with pytest.raises(ShardsError, match=r"2 of 4 samples have no row.*'00001'"):
        few.join(table, repeated="first")
    nulls = few.join(table, missing="null", repeated="first")
    assert nulls.index("score")["score"].to_pylist() == [0.2, None, 0.1, None]
    dropped = few.join(table, missing="drop", repeated="last")
    assert dropped.index(["n", "score"]).to_pydict() == {"n": [0, 2], "score": [0.2, 0.3]}
    assert numbers(dropped.filter(pc.field("score") > 0.25)) == [2]
    by_class = data.join({"cls": range(10), "name": list("abcdefghij")}, on="cls")
    assert by_class.index("name")["name"][13].as_py() == "d"
    with pytest.raises(ShardsError, match="Cast the table's column"):
        few.join({"key": [0, 1, 2, 3], "score": [1, 2, 3, 4]})


def test_opening_reads_the_manifest_and_a_view_only_its_parts(tmp_path, web, monkeypatch):
    monkeypatch.setattr(index, "PART_SAMPLES", 10)
    numbered(tmp_path, 40, shard_size=10 * 2048)
    data = Dataset(web.url)
    assert len(data) == 40 and list(dict(web.requests)) == ["/manifest.json"]
    assert data.take([25, 21]).index("n")["n"].to_pylist() == [25, 21]
    assert [path for path, _ in web.requests if "index" in path][-1] == "/index-000002.parquet"
    assert "/index-000001.parquet" not in dict(web.requests)


@pytest.mark.parametrize("kind", ["http", "s3", "file", "fsspec"])
def test_the_parent_reads_before_and_after_forked_workers(kind, tmp_path, web, request):
    url = {"http": web.url, "file": tmp_path.as_uri(), "fsspec": f"local://{tmp_path}"}.get(kind)
    url = url or request.getfixturevalue("bucket")
    numbered(tmp_path if kind == "http" else url, 30, shard_size=20_000)
    data = Dataset(url)
    assert data[3]["txt"] == b"text 3"
    loader = Loader(Stream(data, batch_size=4), 2, multiprocessing_context="fork", timeout=60)
    assert sorted(keys(loader)) == all_keys(data)
    assert data[29]["txt"] == b"text 29"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_cut_flipped_or_replaced_file_is_named(tmp_path, compression):
    numbered(tmp_path / "d", 12, compression=compression)
    numbered(tmp_path / "other", 12, start=1, compression=compression)
    for path in sorted((tmp_path / "d").glob("*-000000.*")):
        whole = path.read_bytes()
        cuts = [2048, 2048 + 100] if path.suffix == ".tar" else [len(whole) // 2]
        spoiled = [whole[:cut] for cut in [0, *cuts]]
        spoiled += [flipped(whole, at) for at in range(0, len(whole) * 3 // 4, len(whole) // 9)]
        for data in [*spoiled, (tmp_path / "other" / path.name).read_bytes()]:
            path.write_bytes(data)
            with pytest.raises(ShardsError, match=path.name):
                list(Stream(tmp_path / "d", fields=("txt", "n"), on_error="skip").decode())
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"requires": ["telepathy"]}, "requires 'telepathy'. Upgrade"),
        ({"version": 2}, "format version 2"),
        ({"samples": 4}, "counts disagree"),
        ({"path": "../shard-000000.tar.zst"}, "does not stay inside"),
        ({"path": "/etc/hostname"}, "does not stay inside"),
        ({"path": "http://127.0.0.1:9/x"}, "does not stay inside"),
    ],
)
def test_a_manifest_may_add_keys_but_not_needs(tmp_path, change, message):
    numbered(tmp_path, 3)
    path = tmp_path / "manifest.json"
    manifest = json.loads(path.read_text()) | {"later": {"a": 1}}
    path.write_text(json.dumps(manifest))
    assert numbers(Dataset(tmp_path)) == [0, 1, 2]
    (manifest["shards"][0] if "path" in change else manifest).update(change)
    path.write_text(json.dumps(manifest))
    with pytest.raises(ShardsError, match=message):
        Dataset(tmp_path)


def test_a_folder_without_a_manifest_is_no_dataset(tmp_path):
    numbered(tmp_path / "d", 3)
    shutil.move(tmp_path / "d/manifest.json", tmp_path)
    with pytest.raises(ShardsError, match="There is no dataset at"):
        Dataset(tmp_path / "d")
