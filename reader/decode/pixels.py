"""Image bytes to pixels, decoding no more finely than the result needs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from shards.format import images

from . import jpeg

Box = tuple[float, float, float, float]  # Left, top, right and bottom in the upright image.
Size = tuple[int, int]  # Height and width.

# A header gives the box to take and the size to bring it to.
Framing = Callable[[int, int], tuple[Box, Size]]


def decode(data: bytes, mode: str = "RGB") -> np.ndarray:
    """The upright image as uint8 [height, width, channels]."""
    if jpeg.is_jpeg(data) and mode == "RGB":
        header = images.read_header(data)
        pixels = _jpeg(data, header, 1, header.height)
        if pixels is not None:
            return pixels
    pixels = np.array(images.decode(data, mode))
    return pixels if pixels.ndim == 3 else pixels[..., None]


def framed(data: bytes, framing: Framing) -> torch.Tensor:
    """A part of an image, resized with antialiasing, as uint8 [3, height, width]."""
    pixels, shrink = None, 1
    if jpeg.is_jpeg(data):
        header = images.read_header(data)
        width, height = header.width, header.height
        (left, top, right, bottom), size = framing(height, width)
        spare = min((bottom - top) / size[0], (right - left) / size[1])
        shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        pixels = _jpeg(data, header, shrink, bottom)
        if pixels is None:
            pixels, shrink = np.array(images.decode(data)), 1
    else:
        pixels = np.array(images.decode(data))
        (left, top, right, bottom), size = framing(*pixels.shape[:2])
    rows = _covered(top / shrink, bottom / shrink, pixels.shape[0])
    columns = _covered(left / shrink, right / shrink, pixels.shape[1])
    # With channels last in memory, torch takes its vectorised path for uint8.
    crop = torch.from_numpy(np.ascontiguousarray(pixels[rows, columns])[None]).permute(0, 3, 1, 2)
    if crop.shape[2:] != size:
        crop = torch.nn.functional.interpolate(crop, size, mode="bilinear", antialias=True)
    return crop[0].contiguous()


def _covered(start: float, stop: float, length: int) -> slice:
    first = min(round(start), length - 1)
    return slice(first, max(round(stop), first + 1))


def _jpeg(data: bytes, header: images.Header, shrink: int, bottom: float) -> np.ndarray | None:
    """The upright pixels down to `bottom` at least, at 1/shrink of the size."""
    height, width = header.height, header.width
    if header.orientation == 1:
        return jpeg.decode(data, (height, width), shrink, math.ceil(bottom))
    stored = (width, height) if header.orientation > 4 else (height, width)
    pixels = jpeg.decode(data, stored, shrink, stored[0])
    if pixels is None:
        return None
    return np.array(images.upright(Image.fromarray(pixels), header.orientation))
