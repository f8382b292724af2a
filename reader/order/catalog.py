"""All that planning needs to know of the data.

A *row* here numbers a sample of the stream's sources, one source after another and each in stored
order. An *id* is a row in one pass over its source: pass * rows + row. A *block* is a run of rows
that one read brings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shards import native
from shards.lazy import cached_property

from .arrays import Ints
from .weighting import Weighting


class BlockGroups(NamedTuple):
    """Some ids grouped by block and pass. The groups are numbered as they first appear."""

    owners: Ints  # Each id's group.
    places: Ints  # Each id's place in its block.
    first_ids: Ints  # Of each group's block.
    counts: Ints  # How many ids each group has.
    first_turns: Ints  # The index of each group's first id.
    last_turns: Ints  # The index of its last.


@dataclass(frozen=True, eq=False)
class Catalog:
    """The blocks of some sources. A source that has left a mix has none."""

    starts: Ints  # The first row of each block, and then the number of rows.
    sample_bytes: np.ndarray  # About how much memory a row of each block takes, in whole bytes.
    sources: Sequence[range]  # The blocks of each source.
    weighting: Weighting | None = None  # With one, each pass takes only some of the rows.
    last: frozenset[int] = frozenset()  # Blocks of one row, each of which ends its source's passes.
    # The rows of each unshuffled source in its view's own order, where that is not the stored one.
    # A source is named here by its first block.
    view_orders: Mapping[int, Ints] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def samples(self) -> int:
        """How many samples one pass over every source gives."""
        return self.rows if self.weighting is None else self.weighting.samples

    def size(self, source: int) -> int:
        """How many samples one pass over a source gives."""
        return len(self.span(source)) if self.weighting is None else self.weighting.samples

    def span(self, source: int) -> range:
        """A source's rows."""
        blocks = self.sources[source]
        return range(self.starts[blocks.start], self.starts[blocks.stop])

    @cached_property
    def source_bytes(self) -> list[int]:
        """The memory that each whole source would take. Every machine gets the same numbers."""
        sizes = []
        for blocks in self.sources:
            pieces = (blocks[low : low + (1 << 16)] for low in range(0, len(blocks), 1 << 16))
            sizes.append(sum(map(self._bytes_of, pieces)))
        return sizes

    def _bytes_of(self, blocks: range) -> int:
        counts = np.diff(self.starts[blocks.start : blocks.stop + 1])
        return int(counts @ self.sample_bytes[blocks.start : blocks.stop].astype(np.int64))

    @cached_property
    def _usual_bytes(self) -> float:
        if not self.rows:
            return 1.0
        return max(sum(self.source_bytes) / self.rows, float(self.sample_bytes.max()) / 32, 1.0)

    def samples_in(self, size: int) -> int:
        """Estimate how many samples fit in `size` bytes, which is at least 1.

        If they all come from the block with the largest samples, they take at most 32 times as
        much.
        """
        return max(int(size / self._usual_bytes), 1)

    def blocks_of(self, ids: Ints) -> Ints:
        return self.starts.searchsorted(ids % self.rows, "right") - 1

    def first_ids(self, ids: Ints) -> Ints:
        """The first id of the block that holds each of these, in the same pass."""
        return ids - ids % self.rows + self.starts[self.blocks_of(ids)]

    def grouped(self, ids: Ints) -> BlockGroups:
        """Group some ids, at least one, by the block and the pass that hold them."""
        if native.core:
            ids, (owners, places) = np.ascontiguousarray(ids), np.empty((2, len(ids)), np.int64)
            groups = np.empty((len(ids), 5), np.int64)
            if count := native.core.group_by_block(ids, self.starts, owners, places, groups):
                return BlockGroups(owners, places, *groups[:count, :4].T.copy())
        first_ids = self.first_ids(ids)
        _, turns, inverse = np.unique(first_ids, return_index=True, return_inverse=True)
        owners, first_turns = turns.argsort().argsort()[inverse], np.sort(turns)
        last_turns = np.zeros_like(turns)
        np.maximum.at(last_turns, owners, np.arange(len(ids)))
        counts = np.bincount(owners)
        return BlockGroups(
            owners, ids - first_ids, first_ids[first_turns], counts, first_turns, last_turns
        )
