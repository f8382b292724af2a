"""The `maskrcnn` recipe: images, masks and proposal targets, as in Amazon SageMaker CV."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow.compute as pc
import torch
from torch.nn.functional import interpolate, pad

from shards.checks import whole
from shards.errors import OptionError
from shards.format.blocks import Sample

from ..stream.stream import Stream
from . import annotations, common, masks
from .anchors import Anchors, Sampling, targets
from .annotations import Object
from .job import Job

_MOST_LEVELS = 12
_USUAL_INSTANCES = 100

_log = logging.getLogger("shards")


def maskrcnn(
    job: Job,
    *,
    image_size: int | Sequence[int] = (832, 1344),
    min_level: int = 2,
    max_level: int = 6,
    num_scales: int = 1,
    anchor_scale: float = 8.0,
    aspect_ratios: Sequence[Sequence[float]] = ((1, 1), (1.4, 0.7), (0.7, 1.4)),
    rpn_positive_overlap: float = 0.7,
    rpn_negative_overlap: float = 0.3,
    rpn_batch_size_per_im: int = 256,
    rpn_fg_fraction: float = 0.5,
    gt_mask_size: int = 112,
    max_instances: int | None = None,
    num_classes: int = 91,
    include_mask: bool = True,
    skip_crowd_during_training: bool = True,
    use_category: bool = True,
    augment_input_data: bool = True,
    include_groundtruth_in_features: bool = False,
    visualize_images_summary: bool = False,
) -> Stream:
    """Batches of `images`, `source_ids` and `image_info`, and in training the targets."""
    sides = (image_size, image_size) if isinstance(image_size, int) else image_size
    height, width = (whole("image_size", n) for n in common.two("image_size", sides, "(H, W)"))
    levels = range(whole("min_level", min_level, 0), whole("max_level", max_level, min_level) + 1)
    common.number("max_level", max_level, 0, _MOST_LEVELS)
    anchors = Anchors(
        size=(height + -height % 2**max_level, width + -width % 2**max_level),
        levels=levels,
        num_scales=whole("num_scales", num_scales),
        anchor_scale=common.number("anchor_scale", anchor_scale, 0.1),
        aspect_ratios=_ratios(aspect_ratios),
    )
    positive = common.number("rpn_positive_overlap", rpn_positive_overlap, 0.01, 1)
    count = whole("rpn_batch_size_per_im", rpn_batch_size_per_im)
    sampling = Sampling(
        positive_overlap=positive,
        negative_overlap=common.number("rpn_negative_overlap", rpn_negative_overlap, 0, positive),
        count=count,
        most_positives=common.share(count, common.number("rpn_fg_fraction", rpn_fg_fraction, 0, 1)),
    )
    cuts = max_instances is not None
    finish = _Finish(
        image_size=(height, width),
        anchors=anchors,
        sampling=sampling,
        mask_size=whole("gt_mask_size", gt_mask_size),
        max_instances=whole("max_instances", max_instances) if cuts else _most_objects(job),
        cuts=cuts,
        num_classes=whole("num_classes", num_classes),
        training=job.training,
        with_masks=job.training and include_mask,
        drop_crowds=job.training and skip_crowd_during_training,
        one_class=job.training and not use_category,
        augment=job.training and augment_input_data,
        with_truth=include_groundtruth_in_features,
        with_pictures=visualize_images_summary,
    )
    if job.training or include_groundtruth_in_features:
        annotations.require_annotations(job.dataset)
    if finish.with_masks:
        common.vision("pycocotools.mask")  # Fails now rather than in a worker.
    categories = job.dataset.metadata.get("categories", ())
    if job.training and use_category and any(each["id"] == 0 for each in categories):
        _log.warning("One category has the id 0. Add 1 to gt_classes if that is your background.")
    job.attributes["anchors"] = torch.tensor(anchors.grid.corners)
    stream = job.stream(fields=common.image_and(job.dataset, "json"))
    return stream.decode("rgb8", only="image").map(finish)


def fitted(size: tuple[int, int], limit: tuple[int, int]) -> tuple[tuple[int, int], float]:
    """The size of an image that is scaled to just fit `limit`, and the scale."""
    scale = min(map(Fraction, limit, size))  # In floats, 401 * (832 / 401) is less than 832.
    height, width = (max(math.floor(side * scale), 1) for side in size)
    return (height, width), float(scale)


def _most_objects(job: Job) -> int:
    """Enough slots for every image's objects, as far as the index knows."""
    if "num_objects" not in job.dataset.columns:
        return _USUAL_INSTANCES
    most = pc.max(job.dataset.index("num_objects")["num_objects"]).as_py()
    return max(most or 0, _USUAL_INSTANCES)


def _ratios(ratios: Sequence[Sequence[float]]) -> tuple[tuple[float, float], ...]:
    if not isinstance(ratios, list | tuple) or not ratios:
        raise OptionError(f"aspect_ratios must be a list of (x, y) factors, got {ratios!r}.")
    name = "Each of aspect_ratios"
    pairs = [common.two(name, ratio, "(x factor, y factor)") for ratio in ratios]
    return tuple((common.number(name, x, 0.01), common.number(name, y, 0.01)) for x, y in pairs)


