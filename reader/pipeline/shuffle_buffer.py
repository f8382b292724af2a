"""The shuffle, done on positions alone: which read brings each sample, and when it is needed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shards.format.columns import ScannedBlock

from ..plan.arrays import Ints, counting, run_edges, slices
from ..plan.passes import Catalog
from ..plan.records import Window


@dataclass(slots=True, eq=False)
class BlockRead:
    """One read of a block, for some of its samples. It is freed with the last of them."""

    block: int
    ids: Ints  # In ascending order. The nth is row n of `scanned`.
    size: float  # About how many tar bytes these samples take.
    due: int = 0  # How many samples are handed on before the first of these.
    scanned: ScannedBlock = None


class Positions(NamedTuple):
    """Some samples, each as a row of a read."""

    ids: Ints
    reads: np.ndarray  # Of BlockRead objects.
    rows: Ints

    def pick(self, places: Ints | slice) -> "Positions":
        return Positions(self.ids[places], self.reads[places], self.rows[places])

    @staticmethod
    def joined(pieces: "list[Positions]") -> "Positions":
        if len(pieces) == 1:
            return pieces[0]
        return Positions(*map(np.concatenate, zip(*pieces, strict=True)))


class ShuffledWindow(NamedTuple):
    """A window's samples in the order in which they are handed on."""

    positions: Positions
    reads: list[BlockRead]  # The new ones, in the order in which they are needed.
    bytes_before: np.ndarray  # Handed on before each sample, and then in all.
    peak_bytes: float  # The most that must be held, if every block is read just when it is due.


class ShuffleBuffer:
    """Follows a worker's windows. A sample that one window loads may wait for a later one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._waiting = Positions(np.empty(0, np.int64), np.empty(0, object), np.empty(0, np.int64))
        self._waiting_sizes = np.empty(0)
        self._handed_on = 0

    def arrange(self, window: Window) -> ShuffledWindow:
        """Work out the reads of the next window, and the order of its samples."""
        reads = reads_of(window.load, self._catalog)
        counts = np.array([len(read.ids) for read in reads], np.int64)
        read_sizes = np.array([read.size for read in reads])
        held = Positions(
            np.concatenate([self._waiting.ids, *(read.ids for read in reads)]),
            np.concatenate([self._waiting.reads, np.fromiter(reads, object).repeat(counts)]),
            np.concatenate([self._waiting.rows, counting(counts)]),
        )
        sizes = np.concatenate([self._waiting_sizes, (read_sizes / counts).repeat(counts)])
        places, count = _places_of(window.emit, held.ids), len(window.emit)

        turns = np.full(len(sizes), count)  # When each held sample is handed on.
        turns[places] = np.arange(count)
        dues = np.minimum.reduceat(turns, len(self._waiting_sizes) + counts.cumsum() - counts)
        order = dues.argsort(kind="stable")
        for read, due in zip(reads, dues.tolist(), strict=True):
            read.due = self._handed_on + due
        bytes_before = np.append(0, sizes[places].cumsum())
        gains = read_sizes[order].cumsum() - bytes_before[dues[order]]
        peak_bytes = float(self._waiting_sizes.sum() + gains.max(initial=0))

        left = np.flatnonzero(turns == count)
        self._waiting, self._waiting_sizes = held.pick(left), sizes[left]
        self._handed_on += count
        in_order = [reads[n] for n in order.tolist()]
        return ShuffledWindow(held.pick(places), in_order, bytes_before, peak_bytes)


def reads_of(ids: Ints, catalog: Catalog) -> list[BlockRead]:
    """The reads that some samples need: one for each block in each pass."""
    ids = np.sort(ids)
    blocks = catalog.blocks_of(ids)
    reads = []
    for run in slices(run_edges(ids // catalog.positions * len(catalog.starts) + blocks)):
        block = int(blocks[run.start])
        size = (run.stop - run.start) * float(catalog.sample_bytes[block])
        reads.append(BlockRead(block, ids[run], size))
    return reads


def _places_of(wanted: Ints, ids: Ints) -> Ints:
    """Where each of the wanted ids is among `ids`."""
    order = ids.argsort(kind="stable")  # Quick, since they are a few ascending runs.
    places = np.empty_like(wanted)
    rising = wanted.argsort()  # A search for ids in their shuffled order would miss the cache.
    everything = len(wanted) == len(ids)
    places[rising] = order if everything else order[ids[order].searchsorted(wanted[rising])]
    return places
