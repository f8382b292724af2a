"""The `tables` recipe: table-structure recognition, as in Split, Embed and Merge."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow.compute as pc
import torch

from shards.checks import whole
from shards.errors import OptionError
from shards.format import bands
from shards.format.blocks import Sample

from ..order.options import Buckets
from ..stream.stream import Stream
from ..transform.collate import pad_collate
from . import common, table_targets
from .job import Job

_BUCKETED = ("width", "height", "cells")
_NO_BAND = "a row or column without a band"

_log = logging.getLogger("shards")


def tables(
    job: Job,
    *,
    max_pixel_nums: int = 800_000,
    max_batch_size: int = 8,
    bucket_seps: Sequence[int] = (50, 50, 50),
    vocab: Sequence[str] | Mapping[str, int] = table_targets.WORDS,
) -> Stream:
    """Batches of padded `images` with their cells' labels and spans, and their bands and gaps."""
    if not isinstance(bucket_seps, list | tuple) or len(bucket_seps) != len(_BUCKETED):
        raise OptionError(
            f"bucket_seps must be the steps of width, height and cell count, got {bucket_seps!r}."
        )
    steps = [whole("Each of bucket_seps", step) for step in bucket_seps]
    buckets = Buckets(
        budget=whole("max_pixel_nums", max_pixel_nums),
        max_batch_size=whole("max_batch_size", max_batch_size),
        edges=dict(zip(_BUCKETED, steps, strict=True)),
    )
    job.attributes["vocab"] = labels = table_targets.numbered(vocab)
    if job.training:
        _choose_samples(job, max_pixel_nums)
    stream = job.stream(
        fields=common.image_and(job.dataset, "json"),
        collate=_collate,
        buckets=buckets if job.training else None,
    )
    return stream.decode("rgb8").map(partial(_finished, labels, job.training))


def _choose_samples(job: Job, most_pixels: int) -> None:
    if bands.COLUMN not in job.dataset.columns:
        raise OptionError(
            f"{job.dataset!r} has no table structures to train on. "
            "Convert PubTabNet or LRC files with shards convert."
        )
    job.keep(pc.field("cells").is_valid(), "no labels")
    job.keep(pc.field(bands.COLUMN), _NO_BAND)
    job.keep(pc.field("width") * pc.field("height") <= most_pixels, "over max_pixel_nums")


def _finished(labels: Mapping[str, int], training: bool, sample: Sample) -> Sample | None:
    image = common.normalised(common.picture_of(common.image_of(sample)))
    size = image.shape[2], image.shape[1]
    table = sample.get("json")
    targets = table_targets.of_table(table, size, labels)
    if training and targets["rows_bg_spans"] is None:
        # The index is as it was converted, and repacking at a smaller size can close a thin band.
        _log.warning("Left out %r: %s.", sample["__key__"], _NO_BAND)
        return None
    own = {"__key__": sample["__key__"], "ids": sample["__key__"], "images": image}
    return own | {"images_size": size, "tables": table} | targets


def _collate(samples: list[Sample]) -> dict[str, Any]:
    batch: dict[str, Any] = {name: [sample[name] for sample in samples] for name in samples[0]}
    batch["images"], mask = _padded(batch["images"], 0)
    batch["images_mask"] = mask[:, None]
    if all(layout is None for layout in batch["layouts"]):
        return batch | dict.fromkeys(("cls_labels", "labels_mask", "layouts", "divide_labels"))
    labels = [torch.tensor(each or [], dtype=torch.int64) for each in batch["cls_labels"]]
    layouts = [torch.tensor(each or [[]], dtype=torch.int64) for each in batch["layouts"]]
    divides = [common.UNLABELLED if each is None else each for each in batch["divide_labels"]]
    batch["cls_labels"], batch["labels_mask"] = _padded(labels, 0)
    batch["layouts"], _ = _padded(layouts, -1)
    batch["divide_labels"] = torch.tensor(divides)
    return batch


def _padded(tensors: list[torch.Tensor], value: int) -> tuple[torch.Tensor, torch.Tensor]:
    """One tensor, and a mask of floats, which a model can resize and multiply by."""
    both = pad_collate([{"data": tensor} for tensor in tensors], value)
    return both["data"], both["data_mask"].float()
