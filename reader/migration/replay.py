"""Replaying the legs of an earlier state, to find the samples that it has left over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..order.arrays import Ints, is_among
from ..order.bucket_packing import Packer
from ..order.catalog import Catalog
from ..order.passes import ARRANGEMENTS
from .bucketed import WorkersBucketPlan
from .dealing import CyclicDealer
from .fixed import FixedPlan
from .passes import Backlog, Draw, size_of, slice_draw
from .records import EarlierPosition, Leg
from .tree_dealing import TreeDealer


class Leftovers(NamedTuple):
    """The ids that are left of the passes that one source has begun, in an array for each pass."""

    due: list[Ints]  # Those that the round would still have given.
    dropped: list[Ints]  # Those that its drop_last would have left out.
    later: list[Ints]  # Those that belong to later rounds.
    resumes: int  # How many samples the source will have given after them all.


@dataclass(frozen=True, eq=False)
class Replay:
    """Replays an earlier position.

    `catalog` has the sizes of samples that those planners assumed.
    """

    earlier: EarlierPosition
    catalog: Catalog
    sizes: Sequence[int]  # Of the sources, also of those that have left the mix.
    seed: int | None
    packer: Packer | None

    def leftovers(self, leg: Leg) -> list[Leftovers]:
        """Return what is left of each source, with `leg` as the last leg.

        1. Replay the past legs, and mark what they delivered.
        2. Draw the last leg's samples, and remove those of the steps that were taken.
        3. Set apart those that its drop_last would have left out.
        4. Add the rest of every pass that has begun.
        """
        backlogs = self._backlogs((*self.earlier.past, leg)[0].starts)
        for past in self.earlier.past:
            for source, ids in self._plan(past, self._draws(backlogs, past)).delivered(past.taken):
                backlogs[source].deliver(ids)
        draws = self._draws(backlogs, leg)
        delivered = self._delivered(leg, draws, leg.taken)
        planned = self._delivered(leg, draws, leg.length) if leg.layout.drop_last else None
        leftovers = []
        for source, (backlog, draw) in enumerate(zip(backlogs, draws, strict=True)):
            due = [ids[~is_among(ids, delivered[source])] for ids in _ids_by_stretch(draw)]
            dropped = []
            if planned is not None and leg.length:
                dropped = [ids[~is_among(ids, planned[source])] for ids in due]
                due = [ids[is_among(ids, planned[source])] for ids in due]
            resumes = backlog.end_of_passes(backlog.delivered + size_of(draw))
            count = resumes - backlog.delivered
            later = _ids_by_stretch(slice_draw(backlog.draw(count), size_of(draw), count))
            leftovers.append(Leftovers(due, dropped, later, resumes))
        return leftovers

    def _backlogs(self, starts: Sequence[int]) -> list[Backlog]:
        backlogs, blocks = [], 0
        for source, start in enumerate(self._pad_counts(starts)):
            if self.catalog.sources[source]:
                backlogs.append(Backlog(self.catalog, source, self.seed, start, blocks))
            else:
                backlogs.append(
                    Backlog.for_removed_source(self.sizes[source], source, self.seed, start)
                )
            blocks += len(self.catalog.sources[source]) * (self.earlier.planner == 1)
        return backlogs

    def _pad_counts(self, counts: Sequence[int]) -> list[int]:
        return [*counts, *[0] * (len(self.earlier.starts) - len(counts))]

    def _draws(self, backlogs: list[Backlog], leg: Leg) -> list[Draw]:
        draws = []
        starts, stops = self._pad_counts(leg.starts), self._pad_counts(leg.stops)
        spans = zip(backlogs, starts, stops, strict=True)
        for backlog, start, stop in spans:
            backlog.deliver_until(start)
            draws.append(
                backlog.draw(stop - start, leg.arrangement if len(leg.starts) == 1 else None)
            )
        return draws

    def _delivered(self, leg: Leg, draws: list[Draw], steps: int) -> list[Ints]:
        """Return each source's ids in a leg's first steps, in ascending order."""
        pieces = [[np.zeros(0, np.int64)] for _ in draws]
        for source, ids in self._plan(leg, draws).delivered(steps) if steps else ():
            pieces[source].append(ids)
        return [np.sort(np.concatenate(of_source)) for of_source in pieces]

    def _plan(self, leg: Leg, draws: list[Draw]) -> FixedPlan | WorkersBucketPlan:
        draws, seed, turn = draws[: len(leg.starts)], self.seed, leg.arrangement // ARRANGEMENTS
        if cyclic := len(leg.starts) == 1 or self.earlier.planner == 1:
            turn = max(sum(leg.stops) - 1, 0) // (sum(self.sizes[: len(leg.starts)]) or 1)
        if self.packer is None:
            deal = CyclicDealer if cyclic else partial(TreeDealer, seed=seed, turn=turn)
            return FixedPlan(self.catalog, draws, leg.layout, seed, turn, deal)
        settings = leg.layout.without_workers(), seed, leg.arrangement, turn, leg.length
        ids = list(map(_ids_by_stretch, draws))
        plan = WorkersBucketPlan(self.catalog, ids, self.packer, *settings)
        plan.workers = leg.layout.workers
        return plan


def _ids_by_stretch(draw: Draw) -> list[Ints]:
    return [np.concatenate(list(stretch.chunks())) for stretch in draw]
