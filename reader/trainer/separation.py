"""A trial of whether a model keeps the documents of a packed row apart."""

from collections.abc import Mapping
from typing import Any

import torch

from shards.errors import OptionError

from ..transform.packed_batch import lengths_for_attention

_TOKENS = 8  # In each of the trial's documents.
_OWN_SEPARATION = {"attention_mask", "seq_idx"}
# How far rounding may move a token's logits, as a part of their size. GPUs may use TF32.
_TOLERANCE_ON_CPU, _TOLERANCE_ON_GPU, _TOLERANCE_OF_16_BITS = 1e-4, 1e-2, 0.1


def check(model: torch.nn.Module, batch: Mapping[str, Any], is_mixed_precision: bool) -> None:
    """Refuse a model in which a document's logits depend on the one before it.

    The trial has the entries and some of the tokens of a real batch. It lets each of two documents
    go first, so that both rows have one shape, and nothing but rounding should tell them apart.
    """
    if not batch.keys() >= {"input_ids", "position_ids"} or batch.keys() & _OWN_SEPARATION:
        return  # The user's map_batch has changed how documents are separated.
    weight = next(model.parameters())
    vocabulary = batch["input_ids"].as_subclass(torch.Tensor).unique().to(weight.device)
    size = max(min(_TOKENS, batch["input_ids"].shape[-1] // 2), 1)
    ids = vocabulary[torch.linspace(0, len(vocabulary) - 1, 2 * size).long()][None]
    first, second = (_logits(model, row, batch) for row in (ids, ids.roll(size, 1)))
    if first is None or second is None or first.shape[:2] != ids.shape:
        return
    moved = (first - second.roll(size, 1)).norm(dim=-1) / first.norm(dim=-1)
    tolerance = _TOLERANCE_ON_CPU if weight.is_cpu else _TOLERANCE_ON_GPU
    if is_mixed_precision or weight.element_size() < 4:
        tolerance = _TOLERANCE_OF_16_BITS
    if moved.max() > tolerance:
        raise OptionError(
            f"{type(getattr(model, 'module', model)).__name__} does not keep packed documents "
            f"apart: a document's logits move by {moved.max():.1%} when another comes before it. "
            "Give the Stream no pack. Or, to let documents see one another, take position_ids out "
            "of its batches with map_batch."
        )


def _logits(model: torch.nn.Module, ids: torch.Tensor, like: Mapping[str, Any]) -> Any:
    positions = torch.arange(ids.shape[1] // 2, device=ids.device).repeat(2)[None]
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
    inputs |= lengths_for_attention(positions)
    was_training = model.training
    try:
        with torch.no_grad():
            output = model.eval()(**{name: inputs[name] for name in inputs if name in like})
    finally:
        model.train(was_training)
    logits = output.get("logits") if isinstance(output, Mapping) else None
    return None if logits is None else logits.float()
