"""Sharing out the steps of the one sequence, so that each rank keeps to its own blocks.

Every shuffled sample has a *place* between 0 and 1, which follows from its lane. A step is sorted
by place and cut into a batch for each rank. An unshuffled step is cut as it is, so that gathered
batches line up. None of this changes the order, so it is no part of a saved state.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from .arrays import Ints, edges_of, order_by
from .catalog import Catalog
from .lanes import USUAL_WINDOW, Lanes, SourceOrder
from .mixing import Dealer, Dealt
from .position import Layout, Position, Seat

_PLACES = 1 << 16
_MOST_OWN, _MOST_OF_ALL = 1 << 16, 1 << 18  # Samples in a portion: the seat's, and all ranks'.
_LEAST_STEPS = 32  # Large batches get longer portions, since each costs some work for every block.
_MOST_SCATTERED = 1 << 22
_MOST_PASSES = 256  # That begin in a portion, beside one for each source.
_GOLDEN = 0.6180339887498949
_NONE = np.zeros(0, np.int64)


class Sharing:
    """One seat's walk through the sequence, from a position on."""

    def __init__(
        self,
        catalog: Catalog,
        orders: Sequence[SourceOrder],
        dealer: Dealer,
        position: Position,
        layout: Layout,
        seat: Seat,
        seed: int | None,
    ) -> None:
        self._catalog, self._orders, self._dealer = catalog, orders, dealer
        self._layout, self._seat, self._shuffled = layout, seat, seed is not None
        self._given, self._offset = np.array(position.given), position.offset
        self._kept: dict[int, Ints] = {}  # The blocks that each source may still need.
        # Each layer of sources blurs the cut between two ranks, which larger batches can afford.
        self._layers = 1 << (len(orders) - 1).bit_length()
        if self._layers > max(layout.batch_size**2 // 64, 4):
            self._layers = 1 << max(layout.batch_size**2 // 256, 1).bit_length() - 1
        self._drift = self._drift_for(position.lanes)

    def steps(self, full: int, last: Sequence[int]) -> Iterator[tuple[Ints, Ints, Ints]]:
        """The batch sizes, ids and kept blocks of each portion, for full steps and then others."""
        layout, workers = self._layout, self._seat.workers
        size, total = layout.ranks * layout.batch_size, full + len(last)
        most = -(-self._most_samples() // (size * workers)) * workers
        # A small first portion gives the first batch sooner, but a scattered one costs its blocks.
        done, count = 0, most if self._catalog.view_orders else workers
        while done < total:
            count = min(count, total - done)
            own_full = min(max(full - done, 0), count)
            uneven = last[max(done - full, 0) :][: count - own_full]
            done, count = done + count, min(8 * count, most)
            sizes, ids = self._next_portion(own_full, uneven)
            kept = np.concatenate([_NONE, *self._kept.values()]) if done < total else _NONE
            yield sizes, ids, kept

    def _most_samples(self) -> int:
        """Choose how many positions a portion covers."""
        catalog, layout = self._catalog, self._layout
        seats = layout.ranks * self._seat.workers
        most = min(max(_MOST_OWN, _LEAST_STEPS * layout.batch_size) * seats, _MOST_OF_ALL)
        if catalog.view_orders:  # Each portion reads the blocks that it touches anew.
            most = min(
                catalog.samples_in(min(layout.window, USUAL_WINDOW)) * seats, _MOST_SCATTERED
            )
        shares = self._dealer.shares_at(self._offset).tolist()
        passes = sum(share / max(catalog.size(n), 1) for n, share in enumerate(shares))
        return max(min(most, int((_MOST_PASSES + len(shares)) / passes)), 1)

    def _drift_for(self, lanes: Sequence[int]) -> float:
        """How far all places move with each position, so that ranks take turns with the sources.

        A block that crosses to another rank is fetched again. So they go round at most once in an
        epoch, and only as far as adds about a tenth.
        """
        catalog, ranks = self._catalog, self._layout.ranks
        if len(lanes) == 1 or (len(lanes) <= self._layers and min(lanes) >= ranks):
            return 0.0
        blocks = list(map(len, catalog.sources))
        crossings = ranks * sum(map(min, lanes, blocks))
        return min((sum(blocks) / 10 + 32) / max(crossings, 1), 1) / max(catalog.samples, 1)

    def _next_portion(self, full: int, uneven: Sequence[int]) -> tuple[Ints, Ints]:
        """Work out the seat's batch sizes and ids in the next steps."""
        count = full * self._layout.ranks * self._layout.batch_size + sum(uneven)
        dealt = None
        if len(self._orders) > 1:
            dealt = self._dealer.dealt(self._offset, self._offset + count, self._layers)
        counts = np.bincount(dealt.sources, minlength=len(self._orders)) if dealt else [count]
        spans = {
            source: list(self._orders[source].spans(given, given + int(counts[source])))
            for source in np.flatnonzero(counts).tolist()
            for given in [self._given.item(source)]
        }
        if dealt is None and self._layout.ranks * self._seat.workers == 1:
            sizes = np.array([self._layout.batch_size] * full + [*uneven], np.int64)
            ids = self._look_up(spans, None)
        else:
            # Where each position is among all of these spans' turns, one span after another.
            turns = np.arange(count)
            if dealt:
                turns[order_by(dealt.sources)] = turns.copy()
            places = None
            if self._shuffled and self._layout.ranks * self._seat.workers > 1:
                places = self._places([s for own in spans.values() for s in own], turns, dealt)
            sizes, chosen = self._seats_share(full, uneven, places)
            turns = turns[chosen]
            order = slice(None) if dealt is None else turns.argsort()
            ids = np.empty_like(turns)
            ids[order] = self._look_up(spans, turns[order])
        self._given, self._offset = self._given + counts, self._offset + count
        return sizes, ids

    def _places(self, spans: list[tuple[Lanes, range]], turns: Ints, dealt: Dealt | None) -> Ints:
        """Give each position its place, in 65,536ths."""
        within = [(lanes.lanes_of(_array(own)) + 0.5) / lanes.count for lanes, own in spans]
        places = np.concatenate(within)
        if dealt:
            # Each layer is turned by another angle, or their unevenness would add up.
            layers = dealt.sources * self._layers >> (len(self._orders) - 1).bit_length()
            moved = (self._offset + np.arange(len(turns))) * self._drift + layers * _GOLDEN
            places = (dealt.lows + dealt.widths * places[turns] + moved) % 1
        return (places * _PLACES).astype(np.uint16)

    def _seats_share(
        self, full: int, uneven: Sequence[int], places: Ints | None
    ) -> tuple[Ints, Ints]:
        """Find the seat's batch sizes, and its positions among those of the steps."""
        (rank, worker, workers), ranks = self._seat, self._layout.ranks
        sizes, chosen, start = [], [], 0
        for steps, size in [(full, ranks * self._layout.batch_size), *((1, n) for n in uneven)]:
            each, odd = divmod(size, ranks)
            low, own = rank * each + min(rank, odd), each + (rank < odd)
            columns = np.arange(low, low + own)
            if places is not None and ranks > 1:
                rows = places[start : start + steps * size].reshape(steps, size)
                columns = np.sort(rows.argsort(kind="stable")[:, low : low + own])
            chosen.append((start + size * np.arange(steps)[:, None] + columns).ravel())
            sizes.append(np.full(steps, own))
            start += steps * size
        all_sizes, positions = np.concatenate(sizes), np.concatenate(chosen)
        if workers == 1:
            return all_sizes, positions
        # The workers share out each turn of steps by place, as the ranks have shared each step.
        numbers = np.repeat(np.arange(len(all_sizes)), all_sizes)
        if places is not None:
            positions = positions[order_by(numbers // workers, places[positions])]
        return all_sizes[worker::workers], np.sort(positions[numbers % workers == worker])

    def _look_up(self, spans: dict[int, list[tuple[Lanes, range]]], turns: Ints | None) -> Ints:
        """Look up some ascending turns of the spans, or all, and note the blocks still needed."""
        found: list[Ints] = []
        edges = edges_of(np.array([len(own) for each in spans.values() for _, own in each]))
        cuts = (edges if turns is None else turns.searchsorted(edges)).tolist()
        for source, each in spans.items():
            held = self._kept.pop(source, _NONE)
            for lanes, own in each:
                number = len(found)
                low, high = cuts[number : number + 2]
                # A block is needed in every turn of the lanes, from its first sample to its last.
                coming = range(own.stop, min(own.stop + lanes.count, len(lanes)))
                if self._catalog.view_orders or not (high > low or len(held)):
                    coming = range(0)
                if turns is None:
                    ids = lanes.consecutive(range(own.start, own.stop + len(coming)))
                else:
                    mine = turns[low:high] + (own.start - edges[number])
                    asked = np.concatenate([mine, _array(coming)])
                    ids = lanes[asked] if len(asked) else asked
                found.append(ids[: high - low])
                if coming:
                    self._kept[source] = np.unique(self._catalog.first_ids(ids[high - low :]))
        return found[0] if len(found) == 1 else np.concatenate([_NONE, *found])


def _array(numbers: range) -> Ints:
    return np.arange(numbers.start, numbers.stop)
