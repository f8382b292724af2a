"""Dealing a mix's sources to slots, in time that grows with neither the samples nor the batches.

The sources are the leaves of a binary tree, whose root is node 1, and whose node n has the children
2n and 2n + 1. Every lane owns a share of each node. It divides those slots between the children by
stratified sampling: they are cut into as many equal strata as the smaller child needs, and that
child gets one random slot of each. So every lane sees every source in proportion, in no fixed
cycle, and a question about any slot is answered by one walk down the tree.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..order.arrays import Ints, Purpose, generator, narrow, scaled, scramble
from .slots import Slots

_PROBES = 256  # Pairs of a lane and a batch tried at once. Fewer would take NumPy as long.


class TreeDealer:
    """The `Dealer` of mixes under planner 2. Without a seed, each lane has a steady cycle."""

    def __init__(self, slots: Slots, quotas: Sequence[int], seed: int | None, turn: int) -> None:
        self._slots, self._quotas, self._shuffled = slots, quotas, seed is not None
        rng = generator(seed or 0, Purpose.DEALING, turn * self._shuffled)
        self._key = int(rng.randint(1 << 62, dtype=np.int64))
        self._depth = (len(quotas) - 1).bit_length()
        self._lanes = np.arange(slots.layout.ranks * slots.layout.workers)
        self._batches = slots.steps * slots.layout.ranks
        self._owned = self._divide_slots()  # How many slots each lane has of each node.
        self._count_among_first = lru_cache(16)(self._count_among_first)  # type: ignore[method-assign]

    def count(self, source: int, steps: int) -> int:
        batch = min(steps * self._slots.layout.ranks, self._batches)
        if batch in (0, self._batches):
            return self._quotas[source] if batch else 0
        return int(self._count_before(source, np.array([batch]), self._lanes).sum())

    def count_by_lane(self, source: int, low: int, high: int) -> Ints:
        return self._count_among_first(source, high) - self._count_among_first(source, low)

    def _divide_slots(self) -> np.ndarray:
        """Divide each lane's slots down the tree, and return the counts by node and lane."""
        leaves = 1 << self._depth
        quotas = np.zeros(leaves, np.int64)
        quotas[: len(self._quotas)] = self._quotas
        root = narrow(self._slots.in_lanes_before(np.array([self._batches]), self._lanes))
        owned = np.zeros((2 * leaves, len(root)), root.dtype)
        owned[1] = root
        for first in (1 << level for level in range(self._depth)):
            halves = quotas.reshape(first, 2, -1).sum(axis=2)
            left, total = halves[:, :1], halves.sum(axis=1, keepdims=True)
            # Rounding from a random offset decides which lanes get the odd samples.
            hashes = scramble(np.arange(first, 2 * first)[:, None], self._key) >> np.uint64(1)
            offsets = hashes.astype(np.int64) % np.maximum(total, 1)
            parents = owned[first : 2 * first]
            ends = scaled(parents.cumsum(axis=1, dtype=np.int64), left, total, offsets)
            children = owned[2 * first : 4 * first]
            children[::2] = np.diff(ends, axis=1, prepend=0)
            children[1::2] = parents - children[::2]
        return owned

    def _split(self, nodes: Ints, lanes: Ints, slots: Ints) -> tuple[Ints, np.ndarray]:
        """Count a node's earlier slots that go to its left child, and tell if this one does."""
        left = self._owned[2 * nodes, lanes].astype(np.int64)
        right = self._owned[2 * nodes + 1, lanes].astype(np.int64)
        strata, total = np.minimum(left, right), left + right
        # Stratum k starts at k * total / strata, rounded to the nearest slot.
        stratum = scaled(slots, 2 * strata, 2 * total, np.maximum(strata - 1, 0))
        start = scaled(stratum, 2 * total, 2 * strata, strata)
        stop = scaled(stratum + 1, 2 * total, 2 * strata, strata)
        keys = scramble(nodes * len(self._lanes) + lanes, self._key)
        fractions = (scramble(stratum * self._shuffled, keys) >> np.uint64(11)) * 2.0**-53
        chosen = start + (fractions * (stop - start)).astype(np.int64)
        fewer = (stratum + (slots > chosen)) * (strata > 0)
        is_chosen = (slots == chosen) & (strata > 0)
        return np.where(left < right, fewer, slots - fewer), is_chosen == (left < right)

    def _count_before(self, source: int, batches: Ints, lanes: Ints) -> Ints:
        """Count a source's samples that a lane has before a batch. The arguments are broadcast."""
        leaf = (1 << self._depth) + source
        slots = self._slots.in_lanes_before(batches, lanes)
        for below in reversed(range(self._depth)):
            left, _ = self._split(np.array([leaf >> below + 1]), lanes, slots)
            slots = slots - left if leaf >> below & 1 else left
        return slots

    def _count_all(self, source: int, lanes: Ints) -> Ints:
        """Count all of a source's samples in each lane."""
        return self._owned[(1 << self._depth) + source, lanes].astype(np.int64)

    def _count_among_first(self, source: int, samples: int) -> Ints:
        """Count how many of a source's first samples fall to each lane."""
        if samples == self._quotas[source]:
            return self._count_all(source, self._lanes)
        if not samples or len(self._lanes) == 1:
            return np.full(len(self._lanes), samples)
        batch, counts = self._find_batch(source, self._lanes, samples)
        counts[self._slots.lane_of(batch)] += samples - counts.sum()
        return counts

    def _find_batch(self, source: int, lanes: Ints, number: int) -> tuple[int, Ints]:
        """Find the batch with a source's sample `number`, and each lane's count before that batch.

        This is an interpolation search, which drops a lane once its count is settled.
        """
        low, high = 0, self._batches
        before, after = np.zeros(len(lanes), np.int64), self._count_all(source, lanes)
        while high - low > 1:
            unsettled = np.flatnonzero(before != after)
            pace = (high - low) / int(after.sum() - before.sum())
            guess = low + (number - int(before.sum()) + 0.5) * pace
            margin = min((math.sqrt(len(unsettled)) + 1) * pace + len(lanes), (high - low) / 2)
            ends = np.clip([guess - margin, guess + margin], low, high)
            count = min(max(_PROBES // len(unsettled), 2), 64)
            probes = np.linspace(ends[0], ends[1], count + 2)[1:-1].astype(np.int64)
            probes = np.unique(probes.clip(low + 1, high - 1))
            counts = self._count_before(source, probes[:, None], lanes[unsettled])
            totals = (counts - before[unsettled]).sum(axis=1) + before.sum()
            early = int(totals.searchsorted(number, "right"))
            if early:
                low, before[unsettled] = int(probes[early - 1]), counts[early - 1]
            if early < len(probes):
                high, after[unsettled] = int(probes[early]), counts[early]
        return low, before
