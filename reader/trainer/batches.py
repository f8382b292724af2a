"""A Stream as the dataloader that a Trainer runs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from shards.errors import OptionError
from shards.format.tokens import IGNORED

from ..loader import Loader
from ..run.padding_tensor import PaddingTensor
from ..stream.stream import Stream


class Inputs(dict[str, Any]):
    """A batch for `model(**inputs)`. It carries its own counts, since the Trainer reads ahead."""

    samples: int  # Without repeats, and so 0 if it only pads.
    is_packed: bool


class TrainerBatches:
    """A Loader whose batches are a model's inputs, and which counts its own epochs."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self._started = loader, False
        # The Trainer measures this to report how many samples there are.
        self.dataset = range(loader._planner.catalog.samples)

    def __getattr__(self, name: str) -> Any:
        """Callbacks get the Loader's own methods, such as `set_weights`."""
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return self.loader._steps()

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, since a resumed Trainer counts its epochs from 0."""

    def __iter__(self) -> Iterator[Inputs]:
        loader = self.loader
        if self._started and loader._position().step:
            loader.set_epoch(loader.epoch + 1)
        self._started = True
        for batch in loader:
            if not isinstance(batch, Mapping):
                raise OptionError(
                    f"A Trainer needs dicts, but this Stream's batch is a {type(batch).__name__}. "
                    "Name the model's arguments with rename or map_batch."
                )
            inputs = Inputs(_without_our_entries(batch))
            inputs.samples = loader._samples_in_batch
            inputs.is_packed = loader._stream._work.gatherer.pack is not None
            labels = inputs.get("labels")
            if isinstance(labels, PaddingTensor) and labels.dtype == torch.int64 and labels.ndim:
                # The Trainer divides a loss by the number of labels that are not ignored.
                inputs["labels"] = labels.clone()
                inputs["labels"][labels.counted :] = IGNORED
            yield inputs


def collated_by(
    stream: Stream, collator: Callable[[list[Any]], Any], batch_size: int, drop_last: bool
) -> Stream:
    """Give a stream a Trainer's collator, and its batch size too if the stream has none."""
    other = stream._with(stream._work.pipeline)
    if not stream._work.batched:
        other._schedule = schedule = copy.copy(stream._schedule)
        drop_last = drop_last or schedule._layout.drop_last
        schedule._layout = replace(schedule._layout, batch_size=batch_size, drop_last=drop_last)
    collate = partial(_collate, collator)
    other._work = dataclasses.replace(other._work, batched=True, collate=collate)
    return other


def _collate(collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    return collator([_without_our_entries(s) if isinstance(s, dict) else s for s in samples])


def _without_our_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if not name.startswith("__")}
