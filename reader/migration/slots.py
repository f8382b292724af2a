"""The places that the samples of a leg fill, when its batches have a fixed size.

Number the batches of all ranks in the order of time, step * ranks + rank, and their samples
likewise: those are the slots. A lane here is one worker of one rank, rank * workers + worker.
"""

import numpy as np

from ..order.arrays import Ints, edges_of
from .records import Layout


def step_count(samples: int, layout: Layout) -> int:
    """How many steps that many samples take."""
    full, rest = divmod(samples, layout.ranks * layout.batch_size)
    return full + bool(rest and not layout.drop_last)


class Slots:
    """The slots of one leg.

    All batches are full until the last two steps, which share out the rest.
    """

    def __init__(self, samples: int, layout: Layout) -> None:
        ranks, size = layout.ranks, layout.batch_size
        self.layout = layout
        self.steps = step_count(samples, layout)
        self.total = min(samples, self.steps * ranks * size)  # What drop_last leaves.
        self.full_steps = max(self.steps - 2, 0)
        rest = self.total // ranks + (np.arange(ranks) < self.total % ranks)
        rest -= self.full_steps * size
        first = rest if self.steps < 2 else np.where(rest > size, size, (rest + 1) // 2)
        self.last_sizes = np.stack([first, rest - first])[: self.steps]  # By step and rank.
        self._last_edges = edges_of(self.last_sizes.ravel())

    def before(self, batches: Ints) -> Ints:
        """How many slots come before each batch."""
        full = np.minimum(batches, self.full_steps * self.layout.ranks)
        return full * self.layout.batch_size + self._last_edges[batches - full]

    def in_lanes_before(self, batches: Ints, lanes: Ints) -> Ints:
        """How many of a lane's own slots come before a batch. The arguments are broadcast."""
        ranks, workers = self.layout.ranks, self.layout.workers
        rank, worker = np.divmod(lanes, workers)
        steps = -((rank - batches) // ranks)  # Those that the lane's rank has taken by then.
        counts = -((worker - np.minimum(steps, self.full_steps)) // workers)
        counts *= self.layout.batch_size
        for step, sizes in enumerate(self.last_sizes, self.full_steps):
            counts += sizes[rank] * ((steps > step) & (worker == step % workers))
        return counts

    def lane_of(self, batch: int) -> int:
        """The lane that delivers a batch."""
        step, rank = divmod(batch, self.layout.ranks)
        return rank * self.layout.workers + step % self.layout.workers
