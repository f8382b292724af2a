"""Columns of values to the tensors and lists that the trainer gets."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from shards.errors import OptionError
from shards.format.columns import columns_of

from .batch import Allocator
from .sound_batches import along_time, with_sounds_padded
from .table_values import Keys, Ragged, RaggedRow
from .views import StackedViews, Views

_NUMBERS = (bool, int, float, np.bool_, np.number)
_NEVER_STACKED = frozenset({str, bytes, list, dict, range})
_NUMPY_TYPES = {torch.uint8: "u1", torch.float16: "f2", torch.float32: "f4", torch.int64: "i8"}


def collate(columns: Any, allocate: Allocator, sounds: bool = False) -> Any:
    """Stack numbers and arrays into tensors, and leave all else in lists, column by column.

    In a stream of `sounds`, float arrays that differ only in their last axis are padded.
    """
    if sounds:
        columns = with_sounds_padded(columns, allocate)

    def column(name: Any, values: Any) -> dict[Any, Any]:
        if isinstance(values, list) and type(values[0]) is RaggedRow and values[0].ndim:
            values = Ragged.of(values)
        if not isinstance(values, Ragged):
            return {name: _stacked(name, values, allocate)}
        joined, lengths = torch.from_numpy(values.values), torch.from_numpy(values.lengths)
        if isinstance(columns, dict):
            return {name: joined, f"{name}_lengths": lengths}
        return {name: (joined, lengths)}

    return _by_column(columns, column)


def as_columns(samples: Sequence[Any]) -> Any:
    """Dicts as a dict of lists, tuples as a tuple of lists, and anything else as one list."""
    if isinstance(samples[0], Mapping):
        return columns_of(samples, None)
    if isinstance(samples[0], tuple):
        return tuple(map(list, zip(*samples, strict=True)))
    return list(samples)


def pad_collate(samples: Sequence[Any], value: float = 0) -> Any:
    """Collate samples, and pad their arrays at the end of each axis to the largest in the batch.

    Args:
        samples: The samples of one batch.
        value: What to pad with. Set it with `functools.partial`.

    Returns:
        The batch, with a `<field>_mask` for each array field that is true where there is data. It
        has the field's shape, but for an image's channels: [B, H, W] for [B, C, H, W].

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=4, collate=shards.pad_collate)
        >>> batch = next(iter(stream.decode("torchrgb8")))
    """

    def column(name: Any, values: list[Any]) -> dict[Any, Any]:
        if not all(_is_array(each) and each.ndim for each in values):
            return {name: _stacked(name, values)}
        padded, mask = _padded(name, [_tensor(each) for each in values], value)
        return {name: padded, f"{name}_mask": mask}

    columns = as_columns(samples)
    for name, values in columns.items() if isinstance(columns, dict) else ():
        lengths = columns.get(f"{name}_lengths")
        if lengths and {getattr(each, "ndim", 0) for each in values} in ({2}, {3}):
            columns[f"{name}_lengths"] = along_time(lengths, values)
    return _by_column(columns, column)


def _by_column(columns: Any, collated: Callable[[Any, Any], dict[Any, Any]]) -> Any:
    """`collated` gives what a column becomes under its own name, and may add other names."""
    if isinstance(columns, dict):
        batch: dict[Any, Any] = {}
        added: dict[Any, Any] = {}
        for name, values in columns.items():
            made = collated(name, values)
            batch[name] = made.pop(name)
            added = made | added if made else added
        return batch | added | batch if added else batch  # A sample's own field wins over a mask.
    if isinstance(columns, tuple):
        return tuple(collated(place, values)[place] for place, values in enumerate(columns))
    return collated("the sample", columns)["the sample"]


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    # torch takes no read-only arrays, negative strides or foreign byte orders.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _stacked(name: Any, values: Any, allocate: Allocator = np.empty) -> Any:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(values)
    if type(values) is list and type(values[0]) in _NEVER_STACKED:
        return values
    if isinstance(values, torch.Tensor | Keys):  # A batch stage has written it in place.
        return values
    if isinstance(values, StackedViews):
        return values.tensors
    if type(values[0]) is Views and all(type(each) is Views for each in values):
        return [_stacked(name, list(view), allocate) for view in zip(*values, strict=True)]
    if isinstance(values[0], _NUMBERS) and all(
        issubclass(k, _NUMBERS) for k in {*map(type, values)}
    ):
        array = _exactly(values)
        return values if array is None else torch.from_numpy(array)
    if not all(map(_is_array, values)):
        return values
    if odd := next((each.shape for each in values if each.shape != values[0].shape), None):
        raise OptionError(
            f"Field {name!r} has the shapes {tuple(values[0].shape)} and {tuple(odd)} in one "
            "batch. Resize it, or use collate=shards.pad_collate."
        )
    kinds = {each.dtype if type(each) is np.ndarray else None for each in values}
    if len(kinds) == 1 and (kind := kinds.pop()) is not None and kind.isnative and values[0].ndim:
        memory = allocate((len(values), *values[0].shape), kind)  # Without a tensor for each.
        np.concatenate(values, out=memory.reshape(len(values) * len(values[0]), *memory.shape[2:]))
        return torch.from_numpy(memory)
    tensors = [_tensor(each) for each in values]
    dtype = _NUMPY_TYPES.get(tensors[0].dtype)
    if dtype and all(_is_plain(each) and each.dtype == tensors[0].dtype for each in tensors):
        memory = allocate((len(tensors), *tensors[0].shape), dtype)
        return torch.stack(tensors, out=torch.from_numpy(memory))
    return torch.stack(tensors)


def _exactly(numbers: list[Any]) -> np.ndarray | None:
    """Numbers as an array, or None if no type holds them all. NumPy would round large ones."""
    array = np.array(numbers)
    if array.dtype.kind in "fc":
        whole = [int(number) for number in numbers if isinstance(number, int | np.integer)]
        if len(whole) == len(numbers):
            fits = np.uint64 if max(whole) >= 2**63 else np.int64
            return None if fits is np.uint64 and min(whole) < 0 else np.array(whole, fits)
        if any(float(number) != number for number in whole):
            return None
    return None if array.dtype.hasobject else array


def _holding(dtype: torch.dtype, value: float) -> torch.dtype:
    """This type, or a wider one if padding with `value` would wrap around or be cut."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.float64 if torch.finfo(dtype).max < abs(value) < math.inf else dtype
    if not float(value).is_integer():
        return torch.float64
    least, most = (
        (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    if least <= value <= most:
        return dtype
    if dtype in (torch.int64, torch.uint64) or not -(2**63) <= value < 2**63:
        raise OptionError(f"No type holds both {dtype} and the padding {value}. Choose another.")
    return torch.int64


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return dense and tensor.is_cpu and not tensor.requires_grad


def _padded(
    name: Any, tensors: list[torch.Tensor], value: float
) -> tuple[torch.Tensor, torch.Tensor]:
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise OptionError(f"Field {name!r} has arrays with different numbers of axes in one batch.")
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    axes = list(range(len(shape)))
    if len(shape) == 3:  # An axis of channels is short, and is never padded.
        even = [axis for axis in (0, 2) if all(t.shape[axis] == shape[axis] for t in tensors)]
        if channels := [axis for axis in even if shape[axis] in (1, 3, 4)]:
            axes.remove(channels[0])
    dtype = _holding(reduce(torch.promote_types, (tensor.dtype for tensor in tensors)), value)
    padded = torch.full((len(tensors), *shape), value, dtype=dtype)
    mask = torch.zeros((len(tensors), *(shape[axis] for axis in axes)), dtype=torch.bool)
    for row, tensor in enumerate(tensors):
        inside = tuple(slice(size) for size in tensor.shape)
        padded[row][inside] = tensor
        mask[row][tuple(inside[axis] for axis in axes)] = True
    return padded, mask
