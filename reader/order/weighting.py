"""Epochs in which each sample comes as often as its weight says.

1. The weights are scaled to expected counts, which add up to the number of samples.
2. A sample gets a position for each *copy* that it may need: its expected count, rounded up. So
   there are at most twice as many positions as samples, and they are planned like any others.
3. In each pass all of a sample's copies are due but the last, which is due with the chance that is
   left over. Those are drawn by systematic sampling, so that their number is exact.

Copies that lay side by side would all fall into one shuffle window of one rank. So a block with
many copies counts as several blocks, its *visits*, each of which reads it anew. Their number is
limited so that an epoch reads at most three times the dataset.
"""

import numpy as np

from .arrays import Ints, Purpose, counting, generator, order_by, run_edges

_UNIT = 1 << 20  # Chances are whole multiples of its inverse, so that they add up exactly.
_CHUNK = 1 << 16


class Weighting:
    """Says which copies are due in a pass. `chances` has one for each position, in _UNITs."""

    def __init__(self, chances: np.ndarray, seed: int) -> None:
        self.chances, self._seed = chances, seed
        self.samples = int(chances.sum(dtype=np.int64)) // _UNIT
        self._last: tuple[int, np.ndarray] = (-1, np.zeros(0, bool))

    def due(self, arrangement: int) -> np.ndarray:
        """Mark the positions that are due in a pass, which are exactly `samples`.

        The result is shared.
        """
        cached, marks = self._last
        if cached != arrangement:
            rng = generator(self._seed, Purpose.WEIGHTING, arrangement)
            marks, total = np.empty(len(self.chances), bool), int(rng.randint(_UNIT))
            # In stored order, neighbours with a chance of a half would never come together.
            order = rng.permutation(min(_CHUNK, len(marks)))
            for start in range(0, len(marks), _CHUNK):
                places = order[order < len(marks) - start] + start
                after = self.chances[places].cumsum(dtype=np.int64) + total
                marks[places] = np.diff(after // _UNIT, prepend=total // _UNIT) > 0
                total = int(after[-1])
            self._last = arrangement, marks
        return marks


def copies(weights: np.ndarray, blocks: Ints, seed: int) -> tuple[Ints, Weighting]:
    """Return the sample at each position, and the weighting of those positions.

    `blocks` has the block of each sample, in ascending order. Some weight must be positive.
    """
    expected = _expected_counts(weights)
    counts = -(-expected // _UNIT)
    chances = np.full(counts.sum(), _UNIT, np.int32)
    some = counts > 0
    chances[counts.cumsum()[some] - 1] = ((expected - 1) % _UNIT + 1)[some]
    samples = np.repeat(np.arange(len(weights)), counts)

    edges = run_edges(blocks)
    most = np.maximum.reduceat(expected, edges[:-1]) // _UNIT
    visits = 2 * np.add.reduceat(expected, edges[:-1]) // (np.diff(edges) * _UNIT)
    visits = np.minimum(visits, most).clip(min=1)
    del expected, some
    if visits.max() > 1:
        # A block's copies are dealt to its visits in turn.
        sizes = np.add.reduceat(counts, edges[:-1])
        del counts
        turns = counting(sizes)
        turns %= np.repeat(visits, sizes)
        order = order_by(turns)
        del turns
        samples, chances = samples[order], chances[order]
    return samples, Weighting(chances, seed)


def _expected_counts(weights: np.ndarray) -> Ints:
    """Scale weights to expected counts in _UNITs, which add up exactly to the number of samples.

    They are rounded by the method of largest remainders.
    """
    exact = weights / weights.max()
    exact *= len(exact) * _UNIT / exact.sum()
    counts = exact.astype(np.int64)
    exact -= counts
    if (lacking := len(counts) * _UNIT - int(counts.sum())) > 0:
        least = np.partition(exact, -lacking)[-lacking]
        above = exact > least
        counts += above
        counts[np.flatnonzero(exact == least)[: lacking - above.sum()]] += 1
    return counts
