"""`compute` stores a function's results for every sample, and never does finished work twice."""

import io
import json
import subprocess
import sys
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import shards
from shards import Dataset, Editor, Loader, ShardsError, Stream
from tests.support.common import ROOT, cli, files_of, image_bytes, keys, numbered, torchrun
from tests.support.edits import damage


def numbers(url, **options):
    return Stream(url, **{"batch_size": 4, "fields": ["txt", "n"], **options})


def doubles(url):
    return [int(np.load(io.BytesIO(sample["double.npy"]))) for sample in Dataset(url)]


def doubling(seen, fail_after=None):
    def doubled(batch):
        if fail_after is not None and len(seen) >= fail_after:
            raise MemoryError("too much")
        seen.extend(batch["__key__"])
        return {"double.npy": batch["n"] * 2}

    return doubled


@pytest.fixture
def photos(tmp_path):
    with shards.Writer(tmp_path / "d", block_size=20_000) as writer:
        for n in range(40):
            size = (48, 24) if n % 3 else (24, 48)
            writer.write({"__key__": f"p/{n}", "jpg": image_bytes(*size, "JPEG", n), "cls": n % 2})
    return tmp_path / "d"


def test_results_of_every_kind_become_fields_and_columns(photos):
    stream = Stream(photos, batch_size=7, shuffle=True, drop_last=True, steps_per_epoch=2)
    stream = stream.decode(shards.CenterCrop(8)).to_tuple("jpg", "cls")

    def results(batch):
        images, labels = batch
        return {
            "latent.npy": images[:, 0, :2].half().requires_grad_(),
            "small.png": images,
            "tags.json": [{"label": int(label)} for label in labels],
            "weights.safetensors": [{"w": row.bfloat16()} for row in labels[:, None]],
            "score": images.float().mean((1, 2, 3)),
            "corner": images[:, 0, 0, :2],
            "name": [f"class {label}" if label else None for label in labels],
            "count": labels.numpy() + 1,
        }

    done = shards.compute(stream, results, num_workers=2)
    data = Dataset(photos)
    assert done.datasets == {str(photos): 40} and data.version == 2 and damage(photos) == []
    assert data.columns[4:] == ["score", "corner", "name", "count"]
    assert data.index("score")["score"].type == pa.float32()
    for sample in data.decode(shards.CenterCrop(8)):
        image, label = sample["image"], sample["cls"]
        assert image is sample["jpg"] and torch.equal(sample["small.png"], image)
        assert sample["latent.npy"].dtype == np.float16
        assert sample["latent.npy"].tolist() == image[0, :2].tolist()
        assert sample["score"] == pytest.approx(image.float().mean().item())
        assert sample["corner"] == image[0, 0, :2].tolist()
        assert sample["weights.safetensors"]["w"].item() == sample["tags.json"]["label"] == label
        assert (sample["name"], sample["count"]) == ("class 1" if label else None, label + 1)
    batch = next(iter(Stream(data, batch_size=2, fields=["small.png", "image"])))
    assert (
        list(batch)[:3] == ["__key__", "small.png", "image"] and batch["image"][0] == data[0]["jpg"]
    )


