"""RandAugment, TrivialAugment and AutoAugment, which choose among the same operations."""

from dataclasses import dataclass
from functools import lru_cache
from random import Random

import torch

from shards.format.geometry.chain import Warp

from . import kernels
from .kernels import Affine, Colour
from .picture import Picture
from .steps import Step

_FACTORS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_SIGNED = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_FACTORS)
_GRADED = (*_SIGNED, "Posterize", "Solarize")
_CHOICES = ("Identity", *_GRADED, "AutoContrast", "Equalize")


@dataclass(frozen=True, kw_only=True)
class _Policy(Step):
    bins: int  # Into which each operation's magnitudes are divided.
    bilinear: bool
    fill: Colour | None

    def _strongest(self, name: str, picture: Picture) -> float:
        """An operation's magnitude in the last bin. For Posterize, the bits that it takes away."""
        if name.startswith("Translate"):
            return 150 / 331 * picture.size[name == "TranslateX"]
        return {"ShearX": 0.3, "ShearY": 0.3, "Rotate": 30, "Posterize": 4}.get(name, 0.9)

    def _operate(self, picture: Picture, chance: Random, name: str, level: int | None) -> None:
        amount = 0.0
        if name in _GRADED and level is not None:
            amount = _magnitudes(name, self._strongest(name, picture), self.bins)[level]
        if name in _SIGNED and chance.random() <= 0.5:
            amount = -amount
        if name in _FACTORS:
            kernels.adjust(picture.pixels(), _FACTORS[name], 1 + amount)
        elif name in _SIGNED:
            self._warp(picture, name, amount)
        elif name in ("Solarize", "Invert"):
            kernels.adjust(picture.pixels(), "solarize", 255 * amount)
        elif name != "Identity":
            kernels.adjust(picture.pixels(), name.lower(), amount)

    def _warp(self, picture: Picture, name: str, amount: float) -> None:
        x, y = (amount, 0.0) if name.endswith("X") else (0.0, amount)
        if name == "Rotate":
            affine = Affine(degrees=amount)
        else:
            affine = Affine(shear=(x, y)) if "Shear" in name else Affine(shift=(int(x), int(y)))
        kernels.warp(picture.pixels(), affine, self.bilinear, self.fill)
        # All of them keep areas, so the inverse needs no division.
        a, b, c, d, e, f = affine.to_source(picture.size)
        matrix = e, -b, b * f - c * e, -d, a, c * d - a * f, 0, 0, 1
        picture.links.append(Warp(matrix, picture.size))


@dataclass(frozen=True, kw_only=True)
class RandAugment(_Policy):
    operations: int
    level: int

    def __call__(self, picture: Picture, chance: Random) -> None:
        for _ in range(self.operations):
            self._operate(picture, chance, chance.choice(_CHOICES), self.level)


class TrivialAugment(_Policy):
    def __call__(self, picture: Picture, chance: Random) -> None:
        name = chance.choice(_CHOICES)
        level = chance.randint(0, self.bins - 1) if name in _GRADED else None
        self._operate(picture, chance, name, level)

    def _strongest(self, name: str, picture: Picture) -> float:
        return {"TranslateX": 32, "TranslateY": 32, "Rotate": 135, "Posterize": 6}.get(name, 0.99)


@dataclass(frozen=True, kw_only=True)
class AutoAugment(_Policy):
    # Each is some operations in turn, with the probability and the bin of each.
    subpolicies: tuple[tuple[tuple[str, float, int | None], ...], ...]

    def __call__(self, picture: Picture, chance: Random) -> None:
        for name, probability, level in chance.choice(self.subpolicies):
            if chance.random() <= probability:
                self._operate(picture, chance, name, level)


@lru_cache(maxsize=256)
def _magnitudes(name: str, strongest: float, bins: int) -> list[float]:
    """In torch's own floats, since a shift is cut to whole pixels and a threshold is compared."""
    if name == "Posterize":
        return (8 - torch.arange(bins) / ((bins - 1) / strongest)).round().tolist()
    first, last = (1, 0) if name == "Solarize" else (0, strongest)
    return torch.linspace(first, last, bins).tolist()
