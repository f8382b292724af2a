"""Where decoded images and clips are written: straight into their batch's tensor, if possible."""

from collections import defaultdict
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from ..batch import Allocator
from ..views import StackedViews, Views


class Placing(Protocol):
    """Gives the array for a result, or for one of its views, such as uint8 [3, height, width]."""

    def __call__(self, shape: tuple[int, ...], dtype: Any = ..., view: int = ...) -> np.ndarray: ...


def new_image(shape: tuple[int, ...], dtype: Any = np.uint8, view: int = 0) -> np.ndarray:
    """Memory of its own for one image or clip."""
    return np.empty(shape, dtype)


class ImageStack:
    """The images or clips in one field of a batch. Without an allocator, they lie apart."""

    def __init__(self, count: int, allocate: Allocator | None) -> None:
        self._count, self._allocate = count, allocate
        self._arrays: dict[int, np.ndarray] = {}  # For each view, made when its size is known.
        self._placed = defaultdict[int, set[int]](set)  # For each view, the rows in its array.

    def placing(self, row: int) -> Placing:
        """What a decoder needs to find the place of this row's image."""
        return partial(self._place, row)

    def column(self, values: list[Any]) -> list[Any] | torch.Tensor | StackedViews:
        """The whole tensors if every value lies in them, and else values that share nothing."""
        rows = [row for row in set().union(*self._placed.values()) if _is_decoded(values[row])]
        if len(rows) == self._count:
            has_views = type(values[0]) is Views
            firsts = values[0] if has_views else values[:1]
            if all(len(self._placed[view]) == self._count for view in range(len(firsts))):
                # NumPy has no bfloat16, so an array may only hold the bits of its tensors.
                tensors = [
                    torch.from_numpy(self._arrays[view]).view(first.dtype)
                    for view, first in enumerate(firsts)
                ]
                return StackedViews(tensors) if has_views else tensors[0]
        for row in rows:
            if type(values[row]) is not Views:
                values[row] = values[row].clone()
                continue
            for view in (view for view, placed in self._placed.items() if row in placed):
                values[row][view] = values[row][view].clone()
        return values

    def _place(
        self, row: int, shape: tuple[int, ...], dtype: Any = np.uint8, view: int = 0
    ) -> np.ndarray:
        if view not in self._arrays and self._allocate is not None:
            self._arrays[view] = self._allocate((self._count, *shape), dtype)
        array = self._arrays.get(view)
        if array is None or array.shape[1:] != shape or array.dtype != dtype:
            return new_image(shape, dtype)
        self._placed[view].add(row)
        return array[row]


def _is_decoded(value: Any) -> bool:
    """A row that was given a place may have failed afterwards."""
    return isinstance(value, torch.Tensor | Views)
