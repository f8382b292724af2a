"""Which source fills each slot: the interface, and the dealer that uses a fixed cycle."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..order.arrays import Ints, scaled
from .slots import Slots

_CHUNK = 1 << 18


class Dealer(Protocol):
    """Gives each source its quota of the slots. Its samples are numbered in the slots' order."""

    def count(self, source: int, steps: int) -> int:
        """How many of a source's samples the first steps hold."""

    def count_by_lane(self, source: int, low: int, high: int) -> Ints:
        """Count how many of a source's samples from `low` to before `high` fall to each lane."""


class CyclicDealer:
    """Deals in a fixed cycle. It served a single source, and the mixes of planner 1."""

    def __init__(self, slots: Slots, quotas: Sequence[int]) -> None:
        self._slots, self._quotas = slots, quotas

    def count(self, source: int, steps: int) -> int:
        batch = min(steps, self._slots.steps) * self._slots.layout.ranks
        return int(self._count_before(source, np.array([batch]))[0])

    def count_by_lane(self, source: int, low: int, high: int) -> Ints:
        slots, layout = self._slots, self._slots.layout
        lanes, size, quota = layout.ranks * layout.workers, layout.batch_size, self._quotas[source]
        full = slots.full_steps * layout.ranks
        counts = np.zeros(lanes, np.int64)
        if low == high:
            return counts
        if quota == slots.total:  # Whole turns of all lanes need no counting.
            turns = max(min(high, full * size) - low, 0) // (lanes * size)
            counts += turns * size
            low += turns * size * lanes
        margin = len(self._quotas) + 1
        start = min(max(low - margin, 0) * slots.total // quota // size, full)
        stop = (high + margin) * slots.total // quota // size + 1
        stop = stop if stop < full else slots.steps * layout.ranks
        for first in range(start, stop, _CHUNK):
            batches = np.arange(first, min(first + _CHUNK, stop) + 1)
            taken = np.diff(self._count_before(source, batches).clip(low, high))
            counts += np.bincount(batches[:-1] % lanes, taken, lanes).astype(np.int64)
        return counts.reshape(layout.workers, layout.ranks).T.ravel()

    def _count_before(self, source: int, batches: Ints) -> Ints:
        """Count a source's samples before each of some batches."""
        return interleave(self._slots.before(batches), self._quotas)[source]


def interleave(slots: Ints, quotas: Sequence[int]) -> list[Ints]:
    """Count each source's part of the first `slots`, when all are dealt evenly to `quotas`."""
    total = sum(quotas)
    counts = []
    for quota in quotas:
        counts.append(scaled(slots, quota, total))
        slots, total = slots - counts[-1], total - quota
    return counts
