"""Which source of a mix fills each position, in time that does not grow with the position.

The sources are the leaves of a binary tree, whose root is node 1, and whose node n has the children
2n and 2n + 1. Each node keeps a running total of its left child's share, and sends a position to
the left whenever that total passes a whole number. So every source, and every run of neighbouring
sources, has its share of any run of positions to within a few. To break the cycle that this would
give, each pair of a node's positions changes places at random.

Shares are constant within a *stair*. A ramp is many stairs, which carry their remainders on.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Ints, Purpose, key_of, scaled, scramble
from .position import Entry

_BITS = 40  # Shares are whole multiples of 2 ** -_BITS, so that all machines round alike.
_ONE = 1 << _BITS
_MOST_RAMP_VALUES = 1 << 20  # Stairs times sources.


class Dealt(NamedTuple):
    """The source of each of some positions, and the ranks that it is sent to.

    The ranks are laid out from 0 to 1, and a source has those from `lows` to `lows + widths`.
    """

    sources: Ints
    lows: np.ndarray
    widths: np.ndarray


class _Stair(NamedTuple):
    """Positions with constant shares. The arrays have a value for each node."""

    start: int
    stop: int
    key: int
    sizes: Ints  # How many of the stair's positions reach it.
    before: Ints  # How many have reached it before, since its entry began.
    shares: Ints  # Of its left child.
    totals: Ints  # Its running total at the start, less the whole numbers.

    def count_left(self, nodes: Ints, turns: Ints) -> Ints:
        """Count how many of a node's first `turns` positions go to its left child."""
        shares, totals = self.shares[nodes], self.totals[nodes]
        pairs = turns & -2
        before_pair = scaled(pairs, shares, _ONE, totals)
        totals = (pairs * shares + totals) & _ONE - 1  # An overflow leaves these bits as they are.
        first, both = totals + shares >> _BITS, totals + 2 * shares >> _BITS
        coins = scramble((self.before[nodes] + pairs) * len(self.sizes) + nodes, self.key)
        swapped = (coins >> np.uint64(63)).astype(bool) & (turns < self.sizes[nodes])
        return before_pair + (turns & 1) * np.where(swapped, both - first, first)

    def counts(self, position: int) -> Ints:
        """Count the positions that each source has had before `position`, since its entry began."""
        counts = np.array([position - self.start])
        while len(counts) < len(self.sizes) // 2:
            lefts = self.count_left(np.arange(len(counts), 2 * len(counts)), counts)
            counts = np.stack([lefts, counts - lefts], axis=1).ravel()
        return counts + self.before[len(counts) :]

    def dealt(self, start: int, stop: int, layers: int) -> Dealt:
        """Send each of some positions down the tree to its source. See `Dealer.dealt`."""
        turns = np.arange(start - self.start, stop - self.start)
        nodes, leaves = np.ones_like(turns), len(self.sizes) // 2
        lows, widths = np.zeros(2 * leaves), np.ones(2 * leaves)
        for first in (1 << level for level in range(leaves.bit_length() - 1)):
            lefts = self.count_left(nodes, turns)
            right = self.count_left(nodes, turns + 1) == lefts
            nodes, turns = 2 * nodes + right, np.where(right, turns - lefts, lefts)
            if first >= layers:
                parents, left = slice(first, 2 * first), slice(2 * first, 4 * first, 2)
                part = widths[parents] * (self.shares[parents] / _ONE)
                lows[left], lows[1:][left] = lows[parents], lows[parents] + part
                widths[left], widths[1:][left] = part, widths[parents] - part
        return Dealt(nodes - leaves, lows[nodes], widths[nodes])


