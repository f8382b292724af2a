"""Which samples the first steps of planners 1 and 2 held, with batches of a fixed size.

A dealer gave the slots of the batches to the sources. Each worker then got, of each pass of each
source, one stretch that was as long as the slots that fell to it, and shuffled it window by window.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from ..order.arrays import Ints, Purpose, edges_of, generator
from ..order.catalog import Catalog
from .dealing import Dealer, interleave
from .passes import Draw, Stretch, size_of, slice_draw
from .records import Layout
from .slots import Slots

_UNSHUFFLED_WINDOW = 2 << 20


class FixedPlan:
    """One leg as those planners laid it out.

    `turn` decides which samples drop_last leaves out, and `deal` makes the dealer for the quotas.
    """

    def __init__(
        self,
        catalog: Catalog,
        draws: list[Draw],
        layout: Layout,
        seed: int | None,
        turn: int,
        deal: Callable[[Slots, Sequence[int]], Dealer],
    ) -> None:
        self._catalog, self._layout, self._seed = catalog, layout, seed
        total = sum(map(size_of, draws))
        self._slots = Slots(total, layout)
        self._draws = _drop_excess(draws, total - self._slots.total, turn)
        self._quotas = [size_of(draw) for draw in self._draws]
        self._dealer = deal(self._slots, self._quotas)

    def delivered(self, steps: int) -> Iterator[tuple[int, Ints]]:
        """Yield the sources and ids of what all ranks delivered in the first steps, in pieces."""
        for source in range(len(self._draws)):
            count, low = self._dealer.count(source, steps), 0
            for draw in self._split_by_pass(source):
                high = low + size_of(draw)
                if high <= count:
                    yield from ((source, ids) for stretch in draw for ids in stretch.chunks())
                elif low < count:
                    edges = edges_of(self._dealer.count_by_lane(source, low, high)).tolist()
                    used_by_lane = self._dealer.count_by_lane(source, low, count).tolist()
                    for lane, used in enumerate(used_by_lane):
                        stretches = slice_draw(draw, edges[lane], edges[lane + 1]) if used else []
                        for ids in self._first_samples(stretches, source, used):
                            yield source, ids
                low = high

    def _split_by_pass(self, source: int) -> list[Draw]:
        """Split a source's draw into one for each pass."""
        return [list(each) for _, each in groupby(self._draws[source], lambda s: s.of.number)]

    def _first_samples(self, stretches: Draw, source: int, count: int) -> Iterator[Ints]:
        """Yield the first `count` samples that a worker gave of its stretches, in any order."""
        in_whole_windows = 0
        for window in self._cut_into_windows(stretches, source):
            if in_whole_windows + window.size > count:
                if in_whole_windows < count:
                    yield self._shuffle_window(window)[: count - in_whole_windows]
                break
            in_whole_windows += window.size
        for stretch in slice_draw(stretches, 0, in_whole_windows):
            yield from stretch.chunks()

    def _cut_into_windows(self, stretches: Draw, source: int) -> Iterator[Stretch]:
        """Cut stretches into windows of about equal bytes, at the edges of blocks."""
        limit = max(self._layout.window * self._quotas[source] // self._slots.total, 1)
        limit = min(limit, _UNSHUFFLED_WINDOW) if self._seed is None else limit
        for stretch in stretches:
            counts, sample_bytes = stretch.by_block()
            before = edges_of(counts * sample_bytes)
            if before[-1] <= limit:
                yield stretch
                continue
            size = -(-before[-1] // -(-before[-1] // limit))
            firsts = np.flatnonzero(np.diff(before[:-1] // size, prepend=-1))
            edges = np.unique(np.append(edges_of(counts)[firsts], stretch.size)) + stretch.low
            for low, high in pairwise(edges.tolist()):
                yield Stretch(stretch.of, low, high)

    def _shuffle_window(self, window: Stretch) -> Ints:
        ids = window.ids()
        if self._seed is not None:
            block = int(self._catalog.blocks_of(ids[-1:])[0]) if self._catalog.last else -1
            keeps_last = block in self._catalog.last
            coordinates = (window.of.source, window.of.number, window.low)
            rng = generator(self._seed, Purpose.WINDOW, *coordinates)
            rng.shuffle(ids[:-1] if keeps_last else ids)
        return ids


def _drop_excess(draws: list[Draw], excess: int, turn: int) -> list[Draw]:
    """Leave out `excess` samples, from a place that moves with each turn."""
    sizes = [size_of(draw) for draw in draws]
    trimmed = []
    for draw, size, (gap,) in zip(draws, sizes, interleave(np.array([excess]), sizes), strict=True):
        if gap:
            # From the end of a shuffled pass, where it costs no extra block.
            shuffled = draw[0].of.seed is not None
            start = size - gap - (0 if shuffled else turn * gap % (size - gap + 1))
            draw = slice_draw(draw, 0, int(start)) + slice_draw(draw, int(start + gap), size)
        trimmed.append(draw)
    return trimmed
