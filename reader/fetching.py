"""Reading a worker's windows, with blocks fetched ahead in threads."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from shards.format.blocks import Sample
from shards.reader.metering import Meter
from shards.reader.plan.arrays import Ints, run_edges, slices
from shards.reader.plan.passes import Catalog
from shards.reader.plan.records import Window

Fetch = Callable[[int, Ints], Future[list[Sample]]]

_MOST_AHEAD = 32 << 20  # Beyond the window that is being handed on.
_STEP_BYTES = 1 << 20  # Each time this much has been handed on, more is fetched.


@dataclass
class _Upcoming:
    """A window whose blocks are being fetched."""

    emit: Ints
    size: float  # Of its samples, in bytes.
    waiting: deque[tuple[int, Ints, float]]
    sent: deque[tuple[Ints, Future[list[Sample]]]] = field(default_factory=deque)


class Fetcher:
    """Hands on the samples of some windows.

    The next window is fetched as the present one empties, so memory stays near one window.
    """

    def __init__(
        self, windows: Iterator[Window], catalog: Catalog, fetch: Fetch, meter: Meter, ahead: int
    ) -> None:
        self._windows, self._catalog, self._fetch, self._meter = windows, catalog, fetch, meter
        self._ahead = min(ahead, _MOST_AHEAD)
        self._upcoming: deque[_Upcoming] = deque()
        self._held = 0.0  # Bytes that were asked for and not yet handed on.

    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(self._pieces())

    def _pieces(self) -> Iterator[Iterator[Sample]]:
        pool: dict[int, Sample] = {}
        pooled_bytes = 0.0
        while self._upcoming or self._plan_next():
            window = self._upcoming.popleft()
            pooled_bytes += window.size
            limit = pooled_bytes + self._ahead
            while window.waiting:
                self._send(window)
            self._fetch_ahead(limit)
            since = time.perf_counter()
            while window.sent:
                ids, future = window.sent.popleft()
                pool.update(zip(ids.tolist(), future.result(), strict=True))
                del future  # It would keep its samples alive.
            self._meter.fetch_seconds += time.perf_counter() - since
            sample_bytes = pooled_bytes / len(pool)
            count = max(int(_STEP_BYTES / sample_bytes), 1)
            for start in range(0, len(window.emit), count):
                piece = window.emit[start : start + count].tolist()
                yield map(pool.pop, piece)
                pooled_bytes -= len(piece) * sample_bytes
                self._held -= len(piece) * sample_bytes
                self._fetch_ahead(limit)

    def _fetch_ahead(self, limit: float) -> None:
        while self._held < limit:
            if self._upcoming and self._upcoming[-1].waiting:
                self._send(self._upcoming[-1])
            elif not self._plan_next():
                return

    def _send(self, window: _Upcoming) -> None:
        block, ids, size = window.waiting.popleft()
        window.sent.append((ids, self._fetch(block, ids)))
        self._held += size

    def _plan_next(self) -> bool:
        window = next(self._windows, None)
        if window is None:
            return False
        requests = deque(by_block(window.load, self._catalog))
        self._upcoming.append(_Upcoming(window.emit, sum(size for *_, size in requests), requests))
        return True


def by_block(ids: Ints, catalog: Catalog) -> Iterator[tuple[int, Ints, float]]:
    """Each read that some samples need: the block, its ids, and about how many bytes they hold."""
    ids = np.sort(ids)
    blocks = catalog.blocks_of(ids)
    for run in slices(run_edges(ids // catalog.positions * len(catalog.starts) + blocks)):
        block = int(blocks[run.start])
        yield block, ids[run], (run.stop - run.start) * float(catalog.sample_bytes[block])
