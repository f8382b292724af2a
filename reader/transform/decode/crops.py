"""Decoders that go from image bytes to a uint8 [3, height, width] tensor in one step."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import ClassVar

import numpy as np
import torch

from shards.checks import whole
from shards.errors import OptionError
from shards.format.blocks import Sample
from shards.format.geometry.window import Box, Size, Window

from . import pixels
from .file_decoder import ImageDecoder
from .image_stack import Placing, new_image

_UNUSED = Random(0)  # For crops that draw nothing, since seeding is slow beside a small image.


class Crop(ImageDecoder):
    """Takes a box of an image, and brings it to a size."""

    resizes_first: ClassVar[bool] = False  # Whether the box is a part of the resized image.

    def apply(
        self, data: bytes, notes: Sample, seed: int, placing: Placing = new_image
    ) -> torch.Tensor:
        """Decode one image of a sample. Equal seeds crop images of equal size alike."""
        image = pixels.EncodedImage(data)
        window = notes[self.WINDOW] = self.window(notes, seed, *image.size)
        out = placing((3, *window.size))
        image.cut(window.box, out, self.resizes_first)
        return torch.from_numpy(out)

    def window(self, notes: Sample, seed: int, height: int, width: int) -> Window:
        return self.draw(notes, Random(seed) if self.draws else _UNUSED, height, width)

    def draw(self, notes: Sample, chance: Random, height: int, width: int) -> Window:
        """The window for an image of this size, with numbers from `chance`."""
        box, size = self._frame(notes, chance, height, width)
        box = box if self.resizes_first else pixels.whole_box(box, height, width)
        return Window((height, width), box, size)

    @abstractmethod
    def _frame(self, notes: Sample, chance: Random, height: int, width: int) -> tuple[Box, Size]:
        """The part of an image to take, and the size to bring it to."""


@dataclass(frozen=True)
class RandomResizedCrop(Crop):
    """Decodes a random part of an image to a uint8 RGB tensor [3, height, width].

    The part is drawn as in torchvision, and only as much of a JPEG is decoded as it needs.

    Args:
        size: The side of the result, or its (height, width).
        scale: The least and the greatest share of the image's area that the part has.
        ratio: The least and the greatest width / height of the part.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "cls"))
        >>> batch = next(iter(stream.decode(shards.RandomResizedCrop(224))))
    """

    size: int | Sequence[int]
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    draws = True

    def __post_init__(self) -> None:
        _pair(self.size)
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1]:
                raise OptionError(f"{name} must be (least, most), above zero; got {bounds!r}.")

    def _frame(self, notes: Sample, chance: Random, height: int, width: int) -> tuple[Box, Size]:
        for _ in range(10):
            area = height * width * chance.uniform(*self.scale)
            ratio = math.exp(chance.uniform(*map(math.log, self.ratio)))
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                left, top = chance.randint(0, width - across), chance.randint(0, height - down)
                return (left, top, left + across, top + down), _pair(self.size)
        ratio = min(max(width / height, self.ratio[0]), self.ratio[1])
        rows, columns = min(height, width / ratio), min(width, height * ratio)
        x, y = (width - columns) / 2, (height - rows) / 2
        return (x, y, x + columns, y + rows), _pair(self.size)


@dataclass(frozen=True)
class CenterCrop(Crop):
    """Decodes the middle of an image to a uint8 RGB tensor [3, height, width].

    It gives what torchvision's `Resize(resize)` and then `CenterCrop(size)` make of a PIL image.

    Args:
        size: The side of the result, or its (height, width).
        resize: What the shorter side is scaled to first. By default, the image is scaled so that it
            just covers `size`.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "cls"))
        >>> batch = next(iter(stream.decode(shards.CenterCrop(224, resize=256))))
    """

    size: int | Sequence[int]
    resize: int | None = None
    resizes_first = True

    def __post_init__(self) -> None:
        size = _pair(self.size)
        if self.resize is not None:
            whole("resize", self.resize, max(size))

    def _frame(self, notes: Sample, chance: Random, height: int, width: int) -> tuple[Box, Size]:
        down, across = size = _pair(self.size)
        # The sides and the offsets are rounded as torchvision does.
        if self.resize:
            new, old = self.resize, min(height, width)
        else:
            new, old = (down, height) if down * width >= across * height else (across, width)
        rows, columns = new * height // old, new * width // old
        top, bottom = (round((rows - down) / 2) + n for n in (0, down))
        left, right = (round((columns - across) / 2) + n for n in (0, across))
        xs, ys = (
            [x * width / columns for x in (left, right)],
            [y * height / rows for y in (top, bottom)],
        )
        return (xs[0], ys[0], xs[1], ys[1]), size


@dataclass(frozen=True)
class Resize(Crop):
    """Decodes a whole image to a uint8 RGB tensor [3, height, width] of another size.

    Args:
        size: The (height, width) to stretch it to, or one number for its shorter side.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "cls"))
        >>> batch = next(iter(stream.decode(shards.Resize((64, 64)))))
    """

    size: int | Sequence[int]

    def __post_init__(self) -> None:
        _pair(self.size)

    def _frame(self, notes: Sample, chance: Random, height: int, width: int) -> tuple[Box, Size]:
        size = _pair(self.size)
        if np.ndim(self.size) == 0:
            shorter = min(height, width)
            size = size[0] * height // shorter, size[0] * width // shorter
        return (0, 0, width, height), size


@dataclass(frozen=True)
class FitBucket(Crop):
    """Decodes an image so that it covers its shape from AspectBuckets, and crops what sticks out.

    The result is a uint8 RGB tensor [3, height, width]. The sample also gains "original_size", as
    (height, width), and "crop_offset", as (top, left) in scaled pixels.

    Args:
        random_crop: Whether to crop at a random place, and not in the middle.

    Example:
        >>> buckets = shards.AspectBuckets(area=128**2, step=16)
        >>> stream = shards.Stream("data/photos", batch_size=4, buckets=buckets, fields=("image",))
        >>> batch = next(iter(stream.decode(shards.FitBucket())))
    """

    _: KW_ONLY
    random_crop: bool = False
    draws = True

    def _frame(self, notes: Sample, chance: Random, height: int, width: int) -> tuple[Box, Size]:
        if "__shape__" not in notes:
            raise OptionError("FitBucket needs a Stream with buckets=shards.AspectBuckets(...).")
        down, across = size = notes["__shape__"]
        scale = max(down / height, across / width)
        spare = round(height * scale) - down, round(width * scale) - across
        top, left = (chance.randint(0, n) if self.random_crop else n // 2 for n in spare)
        notes.setdefault("original_size", np.array([height, width]))
        notes.setdefault("crop_offset", np.array([top, left]))
        return (left / scale, top / scale, (left + across) / scale, (top + down) / scale), size


def _pair(size: int | Sequence[int]) -> Size:
    sides = size if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise OptionError(f"size must be a number or (height, width), got {size!r}.")
    return whole("size", sides[0]), whole("size", sides[1])
