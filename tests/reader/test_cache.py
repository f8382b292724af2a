"""The disk cache, shared, too small, damaged and out of date."""

import multiprocessing
import random
import shutil
import signal

import pytest

import shards
from shards import Dataset, Loader, Stream
from tests.support.common import all_keys, files_of, keys, numbered


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.block"))


def test_a_second_epoch_or_job_fetches_no_block(tmp_path, web):
    data = numbered(tmp_path / "d", 100, shard_size=50_000)
    for job in range(2):
        cached = Dataset(f"{web.url}/d", cache_dir=tmp_path / "cache")
        loader = Loader(Stream(cached, batch_size=8, shuffle=True, seed=job), 2)
        for _ in range(2):
            assert sorted(keys(loader)) == all_keys(data)
            assert bool(web.blocks_fetched()) == (job + loader.epoch == 1)
            web.requests.clear()
    assert loader.stats.cache_hits >= 50 and loader.stats.bytes_fetched == 0


def test_it_never_serves_a_foreign_stale_or_damaged_block(tmp_path, web):
    def read(name):
        return list(Dataset(f"{web.url}/{name}", cache_dir=tmp_path / "cache"))

    first, second = (list(numbered(tmp_path / n, 12, prefix=n)) for n in "ab")
    assert (read("a"), read("b")) == (first, second)
    shutil.rmtree(tmp_path / "a")
    assert list(numbered(tmp_path / "a", 12, prefix="c")) == read("a")
    for number, path in enumerate((tmp_path / "cache").rglob("*.block")):
        data = path.read_bytes()
        path.write_bytes([data[:-1], data[::-1], b""][number % 3])
    assert read("b") == second
    web.requests.clear()
    assert read("b") == second and not web.blocks_fetched()


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    data = numbered(tmp_path, 9)
    assert list(Dataset(tmp_path, cache_dir=tmp_path / "manifest.json")) == list(data)
    assert caplog.text.count("cannot be written") == 1
    with pytest.raises(shards.ShardsError, match="needs a cache_dir"):
        Dataset(tmp_path, cache_size="1GB")


def noise(number):
    return {"__key__": str(number), "bin": random.Random(number).randbytes(20_000)}


def _read_all(url, cache, seed):
    data = Dataset(url, cache_dir=cache, cache_size=100_000)
    for _ in range(3):
        samples = list(Stream(data, shuffle=True, seed=seed, window=100_000))
        assert sorted(samples, key=lambda s: int(s["__key__"])) == list(map(noise, range(40)))


def test_four_processes_share_a_tiny_cache_and_one_is_killed(tmp_path, web):
    with shards.Writer(tmp_path / "d", block_size=1) as writer:
        for number in range(40):
            writer.write(noise(number))
    before, cache = files_of(tmp_path / "d"), tmp_path / "cache"
    (cache / "00").mkdir(parents=True)
    (cache / "00/mine.block").write_text("")
    start = multiprocessing.get_context("fork").Process
    urls = [f"{web.url}/d?job={n}" for n in range(4)]
    jobs = [start(target=_read_all, args=(url, cache, n)) for n, url in enumerate(urls)]

    def kill_in_mid_download(handler):
        if sum("job=3" in path for path, _ in web.requests) > 15 and "job=3" in handler.path:
            jobs[3].kill()

    web.intercept = kill_in_mid_download
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0, 0, -signal.SIGKILL]
    _read_all(urls[0], cache, 0)
    assert 0 < cached_bytes(cache) <= 100_000 and (cache / "00/mine.block").exists()
    assert files_of(tmp_path / "d") == before
