"""An Editor publishes its changes as one version, or nothing."""

import json
import random
import subprocess
import sys
import tarfile
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
import zstandard
from PIL import Image

import shards
from shards import Dataset, Editor, ShardsError
from shards.editing import rewriting
from shards.format import index
from shards.reader.tools.export import export
from shards.storage.local import LocalStorage
from shards.writer import leftovers
from shards.writer.index_tars import index_tars
from tests.support.common import ROOT, files_of, image_bytes, numbered
from tests.support.edits import Edits, contents, damage


def run_edits(seed, url, steps):
    edits = Edits(random.Random(seed), url)
    for _ in range(steps):
        edits.step()
        edits.check()
    for version, (model, *_) in edits.history.items():
        assert contents(edits.open(version)) == model
    return edits


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_agree_with_a_plain_dict(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "PART_SAMPLES", 15)
    monkeypatch.setattr(rewriting, "_LEAST_PATCHED_RAW_BYTES", 10**6 * (seed % 3 == 0))
    monkeypatch.setattr(rewriting, "_MOST_PATCHES", 2)
    edits = run_edits(seed, tmp_path / "d", 12)
    assert not list((tmp_path / "d").glob(".*"))
    shards.convert(tmp_path / "d", tmp_path / "copy", workers=1)
    assert contents(Dataset(tmp_path / "copy")) == edits.model


def test_random_edits_on_s3(bucket):
    run_edits(100, f"{bucket}/d", 8)


def test_columns_touch_no_shard(tmp_path):
    before = numbered(tmp_path, 30, shard_size=20_000)
    for shard in tmp_path.glob("shard-*"):
        shard.unlink()
    with Editor(tmp_path) as edit:
        edit.add_columns(
            pd.DataFrame({"key": ["00007", "00002"], "tag": pd.Categorical(["a", "b"])})
        )
        edit.add_columns({"cls": [0, 1, 77], "even": [True, False, False]}, on="cls")
        edit.add_columns({"key": ["00001"], "vector": torch.ones(1, 3, dtype=torch.bfloat16)})
        edit.update("00003", columns={"tag": "c", "vector": np.arange(3), "n": 33.0})
        edit.metadata["classes"] = ("x", "y")
    after = Dataset(tmp_path)
    assert (edit.version, after.version, after.content_id) == (2, 2, before.content_id)
    assert after.index(["tag", "even", "vector", "n"])[1:4].to_pydict() == {
        "tag": [None, "b", "c"],
        "even": [False, None, None],
        "vector": [[1, 1, 1], None, [0, 1, 2]],
        "n": [1, 2, 33],
    }
    assert after.index("n")["n"].type == pa.int64() and after.metadata == {"classes": ["x", "y"]}
    assert not list(tmp_path.glob("shard-*"))


def test_only_the_shards_of_changed_samples_are_written_and_other_blocks_are_copied(tmp_path):
    (old,) = numbered(tmp_path, 120, shard_size=12 * 2048)._view.stores
    with Editor(tmp_path) as edit:
        edit.delete(["00013", "00014"])
        edit.update("00100", {"txt": "new"})
    (new,) = Dataset(tmp_path)._view.stores
    pairs = enumerate(zip(old.manifest.shards, new.manifest.shards, strict=True))
    assert [number for number, (before, after) in pairs if before != after] == [1, 8]
    assert np.flatnonzero(old.blocks["checksum"] != new.blocks["checksum"]).tolist() == [3, 25]
    path = tmp_path / new.manifest.shards[1].path
    with zstandard.open(path) as file, tarfile.open(fileobj=file, mode="r|") as tar:
        theirs = [member.name[:-4] for member in tar if "txt" in member.name]
    assert theirs == [f"{n:05d}" for n in range(12, 24) if n not in (13, 14)]


