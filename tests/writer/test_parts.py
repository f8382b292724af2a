"""`--part`: what each job reads, and that together they give what one job gives."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shards
from shards import Dataset, ShardsError
from shards.writer.jobs.team import ReadAgainError, Scope, Team
from tests.sources.test_tfrecord import PHOTO, example, framed
from tests.support.common import files_of, image_bytes
from tests.support.recordings import noise
from tests.support.servers import WebServer
from tests.support.sources import lay_out
from tests.support.tars import write_tar
from tests.support.tokenizers import tiny_tokenizer

FILES, ROWS, PARTS = 8, 48, 4
SMALL = {"shard_size": "96KiB", "workers": 1}


def rows_of(file):
    """Rows whose labels are sorted, so that no part sees all classes."""
    chance = random.Random(file)
    return [
        {"id": f"r{file}-{n}", "label": f"c{9 - file // 2}", "text": chance.randbytes(1500).hex()}
        for n in range(ROWS + file)
    ]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _tar(path, rows, key="id"):
    write_tar(path, [(f"{row[key]}.txt", row["text"].encode()) for row in rows])


def _records(path, rows):
    features = ({name: [value.encode()] for name, value in row.items()} for row in rows)
    path.write_bytes(b"".join(framed(example(each)) for each in features))


WRITERS = {
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows), 1)),
    "csv": lambda path, rows: pa.csv.write_csv(pa.Table.from_pylist(rows), path),
    "parquet": lambda path, rows: pq.write_table(
        pa.Table.from_pylist(rows), path, 8, write_statistics=False
    ),
    "arrow": lambda path, rows: pa.feather.write_feather(pa.Table.from_pylist(rows), path),
    "tfrecord": _records,
    "tar": _tar,
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for ending, write in WRITERS.items():
        for file in range(FILES):
            write(folder / f"{file}.{ending}", rows_of(file))
    everything = [row for file in range(FILES) for row in rows_of(file)]
    (folder / "all.jsonl").write_bytes(as_lines(everything))
    WRITERS["parquet"](folder / "all.parquet", everything)
    with WebServer(folder) as server:
        yield folder, server


def fetched(server, folder):
    """The bytes that the server has been asked for since the last call."""
    total = 0
    for path, wanted in server.requests:
        size = (folder / path.lstrip("/")).stat().st_size
        start, _, last = (wanted or "bytes=0-").removeprefix("bytes=").partition("-")
        total += min(int(last or size) + 1, size) - int(start)
    server.requests.clear()
    return total


def in_parts(src, dst, order=(3, 1, 0, 2), **options):
    for number in order:
        shards.convert(src, dst, part=(number, len(order)), **SMALL | options)
    return shards.commit(dst)


def assert_same(one, other):
    for manifest in one.rglob("manifest.json"):
        ours, theirs = Dataset(manifest.parent), Dataset(other / manifest.parent.relative_to(one))
        assert (ours.content_id, ours.metadata) == (theirs.content_id, theirs.metadata)
        assert ours.index() == theirs.index()
    assert len(files_of(one)) == len(files_of(other)) > 0 and not list(other.rglob(".*"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{0..7}.jsonl.gz", {"label_column": "label"}),
        ("{0..7}.csv", {"label_column": "label", "columnar": True}),
        ("{0..7}.parquet", {"label_column": "label", "key_column": "id"}),
        ("{0..7}.arrow", {"shuffle": True}),
        ("{0..7}.tfrecord", {}),
        ("{0..7}.tar", {"format": "webdataset"}),
        ("all.jsonl", {"text_column": "text"}),
        ("all.parquet", {"columnar": True}),
    ],
    ids=str,
)
def test_each_part_reads_its_share_once(tmp_path, served, name, options):
    folder, server = served
    size = sum(path.stat().st_size for path in folder.glob(name.replace("{0..7}", "?")))
    shards.convert(f"{server.url}/{name}", tmp_path / "whole", **SMALL, **options)
    server.requests.clear()
    shares = []
    for number in (3, 1, 0, 2):
        src, part = f"{server.url}/{name}", (number, PARTS)
        shards.convert(src, tmp_path / "parts", part=part, **SMALL, **options)
        shares.append(fetched(server, folder) / size)
    shards.commit(tmp_path / "parts")
    assert max(shares) < 1.4 / PARTS and 0.95 < sum(shares) < 1.1
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_parts_that_run_side_by_side_tokenise_as_one_job(tmp_path):
    tiny_tokenizer(tmp_path / "tokenizer")
    files = {f"{n}.jsonl": as_lines([{"text": f"Row {n}.", f"own{n}": [n]}] * 9) for n in range(4)}
    src = lay_out(tmp_path / "src", files)
    options = {"tokenizer": str(tmp_path / "tokenizer"), "shard_size": 300, "workers": 1}
    shards.convert(src, tmp_path / "whole", **options)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda n: shards.convert(src, tmp_path / "parts", part=(n, 3), **options), range(3)
            )
        )
    shards.commit(tmp_path / "parts")
    assert_same(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"a.csv": "n,code\n1,7\n", "b.csv": "n,code\n2.5,007\n"}, {}),
        ({"a.csv": "n;m\n1,5;2\n", "b.csv": "n;m\n1,234;3\n"}, {"key_column": "m"}),
        (
            {"a.jsonl": '{"n": 1}\n{"n":\n', "b.jsonl": '{"n": 0.5, "m": [1]}\n'},
            {"on_error": "skip"},
        ),
        ({"train.csv": "x,y\n1,cat\n2,ant\n", "test.csv": "x\n3\n"}, {"label_column": "y"}),
        ({"a.csv": "p\n1.png\n", "b.csv": "p\n2.png\n"}, {"image_column": "p", "max_side": 4}),
    ],
    ids=["types", "decimal marks", "members", "a split without labels", "linked files"],
)
@pytest.mark.parametrize("order", [(1, 0), (0, 4, 1, 3, 2)], ids=["two", "more than files"])
def test_what_only_other_parts_see_still_counts(tmp_path, files, options, order):
    pictures = {f"{n}.png": image_bytes(seed=n) for n in (1, 2) if "image_column" in options}
    src, options = lay_out(tmp_path / "src", files | pictures), options | {"shard_size": 32}
    whole = shards.convert(src, tmp_path / "whole", workers=1, **options)
    assert in_parts(src, tmp_path / "parts", order, **options).skipped == whole.skipped
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_a_part_never_narrows_its_scope_and_reads_again_only_once():
    team = Team(part=(0, 2))
    assert team.widen(Scope.ALL_FINDINGS) and not team.widen(Scope.SPLIT_STARTS)
    assert team.scope is Scope.ALL_FINDINGS and not team.shares_tasks
    with pytest.raises(ReadAgainError):
        team.share_tasks()
    team.share_tasks()
    assert team.shares_tasks and not team.widen(Scope.ALL_SAMPLED)


def test_keys_that_repeat_in_the_tars_of_other_parts(tmp_path):
    for file in range(4):
        _tar(tmp_path / f"{file}.tar", [{"id": key, "text": f"{file}"} for key in "aba"])
    options = {"format": "webdataset", "shard_size": 4096}
    shards.convert(tmp_path / "*.tar", tmp_path / "whole", workers=1, **options)
    in_parts(tmp_path / "*.tar", tmp_path / "parts", **options)
    assert_same(tmp_path / "whole", tmp_path / "parts")
    assert Dataset(tmp_path / "parts").index()["key"][3:6].to_pylist() == ["1/a", "1/b", "1/a#2"]


def test_detection_records_are_numbered_across_parts(tmp_path):
    corners = {
        f"image/object/bbox/{c}": [0.1 + 0.5 * ("max" in c)]
        for c in ("xmin", "ymin", "xmax", "ymax")
    }
    for file in range(2):
        own = corners | {"image/encoded": [PHOTO], "image/object/class/text": [b"za"[file:]]}
        (tmp_path / f"{file}.tfrecord").write_bytes(framed(example(own)) * 2)
    shards.convert(tmp_path / "*.tfrecord", tmp_path / "whole", shard_size=4096, workers=1)
    in_parts(tmp_path / "*.tfrecord", tmp_path / "parts", (1, 0), shard_size=4096)
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_parts_share_the_work_on_a_file_that_cannot_be_divided(tmp_path, served):
    src = served[0] / "0.jsonl.gz"
    shards.convert(src, tmp_path / "whole", shard_size=1, workers=1)
    shards.convert(src, tmp_path / "parts", shard_size=1, workers=1, part=(0, 4))
    assert len(list((tmp_path / "parts").glob("shard-*"))) == 1 < len(files_of(tmp_path / "whole"))
    in_parts(src, tmp_path / "parts", shard_size=1)
    assert_same(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("kind", ["images", "segments"])
def test_parts_share_the_files_that_a_small_table_names(tmp_path, kind):
    if kind == "images":
        files = {f"{n}.png": image_bytes(300, 200, seed=n) for n in range(6)}
        table, options = "p\n" + "".join(f"{name}\n" for name in files), {"image_column": "p"}
    else:
        files, options = {f"{n}.wav": noise(6, seed=n)[1] for n in range(6)}, {}
        table = "p,start,end\n" + "".join(f"{n},{at},{at + 1}\n" for at in (0, 2) for n in files)
    src = lay_out(tmp_path / "src", files | {"t.csv": table})
    shards.convert(src, tmp_path / "whole", **SMALL, **options)
    for number in (2, 0, 1):
        before = len(list(tmp_path.glob("parts/shard-*")))
        shards.convert(src, tmp_path / "parts", part=(number, 3), **SMALL, **options)
        assert len(list(tmp_path.glob("parts/shard-*"))) == before + 2
    shards.commit(tmp_path / "parts")
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_parts_share_a_table_in_memory_and_must_see_the_same(tmp_path):
    table = pa.Table.from_pylist(rows_of(0) * 4)
    shards.convert(table, tmp_path / "whole", **SMALL)
    shards.convert(table[1:], tmp_path / "parts", part=(0, 2), **SMALL)
    shards.convert(table, tmp_path / "parts", part=(1, 2), **SMALL)
    assert list(tmp_path.glob("parts/shard-000001*"))
    with pytest.raises(ShardsError, match="had other input"):
        shards.commit(tmp_path / "parts")
    in_parts(table, tmp_path / "again", (1, 0))
    assert_same(tmp_path / "whole", tmp_path / "again")


def test_parts_append_and_a_lost_finish_is_made_again(tmp_path, served):
    src, options = served[0] / "[0-3].csv", {"label_column": "label"}
    for name in ("whole", "parts"):
        shards.convert(served[0] / "7.csv", tmp_path / name, **SMALL, **options)
    shards.convert(src, tmp_path / "whole", mode="append", **SMALL, **options)
    for number in (1, 0):
        shards.convert(src, tmp_path / "parts", mode="append", part=(number, 2), **SMALL, **options)
    next((tmp_path / "parts").glob(".*-finish")).unlink()
    with pytest.raises(ShardsError, match="run any part again"):
        shards.commit(tmp_path / "parts")
    next((tmp_path / "parts").glob(".*-run-*")).unlink()
    shards.convert(src, tmp_path / "parts", mode="append", part=(0, 2), **SMALL, **options)
    shards.commit(tmp_path / "parts")
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_a_bad_line_far_into_a_large_file_has_its_number(tmp_path):
    lines = [b'{"n": 1}\r\n'] * 99
    lines[70] = b'{"n": \r\n'
    src = lay_out(tmp_path, {"a.jsonl": b"\xef\xbb\xbf" + b"".join(lines)}) / "a.jsonl"
    done = shards.convert(src, tmp_path / "out", shard_size=100, on_error="skip", workers=1)
    assert [problem.where for problem in done.skipped] == [f"{src}, line 71"]
    assert Dataset(tmp_path / "out").index()["key"].to_pylist() == [
        f"{n:09d}" for n in range(99) if n != 70
    ]
