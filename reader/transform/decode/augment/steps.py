"""The steps of a Transform that hold other steps, and those that change colours or types.

Each draws from the same distribution as the transform of torchvision's that it stands for.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
import torch

from . import kernels
from .conversions import Conversion, Normalize
from .picture import Container, Picture

Bounds = tuple[float, float]


class Step(ABC):
    """Changes a picture, with random numbers that come only from `chance`."""

    @abstractmethod
    def __call__(self, picture: Picture, chance: Random) -> None: ...

    def can_run(self, picture: Picture) -> bool:
        """Whether it takes the picture in its present form. Otherwise torchvision does the step."""
        return picture.is_bytes

    def walk(self) -> Iterator["Step"]:
        """This step and all within it."""
        yield self


@dataclass(frozen=True)
class InTurn(Step):
    steps: tuple[Step, ...]

    def __call__(self, picture: Picture, chance: Random) -> None:
        for step in self.steps:
            step(picture, chance)

    def walk(self) -> Iterator[Step]:
        yield self
        for step in self.steps:
            yield from step.walk()


class InRandomOrder(InTurn):
    def __call__(self, picture: Picture, chance: Random) -> None:
        for step in chance.sample(self.steps, len(self.steps)):
            step(picture, chance)


@dataclass(frozen=True)
class OneOf(InTurn):
    weights: tuple[float, ...] | None

    def __call__(self, picture: Picture, chance: Random) -> None:
        chance.choices(self.steps, self.weights)[0](picture, chance)


@dataclass(frozen=True)
class Sometimes(InTurn):
    probability: float

    def __call__(self, picture: Picture, chance: Random) -> None:
        if chance.random() < self.probability:
            for step in self.steps:
                step(picture, chance)

    def can_run(self, picture: Picture) -> bool:
        return all(step.can_run(picture) for step in self.steps)


@dataclass(frozen=True)
class Adjust(Step):
    """One change of colours by a fixed amount. `kernels.adjust` has the names."""

    name: str
    amount: float = 0

    def __call__(self, picture: Picture, chance: Random) -> None:
        kernels.adjust(picture.pixels(), self.name, self.amount)


@dataclass(frozen=True)
class Jitter(Step):
    """Each of four changes that has bounds, by an amount within them, in a random order."""

    brightness: Bounds | None
    contrast: Bounds | None
    saturation: Bounds | None
    hue: Bounds | None

    def __call__(self, picture: Picture, chance: Random) -> None:
        order = chance.sample(list(vars(self)), 4)
        amounts = {name: chance.uniform(*bounds) for name, bounds in vars(self).items() if bounds}
        for name in filter(amounts.__contains__, order):
            kernels.adjust(picture.pixels(), name, amounts[name])


@dataclass(frozen=True)
class Blur(Step):
    kernel: tuple[int, int]  # Its width and height.
    sigma: Bounds

    def __call__(self, picture: Picture, chance: Random) -> None:
        kernels.blur(picture.pixels(), self.kernel, chance.uniform(*self.sigma))


@dataclass(frozen=True)
class Erase(Step):
    scale: Bounds
    ratio: Bounds
    values: tuple[float, ...] | None  # One, or one for each colour. None stands for noise.

    def can_run(self, picture: Picture) -> bool:
        return picture.has_bytes

    def __call__(self, picture: Picture, chance: Random) -> None:
        height, width = picture.size
        for _ in range(10):
            area = height * width * chance.uniform(*self.scale)
            ratio = math.exp(chance.uniform(*map(math.log, self.ratio)))
            size = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if size[0] < height and size[1] < width:
                if self.values is None:
                    noise = np.random.default_rng(chance.getrandbits(64))
                    values = noise.standard_normal((3, *size), np.float32)
                else:
                    values = np.array(self.values, np.float32)[:, None, None]
                top, left = chance.randint(0, height - size[0]), chance.randint(0, width - size[1])
                picture.erase(left, top, size, torch.from_numpy(values))
                return


@dataclass(frozen=True)
class Convert(Step):
    """Make floats of the picture, or normalise those."""

    conversion: Conversion

    def can_run(self, picture: Picture) -> bool:
        needs_floats = isinstance(self.conversion, Normalize)
        return picture.has_bytes and (bool(picture.conversions) or not needs_floats)

    def __call__(self, picture: Picture, chance: Random) -> None:
        picture.conversions += (self.conversion,)
        if picture.container == "pil":
            picture.container = "tensor"


@dataclass(frozen=True)
class Rewrap(Step):
    """A change of the class in which torchvision would hold the picture, if that is among `old`."""

    old: tuple[Container, ...]
    new: Container
    conversions: tuple[Conversion, ...] = ()

    def can_run(self, picture: Picture) -> bool:
        if self.conversions and picture.container not in self.old:
            return False  # ToTensor on a tensor is an error in v1, and does nothing in v2.
        return picture.is_bytes if self.new == "pil" else picture.has_bytes

    def __call__(self, picture: Picture, chance: Random) -> None:
        if picture.container in self.old:
            picture.container = self.new
            picture.conversions += self.conversions
