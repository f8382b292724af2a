"""The anchors of a region proposal network, and their targets. Boxes are (y1, x1, y2, x2)."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .overlaps import Floats, Grid, Ints

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1


@dataclass(frozen=True, kw_only=True)
class Anchors:
    """Anchors by level, row, column, scale and ratio, on a size that the strides divide."""

    size: tuple[int, int]
    levels: range
    num_scales: int
    anchor_scale: float
    aspect_ratios: tuple[tuple[float, float], ...]  # Factors for x and y.

    def shape(self, level: int) -> tuple[int, int, int]:
        """A level's rows, columns, and anchors at each place."""
        height, width = self.size
        return height >> level, width >> level, self.num_scales * len(self.aspect_ratios)

    def by_level(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Cut values with a row for each anchor into [rows, columns, the rest] for each level."""
        shapes = {level: self.shape(level) for level in self.levels}
        parts = np.split(values, np.cumsum([*map(math.prod, shapes.values())])[:-1])
        return {
            level: part.reshape(*shape[:2], -1)
            for (level, shape), part in zip(shapes.items(), parts, strict=True)
        }

    @property
    def grid(self) -> Grid:
        """Made once in each process, so that it is not sent to workers."""
        return _grid(self)


@lru_cache(maxsize=4)
def _grid(anchors: Anchors) -> Grid:
    octave = 2 ** (np.arange(anchors.num_scales) / anchors.num_scales)
    factors = (octave[:, None, None] * np.array(anchors.aspect_ratios)[:, ::-1]).reshape(-1, 2)
    levels = []
    for level in anchors.levels:
        places = np.moveaxis(np.indices(anchors.shape(level)[:2]), 0, -1)[:, :, None]
        centre, half = (places + 0.5) * 2**level, anchors.anchor_scale * 2**level * factors / 2
        levels.append(np.concatenate([centre - half, centre + half], -1).reshape(-1, 4))
    corners = np.concatenate(levels).astype(np.float32)
    numbers = anchors.by_level(np.arange(len(corners))).values()
    return Grid(corners, [plane for level in numbers for plane in np.moveaxis(level, -1, 0)])


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Which anchors count as positive and negative, and how many of them an image trains on."""

    positive_overlap: float
    negative_overlap: float
    count: int
    most_positives: int


def targets(
    grid: Grid, boxes: Floats, sampling: Sampling, rng: np.random.Generator
) -> tuple[np.ndarray, Floats]:
    """Each anchor's score [N], and its offsets [N, 4] to the box that it matches."""
    positives, matches, taken = match(grid, boxes, sampling)
    total = len(grid.corners)
    scores = np.full(total, IGNORED, np.int32)
    chosen = rng.choice(positives, min(len(positives), sampling.most_positives), replace=False)
    scores[chosen] = POSITIVE
    # Nearly all anchors are negative: draw places among them, and step over those that are not.
    negatives = total - len(taken) if sampling.negative_overlap > 0 else 0
    places = rng.choice(negatives, min(negatives, sampling.count - len(chosen)), replace=False)
    scores[places + (taken - np.arange(len(taken))).searchsorted(places, "right")] = NEGATIVE
    deltas = np.zeros((total, 4), np.float32)
    deltas[positives] = offsets(grid.corners[positives], boxes[matches])
    return scores, deltas


def match(grid: Grid, boxes: Floats, sampling: Sampling) -> tuple[Ints, Ints, Ints]:
    """The positive anchors, the box of each, and all anchors that are positive or ignored.

    An anchor that is the best of several boxes goes to the first, as in TensorFlow's matcher.
    """
    box, anchor, iou = grid.pairs(boxes, sampling.negative_overlap)
    claims = np.full(len(boxes), -1)
    claims[box] = anchor
    claimants = (claims >= 0).nonzero()[0]
    limits = np.array([sampling.negative_overlap, sampling.positive_overlap], np.float32)
    near, strong = iou.searchsorted(limits)
    candidates = np.concatenate([claims[claimants], anchor[strong:][::-1]])
    positives, firsts = np.unique(candidates, return_index=True)
    matches = np.concatenate([claimants, box[strong:][::-1]])[firsts]
    return positives, matches, np.union1d(positives, anchor[near:])


def offsets(anchors: Floats, boxes: Floats) -> Floats:
    """(dy / h, dx / w, ln(h' / h), ln(w' / w)) from each anchor to its box."""
    sides, wanted = anchors[:, 2:] - anchors[:, :2], boxes[:, 2:] - boxes[:, :2]
    shift = (boxes[:, :2] + wanted / 2) - (anchors[:, :2] + sides / 2)
    return np.concatenate([shift / sides, np.log(wanted / sides)], axis=1)
