"""`Chain`: all that an augmentation has done to an image's geometry, one link after another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from shards.errors import OptionError
from shards.format.geometry.window import Box, Numbers, Size, Window
from shards.lazy import cached_property

_ROUNDING = 1e-6  # A point that is computed to lie this far beyond an edge lies on it.


class Warp(NamedTuple):
    """A flip, a padding, a rotation or any other map that keeps lines straight."""

    matrix: tuple[float, ...]  # Three rows of three, which take (x, y, 1) to the result.
    size: Size  # Of the result.
    fill: int = 0  # The label of a mask where the result shows nothing of the image.

    @classmethod
    def along_axes(
        cls, size: Size, *, x: tuple[int, int] = (1, 0), y: tuple[int, int] = (1, 0), fill: int = 0
    ) -> Self:
        """Multiply `x` and `y` each by the first of their numbers, and add the second."""
        return cls((x[0], 0, x[1], 0, y[0], y[1], 0, 0, 1), size, fill)

    @property
    def is_whole(self) -> bool:
        return False

    @property
    def area_factor(self) -> float:
        """What areas in the middle of the result have been multiplied by."""
        matrix = np.reshape(self.matrix, (3, 3))
        depth = np.linalg.solve(matrix, [self.size[1] / 2, self.size[0] / 2, 1])[2]
        return abs(float(np.linalg.det(matrix) * depth**3))

    def point(self, x: Numbers, y: Numbers) -> tuple[Numbers, Numbers]:
        a, b, c, d, e, f, g, h, i = self.matrix
        depth = g * x + h * y + i
        return (a * x + b * y + c) / depth, (d * x + e * y + f) / depth

    def shows(self, x: float, y: float) -> bool:
        pairs = zip(self.point(x, y), self.size[::-1], strict=True)
        return all(-_ROUNDING <= value <= side + _ROUNDING for value, side in pairs)

    def corners(self, left: float, top: float, right: float, bottom: float) -> Box:
        """The upright box around a box's four corners, within the result."""
        points = [self.point(x, y) for x in (left, right) for y in (top, bottom)]
        xs = sorted(min(max(x, 0), self.size[1]) for x, _ in points)
        ys = sorted(min(max(y, 0), self.size[0]) for _, y in points)
        return xs[0], ys[0], xs[-1], ys[-1]

    def inverted(self) -> Self:
        """The map back. It keeps `size` and `fill`."""
        matrix = np.linalg.inv(np.reshape(self.matrix, (3, 3)))
        return self._replace(matrix=tuple(matrix.ravel().tolist()))

    def cut(self, labels: np.ndarray) -> np.ndarray:
        height, width = labels.shape[:2]
        centres = np.arange(self.size[1]) + 0.5, np.arange(self.size[0])[:, None] + 0.5
        x, y = self.inverted().point(*centres)
        result = labels[y.clip(0, height - 1).astype(np.intp), x.clip(0, width - 1).astype(np.intp)]
        result[(x < 0) | (x >= width) | (y < 0) | (y >= height)] = np.array(self.fill).astype(
            labels.dtype
        )
        return result


class Sieve(NamedTuple):
    """Moves nothing, but drops the objects whose boxes it does not keep."""

    keeps: Callable[[Box], bool]


class Deferred(Protocol):
    """A link that is worked out only if there is something to move."""

    def resolve(self) -> Warp | Window: ...


class Unknown(NamedTuple):
    """A link through which no position can be followed."""

    reason: str

    def resolve(self) -> Warp:
        raise OptionError(self.reason)


Link = Window | Warp | Sieve | Deferred


@dataclass(frozen=True)
class Chain:
    """Takes positions from an image of the size `image` to a result of `size`, as a Window does."""

    image: Size
    size: Size
    links: tuple[Link, ...]

    @cached_property
    def _resolved(self) -> list[Window | Warp | Sieve]:
        ready = Window | Warp | Sieve
        return [link if isinstance(link, ready) else link.resolve() for link in self.links]

    @property
    def moves(self) -> list[Window | Warp]:
        return [link for link in self._resolved if not isinstance(link, Sieve)]

    @property
    def is_whole(self) -> bool:
        return all(isinstance(link, Window) and link.is_whole for link in self.links)

    @property
    def changes_nothing(self) -> bool:
        return self.is_whole and self.size == self.image

    @property
    def area_factor(self) -> float:
        return math.prod(move.area_factor for move in self.moves)

    def point(self, x: float, y: float) -> tuple[float, float]:
        for move in self.moves:
            x, y = move.point(x, y)
        return x, y

    def shows(self, x: float, y: float) -> bool:
        for move in self.moves:
            if not move.shows(x, y):
                return False
            x, y = move.point(x, y)
        return True

    def corners(self, left: float, top: float, right: float, bottom: float) -> Box:
        return self._follow_box((left, top, right, bottom)) or (0, 0, 0, 0)

    def drops(self, box: Box) -> bool:
        return self._follow_box(box) is None

    def cut(self, labels: np.ndarray) -> np.ndarray:
        for move in self.moves:
            labels = move.cut(labels)
        return labels

    def pixels_shown(self, mask: np.ndarray) -> float:
        after, before = (int(np.count_nonzero(each)) for each in (self.cut(mask), mask))
        return min(after / self.area_factor, before)

    def _follow_box(self, box: Box) -> Box | None:
        """The box in the result, or None once it is cut off, since a rotation could revive it."""
        had_area = _has_area(box)
        for link in self._resolved:
            if isinstance(link, Sieve):
                if not link.keeps(box):
                    return None
            elif not _has_area(box := link.corners(*box)) and had_area:
                return None
        return box


Movement = Window | Chain


def _has_area(box: Box) -> bool:
    return box[0] < box[2] and box[1] < box[3]
