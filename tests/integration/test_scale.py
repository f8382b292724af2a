"""Large samples, many shards, and memory that does not follow the dataset."""

import numpy as np
import psutil
import pytest
import xxhash

import shards
from shards import Dataset, Loader, Stream
from tests.support.common import all_keys, keys


def test_a_sample_of_a_gigabyte(tmp_path):
    data = np.random.default_rng(0).bytes(1 << 16) * (1 << 14)
    with shards.Writer(tmp_path) as writer:
        writer.write({"__key__": "before", "bin": b"1"})
        writer.write({"__key__": "large", "bin": data})
        writer.write({"__key__": "after", "bin": b"2"})
    expected = [xxhash.xxh3_64_digest(each) for each in (b"1", data, b"2")]
    del data
    assert [xxhash.xxh3_64_digest(sample["bin"]) for sample in Stream(tmp_path)] == expected


def test_ten_thousand_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)  # Which would take most of the time.
    shards.write(range(10_000), lambda n: {"__key__": str(n), "cls": n}, tmp_path, shard_size=1)
    data = Dataset(tmp_path)
    assert len(list(tmp_path.glob("shard-*"))) == 10_000
    assert sorted(keys(Loader(Stream(data, batch_size=500, shuffle=True), 2))) == all_keys(data)


def own_memory(samples):
    return psutil.Process().memory_full_info().uss


@pytest.fixture(scope="module")
def thousands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thousands")
    with shards.Writer(folder) as writer:
        for n in range(50_000):
            writer.write({"__key__": str(n), "cls": n})
    return Dataset(folder)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_workers_memory_does_not_follow_the_dataset(thousands, context):
    def used(copies):
        options = {"batch_size": 500, "shuffle": True, "window": "8MiB", "collate": own_memory}
        stream = Stream(shards.concat([thousands] * copies), **options)
        batches = iter(Loader(stream, 1, multiprocessing_context=context))
        return max(next(batches) for _ in range(40))

    # One byte for each of the 50 million samples would show.
    assert used(1000) - used(1) < 40 << 20
