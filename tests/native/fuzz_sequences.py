"""Packed sequences fill the same batch on both paths, and a row that cannot fit is declined."""

import random
from itertools import pairwise

import numpy as np

from shards import native
from shards.reader.read.token_sequences import filled
from tests.native.fuzz import wrong_number
from tests.native.paths import on_both_paths


def random_row(chance, length):
    count, kind = chance.randint(1, length), np.dtype(chance.choice(["u2", "u4", "i4", "i8"]))
    tokens = np.frombuffer(chance.randbytes(count * kind.itemsize), kind).copy()
    marks = chance.choice([b"", bytes(chance.choices([0, 1], k=count))])
    edges = sorted({0, count, *chance.choices(range(count), k=chance.randint(0, 5))})
    return tokens, marks, [high - low for low, high in pairwise(edges)], chance.randrange(2**32)


def case(seed):
    chance = random.Random(seed)
    length = chance.choice([1, 2, 7, 8, 33, 300])
    rows = [random_row(chance, length) for _ in range(chance.randint(1, 4))]
    out = np.zeros((3, len(rows), length), np.int64)
    if chance.random() < 0.5:
        assert native.core.fill_sequences(tuple(rows), out)
        np.testing.assert_array_equal(out, on_both_paths(filled, rows, length)[1])
        return "filled"
    tokens, marks, sizes, padding = rows[at := chance.randrange(len(rows))]
    wrong = [
        (np.resize(tokens, length + 1), b"", [length + 1], padding),
        (tokens, bytes(len(tokens) + 1), sizes, padding),
        (tokens, marks, sizes[1:], padding),
        (tokens, marks, [*sizes, abs(wrong_number(chance, 1))], padding),
        (tokens.astype(chance.choice(["u1", "f8", ">u4"])), marks, sizes, padding),
    ]
    rows[at] = chance.choice(wrong)
    assert not native.core.fill_sequences(tuple(rows), out)
    return "declined"
