"""A rank's one reader, whose threads fetch blocks in the order in which their samples are due.

A batch waits only for the blocks that hold its own samples. A block is let go with the last sample
that the plan takes from it. Beyond the blocks in use, a fixed number of bytes is fetched ahead, so
the demand on the storage is even.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from shards.threads import ReadingThreads

from ..dataset.usage import UsageMeter
from ..order.arrays import Ints, counting, edges_of, run_edges, slices
from ..order.catalog import BlockGroups
from ..order.position import Portion
from ..transform.batch import Batch
from .gatherer import Gatherer

_AHEAD_BYTES = 32 << 20
_LARGE_BYTES = 4 << 20  # Of a block.
_AHEAD_SAMPLES = 1 << 17  # Portions are worked out this far ahead, to find the blocks to fetch.


class Load(NamedTuple):
    """The samples of one step, or of several steps that each give one."""

    batch: Batch | None
    empty_steps: int  # That follow, for which the rank has no sample left.
    padding: int  # The row from which to look for a sample that fills an empty batch.


@dataclass(eq=False)
class BlockRead:
    """One read of a block."""

    block: int
    first_id: int
    ids: Ints | None  # In ascending order. None stands for all of the block's.
    size: float  # About how much memory they take.
    due: int = 0  # How many samples are handed on before the first of these.
    future: Future[list[Any]] | None = None  # With what each source has scanned.


class Prefetcher:
    """Turns a seat's portions into batches of columns.

    With a `seed`, each sample gets one. With `reusable`, blocks stay whole while they are held, so
    that a reader which takes over in mid-epoch can inherit them.
    """

    def __init__(
        self,
        gatherer: Gatherer,
        portions: Iterator[Portion],
        *,
        window: int,
        threads: int,
        seed: int | None,
        meter: UsageMeter,
        reusable: bool = False,
        inherited: Mapping[int, BlockRead] = {},
    ) -> None:
        self._gatherer, self._portions, self._meter = gatherer, portions, meter
        self._threads = ReadingThreads(threads, "shards-fetch")
        self._seed, self._reusable, self._limit = seed, reusable, min(window, _AHEAD_BYTES)
        self._reads_blocks = any(source.reads_blocks for source in gatherer.sources)
        self._narrows = gatherer.can_narrow and not reusable
        self._arranged: deque[_Arranged] = deque()
        self._kept: dict[int, BlockRead] = {}  # Reads that the next portion may use, by first id.
        self._inherited = dict(inherited)  # As long as no portion has needed them.
        # A run that keeps changing its weights would otherwise fetch a block for each change.
        self._changes_course = bool(inherited)
        self._whole: WeakValueDictionary[int, BlockRead] = WeakValueDictionary(inherited)
        self._unsent: deque[BlockRead] = deque()
        self._ahead: deque[tuple[int, float]] = deque()  # When each early read is due; its size.
        self._ahead_bytes = self._sent_bytes = 0.0
        self._planned = self._taken = 0  # Samples in all.
        self._ended, self._changing = False, threading.Lock()  # Held while reads change hands.
        # A trainer that skips or sets weights has not taken the latest batches, and needs their
        # blocks.
        self._spent: deque[tuple[int, BlockRead]] = deque()  # Each with the steps until its end.
        self._spent_bytes, self._steps = 0.0, 0

    def loads(self, steps_at_once: int = 1) -> Generator[Load, None, None]:
        with self._threads:
            while self._arranged or self._arrange_next():
                current = self._arranged[0]
                sizes, padding = current.portion.sizes, current.portion.padding
                edges = edges_of(sizes).tolist()
                for low in range(0, len(sizes), steps_at_once):
                    high = min(low + steps_at_once, len(sizes))
                    count = edges[high] - edges[low]
                    self._steps += high - low
                    empty = high - low - count if steps_at_once > 1 else int(not count)
                    yield Load(self._batch(current, edges[low], edges[high]), empty, padding)
                self._arranged.popleft()

    def bequest(self, steps: int) -> dict[int, BlockRead]:
        """End this reader, from any thread, and give the blocks that it has for later steps."""
        with self._changing:
            self._ended, reads = True, list(self._whole.values())
        found: dict[int, BlockRead] = {}
        finished = {read for end, read in self._spent.copy() if end <= steps}
        for read in reads:
            if read not in finished and (future := read.future):
                failed = future.cancel() or (future.done() and future.exception() is not None)
                found |= {} if failed else {read.first_id: read}
        return found

    def _batch(self, current: "_Arranged", low: int, high: int) -> Batch | None:
        if low == high:
            return None
        first, self._taken = not self._taken, self._taken + high - low
        if self._narrows and self._unsent and self._unsent[0].due < self._taken:
            self._make_room(current, low, high)
        while self._unsent and self._unsent[0].due < self._taken:
            self._send()
        if not first:  # The first batch does not share the processor or the network.
            self._fetch_ahead()
        self._meter.fetch_seconds += current.wait_until(high)
        ids, places = current.portion.ids[low:high], current.places[low:high]
        (scanned, owners), finished = current.take(low, high), current.let_go(high)
        for read in finished if self._reusable else ():
            if read.first_id not in current.later:
                self._keep_a_while(read)
        return self._gatherer.batch(ids, scanned, places, self._seed, not self._reusable, owners)

    def _make_room(self, current: "_Arranged", low: int, high: int) -> None:
        """Let go of large blocks that end in this batch, before those that follow them are read.

        Row groups are often of one size, so that all lanes change theirs at the same step.
        """
        for number, read in current.ending(high):
            if read.size > _LARGE_BYTES and read.future is not None:
                at = low + np.flatnonzero(current.owners[low:high] == number)
                if 2 * len(at) * self._gatherer.catalog.sample_bytes.item(read.block) < read.size:
                    scanned, read.future = read.future.result(), Future()
                    read.future.set_result(self._gatherer.narrowed(scanned, current.places[at]))
                    current.places[at] = np.arange(len(at))
                    current.renew(number, read)

    def _keep_a_while(self, read: BlockRead) -> None:
        self._spent.append((self._steps, read))
        self._spent_bytes += read.size
        while self._spent and self._spent_bytes > self._limit:
            self._spent_bytes -= self._spent.popleft()[1].size

    def _fetch_ahead(self) -> None:
        while self._ahead and self._ahead[0][0] < self._taken:
            self._ahead_bytes -= self._ahead.popleft()[1]
        while self._ahead_bytes < self._limit:
            if self._unsent:
                if self._ahead and self._ahead_bytes + self._unsent[0].size > self._limit:
                    break
                self._ahead.append((self._unsent[0].due, self._unsent[0].size))
                self._ahead_bytes += self._unsent[0].size
                self._send()
            elif self._planned - self._taken > _AHEAD_SAMPLES or not self._arrange_next():
                break

    def _send(self) -> None:
        read = self._unsent.popleft()
        with self._changing:
            if self._ended:
                raise CancelledError
            if read.future is None:
                read.future = self._threads.submit(self._scan, read.block, read.first_id, read.ids)
                self._sent_bytes += read.size
        if self._sent_bytes > self._limit:  # Inherited blocks that are still unused are not needed.
            self._inherited.clear()

    def _scan(self, block: int, first_id: int, ids: Ints | None) -> list[Any]:
        if ids is None:
            low, high = self._gatherer.catalog.starts[block : block + 2]
            ids = np.arange(first_id, first_id + high - low)
        return self._gatherer.scan(block, ids, self._meter)

    def _arrange_next(self) -> bool:
        """Find the reads of the next portion, if there is one."""
        if (portion := next(self._portions, None)) is None:
            return False
        arranged = _Arranged(portion, len(self._gatherer.sources))
        if self._reads_blocks and len(portion.ids):
            with self._changing:
                self._find_reads(arranged)
        self._arranged.append(arranged)
        self._planned += len(portion.ids)
        return True

    def _find_reads(self, arranged: "_Arranged") -> None:
        """A block that is needed later is read whole, and any other for this portion alone."""
        catalog, later = self._gatherer.catalog, arranged.later
        groups = catalog.grouped(arranged.portion.ids)
        blocks, reads = catalog.blocks_of(groups.first_ids), list[BlockRead]()
        block_rows = catalog.starts[blocks + 1] - catalog.starts[blocks]
        columns = groups.first_ids, blocks, groups.counts, block_rows, groups.first_turns
        partial = np.zeros(len(blocks), bool)
        for first, block, count, rows, due in zip(*(c.tolist() for c in columns), strict=True):
            if (read := self._kept.get(first)) is None:
                earlier = self._inherited.pop(first, None)
                whole = self._changes_course or first in later or count == rows
                size = (rows if whole else count) * catalog.sample_bytes.item(block)
                partial[len(reads)] = not whole
                self._unsent.append(
                    read := BlockRead(block, first, None, size, self._planned + due)
                )
                read.future = earlier.future if earlier else None
                self._kept[first] = read
                if whole and self._reusable:
                    self._whole[first] = read
            reads.append(read)
        self._kept = {first: read for first, read in self._kept.items() if first in later}
        arranged.hold(reads, groups)
        if partial.any():
            arranged.restrict(reads, np.flatnonzero(partial[groups.owners]))


class _Arranged:
    """A portion whose every sample is a place in one of its reads."""

    def __init__(self, portion: Portion, sources: int) -> None:
        self.portion, self._sources = portion, sources
        self.later = set(portion.kept.tolist())
        self.owners = self.places = np.broadcast_to(np.int64(0), len(portion.ids))
        self._scanned = np.empty((sources, 1), object)  # By source and read.
        # When each read is first needed, with its number, and when it is last needed. Latest first.
        self._firsts: list[tuple[int, int, BlockRead]] = []
        self._lasts: list[tuple[int, int, BlockRead]] = []

    def hold(self, reads: list[BlockRead], groups: BlockGroups) -> None:
        self.owners, self.places = groups.owners, groups.places
        self._scanned = np.empty((self._sources, len(reads)), object)
        self._firsts, self._lasts = (
            sorted(zip(turns.tolist(), range(len(reads)), reads, strict=True), reverse=True)
            for turns in (groups.first_turns, groups.last_turns)
        )

    def restrict(self, reads: list[BlockRead], turns: Ints) -> None:
        """Have the reads of some samples take only those from their blocks."""
        ids, order = _sorted(self.portion.ids[turns])
        turns = turns[order]
        edges = run_edges(owners := self.owners[turns])
        self.places[turns] = counting(np.diff(edges))
        for number, run in zip(owners[edges[:-1]].tolist(), slices(edges), strict=True):
            reads[number].ids = ids[run]

    def wait_until(self, stop: int) -> float:
        """Wait for the reads that the samples before `stop` need, and say for how many seconds."""
        due: dict[Any, int] = {}
        while self._firsts and self._firsts[-1][0] < stop:
            _, number, read = self._firsts.pop()
            due[read.future] = number
        since = time.perf_counter()
        if pending := [future for future in due if not future.done()]:
            for future in wait(pending, return_when=FIRST_EXCEPTION).done:
                future.result()
        for future, number in due.items():
            for source, scanned in enumerate(future.result()):
                self._scanned[source, number] = scanned
        return time.perf_counter() - since

    def take(self, start: int, stop: int) -> tuple[np.ndarray, Ints]:
        """What each source has scanned for some reads, and which of those each sample is in."""
        owners = self.owners[start:stop]
        if len(owners) < self._scanned.shape[1]:
            return self._scanned.take(owners, axis=1), np.arange(len(owners))
        return self._scanned.copy(), owners

    def ending(self, stop: int) -> list[tuple[int, BlockRead]]:
        """The reads that no sample from `stop` on needs, in this portion or later."""
        ending = takewhile(lambda last: last[0] < stop, reversed(self._lasts))
        return [(number, read) for _, number, read in ending if read.first_id not in self.later]

    def renew(self, number: int, read: BlockRead) -> None:
        """Drop what a read gave, so that the next wait takes its present result."""
        self._scanned[:, number] = None
        self._firsts.append((0, number, read))

    def let_go(self, stop: int) -> list[BlockRead]:
        """Drop the reads that no sample from `stop` on needs, and return them."""
        finished = []
        while self._lasts and self._lasts[-1][0] < stop:
            _, number, read = self._lasts.pop()
            self._scanned[:, number] = None
            finished.append(read)
        return finished


def _sorted(ids: Ints) -> tuple[Ints, Ints]:
    """Some ids in ascending order, and where each of them was."""
    bits = len(ids).bit_length()
    if int(ids.max()).bit_length() + bits > 63:
        return np.sort(ids), ids.argsort()
    # One sort of these is quicker than a sort and an argsort.
    both = ids << bits | np.arange(len(ids))
    both.sort()
    return both >> bits, both & (1 << bits) - 1
