"""Batches of a fixed size, planned from the block table alone.

Number the batches of all ranks in the order of time, step * ranks + rank, and their samples
likewise: those are the slots. Sources are dealt to slots evenly. Each worker then gets, of each
pass of each source, one stretch that is as long as the slots that fall to it.

Dealing evenly is periodic, so a rank that always had the same place in a step could miss some
sources for ever. In a mix, each step's batches are therefore rotated among the ranks.
"""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise, repeat

import numpy as np

from .arrays import Ints, Purpose, counting, edges_of, generator, interleave
from .passes import Draw, Stretch, portion, size_of
from .records import Layout, Share, Window

_CHUNK = 1 << 18
_UNSHUFFLED_WINDOW = 2 << 20  # A larger one would only delay the first batch.


def step_count(samples: int, layout: Layout) -> int:
    full, rest = divmod(samples, layout.ranks * layout.batch_size)
    return full + bool(rest and not layout.drop_last)


class FixedPlan:
    def __init__(
        self, draws: list[Draw], layout: Layout, seed: int | None, turn: int, rotated: bool
    ) -> None:
        self._layout, self._seed, self._rotated = layout, seed, rotated
        ranks, size = layout.ranks, layout.batch_size
        total = sum(map(size_of, draws))
        self.length = step_count(total, layout)
        self._total = min(total, self.length * ranks * size)
        self._draws = _trimmed(draws, total - self._total, turn)
        self._quotas = [size_of(draw) for draw in self._draws]
        # All batches are full until the last two steps, which share out the rest.
        self._full_steps = max(self.length - 2, 0)
        rest = self._total // ranks + (np.arange(ranks) < self._total % ranks)
        rest -= self._full_steps * size
        first = rest if self.length < 2 else np.where(rest > size, size, (rest + 1) // 2)
        self._last_sizes = np.stack([first, rest - first])[: self.length]
        self._last_edges = edges_of(self._last_sizes.ravel())

    def filled(self, rank: int) -> int:
        return self._full_steps + int(np.count_nonzero(self._last_sizes[:, rank]))

    def share(self, rank: int, steps: range) -> Share:
        lane = rank * self._layout.workers + steps.start % self._layout.workers
        sources = range(len(self._draws))
        lanes = [
            self._windows(
                source, lane, *(self._used(source, s)[lane] for s in (steps.start, steps.stop))
            )
            for source in sources
        ]
        full = len(range(steps.start, min(steps.stop, self._full_steps), steps.step))
        last = [int(self._last_sizes[step - self._full_steps, rank]) for step in steps[full:]]
        picks = chain.from_iterable(self._picks(rank, steps)) if len(lanes) > 1 else None
        return Share(lanes, picks, chain(repeat(self._layout.batch_size, full), last))

    def delivered(self, steps: int) -> Iterator[tuple[int, Ints]]:
        for source in range(len(self._draws)):
            used = self._used(source, steps)
            for draw, edges in self._passes(source):
                counts = np.minimum(used, np.diff(edges))
                for lane in np.flatnonzero(counts):
                    stretches = portion(draw, edges[lane], edges[lane + 1])
                    for ids in self._first(stretches, source, counts[lane]):
                        yield source, ids
                used -= counts
                if not used.any():
                    break

    def _slot(self, batches: Ints) -> Ints:
        """The first slot of each batch."""
        full = np.minimum(batches, self._full_steps * self._layout.ranks)
        return full * self._layout.batch_size + self._last_edges[batches - full]

    def _rotation(self, steps: Ints) -> Ints:
        """By how many ranks the batches of each step move on. The last two steps stay in place.

        Multiples of the golden ratio fall evenly on the ranks, within any period of the sources.
        """
        fractions = (steps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
        rotation = fractions.astype(np.int64) * self._layout.ranks >> 32
        return rotation * (self._rotated & (steps < self._full_steps))

    def _used(self, source: int, steps: int) -> Ints:
        """How many of a source's samples each worker has delivered after some steps."""
        slot = self._slot(np.array([min(steps, self.length) * self._layout.ranks]))
        return self._dealt(source, 0, int(interleave(slot, self._quotas)[source][0]))

    def _dealt(self, source: int, low: int, high: int) -> Ints:
        """How many of a source's samples from `low` to `high` fall to each worker of each rank."""
        ranks, workers, size = self._layout.ranks, self._layout.workers, self._layout.batch_size
        lanes, quota = ranks * workers, self._quotas[source]
        full = self._full_steps * ranks
        counts = np.zeros(lanes, np.int64)
        if low == high:
            return counts
        if quota == self._total and low == 0:  # Whole turns of all workers need no counting.
            counts += min(high // size, full) // lanes * size
            low = int(counts.sum())
        margin = len(self._quotas) + 1
        start = min(max(low - margin, 0) * self._total // quota // size, full)
        stop = (high + margin) * self._total // quota // size + 1
        stop = stop if stop < full else self.length * ranks
        for first in range(start, stop, _CHUNK):
            batches = np.arange(first, min(first + _CHUNK, stop) + 1)
            taken = np.diff(interleave(self._slot(batches), self._quotas)[source].clip(low, high))
            steps, places = np.divmod(batches[:-1], ranks)
            takers = steps % workers * ranks + (places + self._rotation(steps)) % ranks
            counts += np.bincount(takers, taken, lanes).astype(np.int64)
        return counts.reshape(workers, ranks).T.ravel()

    def _passes(self, source: int) -> Iterator[tuple[Draw, Ints]]:
        """What is drawn of each pass of a source, and where it is cut between the workers."""
        low = 0
        for _, stretches in groupby(self._draws[source], lambda stretch: stretch.of.number):
            draw = list(stretches)
            yield draw, edges_of(self._dealt(source, low, low + size_of(draw)))
            low += size_of(draw)

    def _picks(self, rank: int, steps: range) -> Iterator[list[int]]:
        count = max(_CHUNK // 16 // self._layout.batch_size, 1)
        for first in range(0, len(steps), count):
            own, ranks = np.array(steps[first : first + count]), self._layout.ranks
            batches = own * ranks + (rank - self._rotation(own)) % ranks
            starts = self._slot(batches)
            sizes = self._slot(batches + 1) - starts
            slots = np.repeat(starts, sizes) + counting(sizes)
            gains = np.subtract(
                interleave(slots + 1, self._quotas), interleave(slots, self._quotas)
            )
            yield gains.argmax(axis=0).tolist()

    def _windows(self, source: int, lane: int, low: int, high: int) -> Iterator[Window]:
        """A worker's samples of a source from the `low`th to before the `high`th."""
        for draw, edges in self._passes(source) if low < high else ():
            for window in self._cut(portion(draw, edges[lane], edges[lane + 1]), source):
                if low < window.size:
                    ids = self._shuffled(window)[max(low, 0) : high]
                    yield Window(ids, ids)
                low, high = low - window.size, high - window.size
                if high <= 0:
                    return

    def _first(self, stretches: Draw, source: int, count: int) -> Iterator[Ints]:
        """The first samples that some stretches give, in any order."""
        whole = 0
        for window in self._cut(stretches, source):
            if whole + window.size > count:
                yield self._shuffled(window)[: count - whole]
                break
            whole += window.size
        for stretch in portion(stretches, 0, whole):
            yield from stretch.chunks()

    def _cut(self, stretches: Draw, source: int) -> Iterator[Stretch]:
        """Cut into windows of about equal bytes, between blocks."""
        limit = max(self._layout.window * self._quotas[source] // self._total, 1)
        limit = min(limit, _UNSHUFFLED_WINDOW) if self._seed is None else limit
        for stretch in stretches:
            counts, sample_bytes = stretch.by_block()
            before = edges_of(counts * sample_bytes)
            size = -(-before[-1] // -(-before[-1] // limit))
            firsts = np.flatnonzero(np.diff(before[:-1] // size, prepend=-1))
            edges = np.unique(np.append(edges_of(counts)[firsts], stretch.size)) + stretch.low
            for low, high in pairwise(edges.tolist()):
                yield Stretch(stretch.of, low, high)

    def _shuffled(self, window: Stretch) -> Ints:
        ids = window.ids()
        if self._seed is not None:
            where = (window.of.source, window.of.number, window.low)
            generator(self._seed, Purpose.WINDOW, *where).shuffle(ids)
        return ids


def _trimmed(draws: list[Draw], excess: int, turn: int) -> list[Draw]:
    """Leave out `excess` samples, from a place that moves with each turn."""
    sizes = [size_of(draw) for draw in draws]
    trimmed = []
    for draw, size, (gap,) in zip(draws, sizes, interleave(np.array([excess]), sizes), strict=True):
        if gap:
            # From the end of a shuffled pass, where it costs no extra block.
            shuffled = draw[0].of.seed is not None
            start = size - gap - (0 if shuffled else turn * gap % (size - gap + 1))
            draw = portion(draw, 0, int(start)) + portion(draw, int(start + gap), size)
        trimmed.append(draw)
    return trimmed
