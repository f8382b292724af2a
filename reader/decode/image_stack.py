"""Where decoded images are written: straight into their batch's tensor, wherever that can be."""

from functools import partial
from typing import Any

import numpy as np
import torch

from ..pipeline.batch import Allocator
from .pixels import Placing, Size


def new_image(size: Size) -> np.ndarray:
    """Memory of its own for one image."""
    return np.empty((3, *size), np.uint8)


class ImageStack:
    """The images of one field of a batch. Without an allocator, each has memory of its own."""

    def __init__(self, count: int, allocate: Allocator | None) -> None:
        self._count, self._allocate = count, allocate
        self._array: np.ndarray | None = None  # Made when the first image's size is known.
        self._placed: list[int] = []

    def placing(self, row: int) -> Placing:
        """What `pixels.crop` needs to find the place of this row's image."""
        return partial(self._place, row)

    def column(self, values: list[Any]) -> list[Any] | torch.Tensor:
        """The whole tensor if every value is an image in it, and else values that share nothing."""
        inside = [row for row in self._placed if isinstance(values[row], torch.Tensor)]
        if self._array is not None and len(inside) == self._count:
            return torch.from_numpy(self._array)
        for row in inside:
            values[row] = values[row].clone()
        return values

    def _place(self, row: int, size: Size) -> np.ndarray:
        if self._array is None and self._allocate is not None:
            self._array = self._allocate((self._count, 3, *size), np.uint8)
        if self._array is None or self._array.shape[2:] != tuple(size):
            return new_image(size)
        self._placed.append(row)
        return self._array[row]
