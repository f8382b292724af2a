"""A shuffled pass has one order on both paths, and damaged tables cause no stray access."""

import random
from unittest import mock

import numpy as np

from shards import native
from shards.reader.order import passes
from tests.native.fuzz import wrong_number
from tests.native.paths import on_both_paths
from tests.support.plans import catalog


def case(seed):
    chance = random.Random(seed)
    choices = [1, 2, 3, 64, 65, chance.randint(1, 5000), chance.randrange(1, 2**31)]
    sizes = chance.choices(choices, k=chance.randint(1, 30))
    shuffled = passes.Pass(catalog(sizes), 0, 0, chance.getrandbits(63), chance.randrange(9))
    indices = np.array([0, sum(sizes) - 1, *(chance.randrange(sum(sizes)) for _ in range(50))])
    with (
        mock.patch.object(passes, "_MOST_SHUFFLED_RUNS", chance.choice([1, 7, 1 << 20])),
        mock.patch.object(native.core, "shuffled_rows", wraps=native.core.shuffled_rows) as spy,
    ):
        np.testing.assert_array_equal(*on_both_paths(shuffled.__getitem__, indices))
    arguments = [np.copy(own) if np.ndim(own) else own for own in spy.call_args.args]
    table = chance.choice([own for own in arguments if np.ndim(own)])
    at = chance.randrange(len(table))
    table[at] = wrong_number(chance, table[at])
    return "found" if native.core.shuffled_rows(*arguments) else "declined"
