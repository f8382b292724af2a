"""Putting samples of similar size into batches."""

import copy
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from .arrays import (
    Ints,
    counting,
    edges_of,
    narrow,
    order_by,
    run_edges,
    slices,
)
from .options import AspectBuckets, Buckets, edges_by_column
from .position import Layout

_FULL_LOAD = 1 << 20  # The load of a full batch.
_CHUNK = 1 << 15  # Samples sorted at once: few enough for the processor's cache.
_WINDOWS_PER_GROUP = 8  # With edges, a bucket's batch takes samples from this many windows at most.


class Packer(Protocol):
    """Forms batches of similar samples. Its methods take rows of the catalog."""

    spreads: tuple[float, ...]  # How much each column varies. Nothing else depends on all rows.

    def with_spreads(self, spreads: tuple[float, ...]) -> "Packer":
        """Return a packer with saved spreads, so that new sources do not change earlier batches."""

    def loads(self, rows: Ints, layout: Layout) -> Ints:
        """Return the share of a batch that each sample takes, in any unit."""

    def pack(self, rows: Ints, windows: Ints, layout: Layout, phase: float) -> tuple[Ints, Ints]:
        """Order samples that come sorted by window. Return the order and the batches' sizes."""

    def costs(self, rows: Ints, sizes: Ints) -> np.ndarray:
        """Estimate what each batch costs to train on."""


class AspectPacker:
    """Puts each image in the bucket with the nearest aspect ratio, and fills batches by bucket."""

    spreads: tuple[float, ...] = ()

    def __init__(self, buckets: AspectBuckets, heights: np.ndarray, widths: np.ndarray) -> None:
        self.shapes = buckets.shapes
        ratios = np.array([width / height for height, width in self.shapes])
        between = np.sqrt(ratios[:-1] * ratios[1:])
        self.buckets = narrow(between.searchsorted(widths / np.maximum(heights, 1)))

    def with_spreads(self, spreads: tuple[float, ...]) -> Packer:
        return self

    def shapes_of(self, rows: Ints) -> list[tuple[int, int]]:
        return [self.shapes[bucket] for bucket in self.buckets[rows].tolist()]

    def loads(self, rows: Ints, layout: Layout) -> Ints:
        return np.ones(len(rows), np.int64)

    def pack(self, rows: Ints, windows: Ints, layout: Layout, phase: float) -> tuple[Ints, Ints]:
        buckets = self.buckets[rows]
        order = order_by(buckets)
        counts = np.diff(run_edges(buckets[order]))
        return order, _fill_batches(counts, np.full(len(counts), layout.batch_size))

    def costs(self, rows: Ints, sizes: Ints) -> np.ndarray:
        return sizes


