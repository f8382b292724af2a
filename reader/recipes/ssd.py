"""The `ssd` recipe: the input of MLPerf's single-shot detector."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc
import torch

from shards.checks import whole
from shards.errors import OptionError, SampleError
from shards.format.blocks import Sample

from ..stream.stream import Stream
from ..transform.decode.augment.steps import Jitter
from . import annotations, common
from .annotations import Id
from .default_boxes import default_boxes, targets
from .job import Job
from .overlaps import areas

# The IoU that every box must exceed. None leaves the image whole, and -1 is no threshold.
_CROP_MODES = (None, 0.1, 0.3, 0.5, 0.7, 0.9, -1)
_JITTER = Jitter((0.875, 1.125), (0.5, 1.5), (0.5, 1.5), (-0.05, 0.05))


def ssd(job: Job, *, image_size: int = 300) -> Stream:
    """Batches of `image` with `boxes` and `labels` to train, else with `image_id` and `size`."""
    side = whole("image_size", image_size)
    categories = [category["id"] for category in job.dataset.metadata.get("categories", ())]
    job.attributes["label_to_category"] = dict(enumerate(categories, 1))
    job.attributes["default_boxes"] = torch.tensor(default_boxes()[0])
    finish: Callable[[Sample], Sample | None] = partial(_for_evaluation, side)
    if job.training:
        annotations.require_annotations(job.dataset)
        if not categories:
            raise OptionError(
                f'{job.dataset!r} has no metadata["categories"] to number the labels by. '
                "Several datasets need the same list."
            )
        if "num_objects" in job.dataset.columns:
            job.keep(pc.field("num_objects").is_null() | (pc.field("num_objects") > 0), "no box")
        finish = _ForTraining(side, {id: label for label, id in enumerate(categories, 1)})
    stream = job.stream(fields=common.image_and(job.dataset, "json"))
    return stream.decode("rgb8", only="image").map(finish)


def random_window(boxes: np.ndarray) -> np.ndarray:
    """A part of the image that suits these boxes. Both are corners from 0 to 1."""
    while (threshold := random.choice(_CROP_MODES)) is not None:
        width, height = random.uniform(0.3, 1), random.uniform(0.3, 1)
        left, top = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
        if not 0.5 <= width / height <= 2:
            continue
        window = np.array([left, top, left + width, top + height])
        shared = areas(_clipped(boxes, window))
        iou = shared / (areas(boxes) + width * height - shared)
        if (iou > threshold).all() and _centred_in(boxes, window).any():
            return window
    return np.array([0.0, 0, 1, 1])


def seen_through(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes whose centres lie in a window, clipped and relative to it, and a mask of them."""
    kept = _centred_in(boxes, window)
    origin, sides = np.tile(window[:2], 2), np.tile(window[2:] - window[:2], 2)
    return (_clipped(boxes[kept], window) - origin) / sides, kept


def _clipped(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return boxes.clip(window[[0, 1, 0, 1]], window[[2, 3, 2, 3]])


def _centred_in(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((window[:2] < centres) & (centres < window[2:])).all(axis=1)


@dataclass(frozen=True)
class _ForTraining:
    side: int
    labels: dict[Id, int]

    def __call__(self, sample: Sample) -> Sample | None:
        pixels, objects = common.image_of(sample), annotations.objects_of(sample)
        try:
            labels = np.array([self.labels[each.category_id] for each in objects], np.int64)
        except KeyError as error:
            raise SampleError(f"its category_id {error} is not among the categories") from None
        extent = np.tile(pixels.shape[1::-1], 2)
        boxes = (annotations.corners_of(objects) / extent).clip(0, 1)
        real = areas(boxes.astype(np.float32)) > 0
        if not real.any():
            return None  # The index counts objects, and does not know their sizes.
        window = random_window(boxes[real]) * extent
        # Outwards to whole pixels, so that the boxes move exactly as the picture does.
        window = np.concatenate([np.floor(window[:2]), np.ceil(window[2:])])
        boxes, kept = seen_through(boxes[real], window / extent)
        picture = common.picture_of(pixels, (self.side, self.side), tuple(window.tolist()))
        if random.random() < 0.5:
            picture.mirror()
            boxes = common.mirrored(boxes, 1)
        boxes, labels = targets(boxes.astype(np.float32), labels[real][kept])
        _JITTER(picture, random.Random(random.getrandbits(64)))
        image = common.normalised(picture)
        return {"__key__": sample["__key__"], "image": image, "boxes": boxes, "labels": labels}


def _for_evaluation(side: int, sample: Sample) -> Sample:
    pixels = common.image_of(sample)
    return {
        "__key__": sample["__key__"],
        "image": common.normalised(common.picture_of(pixels, (side, side))),
        "image_id": annotations.image_id_of(sample),
        "size": np.array(pixels.shape[:2]),
    }
