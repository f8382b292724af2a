"""From a batch of columns to the trainer's steps. This is the second half of the batch path:

a batch of columns -> batch stages -> [dicts -> the user's stages] -> collate -> map_batch
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from shards.format.pixel_inputs import PixelInputs

from ..order.arrays import Ints
from ..read.prefetch import Load
from ..transform import packed_batch
from ..transform.batch import Allocator, Batch
from ..transform.collate import as_columns, collate
from ..transform.stages import Pipeline
from .padding import PaddingSample
from .padding_tensor import with_mark, with_padding_marked


class Steps(NamedTuple):
    """The outcome of one planned step, or of several that each give one sample."""

    batches: Sequence[Any]  # One for each step, or none for a step that delivers nothing.
    samples: int = 0
    is_pad: bool = False
    repeated: int = 0
    skipped: Sequence[str] = ()
    # If they are tracked: the rows of the batch's samples, and of all that were read.
    positions: tuple[Ints, Ints] | None = None
    usage: tuple[int, ...] = ()  # The bytes, cache hits and retries of fetching its recordings.


@dataclass(frozen=True, kw_only=True)
class StepMaker:
    """Makes steps of loads, with the same result in any thread or process."""

    pipeline: Pipeline
    batched: bool
    collate: Callable[[list[Any]], Any] | None  # The user's own.
    full_size: int  # To which a batch that has lost samples is filled up, or 0.
    padding: PaddingSample | None  # Without one, a step that has no sample delivers nothing.
    flatten: bool | None  # Whether packed batches are flat. None if they are not packed.
    pixels: PixelInputs | None  # For the images of packed chats.
    tracks: bool  # Whether a batch comes with the rows of its samples.

    def steps(self, load: Load, allocate: Allocator) -> Iterator[Steps]:
        """The steps that a load's batch gives, and then its empty ones.

        Stacked tensors come from `allocate`.
        """
        made = self._steps(load, allocate)
        if not (load.batch and load.batch.excerpts):
            return made
        meter = load.batch.excerpts[0].meter
        return (step._replace(usage=meter.give_up()) for step in made)

    def _steps(self, load: Load, allocate: Allocator) -> Iterator[Steps]:
        if self.pipeline.batch_functions:  # The user's function could keep a batch and change it.
            allocate = np.empty
        if batch := load.batch:
            stacks = self.batched and self.collate is None
            rest = self.pipeline.run_on_columns(batch, allocate if stacks else None)
            finished = not rest and not batch.failures
            if finished and stacks and len(batch) >= self.full_size:
                collated = collate(batch.columns_with_none(), allocate, self.pipeline.gives_sounds)
                positions = self._positions(batch, slice(None))
                yield Steps([self._delivered(collated, batch)], len(batch), positions=positions)
            elif finished and not self.batched:
                if self.padding and isinstance(batch.columns, dict):
                    batch.columns["__pad__"] = [False] * len(batch)
                yield Steps(batch.samples(), len(batch))
            else:
                rows = list(enumerate(batch.samples()))
                for own in [rows] if self.batched else zip(rows):
                    samples, skipped = self.pipeline.run_on_samples(rest, batch, own)
                    step = self._step_of([*samples.values()], load, allocate)
                    yield step._replace(
                        skipped=skipped, positions=self._positions(batch, [*samples])
                    )
        for _ in range(load.empty_steps):
            yield self._step_of([], load, allocate)

    def _positions(self, batch: Batch, rows: list[int] | slice) -> tuple[Ints, Ints] | None:
        return (batch.positions[rows], batch.positions) if self.tracks else None

    def _step_of(self, samples: list[Any], load: Load, allocate: Allocator) -> Steps:
        """One step from the samples that have passed the stages, filled up where it must be."""
        kept, batch = len(samples), load.batch
        if not kept or batch is None:
            if self.padding is None:
                return Steps([])
            sample, batch = self.padding.get(load.padding)
            samples = [sample]
        repeats = islice(cycle(samples), max(self.full_size - len(samples), 0))
        samples = samples + [copy.deepcopy(sample) for sample in repeats]
        if self.batched:
            own, sounds = self.collate, self.pipeline.gives_sounds
            collated = own(samples) if own else collate(as_columns(samples), allocate, sounds)
            result = self._delivered(collated, batch, is_pad=not kept)
        elif isinstance(result := samples[0], dict) and self.padding:
            result["__pad__"] = not kept
        if kept < len(samples):
            result = with_padding_marked(result, kept, len(samples))
        return Steps([result], kept, not kept, len(samples) - kept)

    def _delivered(self, collated: Any, batch: Batch, *, is_pad: bool = False) -> Any:
        if isinstance(collated, dict):
            collated["__pad__"] = is_pad
        if self.flatten is not None:
            collated = packed_batch.finished(collated, self.flatten, self.pixels, is_pad)
            if not (is_pad or packed_batch.has_labels(collated)):  # The mean of no losses is NaN.
                collated["labels"] = with_mark(collated["labels"], 0, len(collated["labels"]))
        return self.pipeline.run_on_collated(collated, batch)
