"""Resuming a state of planner 1 or 2, by finding the samples that its epoch had left.

Those planners' orders depended on the ranks and workers. Their plans are replayed to find which
samples remained, and the present planner delivers those before it goes on in its own order. Only
stream/state.py imports this folder.
"""

from collections.abc import Sequence
from dataclasses import replace as replace_fields
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from shards.errors import StateError

from ..dataset.store import Store
from ..order.bucket_planner import BucketPlanner, divide_by_shares, with_rest_of_round
from ..order.passes import ARRANGEMENTS, Backlog
from ..order.planner import Planner
from ..order.position import Entry, Position
from ..read.gatherer import Gatherer
from .records import EarlierPosition, Layout, Leg
from .replay import Leftovers, Replay

_PACKED_BYTES_PER_TOKEN = 4


def parse_position(members: dict[str, Any]) -> EarlierPosition:
    """Parse the position in a state's members. Raises msgspec's errors for a wrong one."""
    return msgspec.convert(members, EarlierPosition)


class Migration:
    """Converts an earlier position for the present planner.

    `planner` numbers the sources as the earlier run did, and may have more after those.
    """

    def __init__(
        self, earlier: EarlierPosition, planner: Planner, sample_bytes: np.ndarray
    ) -> None:
        self._earlier, self._planner = earlier, planner
        catalog, count = planner.catalog, len(earlier.starts)
        self._sizes = [source.samples for source in planner.sources] or [catalog.samples]
        packer = planner.packer if isinstance(planner, BucketPlanner) else None
        self._check(bucketed=packer is not None)
        self._leg = self._last_leg()
        self._leftovers = [Leftovers([], [], [], start) for start in earlier.starts]
        if count > 1 or any(leg.taken for leg in earlier.legs):
            catalog = replace_fields(catalog, sample_bytes=sample_bytes)
            replay = Replay(earlier, catalog, self._sizes, planner.seed, packer)
            self._leftovers = replay.leftovers(self._leg)

    def backlogs(self) -> list[Backlog]:
        """Return each source's backlog, which starts with the samples that were left over."""
        catalog, seed = self._planner.catalog, self._planner.seed
        return [
            Backlog(catalog, source, seed, tuple(filter(len, chain(*left[:3]))), left.resumes)
            for source, left in enumerate(self._leftovers)
        ]

    def position(self) -> Position:
        """Return the converted position, for a planner that has inherited `backlogs`."""
        earlier, origin, leftovers = self._earlier, self._planner.origin(), self._leftovers
        given = self._pad_counts(
            [left.resumes - _total_length(chain(*left[:3])) for left in leftovers], 0
        )
        due, dropped = (
            self._pad_counts([_total_length(left[n]) for left in leftovers], 0) for n in (0, 1)
        )
        shares = self._pad_counts(earlier.weights, 0.0)
        position = replace(origin, epoch=earlier.epoch, step=earlier.step, given=given)
        if any(left.resumes > count for left, count in zip(leftovers, given, strict=False)):
            # Store the last leg explicitly, so that the replay is the same if the mix changes.
            kept = replace(earlier, leg=self._leg, weights=shares[: len(self._leg.starts)])
            position = replace(position, earlier=msgspec.json.encode(kept).decode())
        stops = self._pad_counts(self._leg.stops, 0)
        if isinstance(self._planner, BucketPlanner):
            entries = (Entry(0, shares),) * (shares != self._planner.schedule[0].shares)
            position = replace(position, round=earlier.round, entries=entries)
            if not any(leg.taken for leg in earlier.legs) or earlier.leg is None:
                return position
            return with_rest_of_round(position, self._leg.layout.without_workers(), given, stops)
        if len(given) == 1:
            return replace(position, stop=stops[0])
        # With shares in proportion to these counts, each source gives exactly what it had left.
        added, start = [], position.offset
        for counts in filter(any, (due, dropped)):
            added.append(Entry(start, tuple(count / sum(counts) for count in counts)))
            start += sum(counts)
        return replace(position, stop=start, entries=(*added, Entry(start, shares)))

    def _pad_counts(self, values: Sequence[Any], zero: float) -> tuple[Any, ...]:
        """Append `zero` for each source that has joined since."""
        return (*values, *[zero] * (len(self._sizes) - len(values)))

    def _last_leg(self) -> Leg:
        """Return the leg that was under way, or the one that the round would have begun with."""
        earlier = self._earlier
        if earlier.leg is not None:
            return earlier.leg
        shares = self._pad_counts(earlier.weights, 0.0)[: len(earlier.starts)]
        size = sum(self._planner.catalog.size(source) for source in range(len(shares)))
        before, after = (divide_by_shares((earlier.round + n) * size, shares) for n in (0, 1))
        stops = tuple(np.add(earlier.starts, np.subtract(after, before)).tolist())
        layout = Layout(1, 1, 1, 0, 1, False)
        return Leg(layout, earlier.starts, stops, earlier.round * ARRANGEMENTS, 0)

    def _check(self, bucketed: bool) -> None:
        """Refuse a position that is inconsistent, or whose replay needs a source that has left."""
        earlier, blocks = self._earlier, self._planner.catalog.sources
        if not earlier.is_consistent(self._sizes, bucketed):
            raise msgspec.ValidationError("its counts disagree")
        removed = [n for n in range(len(earlier.starts)) if self._sizes[n] and not blocks[n]]
        drawn = [
            n for n in removed for leg in earlier.legs if leg.starts[n:][:1] != leg.stops[n:][:1]
        ]
        if (removed and earlier.planner == 1) or (drawn and bucketed):
            raise StateError(
                "A source cannot leave this mix before the pass that an earlier release began is "
                "finished, since it decided the batches so far. Keep it with a weight of 0."
            )


def _total_length(arrays: Any) -> int:
    return sum(map(len, arrays))


def sample_bytes(gatherer: Gatherer) -> np.ndarray:
    """Estimate the memory of a sample in each block as those planners did, to get their windows."""
    if (pack := gatherer.pack) is not None:
        count = len(gatherer.catalog.sample_bytes)
        return np.full(count, _PACKED_BYTES_PER_TOKEN * pack.length, np.float32)
    sizes = np.concatenate(list(map(_bytes_per_sample, gatherer.rows.view.stores)))
    return sizes[gatherer.rows.stored_blocks(np.arange(len(gatherer.catalog.sample_bytes)))]


def _bytes_per_sample(store: Store) -> np.ndarray:
    table = store.blocks
    sizes, counts = table["raw_size"], table["samples"].astype(np.int64)
    if store.layout is not None and store.reads_samples:
        widths = np.array([2 * (shard.row_bytes or 0) + 80 for shard in store.manifest.shards])
        sizes = widths.astype(np.int64)[table["shard"]] * counts
        if store.computed_fields:
            sizes += sum(layer.blocks["raw_size"] for layer in store.layers.values())
            sizes = np.maximum(sizes, 512 * counts)
    return (sizes / counts).astype(np.float32)