@dataclass(frozen=True, kw_only=True)
class _Finish:
    image_size: tuple[int, int]
    anchors: Anchors
    sampling: Sampling
    mask_size: int
    max_instances: int
    cuts: bool  # Whether the user has asked for further objects to be cut.
    num_classes: int
    training: bool
    with_masks: bool
    drop_crowds: bool
    one_class: bool
    augment: bool
    with_truth: bool
    with_pictures: bool

    def __call__(self, sample: Sample) -> Sample:
        pixels = common.image_of(sample)
        size = pixels.shape[:2]
        new_size, scale = fitted(size, self.image_size)
        flip, noise = (self.augment and random.random() < 0.5 for _ in range(2))
        image = common.normalised(common.picture_of(pixels))
        if flip:
            image = image.flip(-1)
        if noise:
            image *= torch.empty_like(image).normal_(1, 0.2)
        image = interpolate(image[None], new_size, mode="bilinear", antialias=scale < 1)[0]
        result = {
            "__key__": sample["__key__"],
            "images": self._padded(image),
            "source_ids": annotations.image_id_of(sample),
            "image_info": np.array([*new_size, 1 / scale, *size], np.float32),
        }
        if self.with_pictures:
            picture = torch.from_numpy(common.picture_of(pixels, new_size).pixels())
            result["orig_images"] = self._padded(picture.flip(-1) if flip else picture)
        if self.training or self.with_truth:
            result |= self._truth(sample, size, scale, flip)
        return result

    def _padded(self, image: torch.Tensor) -> torch.Tensor:
        height, width = self.anchors.size
        return pad(image, (0, width - image.shape[2], 0, height - image.shape[1]))

    def _truth(self, sample: Sample, size: tuple[int, int], scale: float, flip: bool) -> Sample:
        key, objects = sample["__key__"], annotations.objects_of(sample)
        objects = [each for each in objects if not (self.drop_crowds and each.iscrowd)]
        classes = [self._class_of(each, key) for each in objects]
        if (extra := len(objects) - self.max_instances) > 0:
            if not self.cuts:
                raise OptionError(
                    f"Sample {key!r} has {len(objects)} objects, and there are slots for "
                    f"{self.max_instances}. Set max_instances to the most that an image has."
                )
            _log.warning(
                "Sample %r: cut %d of %d objects to stay within max_instances.",
                *(key, extra, len(objects)),
            )
            objects, classes = objects[:-extra], classes[:-extra]
        corners = annotations.corners_of(objects)
        boxes = common.mirrored(corners, size[1]) if flip else corners
        boxes = (boxes[:, [1, 0, 3, 2]] * scale).astype(np.float32)
        truth: Sample = {
            "gt_boxes": self._slots(boxes, -1),
            "gt_classes": self._slots(np.array(classes, np.int64), -1),
        }
        if self.with_truth:
            crowds = np.array([bool(each.iscrowd) for each in objects], bool)
            truth |= {"gt_is_crowd": self._slots(crowds, False), "num_gt": len(objects)}
        if self.with_masks:
            crops = self._masks(objects, corners, size, key)
            truth["cropped_gt_masks"] = self._slots(crops[..., ::-1] if flip else crops, -1)
        if self.training:
            rng = np.random.default_rng(random.getrandbits(64))
            both = targets(self.anchors.grid, boxes, self.sampling, rng)
            for name, values in zip(("score", "box"), both, strict=True):
                for level, part in self.anchors.by_level(values).items():
                    truth[f"{name}_targets_{level}"] = part
        return truth

    def _class_of(self, annotation: Object, key: str) -> int:
        number = 1 if self.one_class else annotation.category_id
        if not self.one_class and not (isinstance(number, int) and 0 <= number < self.num_classes):
            raise OptionError(
                f"Sample {key!r} has the class id {number!r}, but num_classes={self.num_classes} "
                f"allows 0 to {self.num_classes - 1}. Raise it, or set use_category=False."
            )
        return int(number)

    def _masks(
        self, objects: list[Object], corners: np.ndarray, size: tuple[int, int], key: str
    ) -> np.ndarray:
        side = self.mask_size + 2 * masks.BORDER
        crops = np.zeros((len(objects), side, side), np.float32)
        inner = crops[:, masks.BORDER : -masks.BORDER, masks.BORDER : -masks.BORDER]
        for crop, annotation, box in zip(inner, objects, corners, strict=True):
            if (box[2:] > box[:2]).all():
                mask = masks.mask_of(annotation, *size)
                if mask is None:
                    raise OptionError(
                        f"Sample {key!r} has an object without a segmentation. "
                        "To train on boxes alone, set include_mask=False."
                    )
                crop[:] = masks.sampled(mask, box, self.mask_size)
        return crops

    def _slots(self, values: np.ndarray, unused: int) -> np.ndarray:
        slots = np.full((self.max_instances, *values.shape[1:]), unused, values.dtype)
        slots[: len(values)] = values
        return slots
