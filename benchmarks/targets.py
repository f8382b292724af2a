"""Images a second of target assignment on one thread, against all-pairs IoU in torchvision."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import shards
from benchmarks import plain_targets
from benchmarks.inputs import Inputs
from shards.reader.recipes import anchors, annotations, default_boxes
from shards.reader.recipes.maskrcnn import fitted

ANCHORS = anchors.Anchors(
    size=(832, 1344),
    levels=range(2, 7),
    num_scales=1,
    anchor_scale=8.0,
    aspect_ratios=((1, 1), (1.4, 0.7), (0.7, 1.4)),
)
SAMPLING = anchors.Sampling(
    positive_overlap=0.7, negative_overlap=0.3, count=256, most_positives=128
)
_MOST_IMAGES = 200


def measure(
    coco_dataset_path: str | os.PathLike[str], seconds: float = 2.0
) -> dict[str, dict[str, float]]:
    """Each recipe's rate in each implementation, over at least `seconds` of processor time."""
    for_ssd, for_maskrcnn = real_boxes(shards.Dataset(coco_dataset_path))
    defaults, grid = default_boxes.default_boxes()
    rng = np.random.default_rng(0)
    plain_ssd = partial(
        plain_targets.ssd_targets,
        defaults=torch.tensor(defaults),
        default_corners=torch.tensor(grid.corners),
    )
    plain_maskrcnn = partial(
        plain_targets.maskrcnn_targets, anchors=torch.tensor(ANCHORS.grid.corners), rng=rng
    )
    own_maskrcnn = partial(anchors.targets, ANCHORS.grid, sampling=SAMPLING, rng=rng)
    cases = {
        "ssd": (default_boxes.targets, plain_ssd, for_ssd),
        "maskrcnn": (own_maskrcnn, plain_maskrcnn, for_maskrcnn),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {
            name: {
                "shardstream": _rate(own, images, seconds),
                "torchvision": _rate(plain, [[*map(torch.tensor, i)] for i in images], seconds),
            }
            for name, (own, plain, images) in cases.items()
        }
    finally:
        torch.set_num_threads(threads)


def real_boxes(dataset: shards.Dataset) -> tuple[list[Any], list[Any]]:
    """Each recipe's arguments for the first images that have objects, not augmented."""
    for_ssd, for_maskrcnn = [], []
    sizes = dataset.index(["height", "width"]).to_pylist()
    for sample, size in zip(dataset, sizes[:_MOST_IMAGES], strict=False):
        if objects := annotations.objects_of(sample):
            height, width = size["height"], size["width"]
            corners = annotations.corners_of(objects)
            relative = (corners / [width, height, width, height]).astype(np.float32)
            for_ssd.append((relative, np.array([each.category_id for each in objects])))
            scale = fitted((height, width), ANCHORS.size)[1]
            single = corners[[not each.iscrowd for each in objects]]
            for_maskrcnn.append(((single[:, [1, 0, 3, 2]] * scale).astype(np.float32),))
    return for_ssd, for_maskrcnn


def _rate(assign: Callable[..., Any], images: Sequence[Any], seconds: float) -> float:
    assign(*images[0])
    start, count = time.process_time(), 0
    while not count or time.process_time() - start < seconds:
        for arguments in images:
            assign(*arguments)
        count += len(images)
    return count / (time.process_time() - start)


def on_coco(inputs: Inputs) -> dict[str, Any]:
    shards.convert(inputs.coco, inputs.scratch / "coco")
    return {
        "Images a second, targets on one thread": measure(inputs.scratch / "coco", inputs.scale)
    }
