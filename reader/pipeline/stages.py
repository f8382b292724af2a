"""Running samples through webdataset stages, each with random numbers of its own."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from shards.errors import CorruptError, OptionError, SampleError, StorageError
from shards.format.blocks import Sample

from .sample_reader import SEED

Stage = Callable[[Iterator[Any]], Iterable[Any]]

_BUFFERING = {"shuffle", "detshuffle", "batched", "unbatched", "unlisted", "cached", "lmdbcached"}
_ADVICE = (
    "A stage may give at most one sample for each that it takes, before it takes the next. "
    "Use the Stream's own shuffle and batch_size, or put the Stream first in a wds.DataPipeline."
)


class _Feed:
    """Hands samples to the first stage, and knows which one is in the pipeline."""

    def __init__(self, samples: list[Sample]) -> None:
        self.waiting = samples[::-1]
        self.key: str | None = None  # None once the sample has come out, or none is left.

    def samples(self) -> Iterator[Sample]:
        while self.waiting:
            sample = self.waiting.pop()
            self.key = sample["__key__"]
            if (seed := sample.pop(SEED, None)) is not None:
                random.seed(seed)
                np.random.seed(seed >> 32)
                torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed is slow.
            yield sample
        self.key = None


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...] = ()
    draws: bool = False  # Whether a stage may use the global random generators.
    skip: bool = False
    # Does the first stage's work on many samples at once, and tells whether it has done all of it.
    shortcut: Callable[[list[Sample]], bool] | None = None
    plain: bool = True  # Whether the shortcut is all that there is to do, for sound samples.

    def then(self, stage: Stage, *, draws: bool) -> "Pipeline":
        inner = getattr(stage, "f", stage)
        inner = inner if hasattr(inner, "__name__") else type(inner)
        name = inner.__name__.strip("_").lower()
        if name in _BUFFERING and inner.__module__.startswith("webdataset"):
            raise OptionError(f"The stage {name} buffers samples. {_ADVICE}")
        stage = getattr(stage, "run", stage)  # A PipelineStage of webdataset's.
        if not callable(stage):
            raise OptionError(f"A stage must be callable, got {stage!r}.")
        return replace(self, stages=(*self.stages, stage), draws=self.draws or draws, plain=False)

    def run(self, samples: list[Sample], skipped: list[str]) -> list[Any]:
        """What the stages make of some samples. Each that is skipped adds a line to `skipped`."""
        stages = self.stages[1:] if self.shortcut and self.shortcut(samples) else self.stages
        if not stages:
            return samples
        feed = _Feed(samples)
        results: list[Any] = []
        with _generators_kept() if self.draws else nullcontext():
            while waiting := len(feed.waiting):
                try:
                    _drain(stages, feed, results)
                except (OptionError, StorageError, CorruptError):
                    raise
                except Exception as error:
                    cause = error if isinstance(error, SampleError) else repr(error)
                    message = f"Sample {feed.key!r}: {cause}"
                    if not self.skip or feed.key is None:
                        raise SampleError(f"{message}. To go on, set on_error='skip'.") from error
                    skipped.append(message)
                    feed.key = None
                if len(feed.waiting) == waiting:
                    raise OptionError("A stage ended without taking a sample.")
        return results


def _drain(stages: tuple[Stage, ...], feed: _Feed, results: list[Any]) -> None:
    flow: Iterable[Any] = feed.samples()
    for stage in stages:
        flow = stage(iter(flow))
    for result in flow:
        if feed.key is None:
            raise OptionError(f"A stage buffers or multiplies samples. {_ADVICE}")
        feed.key = None
        results.append(result)


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Without workers, the generators that we seed are the trainer's own."""
    if torch.utils.data.get_worker_info() is not None:
        yield
        return
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
