"""What TRL's SFTTrainer and DPOTrainer need in order to train from a Stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from shards.errors import OptionError
from shards.format import codecs, tokens

from ..frameworks.accelerate import gather_rows
from ..loader import Loader
from ..read.packed_sources import has_images
from ..run.job import Work
from ..stream.stream import Stream

Example = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    """One of TRL's trainers."""

    takes_pairs: bool
    example_of: Callable[[Mapping[str, Any]], Example]  # What its collator takes for a sample.

    def collate(self, collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
        """Collate samples as they are stored, or as the user's stages have left them."""
        field = tokens.SIDES[0] * self.takes_pairs + tokens.FIELD
        return collator([self.example_of(each) if field in each else each for each in samples])

    def check(self, data: Stream | Loader, args: Any) -> None:
        """Refuse a Stream that this trainer would cut, or could not make its batches of."""
        work, view = _work_of(data), _work_of(data).gatherer.rows.view
        if getattr(args, "precompute_ref_log_probs", False):
            raise OptionError("precompute_ref_log_probs cannot go with a Stream. Turn it off.")
        is_stored = tokens.FIELD in view.field_names or tokens.has_pairs(view.field_names)
        if is_stored and tokens.has_pairs(view.field_names) != self.takes_pairs:
            raise OptionError(
                "DPOTrainer takes a dataset of preference pairs, and SFTTrainer none."
            )
        if work.gatherer.pack or work.collate or work.pipeline.batch_functions:
            return
        if isinstance(data, Loader):
            raise OptionError("TRL's collator cannot be put into a Loader. Give it the Stream.")
        if not is_stored and not work.pipeline.stages:
            raise OptionError(
                "TRL does not tokenise a Stream. Convert its source with --tokenizer."
            )
        if getattr(args, "packing", False) or has_images(view):
            raise OptionError(
                "TRL neither packs a Stream nor reads its images. Give it pack=shards.Pack(length)."
            )
        if is_stored and args.max_length is not None and len(view):
            longest = pc.max(view.columns([tokens.COLUMN])[tokens.COLUMN]).as_py()
            if longest > args.max_length:
                raise OptionError(
                    f"The Stream has a sample of {longest:,} tokens, but max_length is "
                    f"{args.max_length:,}. Set that to None, or leave such samples out with "
                    f"dataset.filter(pyarrow.compute.field('tokens') <= {args.max_length})."
                )

    def stand_in(self, data: Any) -> Any:
        """Replace each Stream by a tiny dataset, since TRL prepares whatever it is given."""
        if isinstance(data, dict) and any(map(is_ours, data.values())):
            return {name: self.stand_in(each) for name, each in data.items()}
        if not is_ours(data):
            return data
        from datasets import Dataset

        if self.takes_pairs:
            return Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
        example: Example = {"input_ids": [0, 0], "labels": [0, 0]}
        if any(tokens.MASK in name for name in _work_of(data).gatherer.rows.view.field_names):
            # For chats, TRL makes the end of a turn stop the saved model's generation.
            example["messages"] = [{"role": "user", "content": "a"}]
        return Dataset.from_list([example])


def is_ours(data: Any) -> bool:
    return isinstance(data, Stream | Loader)


def put_back(given: Any, prepared: Any) -> Any:
    """Put the Streams back in the places of their stand-ins, among TRL's prepared datasets."""
    if isinstance(given, dict):
        return {name: put_back(each, prepared[name]) for name, each in given.items()}
    return given if is_ours(given) else prepared


def kind_of(trainer: Any) -> Kind | None:
    """Which of TRL's trainers this is, if any."""
    names = [each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]
    return next((_KINDS[name] for name in names if name in _KINDS), None)


@contextmanager
def gathering_any_sizes(accelerator: Any, is_pad: bool) -> Iterator[None]:
    """Let TRL gather metrics from batches of any sizes, and leave out those that only pad."""
    from accelerate.utils import recursively_apply

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.as_subclass(torch.Tensor))
        return gather_rows(accelerator, rows[:0] if is_pad else rows)

    accelerator.gather = partial(recursively_apply, gather)
    try:
        yield
    finally:
        del accelerator.gather


def _work_of(data: Stream | Loader) -> Work:
    return (data._stream if isinstance(data, Loader) else data)._work


def _arrays(sample: Mapping[str, Any], side: str = "") -> tuple[np.ndarray, np.ndarray]:
    """A sample's tokens and its loss mask, whether or not the Stream has decoded them."""

    def array(name: str) -> np.ndarray:
        value = sample[side + name]
        return np.asarray(codecs.decode(name, value) if isinstance(value, bytes) else value)

    ids = array(tokens.FIELD).astype(np.int64)
    return ids, array(tokens.MASK) != 0 if side + tokens.MASK in sample else np.ones(len(ids), bool)


def _document(sample: Mapping[str, Any]) -> Example:
    ids, mask = _arrays(sample)
    return {"input_ids": ids.tolist(), "labels": np.where(mask, ids, tokens.IGNORED).tolist()}


def _pair(sample: Mapping[str, Any]) -> Example:
    """Split a pair as TRL does: the prompt is what both sides share before the loss starts."""
    (chosen, first), (rejected, second) = (_arrays(sample, side) for side in tokens.SIDES)
    size = min(first.argmax(), second.argmax(), tokens.common_length(chosen, rejected))
    parts = {
        "prompt_ids": chosen[:size],
        "chosen_ids": chosen[size:],
        "rejected_ids": rejected[size:],
    }
    return {name: ids.tolist() for name, ids in parts.items()}


_KINDS = {"SFTTrainer": Kind(False, _document), "DPOTrainer": Kind(True, _pair)}
