"""Changing uint8 [3, height, width] in place. What the core declines is left to torchvision."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shards import native
from shards.checks import from_extra
from shards.format.geometry.window import Size

# For each change of colours, torchvision's function and what it takes of the amount.
_FUNCTIONS: dict[str, tuple[str, Callable[[float], Any] | None]] = {
    "brightness": ("adjust_brightness", float),
    "contrast": ("adjust_contrast", float),
    "saturation": ("adjust_saturation", float),
    "hue": ("adjust_hue", float),
    "sharpness": ("adjust_sharpness", float),
    "solarize": ("solarize", float),
    "posterize": ("posterize", int),
    "autocontrast": ("autocontrast", None),
    "equalize": ("equalize", None),
}

Colour = tuple[int, int, int]


class Affine(NamedTuple):
    """One of these: a shear about the top left corner, a shift, or a rotation about the middle."""

    shear: tuple[float, float] = (0, 0)  # The tangents of its angles along x and y.
    shift: tuple[int, int] = (0, 0)
    degrees: float = 0  # Anticlockwise.

    def to_source(self, size: Size) -> tuple[float, ...]:
        """Two rows of three, which take a point (x, y, 1) of the result to the source."""
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        y, x = size[0] / 2, size[1] / 2
        left, top = x - cos * x + sin * y - self.shift[0], y - sin * x - cos * y - self.shift[1]
        return cos, self.shear[0] - sin, left, self.shear[1] + sin, cos, top


def adjust(pixels: np.ndarray, name: str, amount: float) -> None:
    """Change the colours or the sharpness."""
    core = native.core
    if not core or not (
        core.sharpen(pixels, amount) if name == "sharpness" else core.adjust(pixels, name, amount)
    ):
        function, kind = _FUNCTIONS[name]
        _in_torchvision(pixels, function, *([kind(amount)] if kind else []))


def mirror(pixels: np.ndarray) -> None:
    """Swap left and right."""
    if not (native.core and native.core.mirror(pixels)):
        pixels[...] = pixels[:, :, ::-1]


def blur(pixels: np.ndarray, kernel: tuple[int, int], sigma: float) -> None:
    """Blur with a Gaussian whose kernel has this odd width and height."""
    if not (native.core and native.core.blur(pixels, kernel[0] // 2, kernel[1] // 2, sigma)):
        _in_torchvision(pixels, "gaussian_blur", list(kernel), [sigma, sigma])


def warp(pixels: np.ndarray, affine: Affine, bilinear: bool, fill: Colour | None) -> None:
    """Shear, shift or rotate. What comes from beyond the edges is `fill`, or else black."""
    a, b, c, d, e, f = affine.to_source((pixels.shape[1], pixels.shape[2]))
    between_centres = a, b, c + (a + b - 1) / 2, d, e, f + (d + e - 1) / 2
    if not (native.core and native.core.warp(pixels, between_centres, bilinear, bytes(fill or ()))):
        modes = from_extra("torchvision.transforms", "vision").InterpolationMode
        _in_torchvision(
            pixels,
            "affine",
            -affine.degrees,
            list(affine.shift),
            1.0,
            [math.degrees(math.atan(tangent)) for tangent in affine.shear],
            modes.BILINEAR if bilinear else modes.NEAREST,
            fill and list(fill),
            None if affine.degrees else [0, 0],
        )


def look_up(pixels: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:
    """Write what each colour's row of `tables` [3, 256] has for its pixels to `out`."""
    if not (native.core and native.core.look_up(pixels, tables, out)):
        for colour in range(3):
            tables[colour].take(pixels[colour], out=out[colour], mode="clip")


def _in_torchvision(pixels: np.ndarray, function: str, *arguments: Any) -> None:
    functional = from_extra("torchvision.transforms.v2.functional", "vision")
    pixels[...] = getattr(functional, function)(torch.from_numpy(pixels), *arguments).numpy()
