"""Running a transform in torchvision or in the user's code, and learning where it moved pixels."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from shards.checks import from_extra
from shards.errors import OptionError, SampleError
from shards.format.geometry.chain import Link, Unknown, Warp
from shards.format.geometry.window import Size

from ...seeding import generators_kept, seed_generators
from .picture import Picture
from .steps import Step

_FIRST_NUMBER = 1 << 10  # Of the pixels in a numbered mask. What lies below is a transform's fill.
_FITTED_PIXELS = 4096


@dataclass(frozen=True)
class Foreign(Step):
    """A transform that runs as it is, with the global generators seeded for it."""

    transform: Callable[[Any], Any]
    is_v2: bool  # Whether it is built on torchvision's v2.Transform, and so moves masks too.
    moves_pixels: bool = True

    def __call__(self, picture: Picture, chance: Random) -> None:
        seed, size = chance.getrandbits(64), picture.size
        given = picture.pass_through(lambda image: self._run_seeded(seed, image))
        if self.moves_pixels:
            picture.links.append(self._link(seed, size, getattr(given, "dtype", torch.uint8)))

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", type(self.transform).__name__)

    def _run_seeded(self, seed: int, *inputs: Any) -> Any:
        with generators_kept():
            seed_generators(seed)
            try:
                return self.transform(*inputs)
            except Exception as error:
                kind = type(inputs[0]).__module__.partition(".")[0]
                given = "a PIL image" if kind == "PIL" else f"a {type(inputs[0]).__name__}"
                raise SampleError(f"{self.name}, given {given}, raised {error!r}") from error

    def _link(self, seed: int, size: Size, dtype: torch.dtype) -> Link:
        if self.is_v2:
            return _Replay(self, seed, size, dtype)
        return Unknown(
            f"nothing says where {self.name} moves pixels. Use a transform of torchvision's v2, or "
            "a subclass of v2.Transform. One that moves none can also follow in map"
        )


@dataclass(frozen=True)
class Known(Step):
    """Our step, and the transform that it stands for, which takes the pictures that it cannot."""

    step: Step
    original: Foreign | None

    def __call__(self, picture: Picture, chance: Random) -> None:
        if self.step.can_run(picture):
            self.step(picture, chance)
        elif self.original:
            self.original(picture, chance)
        else:
            raise OptionError(f"{self.step!r} needs RGB bytes. Put it earlier in the Transform.")

    def walk(self) -> Iterator[Step]:
        return self.step.walk()


class _Replay(NamedTuple):
    """Finds a transform's geometry by running it again, on a mask whose pixels are numbered."""

    step: Foreign
    seed: int
    size: Size
    dtype: torch.dtype

    def resolve(self) -> Warp:
        kinds = from_extra("torchvision.tv_tensors", "vision")
        image = kinds.Image(torch.zeros((3, *self.size), dtype=self.dtype))
        numbers = torch.arange(self.size[0] * self.size[1], dtype=torch.int32) + _FIRST_NUMBER
        refusal = f"{self.step.name} cannot move boxes, points or masks"
        try:
            with warnings.catch_warnings(action="ignore"):  # Some say that they pass masks through.
                _, moved = self.step._run_seeded(
                    self.seed, image, kinds.Mask(numbers.view(self.size))
                )
            warp = _fit_warp(moved.numpy(), self.size)
        except (SampleError, AttributeError, TypeError, ValueError) as error:
            raise OptionError(f"{refusal} ({error})") from None
        if warp is None:
            raise OptionError(f"{refusal}, since it does not keep lines straight")
        return warp


def _fit_warp(numbers: np.ndarray, source: Size) -> Warp | None:
    """The Warp that takes each numbered pixel to its place, if one does so to within a pixel."""
    height, width = numbers.shape
    shown = numbers.ravel() >= _FIRST_NUMBER
    fill = 0 if shown.all() else int(numbers.flat[shown.argmin()])
    places = np.random.default_rng(0).choice(np.flatnonzero(shown), _FITTED_PIXELS)
    y, x = np.add(np.divmod(places, width), 0.5)
    v, u = np.add(np.divmod(numbers.flat[places] - _FIRST_NUMBER, source[1]), 0.5)
    # With the matrix's last entry at 1, u * (gx + hy + 1) = ax + by + c, and likewise for v.
    one, zero = np.ones_like(x), np.zeros_like(x)
    for_u = [x, y, one, zero, zero, zero, -u * x, -u * y]
    for_v = [zero, zero, zero, x, y, one, -v * x, -v * y]
    terms = np.hstack([for_u, for_v])
    entries = np.linalg.solve(terms @ terms.T, terms @ np.concatenate([u, v]))
    back = Warp((*entries.tolist(), 1), (height, width), fill)
    return back.inverted() if np.abs(np.subtract(back.point(x, y), (u, v))).max() <= 1 else None
