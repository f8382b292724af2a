"""Which samples the first steps of planners 1 and 2 held, with buckets."""

from collections.abc import Iterator

import numpy as np

from ..order.arrays import Ints, edges_of, order_by, run_edges, slices
from ..order.bucket_batches import BucketPlan


class WorkersBucketPlan(BucketPlan):
    """A bucketed plan in which each worker took a run of its rank's batches, and all took turns."""

    workers = 1

    def delivered(self, steps: int) -> Iterator[tuple[int, Ints]]:
        """Yield the sources and ids of what all ranks delivered in the first steps, in pieces."""
        owners = np.zeros(len(self._catalog.sample_bytes), np.int32)  # The source of each block.
        for source, blocks in enumerate(self._catalog.sources):
            owners[blocks.start : blocks.stop] = source
        for rank in range(self._layout.ranks):
            batches, pieces = self._fit_to_length(rank), []
            counts = [len(range(w, len(batches.sizes), self.workers)) for w in range(self.workers)]
            for worker, run in enumerate(slices(edges_of(np.array(counts)))):
                taken = slice(len(range(worker, steps, self.workers)))
                pieces.append(self._order_by_cost(batches.pick(run), worker).pick(taken).in_order())
            ids = np.concatenate(pieces)
            sources = owners[self._catalog.blocks_of(ids)]
            order = order_by(sources)
            for run in slices(run_edges(sources[order])):
                yield int(sources[order[run.start]]), ids[order[run]]
