"""Packed sequences fill the same batch on both paths, and a damaged group is never overrun."""

import random
from itertools import pairwise

import numpy as np

from shards import native
from shards.reader.read.token_arrays import JoinedPieces
from shards.reader.read.token_groups import filled, grouped
from tests.native.paths import on_both_paths


def random_group(chance, length):
    """Two sequences of up to `length` tokens."""
    totals = [chance.randint(1, length) for _ in range(2)]
    cuts = [sorted({0, n, *chance.choices(range(n), k=chance.randint(0, 5))}) for n in totals]
    sizes = np.array([high - low for own in cuts for low, high in pairwise(own)])
    kind, keys = chance.choice(["u2", "u4", "i4", "i8"]), [b"k" * (size % 4) for size in sizes]
    values = chance.randbytes(sum(totals) * np.dtype(kind).itemsize)
    tokens = JoinedPieces(values, kind, b"".join(keys), (sizes % 4).tobytes())
    marks = tokens._replace(values=bytes(chance.choices([0, 1], k=sum(totals))), dtype="u1")
    counts = np.array([len(own) - 1 for own in cuts])
    return grouped(tokens, chance.choice([None, marks]), sizes, counts, chance.randrange(2**32), [])


def case(seed):
    chance = random.Random(seed)
    length = chance.choice([1, 2, 7, 8, 33, 300])
    groups = [random_group(chance, length) for _ in range(chance.randint(1, 4))]
    rows = np.array([chance.randrange(2) for _ in groups])
    out = np.zeros((3, len(groups), length), np.int64)
    if is_damaged := chance.random() < 0.5:
        name = chance.choice(["first_pieces", "edges"])
        numbers = np.frombuffer(getattr(groups[0], name), np.int64).copy()
        numbers[chance.randrange(len(numbers))] += chance.choice([-1, 1, 2**31, 2**62, -(2**62)])
        groups[0] = groups[0]._replace(**{name: numbers.tobytes()})
    made = native.core.fill_sequences(tuple(groups), rows, out, chance.random() < 0.5)
    if made is None:
        assert is_damaged
        return "declined"
    python, *lists = on_both_paths(filled, groups, rows, length)[1]
    np.testing.assert_array_equal(out, python)
    assert list(made) == lists
    return "filled"
