"""Damaged pickles, IDX, MAT and LRC files give the right data or an error, in little memory."""

import collections
import gzip
import os
import pickle
import random
import struct
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from shards.errors import ShardsError, SourceError
from shards.storage import open_storage
from shards.writer.files import pickles
from shards.writer.files.source_files import open_files
from shards.writer.formats import lrc, mnist, svhn
from shards.writer.options import Options
from tests.support import classic_sets as sets
from tests.support import structures
from tests.support.sources import lay_out


def mutations(data, count, hot=None):
    """Copies with a byte changed, a length blown up, bytes added or removed, or the end cut."""
    rng = random.Random(len(data))
    for _ in range(count):
        at = rng.randrange(hot if hot and rng.random() < 0.6 else len(data))
        new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\x7f\xff\xff\xff", b"", b"\0"])
        end = rng.choice([at + len(new), at + len(new), at + len(new), at, at + 3, len(data)])
        yield data[:at] + new + data[end:]


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def read_runs(module, folder):
    """The pixels and labels of a source's first split, or None if it is refused."""
    with suppress(ShardsError), open_files(folder, Options()) as files:
        runs = [item.value[1] for item in module.read(files, Options()).splits[0].items]
        return [
            (p.tolist(), n) for run in runs for p, n in zip(run.pixels, run.labels, strict=True)
        ]


def idx_model(data, dimensions):
    with suppress(struct.error, ValueError):
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
        if magic == 0x800 + dimensions and all(shape[1:]):
            return np.frombuffer(data[4 * dimensions + 4 :], np.uint8).reshape(shape).tolist()


@pytest.mark.parametrize("packed", [False, True])
def test_mutated_idx_files(tmp_path, packed):
    names = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
    plain = sets.idx_bytes(sets.noise(0, 4, 3, 2)), sets.idx_bytes(sets.noise(1, 4))
    stored = [gzip.compress(data, mtime=0) if packed else data for data in plain]
    outcomes = set()
    with in_little_memory():
        for which in (0, 1):
            for data in mutations(stored[which], 60):
                pair = [data if at == which else stored[at] for at in (0, 1)]
                got = read_runs(mnist, lay_out(tmp_path, dict(zip(names, pair, strict=True))))
                images, labels = map(idx_model, plain if packed else pair, (3, 1))
                if got is not None:
                    assert got == list(zip(images, labels, strict=True))
                elif not packed:
                    assert images is None or labels is None or len(images) != len(labels)
                outcomes.add(got is None)
    assert outcomes == {True, False}


def test_mutated_mat_files(tmp_path):
    data = (sets.write_svhn(tmp_path / "whole", 2) / "test_32x32.mat").read_bytes()
    right = read_runs(svhn, tmp_path / "whole/test_32x32.mat")
    with in_little_memory():
        for each in mutations(data, 50, hot=260):
            assert read_runs(svhn, lay_out(tmp_path / "in", {"test_32x32.mat": each})) in (
                None,
                right,
            )
    assert len(right) == 2


def test_mutated_lrc_files(tmp_path):
    first = structures.segment([b"abc", b"hello"])
    assert first[:8] == (32).to_bytes(8) and pickle.loads(first[40:]) == [[16, 3], [27, 5]]
    places = [(16, 3), (27, 5), (len(first) + 16, 2)]
    storage, outcomes = open_storage(tmp_path), collections.Counter()
    with in_little_memory():
        for data in mutations(first + structures.segment([b"xy"]), 300):
            lay_out(tmp_path, {"t.lrc": data})
            with suppress(ShardsError):
                got = [payload for _, payload in lrc.payloads(storage, "t.lrc")]
                # Nothing in the format tells of a changed payload, or a cut between segments.
                assert got == [data[at : at + size] for at, size in places if at < len(data)]
                outcomes["read"] += 1
    assert 10 < outcomes["read"] < 150


def test_mutated_lrc_records():
    tables = []
    with in_little_memory():
        for data in mutations(structures.record("a", structures.table()), 500):
            with suppress(SourceError):
                if isinstance(pickles.loads(data), dict):
                    tables.append(lrc._parse(data))
    assert 10 < len(tables) < 250
    for table in filter(lambda each: each["layout"], tables):
        assert np.unique(table["layout"]).tolist() == list(range(len(table["cells"])))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_values_load_as_python_loads_them(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid, grid.T, grid.swapaxes(0, 1), grid.astype(">f4"), grid > 3, grid[:0], grid]
    others = [None, True, 2**70, 1.5, "é", b"\xff", b"", (1, [2]), {1: {}}, np.float32(0.5)]
    value = collections.OrderedDict(arrays=arrays, others=others)
    loaded = pickles.loads(pickle.dumps(value, protocol))
    assert loaded["others"] == others
    assert [each.tolist() for each in loaded["arrays"]] == [each.tolist() for each in arrays]


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps(os.getcwd), "asks for"),
        (b"(ios\ngetcwd\n.", "asks for"),
        (pickle.dumps(np.array([{}], object)), "asks for an array of the type O"),
        (pickle.dumps(np.zeros(1, [("a", object)])), "asks for an array of the type V"),
        (pickle.dumps(np.matrix), "asks for"),
        (b"cnumpy\ndtype\n}b.", "the state of an object"),
        (b"})" + b"\x85" * 5000 + b"Ns.", "a key that"),
        (b"\x96" + (2**33).to_bytes(8, "little") + b".", "cut short"),
        (b"\x8e" + (2**33).to_bytes(8, "little") + b".", "cut short"),
        (b"Nr\xff\xff\xff\x7f..", "ends after"),
        (pickle.dumps(doubled(30)), "repeats its parts"),
        (pickle.dumps(np.zeros((2**40, 0))), "repeats its parts"),
        (b"cnumpy\ndtype\n" + pickle.dumps(np.zeros((2**40, 0)), 2)[2:-1] + b"R.", "a call"),
        (b"]" * 5000 + b"a" * 4999 + b".", "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_of_anything_else_is_refused(data, words):
    with in_little_memory(), pytest.raises(SourceError, match=words):
        pickles.loads_as_json(data)
