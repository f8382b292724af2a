"""Segments of long recordings, together with edits, buckets, weights, mixes and Parquet."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shards
from shards import Audio, Buckets, Dataset, Stream
from shards.errors import OptionError
from shards.format.recordings import excerpt
from shards.writer.index_parquet import index_parquet
from tests.support.common import all_keys, keys
from tests.support.parquet import FILE, save
from tests.support.promises import through_layouts
from tests.support.recordings import noise

RATE = 2000
BUCKETS = Buckets(by="duration", budget=2.5)


def talk(n):
    return noise(1 + n * 0.35, RATE, seed=n)


def write_talks(dst, numbers, **options):
    with shards.Writer(dst, block_size=5000, shard_size=30_000, **options) as writer:
        for n in numbers:
            writer.write({"__key__": str(n), "wav": talk(n)[1], "txt": "a talk"})


def compute_starts(dst):
    stream = Stream(dst, buckets=BUCKETS, fields="audio").decode(Audio(RATE))
    shards.compute(stream, lambda batch: {"start.npy": batch["audio"][:, :2]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Edited talks, the edited windows of their first version, and talks in Parquet."""
    folder = tmp_path_factory.mktemp("talks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpt, "LONG_BYTES", 1000)
        write_talks(folder / "talks", range(6))
        shards.convert(
            Dataset(folder / "talks").windows(0.7), folder / "stored", shuffle=True, workers=1
        )
        for name, condition in [("talks", "key"), ("stored", "recording")]:
            compute_starts(folder / name)
            with shards.Editor(folder / name) as edit:
                edit.delete(pc.field(condition) == "1")
                edit.update(all_keys(Dataset(folder / name))[0], {"txt": "mended"})
        write_talks(folder / "talks", [6], mode="append")
    sounds = pa.array([{"bytes": talk(n)[1], "path": "a.wav"} for n in range(4)], FILE)
    index_parquet(
        save(folder / "a.parquet", pa.table({"audio": sounds})), folder / "index", workers=1
    )
    return folder


@pytest.fixture(scope="module")
def views(folder):
    talks, stored = Dataset(folder / "talks"), Dataset(folder / "stored")
    table = {"key": ["6", "0", "5", "6"] * 3, "start": np.arange(12) / 20, "end": [0.9] * 12}
    return {
        "windows": talks.windows(0.8, 0.5),
        "segments": talks.segments(table),
        "stored": stored,
        "windows of stored": stored.windows(0.4),
        "parquet": Dataset(folder / "index").windows(0.5),
    }


def heard(source, fields=(), **options):
    """The batches of an epoch, in which each sound is the right stretch of its talk."""

    def stream_of(**layout):
        wanted = ("audio", "recording", "start", "duration", *fields)
        stream = Stream(source, shuffle=True, window=20_000, fields=wanted, **options, **layout)
        return stream.decode(Audio(RATE))

    batches = through_layouts(stream_of, "buckets" in options)
    for batch in batches:
        assert "buckets" not in options or batch["audio"].numel() <= BUCKETS.budget * RATE
        for row, length in enumerate(batch["audio_lengths"].tolist()):
            start, duration = (round(float(batch[n][row]) * RATE) for n in ("start", "duration"))
            expected = talk(int(batch["recording"][row]))[0][0, start : start + duration]
            assert np.array_equal(batch["audio"][row, :length], expected)
    return batches


@pytest.mark.parametrize("name", ["windows", "segments", "stored", "windows of stored", "parquet"])
def test_segments_of_an_edited_dataset_come_once_in_buckets(views, name):
    assert sorted(keys(heard(views[name], buckets=BUCKETS))) == all_keys(views[name])


def test_stored_segments_keep_what_was_computed_and_mended(views):
    batches = heard(views["stored"], ("start.npy", "txt"), buckets=BUCKETS)
    assert all(batch["start.npy"].equal(batch["audio"][:, :2]) for batch in batches)
    assert Counter(text for batch in batches for text in batch["txt"])["mended"] == 1


@pytest.mark.parametrize("options", [{}, {"buckets": BUCKETS}])
def test_windows_are_weighted(views, options):
    own = views["windows"].take(range(15))
    counts = Counter(keys(heard(own, weights=[0, 1, 2] * 5, **options)))
    assert [counts[key] for key in own.index("key")[0].to_pylist()] == [0, 1, 2] * 5


def test_every_kind_of_segment_goes_into_one_mix(views):
    mixed = shards.mix(views.values())
    assert sorted(keys(heard(mixed))) == sorted(k for own in views.values() for k in all_keys(own))
    pairs = (
        zip(b["__source__"].tolist(), b["__key__"], strict=True)
        for b in heard(mixed, buckets=BUCKETS)
    )
    counts = Counter(pair for own in pairs for pair in own)
    assert {source for source, _ in counts} == set(range(len(views))) and max(counts.values()) <= 2


def test_windows_are_not_split_where_an_edit_has_changed_their_number(tmp_path):
    write_talks(tmp_path, range(4))
    before = [all_keys(part) for part in Dataset(tmp_path).split([1, 1])]
    with shards.Editor(tmp_path) as edit:
        edit.update("0", {"audio": talk(9)[1]})
    with pytest.raises(OptionError, match=r"'duration' .* Split the whole dataset first"):
        Dataset(tmp_path).windows(0.3).split([1, 1], group="recording")
    assert [all_keys(part) for part in Dataset(tmp_path).split([1, 1])] == before