class Dealer:
    """Deals positions by a schedule. Shares are exact every `period` positions of an entry."""

    def __init__(self, entries: Sequence[Entry], ramp: bool, period: int, seed: int) -> None:
        self._entries, self._ramp, self._period, self._seed = entries, ramp, max(period, 1), seed
        self._starts = [entry.start for entry in entries]
        self._count = len(entries[0].shares)
        self._last: tuple[object, Ints, list[Ints]] = None, np.zeros(0, np.int64), []

    def shares_at(self, position: int) -> np.ndarray:
        number = bisect_right(self._starts, position) - 1
        return self._shares(number, np.array([position]))[0]

    def counts(self, start: int, stop: int) -> Ints:
        """Count how many of the positions from `start` to before `stop` each source fills."""
        if self._count == 1:
            return np.array([stop - start])
        counts = np.zeros(self._count, np.int64)
        while start < stop:
            number = bisect_right(self._starts, start)
            end = min([stop, *self._starts[number : number + 1]])
            gained = self._stair_at(end - 1).counts(end) - self._stair_at(start).counts(start)
            counts, start = counts + gained[: self._count], end
        return counts

    def dealt(self, start: int, stop: int, layers: int) -> Dealt:
        """Return the sources of some positions.

        The tree is cut into `layers` subtrees, each of which is spread over all ranks. Within one,
        the sources lie side by side, each as wide as its share.
        """
        return Dealt(*map(np.concatenate, zip(*self._pieces(start, stop, layers), strict=True)))

    def _pieces(self, start: int, stop: int, layers: int) -> Iterator[Dealt]:
        while start < stop:
            stair = self._stair_at(start)
            yield stair.dealt(start, end := min(stair.stop, stop, start + (1 << 15)), layers)
            start = end

    def _is_ramp(self, number: int) -> bool:
        """Whether the shares move between an entry and the next."""
        following = self._entries[number + 1 : number + 2]
        return self._ramp and any(e.shares != self._entries[number].shares for e in following)

    def _shares(self, number: int, positions: np.ndarray) -> np.ndarray:
        """Return an entry's shares at each of some positions."""
        entry = self._entries[number]
        shares = np.tile(entry.shares, (len(positions), 1))
        if self._is_ramp(number):
            following = self._entries[number + 1]
            along = ((positions - entry.start) / (following.start - entry.start))[:, None]
            shares = shares * (1 - along) + np.array(following.shares) * along
        return shares

    def _stair_at(self, position: int) -> _Stair:
        """Return the stair that holds a position. The stairs of its ramp or period are kept."""
        number = bisect_right(self._starts, position) - 1
        start, *end = self._starts[number : number + 2]
        period = 0 if self._is_ramp(number) else (position - start) // self._period
        key = key_of(self._seed, Purpose.DEALING, start)
        cached, edges, tables = self._last
        if cached != (number, period):
            if self._is_ramp(number):
                # With so many stairs, no run strays from the line by a sample.
                length = end[0] - start
                count = min(math.isqrt(length), max(_MOST_RAMP_VALUES // self._count, 1))
                edges = start + scaled(np.arange(count + 1), length, count)
            else:
                low = start + period * self._period
                edges = np.array([start, low, min([low + self._period, *end])])
            shares = self._shares(number, (edges[:-1] + edges[1:]) / 2)
            tables = _build_trees(np.diff(edges), shares, key)
            self._last = (number, period), edges, tables
        row = int(edges.searchsorted(position, "right")) - 1
        return _Stair(edges.item(row), edges.item(row + 1), key, *(each[row] for each in tables))


def _build_trees(lengths: Ints, weights: np.ndarray, key: int) -> list[Ints]:
    """Return the arrays of `_Stair` for consecutive stairs, with a row for each stair.

    1. Sum the sources' `weights` up the tree, which gives each node the share of its left child.
    2. Send each stair's `lengths` positions down the tree, carrying each node's running total on
       from one stair to the next.
    """
    leaves = 1 << (weights.shape[1] - 1).bit_length()
    masses = np.zeros((len(lengths), 2 * leaves))
    masses[:, leaves : leaves + weights.shape[1]] = weights
    levels = [1 << level for level in range(leaves.bit_length() - 1)]
    for first in reversed(levels):
        children = masses[:, 2 * first : 4 * first]
        masses[:, first : 2 * first] = children[:, ::2] + children[:, 1::2]
    shares = np.rint(masses[:, ::2] / np.maximum(masses[:, :leaves], 1e-300) * _ONE)
    shares = shares.clip(0, _ONE).astype(np.int64)
    # A total starts clear of the whole numbers, so that a share's rounding cannot tip it over one.
    starts = (scramble(np.arange(leaves), key) % np.uint64(_ONE * 62 // 64)).astype(np.int64)
    starts += _ONE // 64
    sizes, totals = np.zeros(masses.shape, np.int64), np.zeros_like(shares)
    sizes[:, 1] = lengths
    for first in levels:
        parents = slice(first, 2 * first)
        fractions = sizes[:, parents] * shares[:, parents] & _ONE - 1
        totals[:, parents] = (fractions.cumsum(axis=0) - fractions + starts[parents]) & _ONE - 1
        lefts = scaled(sizes[:, parents], shares[:, parents], _ONE, totals[:, parents])
        sizes[:, 2 * first : 4 * first : 2] = lefts
        sizes[:, 2 * first + 1 : 4 * first : 2] = sizes[:, parents] - lefts
    return [sizes, sizes.cumsum(axis=0) - sizes, shares, totals]
