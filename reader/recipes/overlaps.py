"""Which boxes overlap which anchors, without comparing all pairs.

Anchors of one shape lie on a plane of rows and columns, so an intersection is a row's overlap
times a column's. That bounds the IoU of each row and column, and leaves few pairs to compute.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_NEARLY_NOTHING = np.float32(1e-18)  # Can be divided by.


class Pairs(NamedTuple):
    """Boxes and anchors by rising IoU, with the earlier anchor or box last among equals.

    Assigning through a repeated index keeps the last value. So `best[anchor] = box` gives each
    anchor its first best box, and `best[box] = anchor` each box its first best anchor.
    """

    box: Ints
    anchor: Ints
    iou: Floats


class Grid:
    """Anchors as float32 `corners` [N, 4]: the low ends of two axes, and then the high ends.

    Each of `planes` holds the numbers of the anchors of one shape, laid out along those two axes.
    """

    def __init__(self, corners: Floats, planes: Sequence[Ints]) -> None:
        self.corners = corners
        self._areas = areas(corners)
        # A line is a row or column of a plane. Both axes get as many, the spare ones empty.
        self._lengths = np.array([max(plane.shape) for plane in planes])
        self._starts = self._lengths.cumsum() - self._lengths
        self._lines = int(self._lengths.sum())
        self._low, self._high = np.zeros((2, 2, 1, self._lines), np.float32)
        self._offsets = np.zeros((2, self._lines), np.int64)  # A row's and a column's add up.
        for start, plane in zip(self._starts, planes, strict=True):
            for axis, anchors in enumerate((plane[:, 0], plane[0])):
                lines = slice(start, start + len(anchors))
                self._low[axis, 0, lines] = corners[anchors, axis]
                self._high[axis, 0, lines] = corners[anchors, axis + 2]
                self._offsets[axis, lines] = anchors - axis * plane[0, 0]
        # From each line to the first of its plane, and to the first of the next.
        bounds = np.repeat([self._starts, self._starts + self._lengths], self._lengths, axis=1)
        self._to_bounds = bounds - np.arange(self._lines)
        # Rounding makes the areas on a plane differ a little, which the bounds must allow for.
        self._plane_areas = np.array([self._areas[plane].max() for plane in planes])
        least = np.array([self._areas[plane].min() for plane in planes])
        self._margin = (least / self._plane_areas).min() * np.float32(0.9999)

    def pairs(self, boxes: Floats, threshold: float) -> Pairs:
        """All overlapping pairs whose IoU reaches `threshold` or is the box's best, and a few more.

        Each IoU has the same bits as from torchvision's `box_iou`, so ties fall the same way.
        """
        ends = boxes.T[:, :, None]
        overlap = np.minimum(ends[2:], self._high)  # [axis, box, line]
        overlap -= np.maximum(ends[:2], self._low)
        box_areas = areas(boxes)
        enough = overlap > self._least_overlap(overlap, box_areas, threshold)
        rows, columns = enough[0].ravel().nonzero()[0], enough[1].ravel().nonzero()[0]

        # Pair each row that is left with the columns of the same box and plane.
        first, stop = columns.searchsorted(rows + self._to_bounds.take(rows % self._lines, axis=1))
        counts = stop - first
        rows = rows.repeat(counts)
        columns = columns[(stop - counts.cumsum()).repeat(counts) + np.arange(len(rows))]

        box = rows // self._lines
        base = box * self._lines
        anchor = self._offsets[0][rows - base] + self._offsets[1][columns - base]
        shared = overlap[0].take(rows) * overlap[1].take(columns)
        iou = shared / (box_areas[box] + self._areas[anchor] - shared)
        # Positive floats sort as their bits do.
        order = (anchor - (iou.view(np.int32).astype(np.int64) << 32)).argsort(kind="stable")[::-1]
        return Pairs(box[order], anchor[order], iou[order])

    def _least_overlap(self, overlap: Floats, box_areas: Floats, threshold: float) -> Floats:
        """What a line needs, even if it meets the best line of the other axis."""
        most = np.maximum(np.maximum.reduceat(overlap, self._starts, axis=2), _NEARLY_NOTHING)
        both = box_areas[:, None] + self._plane_areas
        # The intersection over the sum of both areas is IoU / (1 + IoU), which rises with IoU.
        best = (most[0] * most[1] / both).max(axis=1, keepdims=True)
        wanted = np.minimum(best, threshold / (1 + threshold)) * self._margin
        return (wanted * both / most[::-1]).repeat(self._lengths, axis=2)


def areas(corners: Floats) -> Floats:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])
