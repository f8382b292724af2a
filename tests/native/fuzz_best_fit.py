"""Documents get the same sequences on both paths, and a size that fits none is declined."""

import random

import numpy as np

from shards import native
from shards.reader.order.sequences import best_fit
from tests.native.fuzz import wrong_number
from tests.native.paths import on_both_paths


def case(seed):
    chance = random.Random(seed)
    length = chance.choice([1, 2, 63, 64, 65, 127, 128, 129, 4096, 100_000])
    largest = chance.choice([length, chance.randint(1, length)])
    sizes = np.random.default_rng(seed).integers(1, largest + 1, chance.randint(1, 300))
    if chance.random() < 0.5:
        sizes[chance.randrange(len(sizes))] = wrong_number(chance, length)
    places, fits = np.zeros_like(sizes), sizes.min() >= 1 and sizes.max() <= length
    assert native.core.best_fit(sizes, length, places) == fits
    if not fits:
        return "declined"
    np.testing.assert_array_equal(places, on_both_paths(best_fit, sizes, length)[1])
    assert np.bincount(places, sizes).max() <= length
    return "placed"