def test_the_index_follows_a_new_image_and_label(tmp_path):
    with shards.Writer(tmp_path) as writer:
        for key in "abc":
            writer.write({"__key__": key, "jpg": image_bytes(format="JPEG"), "cls": 1})
    with Editor(tmp_path) as edit:
        edit.update("a", {"image": image_bytes(20, 10)}, columns={"cls": 2})
        edit.update("b", {"image": Image.new("RGB", (5, 7)), "cls": None})
    data = Dataset(tmp_path)
    assert [sorted(s)[1:] for s in data] == [["cls", "png"], ["jpg"], ["cls", "jpg"]]
    assert data.index(["cls", "width", "height"]).to_pydict() == {
        "cls": [2, None, 1],
        "width": [20, 5, 8],
        "height": [10, 7, 6],
    }
    assert data["a"]["cls"] == b"2" and damage(tmp_path) == []


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda e: e.add_columns({"key": ["00001.jpg"], "x": [1]}), "no sample.*does have '00001'"),
        (lambda e: e.add_columns({"key": ["00001"] * 2, "x": [1, 2]}), "'00001' is repeated"),
        (lambda e: e.add_columns({"key": ["00001"], "x": [1, 2]}), "'x' has 2 values, but 'key' 1"),
        (lambda e: e.add_columns({"key": ["00001", "00002"], "x": [1, "a"]}), "one type"),
        (lambda e: e.add_columns({"key": [1], "x": [1]}), "int64 in the table"),
        (lambda e: e.add_columns({"key": [None, "00001"], "x": [1, 2]}), "no sample with the key"),
        (lambda e: e.add_columns({"x": [1]}), "no column 'key'"),
        (lambda e: e.add_columns({"key": ["00001"]}), "nothing to add"),
        (lambda e: e.add_columns({"key": ["00001"], "n": [1]}), "replace=True"),
        (lambda e: e.add_columns({"key": ["00001"], "cls": [1]}, replace=True), "is a field"),
        (lambda e: e.add_columns({"key": ["00001"], "__x": [1]}), "reserved"),
        (lambda e: e.add_columns({"key": ["00001"], "x": [{}]}), "cannot hold"),
        (lambda e: e.add_columns({"key": ["00001"], "width": [1.5]}, replace=True), "int64"),
        (lambda e: e.update("nobody", {"txt": "x"}), "no sample with the key 'nobody'"),
        (
            lambda e: e.update("00001", {"txt": "x"}, columns={"n": "many"}),
            "int64, and cannot hold",
        ),
        (lambda e: e.update("00001", columns={"n": 0.5}), "int64, and cannot hold"),
        (lambda e: e.update("00001", columns={"m": 1}), "no column 'm'"),
        (lambda e: e.update("00001", columns={"key": "x"}), "reserved"),
        (lambda e: e.update("00001", {"n": b"1"}), "is a column"),
        (lambda e: e.update("00001", {"cls": "cat"}), "Sample '00001'.*cls"),
        (lambda e: e.update("00001", {"a/b": b""}), "cannot name a field"),
        (lambda e: e.update("00001", {"__key__": "other"}), "key cannot be changed"),
        (lambda e: e.update("00001", {"txt": None, "cls": None}), "Delete it instead"),
        (lambda e: e.delete(["00001", "nobody"]), "1 of 2 are unknown"),
        (lambda e: e.delete(["00001", "00001"]), "repeated"),
        (lambda e: e.delete([1]), "keys as text"),
        (lambda e: e.delete(pc.field("m") > 1), "Cannot filter"),
        (lambda e: e.drop("n", "txt"), "inside the samples"),
        (lambda e: e.drop("key"), "cannot be dropped"),
        (lambda e: e.drop("m"), "no column 'm'"),
    ],
)
def test_a_refused_change_names_its_cause_and_changes_nothing(call, said, tmp_path):
    numbered(tmp_path, 6)
    before = files_of(tmp_path)
    with Editor(tmp_path) as edit, pytest.raises(ShardsError, match=said):
        call(edit)
    assert files_of(tmp_path) == before and edit.version == 1


def test_an_exception_or_bad_metadata_publishes_nothing(tmp_path):
    numbered(tmp_path, 6)
    before = files_of(tmp_path)
    with pytest.raises(ZeroDivisionError), Editor(tmp_path) as edit:
        edit.delete("00001")
        raise ZeroDivisionError
    with pytest.raises(ShardsError, match="abandoned"):
        edit.close()
    with pytest.raises(ShardsError, match="JSON"), Editor(tmp_path) as edit:
        edit.delete("00001")
        edit.metadata["when"] = datetime.now()
    with pytest.raises(ShardsError, match="no dataset"):
        Editor(tmp_path / "absent")
    assert files_of(tmp_path) == before


def test_many_single_updates_find_their_samples(tmp_path):
    numbered(tmp_path, 80)
    with Editor(tmp_path) as edit:
        for n in reversed(range(80)):
            edit.update(f"{n:05d}", {"txt": f"new {n}"}, columns={"n": -n})
        with pytest.raises(KeyError, match="nobody"):
            edit.update("nobody", {"txt": ""})
    data = Dataset(tmp_path)
    assert [s["txt"] for s in data] == [b"new %d" % n for n in range(80)]
    assert data.index("n")["n"].to_pylist() == [-n for n in range(80)]


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_of_two_editors_the_later_is_told_to_run_again(where, tmp_path, request):
    url = f"{request.getfixturevalue('bucket')}/d" if where == "s3" else tmp_path
    numbered(url, 12)
    first, second = Editor(url), Editor(url)
    first.delete("00001")
    second.delete("00002")
    first.close()
    with pytest.raises(ShardsError, match="Run it again"):
        second.close()
    assert ("00001" in Dataset(url), "00002" in Dataset(url), damage(url)) == (False, True, [])
    assert leftovers.clean(url, remove=False, keep=2) == []


