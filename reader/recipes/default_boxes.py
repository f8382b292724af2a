"""The default boxes of SSD300 and their matching to ground truth, relative to the image."""

import math
from functools import cache
from itertools import pairwise

import numpy as np

from .overlaps import Floats, Grid, Ints

_SIDE = 300
_GRIDS = (38, 19, 10, 5, 3, 1)
_STEPS = (8, 16, 32, 64, 100, 300)
_SCALES = (21, 45, 99, 153, 207, 261, 315)
_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
_THRESHOLD = 0.5


@cache
def default_boxes() -> tuple[Floats, Grid]:
    """The 8,732 boxes as (cx, cy, w, h) by level, shape, row and column, and their grid."""
    boxes, planes, count = [], [], 0
    for cells, step, scales, ratios in zip(_GRIDS, _STEPS, pairwise(_SCALES), _RATIOS, strict=True):
        side, following = (scale / _SIDE for scale in scales)
        shapes = [(side, side), (math.sqrt(side * following),) * 2]
        for root in map(math.sqrt, ratios):
            shapes += [(side * root, side / root), (side / root, side * root)]
        centres = (np.arange(cells) + 0.5) * step / _SIDE
        for width, height in shapes:
            boxes.append(
                np.stack(np.broadcast_arrays(centres, centres[:, None], width, height), -1)
            )
            planes.append(count + np.arange(cells**2).reshape(cells, cells).T)
            count += cells**2
    centred = np.concatenate([each.reshape(-1, 4) for each in boxes]).clip(0, 1).astype(np.float32)
    centre, half = centred[:, :2], centred[:, 2:] / 2
    return centred, Grid(np.hstack([centre - half, centre + half]), planes)


def targets(boxes: Floats, labels: Ints) -> tuple[Floats, Ints]:
    """For ground truth as corners, each default box's (cx, cy, w, h) and label.

    Of two objects that claim the same default box the later gets it, as in MLPerf's reference.
    """
    defaults, grid = default_boxes()
    box, anchor, iou = grid.pairs(boxes, _THRESHOLD)
    claims = np.full(len(boxes), -1)
    claims[box] = anchor
    claimants = (claims >= 0).nonzero()[0]
    strong = iou.searchsorted(np.float32(_THRESHOLD), "right")
    box = np.concatenate([box[strong:], claimants])
    anchor = np.concatenate([anchor[strong:], claims[claimants]])
    low, high = boxes[:, :2], boxes[:, 2:]
    matched_boxes, matched_labels = defaults.copy(), np.zeros(len(defaults), np.int64)
    matched_boxes[anchor] = np.concatenate([(low + high) / 2, high - low], axis=1)[box]
    matched_labels[anchor] = labels[box]
    return matched_boxes, matched_labels
