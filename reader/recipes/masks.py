"""An object's mask, and the part of it within its box."""

from typing import Annotated

import msgspec
import numpy as np

from shards.errors import SampleError

from .annotations import Coordinate, Object, decoded
from .common import vision

BORDER = 2


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0)]]


def mask_of(annotation: Object, height: int, width: int) -> np.ndarray | None:
    """An object's pixels as uint8 [height, width], or None if it has only a box."""
    coco = vision("pycocotools.mask")
    shape = decoded(annotation.segmentation, list[list[Coordinate]] | _Runs | None)
    if not shape:
        return None
    if isinstance(shape, list):
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        polygons = [polygon for polygon in shape if len(polygon) >= 6]
        if not polygons:
            return np.zeros((height, width), np.uint8)
        return coco.decode(coco.merge(coco.frPyObjects(polygons, height, width)))
    runs = {"size": [height, width], "counts": shape.counts}
    fits = shape.size == (height, width)
    if fits and isinstance(shape.counts, list):
        fits = sum(shape.counts) == height * width
        runs = coco.frPyObjects(runs, height, width) if fits else runs
    # Where packed runs end early, pycocotools leaves the pixels as they lay in memory.
    if not fits or np.count_nonzero(mask := coco.decode(runs)) != coco.area(runs):
        raise SampleError(f"a mask does not cover its image of {width} x {height} pixels")
    return mask


def sampled(mask: np.ndarray, box: np.ndarray, side: int) -> np.ndarray:
    """The mask, read bilinearly at the centres of side x side cells of a box (x1, y1, x2, y2)."""
    above, below, down = _neighbours(box[1], box[3], side, mask.shape[0])
    left, right, across = _neighbours(box[0], box[2], side, mask.shape[1])
    lines = mask.T  # pycocotools stores columns.
    lines = lines[left] * (1 - across[:, None]) + lines[right] * across[:, None]
    return (lines[:, above] * (1 - down) + lines[:, below] * down).T


def _neighbours(start: float, stop: float, count: int, length: int) -> tuple[np.ndarray, ...]:
    """The pixels on either side of each cell's centre, and the weight of the second."""
    places = (start + (np.arange(count) + 0.5) * (stop - start) / count - 0.5).clip(0, length - 1)
    before = places.astype(np.int64)
    return before, np.minimum(before + 1, length - 1), (places - before).astype(np.float32)
