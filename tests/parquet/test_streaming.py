"""The promises of docs/distributed.md hold on Parquet that is read where it lies."""

import json
import pickle
import shutil
import weakref
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shards
from shards import Dataset, Loader, Stream
from shards.errors import OptionError, StateError
from shards.format.parquet import files
from shards.reader.read import prefetch
from shards.reader.read.gatherer import Gatherer
from tests.support.common import keys, take_steps
from tests.support.parquet import CLASSES, blobs, bytes_asked, photo, photos, save

PAGES = {"write_page_index": True, "data_page_size": 4000, "write_batch_size": 1}


def steps_of(data, ranks, batch_size, **options):
    """The numbers of each step's samples, from all ranks."""
    options |= {"batch_size": batch_size, "shuffle": True, "world_size": ranks}
    each = [list(Stream(data, rank=rank, **options)) for rank in range(ranks)]
    return [sorted(keys(step)) for step in zip(*each, strict=True)]


@pytest.mark.parametrize("options", [{"row_group_size": 10}, PAGES])
def test_one_order_equal_steps_and_exact_resume(tmp_path, small_blocks, options):
    for number in range(3):
        blobs(tmp_path / f"a/{number}.parquet", 100 * number, 100, **options)
    data, common = Dataset(tmp_path / "a"), {"window": "128KiB", "fields": ("image", "n")}
    one = steps_of(data, 1, 12, **common)
    assert one == steps_of(data, 3, 4, **common) == steps_of(data, 2, 6, window="128KiB")
    assert sorted(key for step in one for key in step) == [f"{n:09d}" for n in range(300)]

    before, state = take_steps(
        partial(Stream, data, batch_size=6, shuffle=True, **common), 2, None, 0, 0.4
    )
    moved = pickle.loads(pickle.dumps(Dataset(shutil.copytree(tmp_path / "a", tmp_path / "b"))))
    loader = Loader(Stream(moved, batch_size=12, shuffle=True, **common).map(dict), num_workers=2)
    loader.load_state_dict(json.loads(state))
    after = list(loader)
    assert [sorted(batch["__key__"]) for batch in after] == one[len(before) // 2 :]
    for batch in before + after:
        assert [int(image[:8]) for image in batch["image"]] == batch["n"].tolist()
        assert list(map(int, batch["__key__"])) == batch["n"].tolist()

    blobs(tmp_path / "b/2.parquet", 201, 100, **options)
    with pytest.raises(StateError):
        loader = Loader(Stream(tmp_path / "b", batch_size=12, shuffle=True, **common))
        loader.load_state_dict(json.loads(state))


@pytest.mark.parametrize("options", [{"row_group_size": 15}, {"row_group_size": 200, **PAGES}])
def test_only_the_wanted_columns_are_fetched_and_each_once(tmp_path, web, small_blocks, options):
    path = blobs(tmp_path / "a.parquet", 0, 1200, **options)
    groups = list(
        map(pq.read_metadata(path).row_group, range(pq.read_metadata(path).num_row_groups))
    )
    images, numbers = (sum(g.column(c).total_compressed_size for g in groups) for c in (0, 1))
    data = Dataset(f"{web.url}/a.parquet")
    assert bytes_asked(web) < 0.04 * images  # The footer, and any page index.
    steps_of(data, 4, 16, fields=("image", "n"), window="256KiB")
    assert images + numbers <= bytes_asked(web) <= 1.1 * (images + numbers)
    steps_of(data, 2, 16, columns=["n"], window="1MiB")
    assert numbers <= bytes_asked(web) <= (1.2 if len(groups) < 10 else 1.1) * numbers
    assert len(data.filter(pc.field("n") < 100)) == 100
    assert bytes_asked(web) == numbers


def test_views_weights_and_a_mix_with_a_converted_dataset(tmp_path, run):
    data = Dataset(photos(tmp_path / "a.parquet", 0, 30, row_group_size=7))
    backwards = data.filter(pc.field("caption") != "photo 3").take(range(28, -1, -1))
    found = list(Stream(backwards, fields=("image", "caption")))
    numbers = [n for n in range(29, -1, -1) if n != 3]
    assert [(s["image"], s["caption"]) for s in found] == [
        (photo(n), f"photo {n}") for n in numbers
    ]
    weighted = Stream(data, shuffle=True, weights="label", fields=("label", "caption"))
    assert Counter(sample["label"] for sample in weighted) == {1: 10, 2: 20}

    other = photos(tmp_path / "b.parquet", 30, 30, CLASSES[::-1])
    shards.convert(other, tmp_path / "converted", workers=1)
    for sources in ([data, tmp_path / "converted"], [tmp_path / "converted", data], [other, data]):
        mixed = shards.mix(sources)
        classes = shards.concat(sources).metadata["classes"]
        found = list(Stream(mixed, shuffle=True, fields=("image", "cls")))
        assert len(found) == 60
        for sample in found:
            own = CLASSES if sources[sample["__source__"]] is data else CLASSES[::-1]
            label = own.index(classes[int(sample["cls"])])
            assert sample["image"] in map(photo, range(label, 60, 3))
    assert "10 on each rank" in run("plan", other, tmp_path / "converted", "--batch-size", 6)[1]
    with pytest.raises(OptionError, match="Convert it with --tokenizer"):
        Stream(data, batch_size=2, pack=shards.Pack(8))


def test_columns_come_as_tensors_from_s3_and_then_from_the_cache(tmp_path, bucket, s3_server):
    table = pa.table({"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0, 6.0], "ids": [[1], [], [2, 3]]})
    path, client = save(tmp_path / "a.parquet", table, row_group_size=2), s3_server.client()
    for name in ("train-0", "train-1", "test-0"):
        client.upload_file(path, bucket[5:], f"t/{name}.parquet")
    data = Dataset(f"{bucket}/t/train-*.parquet", cache_dir=tmp_path / "cache")
    assert data.content_id == Dataset(f"{bucket}/t/train-{{0..1}}.parquet").content_id
    for fetches in (True, False):
        loader = Loader(Stream(data, batch_size=6, columns={"x": ["a", "b"], "ids": "ids"}))
        (batch,) = loader
        assert batch["x"].tolist() == [[1, 4], [2, 5], [3, 6]] * 2
        assert batch["ids_lengths"].tolist() == [1, 0, 2] * 2
        assert bool(loader.stats.bytes_fetched) == fetches


@pytest.mark.parametrize(
    ("options", "flags", "said"),
    [
        ({"row_group_size": 50}, (), []),
        ({"row_group_size": 1000, **PAGES}, (), []),
        ({"row_group_size": 1000}, ("--window", "8MiB"), ["POOR shuffle"]),
        ({}, ("--ranks", 4), ["WASTEFUL: ranks"]),
        ({"row_group_size": 1}, (), ["WASTEFUL for a stream of some columns"]),
    ],
)
def test_plan_says_when_the_layout_is_poor(tmp_path, run, options, flags, said):
    path = blobs(tmp_path / "a.parquet", 0, 3000, 5000, **options)
    _, out = run("plan", path, "--batch-size", 16, *flags)
    (line,) = [line for line in out.splitlines() if line.startswith("parquet")]
    assert all(words in line for words in said) and ("`shards convert` mends" in line) == bool(said)


@pytest.mark.parametrize(
    "wanted", [{"fields": ("json", "text")}, {"columns": ["text", "ids", "n"], "fill": ""}]
)
def test_lanes_that_change_their_row_groups_together_do_not_hold_both(
    tmp_path, monkeypatch, wanted
):
    numbers = range(1600)
    texts = [f"{n:04d}" * 250 if n % 7 else None for n in numbers]
    table = pa.table({"text": texts, "ids": [[n] * (n % 3) for n in numbers], "n": numbers})
    path = save(tmp_path / "a.parquet", table, row_group_size=100, use_dictionary=False)
    stream = Stream(path, batch_size=28, shuffle=True, window="400KB", **wanted)
    expected = repr(list(stream))
    monkeypatch.setattr(prefetch, "_LARGE_BYTES", 0)
    monkeypatch.setattr(prefetch, "_AHEAD_BYTES", 1)
    monkeypatch.setattr(files, "_BATCH_BYTES", 30_000)
    alive, most, scan = weakref.WeakSet(), [], Gatherer.scan

    class Scanned(list):
        __hash__, __eq__ = object.__hash__, object.__eq__

    def watched(*args):
        alive.add(scanned := Scanned(scan(*args)))
        most.append(len(alive))
        return scanned

    monkeypatch.setattr(Gatherer, "scan", watched)
    stream.set_epoch(0)
    assert repr(list(stream)) == expected
    assert len(most) == 16 and max(most) <= 4 + 2  # The lanes, and two more.