class BudgetPacker:
    """Makes batches whose padded size stays within a budget.

    With `edges`, each cell between them is cut into batches that fit its largest sample. Without:

    1. Sort a window's samples by the first column, and cut them into strips.
    2. Sort each strip by the next column, and so on, so that neighbours are close in all columns.
    3. Cut that order greedily into the longest batches that fit.
    """

    def __init__(self, buckets: Buckets, columns: Mapping[str, np.ndarray]) -> None:
        self._by = [columns[name] for name in buckets.by]
        self._cells = [
            _bucket_numbers(columns[name], e) for name, e in edges_by_column(buckets).items()
        ]
        self._sort_columns_by_spread(tuple(map(_spread, self._by)))

    def with_spreads(self, spreads: tuple[float, ...]) -> Packer:
        packer = copy.copy(self)
        packer._sort_columns_by_spread(spreads)
        return packer

    def _sort_columns_by_spread(self, spreads: tuple[float, ...]) -> None:
        order = sorted(range(len(spreads)), key=spreads.__getitem__)
        self.spreads, self._spreads = spreads, sorted(spreads)
        self._columns = [self._by[n] for n in order]

    def loads(self, rows: Ints, layout: Layout) -> Ints:
        return _FULL_LOAD // _capacity([column[rows] for column in self._columns], layout)

    def pack(self, rows: Ints, windows: Ints, layout: Layout, phase: float) -> tuple[Ints, Ints]:
        if self._cells:
            return self._pack_cells(rows, windows, layout)
        orders, sizes = [], []
        edges = run_edges(windows)
        for chunk in slices(np.append(edges[run_edges(edges[:-1] // _CHUNK)[:-1]], len(windows))):
            values = [column[rows[chunk]] for column in self._columns]
            order = self._order_in_strips(values, windows[chunk], layout, phase)
            orders.append(order + chunk.start)
            sizes.append(_cut_greedily([value[order] for value in values], windows[chunk], layout))
        return np.concatenate(orders), np.concatenate(sizes)

    def costs(self, rows: Ints, sizes: Ints) -> np.ndarray:
        return sizes * volume(self._largest(rows, sizes))

    def _largest(self, rows: Ints, sizes: Ints) -> list[np.ndarray]:
        """Return each column's largest value in each batch."""
        starts = edges_of(sizes)[:-1]
        return [np.maximum.reduceat(column[rows], starts) for column in self._columns]

    def _pack_cells(self, rows: Ints, windows: Ints, layout: Layout) -> tuple[Ints, Ints]:
        keys = [windows // _WINDOWS_PER_GROUP, *(cells[rows] for cells in self._cells)]
        order = order_by(*keys)
        counts = np.diff(np.unique(np.concatenate([run_edges(key[order]) for key in keys])))
        return order, _fill_batches(counts, _capacity(self._largest(rows[order], counts), layout))

    def _order_in_strips(
        self, values: list[np.ndarray], windows: Ints, layout: Layout, phase: float
    ) -> Ints:
        """Sort each window by the column that varies least, cut it into strips, and so on."""
        loads = _FULL_LOAD // _capacity(values, layout)
        order = np.arange(len(windows))
        edges = run_edges(windows)
        for level, value in enumerate(values):
            counts = np.diff(edges)
            groups = np.repeat(np.arange(len(counts)), counts)
            # Every other strip runs backwards, so that a batch can span the ends of two.
            key = value[order]
            order = order[order_by(groups, np.where(groups & 1, key, key.max() - key))]
            spreads = self._spreads[level:]
            if len(spreads) > 1:
                before = edges_of(loads[order])
                totals = np.diff(before[edges])
                # As many strips as make a batch about equally tight in every column.
                strips = spreads[0] * (totals / _FULL_LOAD / np.prod(spreads)) ** (1 / len(spreads))
                strips = np.floor(strips + 0.500001).clip(1, np.maximum(totals // _FULL_LOAD, 1))
                along = before[:-1] - np.repeat(before[edges[:-1]], counts)
                shift = np.repeat(np.where(strips > 1, phase, 0), counts)
                strip = (along * np.repeat(strips / totals, counts) + shift).astype(np.int64)
                edges = np.union1d(edges, run_edges(strip))
        return order


def volume(values: list[np.ndarray]) -> np.ndarray:
    """The product of some columns."""
    product = values[0].astype(np.float64)
    for value in values[1:]:
        product *= value
    return product


def _capacity(values: list[np.ndarray], layout: Layout) -> Ints:
    """How many samples of each size fit in a batch."""
    most = min(layout.batch_size or _FULL_LOAD, _FULL_LOAD)
    size = np.maximum(volume(values), layout.budget / (2 * _FULL_LOAD))
    return (layout.budget / size).astype(np.int64).clip(1, most)


def _cut_greedily(values: list[np.ndarray], windows: Ints, layout: Layout) -> Ints:
    """Cut samples, in their order, into the longest batches that fit and stay within a window."""
    count = len(windows)
    at = np.arange(count)
    edges = run_edges(windows)
    limits = np.minimum(_capacity(values, layout), np.repeat(edges[1:], np.diff(edges)) - at)
    # tables[k][c][i] is the largest value of column c among the 2**k samples from i on.
    tables = [values]
    while 2 ** len(tables) < limits.max():
        half = 2 ** (len(tables) - 1)
        tables.append([np.append(np.maximum(t[:-half], t[half:]), t[-half:]) for t in tables[-1]])
    # The longest batch that starts at each sample, by a binary search for all of them at once.
    lengths, largest = np.ones(count, np.int64), values
    for power, table in reversed(list(enumerate(tables))):
        ends, longer = at + lengths, lengths + 2**power
        grown = [
            np.maximum(a, t.take(ends, mode="clip")) for a, t in zip(largest, table, strict=True)
        ]
        fits = (longer <= limits) & (volume(grown) * longer <= layout.budget)
        lengths += fits * 2**power
        largest = [np.maximum(a, g * fits) for a, g in zip(largest, grown, strict=True)]
    sizes, start, length_at = [], 0, lengths.data
    while start < count:
        sizes.append(size := length_at[start])
        start += size
    return np.array(sizes)


def _fill_batches(counts: Ints, capacities: Ints) -> Ints:
    """Return the sizes of the batches that consecutive groups fill.

    The last of each may be short.
    """
    batches = -(-counts // capacities)
    capacity = np.repeat(capacities, batches)
    return np.minimum(capacity, np.repeat(counts, batches) - counting(batches) * capacity)


def _bucket_numbers(values: np.ndarray, edges: float | list[float]) -> np.ndarray:
    """The bucket of each value. One that lies on a boundary belongs to the bucket below it."""
    if isinstance(edges, list):
        return narrow(np.searchsorted(edges, values))
    return narrow(np.ceil(values / edges).astype(np.int64))


def _spread(values: np.ndarray) -> float:
    """How much a column varies, relative to its size."""
    some = np.sort(values[:: max(len(values) // 10_000, 1)]).tolist() or [0]
    low, high = some[len(some) // 10], some[len(some) * 9 // 10]
    return max((high - low) / (high + low or 1), 0.001)
