"""A damaged columnar block is declined by the core, or gives the values that pyarrow gives."""

from functools import lru_cache

import numpy as np

from shards.errors import CorruptError
from tests.native import page_cases

_COPIES = 20  # Of each block, which takes longer to make than to read.


@lru_cache(maxsize=1)
def _block(number):
    return page_cases.random_block(np.random.default_rng(number), 400)


def case(seed):
    chance = np.random.default_rng(seed)
    layout, whole, rows, columns = _block(seed // _COPIES)
    data, faults = bytearray(whole), chance.choice([1, 1, 1, 2, 3])
    for at in chance.integers(0, len(data) - faults, faults):
        near = [data[at] ^ 1 << chance.integers(8), data[at] + 2 & 255, data[at] - 2 & 255]
        byte = chance.choice([0, 0x7F, 0xFF, chance.integers(256), *near])
        data[at : at + 1] = [byte] if chance.random() < 0.97 else []
    if (ours := page_cases.from_the_core(layout, bytes(data), rows, columns)) is None:
        return "declined"
    try:
        assert ours == page_cases.from_pyarrow(layout, bytes(data), rows, columns)
    except CorruptError:
        # The core passes over metadata that has no bearing on the values, such as statistics.
        assert faults > 1 or ours == page_cases.from_the_core(layout, whole, rows, columns)
        return "read by the core alone"
    return "read"