def test_buckets_give_each_sample_the_result_of_its_own_shape(photos):
    stream = Stream(photos, batch_size=4, buckets=shards.AspectBuckets(area=1024, step=16))
    stream = stream.decode(shards.FitBucket())
    shards.compute(stream, lambda b: {"latent.npy": b["jpg"][:, 0, ::8, ::8]}, num_workers=2)
    cached = Stream(
        photos,
        batch_size=4,
        buckets=shards.AspectBuckets(area=1024, step=16),
        fields=["latent.npy"],
    )
    batches = list(cached.decode())
    assert len(keys(batches)) == 40
    assert all(
        b["latent.npy"].shape[1:] == tuple(n // 8 for n in b["__shape__"][0]) for b in batches
    )


def test_a_stream_of_a_computed_field_fetches_nothing_else(tmp_path, web):
    numbered(tmp_path / "d", 600, shard_size=300_000)
    shards.compute(numbers(tmp_path / "d"), lambda b: {"double.npy": b["n"] * 2, "b.txt": b["txt"]})
    numbered(tmp_path / "d", 9, start=600, mode="append")
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        web.requests.clear()
        data = Dataset(f"{web.url}/d", cache_dir=cache)
        samples = list(Stream(data, shuffle=True, fields=["double.npy", "n", "cls"]).decode())
        assert all(s["cls"] == s["n"] % 10 for s in samples)
        assert sorted(s["n"] for s in samples) == list(range(609))
        assert all(
            s.get("double.npy", 2 * s["n"]) == 2 * s["n"] == 2 * int(s["__key__"]) for s in samples
        )
        assert sum("double.npy" in s for s in samples) == 600
        fetched = [path.rpartition("/")[2] for path, *_ in web.requests if ".tar" in path]
        own = {s.path for s in data._view.stores[0].layers["double.npy"].shards}
        assert (
            set(fetched) <= own and len(fetched) < 100
        )  # Its 150 blocks are read several at once.
    assert fetched == []


def test_a_state_goes_on_after_computing_what_it_does_not_read(tmp_path):
    numbered(tmp_path, 40)
    loaders = [Loader(numbers(tmp_path, shuffle=True, fields=f)) for f in (["txt"], None)]
    begun = [keys(islice(loader, 3)) for loader in loaders]
    shards.compute(numbers(tmp_path), doubling([]))
    resumed = Loader(numbers(tmp_path, shuffle=True, fields=["txt"]))
    resumed.load_state_dict(loaders[0].state_dict())
    assert len(set(begun[0] + keys(resumed))) == 40
    for fields in (None, ["double.npy"]):
        with pytest.raises(ShardsError, match=r"version=1\)"):
            Loader(numbers(tmp_path, shuffle=True, fields=fields)).load_state_dict(
                loaders[1].state_dict()
            )


def test_samples_that_are_skipped_or_left_out_get_no_value(photos):
    with Editor(photos) as edit:
        edit.update("p/3", {"jpg": b"broken"})
    stream = Stream(photos, batch_size=4, on_error="skip").decode(shards.CenterCrop(8))
    stream = stream.select(lambda sample: not 8 <= int(sample["__key__"][2:]) < 30)
    done = shards.compute(stream, lambda b: {"a.txt": b["__key__"], "name": b["__key__"]})
    assert [problem.where for problem in done.skipped] == ["Sample 'p/3'"]
    for n, sample in enumerate(Dataset(photos).decode()):
        expected = None if n == 3 or 8 <= n < 30 else f"p/{n}"
        assert sample.get("a.txt") == sample["name"] == expected


def test_a_view_fills_gaps_and_replaces_only_when_asked(tmp_path):
    data = numbered(tmp_path, 20)
    even, odd = (data.filter(pc.bit_wise_and(pc.field("n"), 1) == bit) for bit in (0, 1))
    shards.compute(numbers(even), doubling([]))
    shards.compute(numbers(odd.take([*range(10), 3, 3])), doubling(seen := []))
    assert doubles(tmp_path) == list(range(0, 40, 2)) and len(seen) == 10
    with pytest.raises(ShardsError, match="replace=True"):
        shards.compute(numbers(odd), doubling(seen := []))
    assert len(seen) == 4
    shards.compute(numbers(odd), lambda b: {"double.npy": b["n"] * 0}, replace=True)
    assert doubles(tmp_path) == [0 if n % 2 else 2 * n for n in range(20)]
    with (
        pytest.raises(ShardsError, match="computed field"),
        shards.Writer(tmp_path, mode="append") as out,
    ):
        out.write({"__key__": "new", "double.npy": 1})


@pytest.mark.parametrize(
    ("fn", "said"),
    [
        (lambda b: b["n"], "must return a dict"),
        (lambda b: {"x": b["n"][1:]}, "3 values for 'x'.*4 samples.*'00000'"),
        (lambda b: {"x": b["n"].sum()}, "one Tensor"),
        (lambda b: {"x": "abcd"}, "one str"),
        (lambda b: {"x": [1, "a", 2, 3]}, "one plain type"),
        (lambda b: {"x": b["__key__"] if b["n"][0] else b["n"]}, "int64 for 'x', but string"),
        (lambda b: {f"x{b['n'][0]}": b["n"]}, "same names"),
        (lambda b: {"x.png": ["a"] * 4}, "Sample '00000'.*x.png"),
        (lambda b: {"x.npy": b["n"].bfloat16()}, "safetensors"),
        (lambda b: {"a/b.npy": b["n"]}, "cannot name a field"),
        (lambda b: {"txt": b["txt"]}, "'new.txt'"),
        (lambda b: {"cls": b["n"]}, "is a field"),
        (lambda b: {"key": b["n"]}, "reserved"),
        (lambda b: {"n": b["n"]}, "replace=True"),
        (lambda b: 1 / 0, "raised ZeroDivisionError.*'00000'"),
    ],
)
def test_wrong_results_are_refused_and_leave_nothing(fn, said, tmp_path):
    numbered(tmp_path, 8)
    before = files_of(tmp_path)
    with pytest.raises(ShardsError, match=said):
        shards.compute(numbers(tmp_path), fn)
    assert files_of(tmp_path) == before


def test_streams_that_cannot_be_computed_on_are_refused_by_name(tmp_path):
    data = numbered(tmp_path, 8)
    for stream, said in [
        (Stream(data), "batch_size"),
        (numbers(shards.mix([data, data])), "mix"),
        (numbers(shards.concat([data, data])), "concat"),
        (numbers(data, weights="n"), "weights"),
        (numbers(data.take([])), "no samples"),
    ]:
        with pytest.raises(ShardsError, match=said):
            shards.compute(stream, doubling([]))


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_rerun_keeps_finished_work_even_after_the_bad_sample_is_deleted(where, tmp_path, request):
    url = f"{request.getfixturevalue('bucket')}/d" if where == "s3" else tmp_path
    numbered(url, 128, shard_size=32 * 2048)
    with pytest.raises(ShardsError, match="MemoryError"):
        shards.compute(numbers(url), doubling([], fail_after=100), fn_version="1")
    assert Dataset(url).version == 1
    with Editor(url) as edit:
        edit.delete(["00005", "00100"])
    done = shards.compute(numbers(url, batch_size=3), doubling(seen := []), fn_version="1")
    assert len(seen) == 62 and "Kept an earlier run's results for 64 samples" in done.notes[0]
    assert doubles(url) == [2 * n for n in range(128) if n not in (5, 100)]


def test_the_loser_of_a_race_is_told_to_run_again_and_keeps_all(tmp_path):
    numbered(tmp_path, 40)
    inner = doubling(seen := [])

    def racing(batch):
        if len(seen) == 20:
            shards.compute(numbers(tmp_path), lambda b: {"other": b["n"]})
        return inner(batch)

    with pytest.raises(ShardsError, match="run it again"):
        shards.compute(numbers(tmp_path), racing, fn_version="1")
    assert "double.npy" not in Dataset(tmp_path).fields
    shards.compute(numbers(tmp_path), racing, fn_version="1")
    assert len(seen) == 40 and doubles(tmp_path) == list(range(0, 80, 2))
    assert "other" in Dataset(tmp_path).columns and not list(tmp_path.glob(".*"))


def test_a_stream_of_samples_that_have_since_changed_is_refused(tmp_path):
    stream = numbers(numbered(tmp_path, 8))
    with Editor(tmp_path) as edit:
        edit.delete("00001")
    with pytest.raises(ShardsError, match="reads version 1"):
        shards.compute(stream, doubling([]))


def test_after_a_kill_work_is_kept_only_for_the_same_model_and_crop(photos, tmp_path):
    program = """
import os, sys, torch, shards
url, log = sys.argv[1:]
def run(weight, size, limit):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.AdaptiveAvgPool1d(1), torch.nn.Linear(1, 1, False))
    torch.nn.init.constant_(model[2].weight, weight)
    def score(batch):
        os.write(2, b".")
        if os.fstat(2).st_size > int(os.getenv("LIMIT")):
            __import__("time").sleep(0.5)
            os.kill(os.getpid(), 9)
        return {"score": model(batch["jpg"].float())[:, 0]}
    os.environ["LIMIT"] = str(limit)
    stream = shards.Stream(url, batch_size=1).decode(shards.CenterCrop(size))
    shards.compute(stream, score)
shards.compute
for settings in [(1, 8, 30), (2, 8, 30), (1, 9, 30), (1, 8, 99)]:
    if not (child := os.fork()):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        run(*settings)
        os._exit(0)
    os.waitpid(child, 0)
    print(len(open(log).read().split("/")[0]), shards.Dataset(url).version)
"""  # noqa: E501
    command = [sys.executable, "-c", program, photos, tmp_path / "log"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    *killed, (calls, version) = (tuple(map(int, line.split())) for line in done.stdout.splitlines())
    assert killed == [(31, 1)] * 3 and version == 2 and 10 <= calls < 25, done.stdout + done.stderr
    for sample in Dataset(photos).decode(shards.CenterCrop(8)):
        assert sample["score"] == pytest.approx(sample["jpg"].float().mean().item())


def test_array_jobs_are_published_by_commit_once_all_are_done(tmp_path):
    numbered(tmp_path, 100)
    seen = []
    for number in (0, 2):
        shards.compute(numbers(tmp_path), doubling(seen), part=(number, 3), fn_version="1")
    with pytest.raises(ShardsError, match="lacks 1 of 3 parts: 1"):
        shards.commit(tmp_path)
    stream = numbers(tmp_path, rank=1, world_size=3)
    shards.compute(stream, doubling(seen), fn_version="1")
    assert Dataset(tmp_path).version == 1
    done = cli("commit", tmp_path)
    assert "Computed double.npy for 100 samples" in done.stderr and len(seen) == 100
    assert doubles(tmp_path) == list(range(0, 200, 2)) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("grouped", ["grouped", "ungrouped"])
def test_real_ranks_share_the_work_and_none_hangs_when_one_fails(grouped, tmp_path):
    numbered(tmp_path / "d", 160)
    done = torchrun(2, "compute_on_ranks", tmp_path / "d", tmp_path, grouped)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (
        "Another rank has stopped" in first["errors"][0] and "out of memory" in second["errors"][0]
    )
    assert "double.npy" in first["fields"] and "double.npy" in second["fields"]
    assert min(len(first["seen"]), len(second["seen"])) > 30
    assert len(first["seen"] + second["seen"]) <= 160 + 32
    assert doubles(tmp_path / "d") == list(range(0, 320, 2))


def test_damage_to_a_computed_field_is_found_and_named(tmp_path):
    numbered(tmp_path, 600)
    shards.compute(numbers(tmp_path), doubling([]))
    path = sorted(tmp_path.glob("field-*"))[0]
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    assert len(damage(tmp_path)) == 1 and path.name in damage(tmp_path)[0]
    for fields in (None, ["double.npy"]):
        with pytest.raises(ShardsError, match=f"{path.name}.*checksum"):
            list(Stream(tmp_path, fields=fields))
    assert len(list(Stream(tmp_path, fields=["txt"]))) == 600
