"""`Window`: the part of an image that a crop or a resize shows, and at which size."""

from typing import NamedTuple, TypeVar

import numpy as np

Box = tuple[float, float, float, float]  # Left, top, right and bottom in the upright image.
Size = tuple[int, int]  # Height and width.
Numbers = TypeVar("Numbers", float, np.ndarray)


class Window(NamedTuple):
    """The `box` of an image of the size `image`, brought to `size`."""

    image: Size
    box: Box
    size: Size

    @classmethod
    def resizing(cls, image: Size, size: Size) -> "Window":
        """All of an image at another size."""
        return cls(image, (0, 0, image[1], image[0]), size)

    @property
    def is_whole(self) -> bool:
        """Whether nothing is cut off, so that fractions of the image keep their meaning."""
        return self.box == (0, 0, self.image[1], self.image[0])

    @property
    def changes_nothing(self) -> bool:
        return self.is_whole and self.size == self.image

    @property
    def factors(self) -> tuple[float, float]:
        """What widths and heights are multiplied by."""
        left, top, right, bottom = self.box
        return self.size[1] / (right - left), self.size[0] / (bottom - top)

    @property
    def area_factor(self) -> float:
        across, down = self.factors
        return across * down

    @property
    def moves(self) -> list["Window"]:
        """The steps to take in turn, of which a Chain has several."""
        return [self]

    def point(self, x: Numbers, y: Numbers) -> tuple[Numbers, Numbers]:
        """Where a point of the image lies in the result, which may be outside it."""
        across, down = self.factors
        return (x - self.box[0]) * across, (y - self.box[1]) * down

    def shows(self, x: float, y: float) -> bool:
        """Whether a point of the image is left after the cut."""
        left, top, right, bottom = self.box
        return self.is_whole or (left <= x <= right and top <= y <= bottom)

    def corners(self, left: float, top: float, right: float, bottom: float) -> Box:
        """What is left of a box of the image, in the result. One that is cut off has no area."""
        (left, top), (right, bottom) = self.point(left, top), self.point(right, bottom)
        if not self.is_whole:
            left, right = (min(max(x, 0), self.size[1]) for x in (left, right))
            top, bottom = (min(max(y, 0), self.size[0]) for y in (top, bottom))
        return left, top, right, bottom

    def drops(self, box: Box) -> bool:
        """Whether an object goes because of its box, whatever is left of its mask."""
        return False

    def pixels_shown(self, mask: np.ndarray) -> float:
        """How many of the pixels that are set in a mask are left after the cut."""
        left, top, right, bottom = map(round, self.box)
        return int(np.count_nonzero(mask[top:bottom, left:right]))

    def cut(self, labels: np.ndarray) -> np.ndarray:
        """An array of the image's size in the result, by the pixel nearest each centre."""
        left, top, right, bottom = self.box
        rows, columns = (
            (start + (2 * np.arange(count) + 1) * (stop - start) / (2 * count)).astype(np.intp)
            for start, stop, count in ((top, bottom, self.size[0]), (left, right, self.size[1]))
        )
        return labels[rows][:, columns]
