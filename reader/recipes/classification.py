"""The `classification` recipe: ImageNet-style training, as in Megatron-LM's vision transformer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from shards.checks import choice, whole
from shards.errors import OptionError
from shards.format.blocks import Sample

from ..dataset.dataset import Dataset
from ..stream.stream import Stream
from ..transform.decode.augment.conversions import ToFloat
from ..transform.decode.augment.framing import Flip
from ..transform.decode.augment.steps import Convert, InTurn, Sometimes
from ..transform.decode.augment.transform import Transform
from ..transform.decode.augment.translation import translate
from ..transform.decode.crops import CenterCrop, RandomResizedCrop
from . import common
from .job import Job

_DTYPES = ("float32", "float16", "bfloat16")


def classification(
    job: Job,
    *,
    image_size: int = 224,
    dtype: str | torch.dtype = "float32",
    classes_fraction: float = 1,
    data_per_class_fraction: float = 1,
    crop_area: Sequence[float] = (0.08, 1.0),
    color_jitter: bool = True,
    auto_augment: bool = True,
    resize: int | None = None,
) -> Stream:
    """Batches of normalised `image` [B, 3, S, S] and int64 `label`."""
    side = whole("image_size", image_size)
    cast = getattr(torch, choice("dtype", str(dtype).removeprefix("torch."), _DTYPES))
    least, most = common.two("crop_area", crop_area, "(least, most)")
    least = common.number("The least crop_area", least, 0.0001, 1)
    area = least, common.number("The greatest crop_area", most, least, 1)
    centre = CenterCrop(side, resize)
    _choose_samples(
        job,
        common.number("classes_fraction", classes_fraction, 0, 1),
        common.number("data_per_class_fraction", data_per_class_fraction, 0, 1),
    )
    steps: list[Any] = [centre]
    if job.training:
        steps = [RandomResizedCrop(side, area), Sometimes((Flip(),), 0.5)]
    if job.training and (color_jitter or auto_augment):
        v2 = common.vision("torchvision.transforms.v2")
        steps += [v2.ColorJitter(0.4, 0.4, 0.4, 0.1)] * color_jitter
        steps += [v2.AutoAugment(v2.AutoAugmentPolicy.IMAGENET)] * auto_augment
    steps += [*map(Convert, common.NORMALISING), Convert(ToFloat(cast))]
    stream = job.stream(fields=common.image_and(job.dataset, "cls"))
    return stream.decode(Transform(InTurn(tuple(map(translate, steps))))).map(_finished)


def _choose_samples(job: Job, classes_fraction: float, per_class_fraction: float) -> None:
    """Labels are never renumbered, so that they mean the same in every split."""
    labels = _labels(job.dataset)
    names = job.dataset.metadata.get("classes")
    classes = np.arange(len(names)) if names else np.unique(labels[labels >= 0])
    classes = classes[: common.share(len(classes), classes_fraction)]
    job.attributes["num_classes"] = int(classes[-1]) + 1 if len(classes) else 0
    if job.training:
        job.keep(labels >= 0, "no label")
    if classes_fraction < 1:
        if not len(classes):
            raise OptionError(f"classes_fraction={classes_fraction} keeps no class. Raise it.")
        job.keep(np.isin(_labels(job.dataset), classes), "outside classes_fraction")
    if per_class_fraction < 1:
        by_key = pc.sort_indices(job.dataset.index("key")["key"]).to_numpy()
        kept = _first_of_each(_labels(job.dataset), by_key, per_class_fraction)
        job.keep(kept, "outside data_per_class_fraction")


def _labels(dataset: Dataset) -> np.ndarray:
    if "cls" not in dataset.columns:
        return np.full(len(dataset), common.UNLABELLED)
    return dataset.index("cls")["cls"].fill_null(common.UNLABELLED).to_numpy()


def _first_of_each(labels: np.ndarray, order: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of the rows that, in `order`, are within the first fraction of their class."""
    order = order[labels[order].argsort(kind="stable")]
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    kept = np.zeros(len(labels), bool)
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        kept[order[start : start + common.share(count, fraction)]] = True
    return kept


def _finished(sample: Sample) -> Sample:
    image, label = common.image_of(sample), common.label_of(sample)
    return {"__key__": sample["__key__"], "image": image, "label": label}
