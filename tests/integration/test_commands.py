"""The commands that look at a dataset, and how any command fails."""

import json

import numpy as np
import pytest
from braceexpand import braceexpand

from shards import Buckets, Stream
from tests.support.common import cli, files_of, image_bytes, numbered


def test_info_gives_a_pattern_that_names_the_shards(tmp_path):
    numbered(tmp_path, 30, shard_size=20_000, metadata={"note": "\x1b[2J"})
    found = json.loads(cli("info", tmp_path, "--json").stdout)
    assert (found["samples"], found["fields"]) == (30, {"cls": 30, "txt": 30})
    paths = sorted(tmp_path.glob("shard-*"))
    assert list(braceexpand(found["pattern"])) == list(map(str, paths))
    assert found["size"] == sum(path.stat().st_size for path in paths)
    shown = cli("info", tmp_path).stdout
    assert "n (int64)" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--batch-size=6"], {"batch_size": 6}),
        (["--budget=30000"], {"buckets": Buckets(budget=30_000)}),
    ],
)
def test_plan_tells_what_the_ranks_then_do(tmp_path, web, flags, options):
    numbered(tmp_path, 200)
    done = cli("plan", web.url, "--ranks=3", "--epoch=1", "--window=60000", "--json", *flags)
    told = json.loads(done.stdout)
    assert not web.blocks_fetched()
    options = options | {"shuffle": True, "window": 60_000, "fields": ("cls", "height", "width")}
    batches, fetched = [], []
    for rank in range(3):
        stream = Stream(web.url, rank=rank, world_size=3, **options)
        stream.set_epoch(1)
        web.requests.clear()
        batches.append(list(stream))
        ranges = [header[6:].split("-") for _, header in web.blocks_fetched()]
        fetched.append(sum(int(last) - int(first) + 1 for first, last in ranges))
    costs = np.array(
        [[len(b["cls"]) * int(b["height"].max() * b["width"].max()) for b in r] for r in batches]
    )
    every = [batch for own in batches for batch in own]
    pixels = sum(int((b["height"] * b["width"]).sum()) for b in every)
    assert (told["steps"], told["samples"], told["bytes_by_rank"]) == (len(costs.T), 200, fetched)
    assert told["padding"] == pytest.approx(1 - pixels / costs.sum())
    assert told["balance"] == pytest.approx((costs.mean(0) / costs.max(0)).mean())
    assert told["classes_per_batch"] == pytest.approx(np.mean([len(set(b["cls"])) for b in every]))
    assert 1 < told["classes_per_shuffled_batch"] < told["batch_size"]["mean"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert nowhere new", "nowhere does not exist"),
        ("convert empty new", "is empty"),
        ("convert photos old", "already holds a dataset"),
        ("convert photos new --compression=rar", "must be one of zstd, none"),
        ("convert photos new --shard-size=big", "must be a size"),
        ("info photos", "There is no dataset"),
        ("plan old", "Give --batch-size"),
    ],
)
def test_a_failure_is_one_message_and_changes_nothing(tmp_path, arguments, message):
    numbered(tmp_path / "old", 2)
    (tmp_path / "empty").mkdir()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.png").write_bytes(image_bytes())
    before = files_of(tmp_path)
    command, *rest = arguments.split()
    done = cli(command, *(word if word[0] == "-" else tmp_path / word for word in rest))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr and files_of(tmp_path) == before
