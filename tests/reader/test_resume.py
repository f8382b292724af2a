"""Stopping and going on, through Loader's own interface."""

import json

import pyarrow.compute as pc
import pytest
import torch

import shards
from shards import AspectBuckets, Buckets, Loader, ShardsError, Stream
from tests.reader.test_stream import draw
from tests.support.common import all_keys, keys, numbered, torchrun

KINDS = {
    "fixed": {"batch_size": 5},
    "full": {"batch_size": 5, "drop_last": True},
    "buckets": {"buckets": Buckets(by=("height", "width"), budget=25_000)},
    "edges": {"buckets": Buckets(by=("height", "width"), budget=25_000, edges=50)},
    "aspect": {"batch_size": 4, "buckets": AspectBuckets(area=64**2, step=16, max_ratio=2)},
    "long": {"batch_size": 9, "steps_per_epoch": 11},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("resume"), 61, shard_size=40_000)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("other"), 45, prefix="other/")


@pytest.fixture(params=["dataset", "view", "mix"])
def source(request, data, other):
    view = shards.concat([data.filter(pc.field("cls") > 2), other.take(range(0, 45, 3))])
    return {"dataset": data, "view": view, "mix": shards.mix([data, other])}[request.param]


def loader_of(source, workers=0, state=None, **options):
    loader = Loader(Stream(source, shuffle=True, window=25_000, **options).map(draw), workers)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def plain(batch):
    return batch["__key__"], batch["drawn"].tolist(), batch["__pad__"]


def until(loader, epochs):
    return [plain(batch) for _ in range(loader.epoch, epochs) for batch in loader]


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_at_any_step_goes_on_identically(source, kind):
    options = KINDS[kind] | {"rank": 1, "world_size": 2}
    loader = loader_of(source, **options)
    states, batches = [(0, loader.state_dict())], []
    for _ in range(2):
        for batch in loader:
            batches.append(plain(batch))
            states.append((len(batches), loader.state_dict()))
        states.append((len(batches), loader.state_dict()))
    resumed = loader_of(source, **options)
    for taken, state in states:
        resumed.load_state_dict(state)
        assert len(resumed) == len(batches) // 2
        assert until(resumed, 2) == batches[taken:]


@pytest.mark.parametrize("kind", ["fixed", "buckets", "long"])
def test_three_resumes_in_a_row_count_what_was_taken_not_prefetched(data, kind):
    expected = until(loader_of(data, 3, **KINDS[kind]), 2)
    got, state = [], None
    for steps in (1, 4, 2):
        loader = loader_of(data, 3, state, **KINDS[kind])
        loader.set_epoch(0)
        got += [plain(batch) for _, batch in zip(range(steps), loader, strict=False)]
        state = loader.state_dict()
    assert got + until(loader_of(data, 3, state, **KINDS[kind]), 2) == expected


def run_ranks(source, state, ranks, workers, steps, **options):
    """Take some steps, or the rest of the epoch, on every rank. Returns the keys and the state."""
    taken, states, lengths = [], [], set()
    for rank in range(ranks):
        loader = loader_of(source, workers, state, rank=rank, world_size=ranks, **options)
        length, before = len(loader), state["step"] if state else 0
        batches = [batch for _, batch in zip(range(steps), loader, strict=False)]
        assert len(batches) == min(steps, length - before)
        taken += keys(batches)
        states.append(loader.state_dict())
        lengths.add(length)
    assert len(lengths) == 1 and all(each == states[0] for each in states)
    assert len(json.dumps(states[0])) < 1024
    return taken, states[0]


@pytest.mark.parametrize("kind", ["fixed", "buckets", "aspect"])
def test_other_ranks_workers_and_batch_sizes_get_exactly_the_rest(source, kind):
    smaller = {"batch_size": 2}
    if kind == "buckets":
        smaller = {"buckets": Buckets(by=("height", "width"), budget=12_000)}
    first, state = run_ranks(source, None, 4, 2, 1, **KINDS[kind])
    second, state = run_ranks(source, state, 3, 0, 2, **KINDS[kind] | smaller)
    third, state = run_ranks(source, state, 2, 3, 1000, **KINDS[kind])
    assert second and third
    assert sorted(first + second + third) == sorted(keys(Stream(source, batch_size=50)))
    assert (state["epoch"], state["step"]) == (1, 0)


def test_weights_change_on_resume_and_each_source_keeps_its_place(data, other):
    before, state = run_ranks(shards.mix([data, other], [3, 1]), None, 2, 0, 5, batch_size=4)
    loader = loader_of(shards.mix([data, other], [1, 3]), 0, state, batch_size=4)
    after = [key for _ in range(3) for key in keys(loader)]
    assert sum(key.startswith("other/") for key in before) == 10
    assert sum(key.startswith("other/") for key in after[:40]) == 30
    for dataset in (data, other):
        own = [key for key in before + after if key in set(all_keys(dataset))]
        assert sorted(own[: len(dataset)]) == all_keys(dataset)


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_jumps_from_inside_the_loop(data, workers):
    expected = until(loader_of(data, workers, batch_size=5), 2)
    loader, got = loader_of(data, workers, batch_size=5), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            got.append(plain(batch))
            loader.skip({2: 3, 8: 4}.get(len(got), 0))
    assert got == expected[:2] + expected[5:11] + expected[15:]


def test_skipped_and_consumed_blocks_are_not_fetched(tmp_path, web):
    numbered(tmp_path / "d", 400)
    loader = loader_of(f"{web.url}/d", batch_size=4)
    loader.skip(90)
    assert len(keys(loader)) == 40
    assert len(web.blocks_fetched()) <= 10 + 25_000 // 8192 + 1


def test_a_state_of_another_stream_is_refused(data, other):
    state = loader_of(data, batch_size=5).state_dict()
    for source, options, message in [
        (other, {"batch_size": 5}, "another dataset or view"),
        (data.take(range(60)), {"batch_size": 5}, "another dataset or view"),
        (data, {"batch_size": 5, "seed": 1}, "another seed"),
        (data, KINDS["buckets"], "another kind of buckets"),
    ]:
        with pytest.raises(ShardsError, match=message):
            loader_of(source, state=state, **options)
    for broken, message in [
        (state | {"planner": 99}, "planner version"),
        (state | {"position": "{}"}, "not a Loader's state"),
        (state | {"step": -1}, "not a Loader's state"),
        ({}, "not a Loader's state"),
    ]:
        with pytest.raises(ShardsError, match=message):
            loader_of(data, state=broken, batch_size=5)


def test_a_second_iter_before_any_batch_keeps_the_epoch(data):
    loader = loader_of(data, batch_size=5)
    stale = iter(loader)
    assert keys(loader) == keys(loader_of(data, batch_size=5))
    with pytest.raises(ShardsError, match="one at a time"):
        next(stale)


def test_killed_ranks_end_with_the_weights_of_an_unbroken_run(tmp_path):
    numbered(tmp_path / "data", 161)
    killed = torchrun(2, "train_and_die", tmp_path, "kill")
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr
    assert torch.load(tmp_path / "broken.pt")["loader"]["step"] == 7
    resumed = torchrun(2, "train_and_die", tmp_path, "resume")
    assert resumed.returncode == 0, resumed.stderr
    broken, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("broken", "unbroken"))
    assert broken["loader"] == unbroken["loader"] and broken["loader"]["epoch"] == 2
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=0)
