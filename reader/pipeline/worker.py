"""What one worker does in an epoch: fetch, run the stages, pad and collate."""

import copy
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import numpy as np

from shards.errors import SampleError
from shards.format.blocks import Sample

from ..plan.planner import Planner
from ..plan.records import Layout, Plan, Position, Share
from .prefetch import Prefetcher
from .sample_reader import SampleReader
from .shuffle_buffer import Samples, as_list
from .stages import Pipeline
from .stats import Usage, UsageMeter

_PIECE_BYTES = 1 << 19


class Step(NamedTuple):
    """A worker's answer for one planned step. It gives one for each, to keep its turn."""

    batch: Any
    present: bool = True  # False if there is nothing to deliver.
    is_pad: bool = False
    repeated: int = 0
    skipped: Sequence[str] = ()
    samples: int = 0
    usage: Usage = Usage()


class WorkerId(NamedTuple):
    """Who is reading."""

    layout: Layout
    rank: int
    worker: int


@dataclass(frozen=True, kw_only=True)
class Worker:
    """Everything that a stream's workers need."""

    reader: SampleReader
    planner: Planner
    pipeline: Pipeline
    seed: int
    collate: Callable[[list[Any]], Any] | None  # None gives single samples.
    pad: bool
    threads: int

    def pads(self, ranks: int) -> bool:
        """Single samples on a single rank have no batch to fill and nobody to keep up with."""
        return self.pad and (ranks > 1 or self.collate is not None)

    def pieces(self, position: Position, worker_id: WorkerId) -> Generator[Step, None, None]:
        """Single samples, many to a step, for a stream that at most decodes plain values."""
        size = max(int(_PIECE_BYTES / self.reader.catalog.sample_bytes.max(initial=1)), 1)
        for plan, steps in self._segments(position, worker_id):
            with self._reading(
                plan.share(worker_id.rank, steps), worker_id.layout, UsageMeter()
            ) as samples:
                while piece := list(islice(samples, size)):
                    skipped: list[str] = []
                    yield Step(self.pipeline.run(piece, skipped), skipped=skipped)

    def steps(self, position: Position, worker_id: WorkerId) -> Generator[Step, None, None]:
        """The worker's steps in the rest of the epoch."""
        meter, since = UsageMeter(), time.perf_counter()
        for plan, steps in self._segments(position, worker_id):
            share = plan.share(worker_id.rank, steps)
            spare = PaddingSample(self, plan, worker_id, steps.start % worker_id.layout.workers)
            with self._reading(share, worker_id.layout, meter) as samples:
                for step, size in zip(steps, share.sizes, strict=True):
                    batch = list(islice(samples, size))
                    if batch and step < worker_id.layout.workers:
                        spare.first = dict(batch[0])
                    yield self._step(batch, spare, worker_id.layout)._replace(
                        usage=meter.take(since)
                    )
                    since = time.perf_counter()

    def load(self, block: int, ids: np.ndarray, meter: UsageMeter | None = None) -> Samples:
        return self.reader.load(block, ids, self.seed if self.pipeline.draws else None, meter)

    def _segments(self, position: Position, worker_id: WorkerId) -> Iterator[tuple[Plan, range]]:
        # A DataLoader always asks worker 0 first, so the workers' roles turn with the position.
        turn, workers = worker_id.worker, worker_id.layout.workers
        for plan, steps in self.planner.segments(position, worker_id.layout):
            if own := steps[turn::workers]:
                yield plan, own
            turn = (turn - len(steps)) % workers

    @contextmanager
    def _reading(
        self, share: Share, layout: Layout, meter: UsageMeter
    ) -> Iterator[Iterator[Sample]]:
        threads = ThreadPoolExecutor(self.threads, "shards-fetch")
        ahead = layout.window // len(share.lanes)
        fetch = partial(threads.submit, partial(self.load, meter=meter))
        lanes = [
            iter(Prefetcher(each, self.reader.catalog, fetch, meter, ahead)) for each in share.lanes
        ]
        try:
            yield lanes[0] if share.picks is None else (next(lanes[n]) for n in share.picks)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _step(self, samples: list[Any], spare: "PaddingSample", layout: Layout) -> Step:
        skipped: list[str] = []
        samples = self.pipeline.run(samples, skipped)
        kept, pads = len(samples), self.pads(layout.ranks)
        if not kept:
            if not pads:
                return Step(None, present=False, skipped=skipped)
            samples = [spare.get()]
        if layout.drop_last:
            repeats = islice(cycle(samples), layout.batch_size - len(samples))
            samples = samples + [copy.deepcopy(sample) for sample in repeats]
        batch = samples[0] if self.collate is None else self.collate(samples)
        if isinstance(batch, dict) and (pads or self.collate is not None):
            batch["__pad__"] = not kept
        return Step(batch, True, not kept, len(samples) - kept, skipped, kept)


class PaddingSample:
    """The sample that fills an empty batch: the worker's first, or the next that passes.

    It does not depend on what was read before, so that a resumed run repeats the same one.
    """

    def __init__(self, work: Worker, plan: Plan, worker_id: WorkerId, worker: int) -> None:
        self._worker, self._plan, self._worker_id, self._turn = work, plan, worker_id, worker
        self.first: Sample | None = None  # Saves a fetch, if the worker has seen it.
        self._found: list[Any] = []

    def get(self) -> Any:
        candidates = self._candidates()
        while not self._found:
            sample = next(candidates, None)
            if sample is None:
                raise SampleError(
                    "No sample of the dataset passes the stages, so an empty batch cannot be "
                    "filled. Check them with on_error='raise', or set pad=False."
                )
            self._found = self._worker.pipeline.run([sample], [])
        return copy.deepcopy(self._found[0])

    def _candidates(self) -> Iterator[Sample]:
        if self.first is not None:
            yield dict(self.first)
        catalog = self._worker.reader.catalog
        first = self._first_id()
        offset = first - first % catalog.positions
        block = int(catalog.blocks_of(np.array(first)))
        yield from as_list(self._worker.load(block, np.array([first])))
        for each in chain(range(block, len(catalog.starts) - 1), range(block)):
            ids = np.arange(*catalog.starts[each : each + 2]) + offset
            yield from as_list(self._worker.load(each, ids))

    def _first_id(self) -> int:
        ranks = chain([self._worker_id.rank], range(self._worker_id.layout.ranks))
        rank = next(rank for rank in ranks if self._plan.filled(rank))
        step = self._turn if self._turn < self._plan.filled(rank) else 0
        share = self._plan.share(rank, range(step, step + 1, self._worker_id.layout.workers))
        lane = share.lanes[0 if share.picks is None else next(share.picks)]
        return int(next(lane).emit[0])
