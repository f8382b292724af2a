"""Target assignment by all-pairs IoU in torchvision: the tests' oracle and the baseline."""

import numpy as np
import torch
from torchvision.ops import box_convert, box_iou


def ssd_targets(
    boxes: torch.Tensor, labels: torch.Tensor, defaults: torch.Tensor, default_corners: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each default box's (cx, cy, w, h) and label, for at least one box as corners."""
    iou = box_iou(boxes, default_corners)
    best_iou, best_box = iou.max(dim=0)
    matched = best_iou > 0.5
    claims = iou.argmax(dim=1)
    best_box[claims] = torch.arange(len(boxes))
    matched[claims] = True
    chosen = best_box[matched]
    matched_boxes, matched_labels = defaults.clone(), torch.zeros(len(defaults), dtype=torch.int64)
    matched_boxes[matched] = box_convert(boxes, "xyxy", "cxcywh")[chosen]
    matched_labels[matched] = labels[chosen]
    return matched_boxes, matched_labels


def maskrcnn_targets(
    boxes: torch.Tensor,
    anchors: torch.Tensor,
    rng: np.random.Generator,
    positive_overlap: float = 0.7,
    negative_overlap: float = 0.3,
    count: int = 256,
    most_positives: int = 128,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each anchor's score and offsets, for boxes and anchors as corners."""
    best_iou, best_box = torch.zeros(len(anchors)), torch.zeros(len(anchors), dtype=torch.int64)
    if len(boxes):
        iou = box_iou(boxes, anchors)
        best_iou, best_box = iou.max(dim=0)
        overlaps, claims = iou.max(dim=1)
        claimants = overlaps.nonzero()[:, 0].flip(0)  # Backwards, so that the first one wins.
        best_box[claims[claimants]] = claimants
        best_iou[claims[claimants]] = 1
    positives = (best_iou >= positive_overlap).nonzero()[:, 0]
    negatives = (best_iou < negative_overlap).nonzero()[:, 0]

    scores = torch.full((len(anchors),), -1, dtype=torch.int32)
    chosen = rng.choice(positives.numpy(), min(len(positives), most_positives), replace=False)
    scores[chosen] = 1
    rest = min(len(negatives), count - len(chosen))
    scores[rng.choice(negatives.numpy(), rest, replace=False)] = 0

    have = box_convert(anchors[positives], "xyxy", "cxcywh")
    want = box_convert(boxes[best_box[positives]], "xyxy", "cxcywh")
    deltas = torch.zeros(len(anchors), 4)
    deltas[positives, :2] = (want[:, :2] - have[:, :2]) / have[:, 2:]
    deltas[positives, 2:] = (want[:, 2:] / have[:, 2:]).log()
    return scores, deltas
