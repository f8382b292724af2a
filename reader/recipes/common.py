"""Small things that several recipes need."""

import math
from fractions import Fraction
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import torch

from shards.checks import from_extra
from shards.errors import OptionError, SampleError
from shards.format.blocks import Sample

from ..dataset.dataset import Dataset

UNLABELLED = -1

_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_GAIN, _OFFSET = 1 / (255 * _DEVIATION), -_MEAN / _DEVIATION


def normalised(image: torch.Tensor) -> torch.Tensor:
    """RGB [3, H, W] from 0 to 255 as float32, less ImageNet's mean and over its deviation."""
    floats = image.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return floats.mul_(_GAIN).add_(_OFFSET)


def resized(pixels: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
    """uint8 [H, W, 3] stretched to `size` with antialiasing, as uint8 [3, height, width]."""
    image = torch.from_numpy(np.ascontiguousarray(pixels)[None]).permute(0, 3, 1, 2)
    image = torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
    return image[0].contiguous()


def mirrored(boxes: np.ndarray, width: float) -> np.ndarray:
    """Corners (x1, y1, x2, y2) on the image with left and right swapped."""
    return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]


def share(count: int, fraction: float) -> int:
    """The floor of count * fraction, for the fraction as it was meant: 100 * 0.29 is 29."""
    return math.floor(count * Fraction(fraction).limit_denominator(10**9))


def vision(module: str) -> ModuleType:
    """Import a module of torchvision or pycocotools."""
    return from_extra(module, "vision")


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number from `least` to `most`."""
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise OptionError(f"{name} must be a number {bounds}, got {value!r}.")
    return float(value)


def two(name: str, value: Any, meaning: str) -> tuple[Any, Any]:
    """Return the items of `value`, if it is a pair."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise OptionError(f"{name} must be {meaning}, got {value!r}.")
    return value[0], value[1]


def image_and(dataset: Dataset, field: str) -> tuple[str, ...]:
    """The fields to stream: the main image, and another if the dataset has it."""
    return ("image", field) if field in (*dataset.fields, *dataset.columns) else ("image",)


def image_of(sample: Sample) -> Any:
    if "image" not in sample:
        raise SampleError("it has no image")
    return sample["image"]


def label_of(sample: Sample) -> int:
    label = sample.get("cls")
    return UNLABELLED if label is None else int(label)
