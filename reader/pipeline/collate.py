"""Samples to a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from shards.errors import OptionError

_NUMBERS = (bool, int, float, np.bool_, np.number)


def collate(samples: Sequence[Any]) -> Any:
    """Stack numbers and arrays into tensors, and put all else in lists, field by field."""
    return _by_field(samples, lambda name, values: {name: _stacked(name, values)})


def pad_collate(samples: Sequence[Any], value: float = 0) -> Any:
    """Collate, padding arrays at the end of each axis to the largest in the batch.

    Each array field gets a `<field>_mask` that is true where there is data. It has the field's
    shape, but for an image's channels: [B, H, W] for [B, C, H, W] or [B, H, W, C].
    """

    def column(name: Any, values: list[Any]) -> dict[Any, Any]:
        if not all(_is_array(each) and each.ndim for each in values):
            return {name: _stacked(name, values)}
        padded, mask = _padded(name, [_tensor(each) for each in values], value)
        return {name: padded, f"{name}_mask": mask}

    return _by_field(samples, column)


def _by_field(samples: Sequence[Any], column: Callable[[Any, list[Any]], dict[Any, Any]]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        names = list(first)
        if len(set().union(*samples)) > len(names):  # Fields that only some samples have.
            names = list(dict.fromkeys(name for sample in samples for name in sample))
        batch: dict[Any, Any] = {}
        for name in names:
            batch = column(name, [sample.get(name) for sample in samples]) | batch
        return {name: batch[name] for name in names} | batch
    if isinstance(first, tuple):
        columns = enumerate(zip(*samples, strict=True))
        return tuple(column(place, list(values))[place] for place, values in columns)
    return column("the sample", list(samples))["the sample"]


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    # torch takes no read-only arrays, negative strides or foreign byte orders.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _stacked(name: Any, values: list[Any]) -> Any:
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, values))):
        array = np.array(values)
        return values if array.dtype.hasobject else torch.from_numpy(array)
    if not all(map(_is_array, values)):
        return values
    if odd := next((each.shape for each in values if each.shape != values[0].shape), None):
        raise OptionError(
            f"Field {name!r} has the shapes {tuple(values[0].shape)} and {tuple(odd)} in one "
            "batch. Resize it, or use collate=shards.pad_collate."
        )
    tensors = [_tensor(each) for each in values]
    if all(each.dtype == torch.uint8 and each.is_cpu for each in tensors):
        # NumPy asks for huge pages, which saves a batch of photos most of its page faults.
        batch = np.empty((len(tensors), *tensors[0].shape), np.uint8)
        return torch.stack(tensors, out=torch.from_numpy(batch))
    return torch.stack(tensors)


def _padded(
    name: Any, tensors: list[torch.Tensor], value: float
) -> tuple[torch.Tensor, torch.Tensor]:
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise OptionError(f"Field {name!r} has arrays with different numbers of axes in one batch.")
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    axes = list(range(len(shape)))
    if len(shape) == 3 and (channels := [a for a in (0, 2) if shape[a] in (1, 3, 4)]):
        axes.remove(channels[0])
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    padded = torch.full((len(tensors), *shape), value, dtype=dtype)
    mask = torch.zeros((len(tensors), *(shape[axis] for axis in axes)), dtype=torch.bool)
    for row, tensor in enumerate(tensors):
        inside = tuple(slice(size) for size in tensor.shape)
        padded[row][inside] = tensor
        mask[row][tuple(inside[axis] for axis in axes)] = True
    return padded, mask
