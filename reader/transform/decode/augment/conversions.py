"""Conversion to floats and normalising. Any run of them is one table for each colour."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

# The types that a table can hold, and the NumPy type that holds the bits of each.
FLOATS = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: np.int16}


class ToFloat(NamedTuple):
    """With `scale`, bytes come to lie from 0 to 1."""

    dtype: torch.dtype
    scale: bool = True

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        floats = values.to(self.dtype)
        return floats * (1 / 255) if self.scale and values.dtype == torch.uint8 else floats


class Normalize(NamedTuple):
    """Each has one number, or one for each colour."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        mean, deviation = (values.new_tensor(numbers)[:, None] for numbers in self)
        return (values - mean) / deviation


Conversion = ToFloat | Normalize


@lru_cache(maxsize=64)
def tables_of(conversions: tuple[Conversion, ...]) -> tuple[np.ndarray, torch.dtype]:
    """What each byte of each colour becomes, as [3, 256], and the type whose bits that holds."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1)
    for conversion in conversions:
        values = conversion(values)
    return values.view(torch.uint8).numpy().view(FLOATS[values.dtype]), values.dtype
