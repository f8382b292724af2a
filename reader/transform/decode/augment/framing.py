"""The steps of a Transform that crop, resize, pad and flip."""

from dataclasses import dataclass
from functools import partial
from random import Random

from shards.errors import SampleError
from shards.format.geometry import positions
from shards.format.geometry.chain import Sieve
from shards.format.geometry.window import Box, Size, Window

from ..crops import Crop
from ..file_decoder import FileDecoder
from .kernels import Colour
from .picture import Picture
from .steps import Bounds, Step

_MOST_ROUNDS = 1000  # Of a crop by boxes, whose thresholds may all be out of reach.


@dataclass(frozen=True)
class Flip(Step):
    upside_down: bool = False

    def can_run(self, picture: Picture) -> bool:
        return picture.has_bytes

    def __call__(self, picture: Picture, chance: Random) -> None:
        if self.upside_down:
            picture.turn_upside_down()
        else:
            picture.mirror()


@dataclass(frozen=True, kw_only=True)
class _Resizing(Step):
    bicubic: bool = False

    def can_run(self, picture: Picture) -> bool:
        """Floats keep what a bicubic filter overshoots, and bytes cannot."""
        return picture.is_bytes if self.bicubic else picture.has_bytes


@dataclass(frozen=True)
class Cropping(_Resizing):
    """One of our own crops."""

    crop: Crop

    def __call__(self, picture: Picture, chance: Random) -> None:
        window = self.crop.draw(picture.notes, chance, *picture.size)
        picture.reframe(window, sees_around=self.crop.resizes_first, bicubic=self.bicubic)


@dataclass(frozen=True)
class Scale(_Resizing):
    sides: tuple[int, ...]  # The height and the width, or the shorter side, or none.
    longest: int | None

    def __call__(self, picture: Picture, chance: Random) -> None:
        window = Window.resizing(picture.size, self._size(*picture.size))
        picture.reframe(window, bicubic=self.bicubic)

    def _size(self, height: int, width: int) -> Size:
        if len(self.sides) == 2:
            return self.sides[0], self.sides[1]
        short, long = sorted((height, width))
        if self.sides:
            short, long = self.sides[0], self.sides[0] * long // short
        if self.longest and (long > self.longest or not self.sides):
            short, long = max(self.longest * short // long, 1), self.longest
        return (long, short) if width <= height else (short, long)


@dataclass(frozen=True)
class Middle(Step):
    """Cut out the middle. A smaller image is padded with black."""

    size: Size

    def can_run(self, picture: Picture) -> bool:
        return picture.has_bytes and (picture.is_bytes or not any(_shortfall(picture, self.size)))

    def __call__(self, picture: Picture, chance: Random) -> None:
        down, across = _shortfall(picture, self.size)
        if down or across:
            sides = across // 2, down // 2, (across + 1) // 2, (down + 1) // 2
            picture.pad(sides, (0, 0, 0), "constant", 0)
        top, left = (
            round((old - new) / 2) for old, new in zip(picture.size, self.size, strict=True)
        )
        picture.crop(left, top, self.size)


@dataclass(frozen=True, kw_only=True)
class Anywhere(Step):
    """Pad the image, and cut out a part of some size at a random place."""

    size: Size
    padding: tuple[int, ...]  # At the left, top, right and bottom.
    pads_to_fit: bool
    fill: Colour
    mode: str

    def can_run(self, picture: Picture) -> bool:
        return picture.has_bytes and (picture.is_bytes or not any(self._sides(picture)))

    def __call__(self, picture: Picture, chance: Random) -> None:
        if any(sides := self._sides(picture)):
            label = self.fill[0] if len(set(self.fill)) == 1 else 0
            picture.pad(sides, self.fill, self.mode, label)
        if any(_shortfall(picture, self.size)):
            raise SampleError(f"RandomCrop needs {self.size} pixels, but it has {picture.size}")
        spare = (old - new for old, new in zip(picture.size, self.size, strict=True))
        top, left = (room and chance.randint(0, room) for room in spare)
        picture.crop(left, top, self.size)

    def _sides(self, picture: Picture) -> tuple[int, ...]:
        left, top, right, bottom = self.padding
        needed = self.size[0] - top - bottom, self.size[1] - left - right
        down, across = _shortfall(picture, needed) if self.pads_to_fit else (0, 0)
        return left + across, top + down, right + across, bottom + down


@dataclass(frozen=True, kw_only=True)
class AroundObjects(Step):
    """SSD's crop: it must overlap some box enough, and keeps the objects whose centres it holds."""

    scale: Bounds
    ratio: Bounds
    overlaps: tuple[float, ...]  # The least IoU is one of these. 1 leaves the image whole.
    trials: int

    def can_run(self, picture: Picture) -> bool:
        return picture.has_bytes

    def __call__(self, picture: Picture, chance: Random) -> None:
        chain, (height, width) = picture.chain(), picture.size
        stored = positions.boxes_in(picture.notes.get(FileDecoder.VALUES, {}), chain.image)
        boxes = [chain.corners(*box) for box in stored if not chain.drops(box)]
        for _ in range(_MOST_ROUNDS if boxes else 0):
            if (least := chance.choice(self.overlaps)) >= 1:
                return
            for _ in range(self.trials):
                across, down = (int(side * chance.uniform(*self.scale)) for side in (width, height))
                if not (across and down and self.ratio[0] <= across / down <= self.ratio[1]):
                    continue
                left, top = (
                    int((width - across) * chance.random()),
                    int((height - down) * chance.random()),
                )
                crop = left, top, left + across, top + down
                if any(_has_centre(crop, box) and _iou(crop, box) >= least for box in boxes):
                    picture.links.append(Sieve(partial(_has_centre, crop)))
                    picture.crop(left, top, (down, across))
                    return


@dataclass(frozen=True)
class DropSmallObjects(Step):
    least_side: float
    least_area: float

    def can_run(self, picture: Picture) -> bool:
        return True

    def __call__(self, picture: Picture, chance: Random) -> None:
        picture.links.append(Sieve(self._keeps))

    def _keeps(self, box: Box) -> bool:
        width, height = box[2] - box[0], box[3] - box[1]
        return min(width, height) >= self.least_side and width * height >= self.least_area


def _shortfall(picture: Picture, size: Size) -> Size:
    """By how many rows and columns the picture is smaller than `size`."""
    return max(size[0] - picture.size[0], 0), max(size[1] - picture.size[1], 0)


def _has_centre(crop: Box, box: Box) -> bool:
    return crop[0] < (box[0] + box[2]) / 2 < crop[2] and crop[1] < (box[1] + box[3]) / 2 < crop[3]


def _iou(one: Box, other: Box) -> float:
    """The intersection over the union, of boxes that are known to meet."""
    across = min(one[2], other[2]) - max(one[0], other[0])
    shared = across * (min(one[3], other[3]) - max(one[1], other[1]))
    return shared / (sum((b[2] - b[0]) * (b[3] - b[1]) for b in (one, other)) - shared)
