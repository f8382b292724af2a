"""`Work` is what a stream does with its samples. A `Job` does it for one rank and epoch."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from shards.lazy import cached_property

from ..dataset.usage import UsageMeter
from ..order.position import Layout, Portion
from ..read.gatherer import Gatherer
from ..read.prefetch import BlockRead, Prefetcher
from ..transform.batch import Allocator
from ..transform.stages import Pipeline
from .padding import PaddingSample
from .steps import StepMaker, Steps

_LOAD_BYTES = 4 << 20  # An unbatched stream's samples go through the batch stages in such groups.
_LEAST_LOAD_SAMPLES, _MOST_LOAD_BYTES = 32, 4 << 20
_MOST_THREADS = 32


class Job(NamedTuple):
    """A reader's loads, and how they become steps. It can be run once."""

    reader: Prefetcher
    maker: StepMaker
    steps_in_a_load: int  # More than 1 only where each step is a single sample.

    def steps(self, allocate: Allocator) -> Generator[Steps, None, None]:
        """Do it all in the calling thread."""
        with closing(self.reader.loads(self.steps_in_a_load)) as loads:
            for load in loads:
                made = self.maker.steps(load, allocate)
                del load  # Or its stored bytes would be held while the next load is read.
                yield from made


@dataclass(frozen=True, eq=False, kw_only=True)
class Work:
    """Everything about a stream but its order."""

    gatherer: Gatherer
    pipeline: Pipeline
    seed: int
    batched: bool
    collate: Callable[[list[Any]], Any] | None  # The user's own.
    pad: bool
    tracks: bool = False  # Whether a batch comes with the rows of its samples.

    @property
    def needs_processes(self) -> bool:
        """Whether it decodes media or runs the user's functions, both of which hold the GIL."""
        users = self.collate or self.pipeline.batch_functions
        return bool(users or self.gatherer.pixels) or any(
            s.expands or not s.on_columns for s in self.pipeline.stages
        )

    def job(
        self,
        portions: Iterator[Portion],
        layout: Layout,
        *,
        workers: int = 0,
        meter: UsageMeter | None = None,
        inherited: Mapping[int, BlockRead] = {},
    ) -> Job:
        """The work for some portions, with the blocks that an earlier reader has left."""
        catalog = self.gatherer.catalog
        reader = Prefetcher(
            self.gatherer,
            portions,
            window=layout.window,
            threads=min(self.gatherer.threads * max(-(-workers // 2), 1), _MOST_THREADS),
            seed=self._sample_seed,
            meter=meter or UsageMeter(),
            reusable=len(catalog.sources) > 1,
            inherited=inherited,
        )
        alone = self.batched or any(stage.expands for stage in self.pipeline.stages)
        return Job(reader, self._maker(layout), 1 if alone else self._samples_in_a_load(layout))

    def _samples_in_a_load(self, layout: Layout) -> int:
        """Enough to share a load's own cost, and few enough to stay in the processor's cache."""
        usual, most = (
            self.gatherer.catalog.samples_in(min(size, layout.window // 8))
            for size in (_LOAD_BYTES, _MOST_LOAD_BYTES)
        )
        return min(max(usual, _LEAST_LOAD_SAMPLES), most)

    @property
    def _sample_seed(self) -> int | None:
        return self.seed if self.pipeline.draws else None

    @cached_property
    def _padding(self) -> PaddingSample:
        return PaddingSample(self.gatherer, self.pipeline, self._sample_seed)

    def _maker(self, layout: Layout) -> StepMaker:
        # Single samples on a single rank have no batch to fill and nobody to keep up with.
        pads = self.pad and (layout.ranks > 1 or self.batched)
        pack = self.gatherer.pack
        return StepMaker(
            pipeline=self.pipeline,
            batched=self.batched,
            collate=self.collate,
            full_size=layout.batch_size * layout.drop_last,
            padding=self._padding if pads else None,
            flatten=pack.flatten if pack else None,
            pixels=self.gatherer.pixels,
            tracks=self.tracks,
        )