def test_a_failure_at_any_write_leaves_a_whole_version_and_no_stray_file(tmp_path, monkeypatch):
    real, budget = LocalStorage._write_then_rename, [0]

    def drafting(self, name, allowed):
        budget[0] -= 1
        if budget[0] == -1:
            with self._writing(name):
                raise OSError(28, "No space left on device")
        return real(self, name, allowed)

    numbered(tmp_path, 24, shard_size=20_000)
    before = files_of(tmp_path)
    monkeypatch.setattr(LocalStorage, "_write_then_rename", drafting)
    for writes in range(20):
        budget[0] = writes
        try:
            with Editor(tmp_path) as edit:
                edit.delete(["00001", "00020"])
            break
        except ShardsError as error:
            assert "No space left" in str(error)
            assert files_of(tmp_path).items() >= before.items() and len(Dataset(tmp_path)) == 24
            assert writes > 5 or files_of(tmp_path) == before
    assert writes > 5 and len(Dataset(tmp_path)) == 22 and damage(tmp_path) == []


def test_a_kill_at_any_write_leaves_a_whole_version(tmp_path):
    numbered(tmp_path, 24, shard_size=20_000)
    program = """
import os, sys, shards
from shards import Editor
real = os.replace
for writes in range(20):
    if not (child := os.fork()):
        left = iter(range(writes, -9, -1))
        os.replace = lambda *names: real(*names) if next(left) > 0 else os.kill(os.getpid(), 9)
        with Editor(sys.argv[1]) as edit:
            edit.delete(["00001", "00020"])
        os._exit(0)
    os.waitpid(child, 0)
    print(count := len(list(shards.Dataset(sys.argv[1]))))
    if count < 24:
        break
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, cwd=ROOT)
    *before, last = done.stdout.split()
    assert len(before) > 5 and set(before) == {b"24"} and last == b"22", done.stderr
    leftovers.clean(tmp_path, remove=True)
    assert damage(tmp_path) == [] and not list(tmp_path.glob(".*"))


def test_another_writers_tars_take_columns_and_fields_but_keep_their_samples(tmp_path):
    (tmp_path / "tars").mkdir()
    with wds.TarWriter(str(tmp_path / "tars/a.tar")) as sink:
        for n in range(5):
            sink.write({"__key__": f"50%/{n}", "txt": "x" * n})
    index_tars(tmp_path / "tars", tmp_path / "d")
    with Editor(tmp_path / "d") as edit:
        edit.add_columns({"key": ["50%/1"], "cls": [7]})
        with pytest.raises(ShardsError, match="Convert it first"):
            edit.delete("50%/1")
    stream = shards.Stream(Dataset(tmp_path / "d", data=tmp_path / "tars"), batch_size=2)
    shards.compute(stream, lambda batch: {"up.txt": [text.upper() for text in batch["txt"]]})
    alone = list(shards.Stream(tmp_path / "d", fields=["up.txt", "cls"]))
    assert alone[1] == {"__key__": "50%/1", "up.txt": b"X", "cls": 7}


def test_an_edited_table_exports_its_new_values(tmp_path):
    (tmp_path / "t.csv").write_text("id,text,label,price\na,one,cat,1\nb,two,dog,2\nc,six,dog,3\n")
    options = {"key_column": "id", "text_column": "text", "label_column": "label"}
    shards.convert(tmp_path / "t.csv", tmp_path / "d", **options)
    row = json.loads(Dataset(tmp_path / "d")["b"]["json"])
    with Editor(tmp_path / "d") as edit:
        edit.update("a", {"txt": "eleven", "cls": 1})
        edit.update("b", {"json": row | {"price": 20}})
        edit.update("c", {"extra.txt": "x"}, columns={"price": 30})
        with pytest.raises(ShardsError, match="give both"):
            edit.update("b", {"json": row | {"text": "other"}})
        with pytest.raises(ShardsError, match="must stay a row"):
            edit.update("b", {"json": row | {"price": "dear"}})
    assert Dataset(tmp_path / "d").index(["price", "text_length"]).to_pydict() == {
        "price": [1, 20, 30],
        "text_length": [6, 3, 3],
    }
    export(tmp_path / "d", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "id": ["a", "b", "c"],
        "text": ["eleven", "two", "six"],
        "label": ["dog", "dog", "dog"],
        "extra.txt": [None, None, b"x"],
        "price": [1, 20, 30],
    }
    (tmp_path / "t.csv").write_text("id,text,label,price\nd,ten,cat,4\ne,ten,dog,5\n")
    shards.convert(tmp_path / "t.csv", tmp_path / "d", mode="append", **options)
    assert len(Dataset(tmp_path / "d")) == 5
