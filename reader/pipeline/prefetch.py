"""Reading a worker's windows, with blocks fetched ahead in threads."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from shards.format.blocks import Sample

from ..plan.arrays import Ints, run_edges, slices
from ..plan.passes import Catalog
from ..plan.records import Window
from .shuffle_buffer import Samples, ShuffleBuffer
from .stats import UsageMeter

Fetch = Callable[[int, Ints], Future[Samples]]

_MOST_AHEAD = 32 << 20  # Beyond the window that is being handed on.
_STEPS_AHEAD = 8  # More is fetched each time this part of it has been handed on.


@dataclass
class _Upcoming:
    """A window whose blocks are being fetched."""

    emit: Ints
    ids: Ints  # Of the samples that it loads, in ascending order.
    size: float  # Of those samples, in bytes.
    waiting: deque[tuple[int, Ints, float]]
    sent: list[Future[Samples]] = field(default_factory=list)


class Prefetcher:
    """Hands on the samples of some windows.

    The next window is fetched as the present one empties, so memory stays near one window.
    """

    def __init__(
        self,
        windows: Iterator[Window],
        catalog: Catalog,
        fetch: Fetch,
        meter: UsageMeter,
        ahead: int,
    ) -> None:
        self._windows, self._catalog, self._fetch, self._meter = windows, catalog, fetch, meter
        self._ahead = min(ahead, _MOST_AHEAD)
        self._upcoming: deque[_Upcoming] = deque()
        self._held = 0.0  # Bytes that were asked for and not yet handed on.

    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(self._pieces())

    def _pieces(self) -> Iterator[list[Sample]]:
        pool, pooled_bytes = ShuffleBuffer(), 0.0
        while self._upcoming or self._plan_next():
            window = self._upcoming.popleft()
            pooled_bytes += window.size
            limit = pooled_bytes + self._ahead
            while window.waiting:
                self._send(window)
            self._fetch_ahead(limit)
            since = time.perf_counter()
            wait(window.sent, return_when=FIRST_EXCEPTION)
            self._meter.fetch_seconds += time.perf_counter() - since
            pool.add(window.ids, [future.result() for future in window.sent])
            window.sent.clear()  # They would keep their samples alive.
            places = pool.places_of(window.emit)
            sample_bytes = pooled_bytes / len(pool)
            count = max(int(self._ahead / _STEPS_AHEAD / sample_bytes), 1)
            for start in range(0, len(places), count):
                piece = places[start : start + count]
                yield pool.take(piece)
                pooled_bytes -= len(piece) * sample_bytes
                self._held -= len(piece) * sample_bytes
                self._fetch_ahead(limit)
            pool.forget(places)

    def _fetch_ahead(self, limit: float) -> None:
        while self._held < limit:
            if self._upcoming and self._upcoming[-1].waiting:
                self._send(self._upcoming[-1])
            elif not self._plan_next():
                return

    def _send(self, window: _Upcoming) -> None:
        block, ids, size = window.waiting.popleft()
        window.sent.append(self._fetch(block, ids))
        self._held += size

    def _plan_next(self) -> bool:
        window = next(self._windows, None)
        if window is None:
            return False
        requests = deque(by_block(ids := np.sort(window.load), self._catalog))
        size = sum(size for *_, size in requests)
        self._upcoming.append(_Upcoming(window.emit, ids, size, requests))
        return True


def by_block(ids: Ints, catalog: Catalog) -> Iterator[tuple[int, Ints, float]]:
    """Each read that some samples need: the block, its ids, and about how many bytes they hold."""
    ids = np.sort(ids)
    blocks = catalog.blocks_of(ids)
    for run in slices(run_edges(ids // catalog.positions * len(catalog.starts) + blocks)):
        block = int(blocks[run.start])
        yield block, ids[run], (run.stop - run.start) * float(catalog.sample_bytes[block])
