"""The core packs and fills sequences as the Python path does, and declines what cannot fit."""

import random

import numpy as np
import pytest

from shards import native
from shards.reader.order.arrays import counting
from shards.reader.order.sequences import best_fit
from shards.reader.read.spare_memory import SpareMemory
from shards.reader.read.token_arrays import JoinedPieces
from shards.reader.read.token_groups import filled, grouped
from tests.native import fuzz_documents, fuzz_sequences
from tests.native.paths import on_both_paths


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 128, 1000])
def test_both_paths_choose_the_same_sequences(length, monkeypatch):
    sizes = np.random.default_rng(length).integers(1, length + 1, 500)
    places = np.empty_like(sizes)
    assert native.core.best_fit(sizes, length, places)
    for wrong in (0, -1, length + 1):
        assert not native.core.best_fit(np.append(sizes[1:], wrong), length, places.copy())
    assert not native.core.best_fit(sizes, length, places[1:])
    monkeypatch.setattr(native, "core", None)
    assert (best_fit(sizes, length) == places).all()


def group_of(kind, mask=None):
    """Two sequences: three pieces that fill 8 tokens, and one of 5."""
    ids, sizes = np.arange(60_000, 60_013).astype(kind), np.array([3, 1, 4, 5])
    tokens = JoinedPieces(ids.tobytes(), kind, "abécd".encode(), np.array([1, 3, 0, 2]).tobytes())
    marks = mask and tokens._replace(values=bytes(mask), dtype="u1")
    return grouped(tokens, marks, sizes, np.array([3, 1]), 9, [])


@pytest.mark.parametrize("kind", ["u2", "u4", "i4", "i8", "u8"])
def test_both_paths_fill_the_same_batch(kind, core):
    groups, rows = (group_of(kind), group_of(kind, [1] * 8 + [1, 0, 7, 1, 0])), np.array([0, 1])
    for length in (8, 99):
        (out, *lists), python = on_both_paths(filled, groups, rows, length)
        assert (out == python[0]).all() and lists == list(python[1:])
        assert lists == [[["a", "bé", ""], ["cd"]], [8, 5]]
        assert out[1, 1, :8].tolist() == [-100, -100, 60_010, 60_011, *[-100] * 4]
        plain = np.empty_like(out)
        assert core.fill_sequences(groups, rows, plain, False) and (plain == out).all()


def test_long_pieces_are_widened_alike_with_and_without_vectors(core):
    sizes, rows = np.array([1, 700, 33, 265]), np.zeros(1, int)
    for kind in ("u2", "u4", "i4", "i8"):
        ids = np.random.default_rng(0).integers(-(2**40), 2**40, 999).astype(kind)
        tokens = JoinedPieces(ids.tobytes(), kind, b"", bytes(32))
        group = grouped(tokens, None, sizes, np.array([4]), 0, [])
        for vectors in (True, False):
            assert core.fill_sequences((group,), rows, out := np.empty((3, 1, 999), int), vectors)
            assert (out[0, 0] == ids).all() and (out[2, 0] == counting(sizes)).all()


def test_a_sequence_that_leaves_its_group_or_its_row_is_declined(core):
    group, out = group_of("u2"), np.empty((3, 1, 8), np.int64)
    edges = np.frombuffer(group.edges, np.int64)
    wrong = [
        group._replace(tokens=group.tokens[:14]),
        group._replace(keys=b"ab"),
        group._replace(mask=b"x"),
        group._replace(width=3),
        group._replace(first_pieces=np.array([0, 5]).tobytes()),
        group._replace(first_pieces=np.array([-1, 2]).tobytes()),
        group._replace(edges=(edges - 1).tobytes()),
        group._replace(edges=edges[::-1].tobytes()),
        group[:3],
    ]
    for each in wrong:
        assert core.fill_sequences((each,), np.array([0]), out) is None
    for row in (-1, 2, 2**62):
        assert core.fill_sequences((group,), np.array([row]), out) is None
    assert core.fill_sequences((group,), np.array([0]), np.empty((3, 1, 7), np.int64)) is None


def test_both_paths_cut_the_same_pieces_out_of_documents():
    for seed, kind in enumerate(["u2", "u4", "i4", "i8", "?", "u1", ">u2", "f4"] * 10):
        samples, lengths = fuzz_documents.random_documents(chance := random.Random(seed), kind)
        spans = fuzz_documents.random_spans(chance, lengths)
        assert fuzz_documents.is_joined_alike(samples, lengths, spans) == (seed % 8 < 6)
        del samples[-1]["tokens.npy"]
        assert not fuzz_documents.is_joined_alike([s | {"z": b""} for s in samples], lengths, spans)


def test_damaged_documents_are_declined_or_read_as_the_python_path_does():
    assert set(map(fuzz_documents.case, range(600))) == {"read", "declined"}


def test_damaged_groups_are_declined_or_filled_as_the_python_path_does():
    assert set(map(fuzz_sequences.case, range(200))) == {"filled", "declined"}


def test_spare_memory_is_given_out_again_only_when_nothing_refers_to_it():
    memory = SpareMemory()
    first = np.frombuffer(memory.take(1 << 20), np.uint8)[5:]
    address = first.ctypes.data - 5
    assert np.frombuffer(second := memory.take(1 << 20), np.uint8).ctypes.data != address
    del first
    assert np.frombuffer(memory.take(len(second) + 9), np.uint8).ctypes.data == address
