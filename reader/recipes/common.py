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
from shards.format.geometry.window import Box, Size, Window

from ..dataset.dataset import Dataset
from ..transform.decode.augment.conversions import Conversion, Normalize, ToFloat
from ..transform.decode.augment.picture import Picture
from ..transform.decode.image_stack import new_image
from ..transform.decode.pixels import DecodedImage

UNLABELLED = -1

# From bytes to float32, less ImageNet's mean and over its deviation.
NORMALISING: tuple[Conversion, ...] = (
    ToFloat(torch.float32),
    Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)


def picture_of(pixels: np.ndarray, size: Size | None = None, box: Box | None = None) -> Picture:
    """uint8 [H, W, 3], or a box of it, stretched to `size` with antialiasing."""
    picture = Picture(DecodedImage(pixels), {})
    whole = Window.resizing(picture.size, size or picture.size)
    picture.reframe(whole._replace(box=box or whole.box))
    return picture


def normalised(picture: Picture) -> torch.Tensor:
    """The picture as float32 [3, H, W], normalised as for ImageNet."""
    picture.conversions = NORMALISING
    return picture.finish(new_image)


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
