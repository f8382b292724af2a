"""Fields whose pixels are labels: which they are, and cutting them as their image is cut."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from webdataset import autodecode

from shards.checks import choice
from shards.errors import OptionError, SampleError
from shards.format import images, label_maps, media
from shards.format.blocks import Sample

from .file_decoder import ImageDecoder
from .handlers import ImageSpec

_USUAL_MASKS = tuple(
    f"{name}.png" for name in ("mask", "seg", "segmentation", "label", "labels", "instances")
)


def mask_fields(
    masks: str | Collection[str] | None,
    listed: Collection[str],
    fields: Collection[str] | None,
    handlers: Sequence[Any],
) -> frozenset[str]:
    """The masks that were asked for, or else the `listed` ones. `fields` are all, if known.

    If none is listed, a crop goes by the usual names, since it would blend their labels.
    """
    if masks is None:
        has_crop = any(isinstance(handler, ImageDecoder) for handler in handlers)
        return frozenset(listed or _USUAL_MASKS * has_crop)
    masks = masks.split() if isinstance(masks, str) else masks
    if fields is not None:
        for field in masks:
            choice("A field of masks", field, list(filter(images.is_image, fields)))
    return frozenset(masks)


def decode_mask(
    handler: ImageDecoder | ImageSpec,
    field: str,
    data: bytes,
    files: Sample,
    notes: Sample,
    seed: int,
) -> Any:
    """A mask's labels, in the kind of container that its image gets.

    `files` are the sample's stored fields without its masks.
    """
    kind = "torch" if isinstance(handler, ImageDecoder) else autodecode.imagespecs[handler.spec][0]
    try:
        if kind == "pil":
            return images.decode(data, None)
        labels = label_maps.decode(data)
        if isinstance(handler, ImageDecoder):
            shown = notes.get(handler.WINDOWS, {}).get(_image_of(labels, files))
            labels = (shown[0] if shown else handler.window(notes, seed, *labels.shape)).cut(labels)
    except OptionError as error:
        raise OptionError(
            f"The mask {field!r} cannot follow its image: {error}. Leave it out with fields=."
        ) from None
    except SampleError as error:
        raise SampleError(f"the mask {field!r} cannot be decoded: {error}") from error
    labels = labels.astype(np.int64, order="C")
    return torch.from_numpy(labels) if kind == "torch" else labels


def _image_of(labels: np.ndarray, sample: Sample) -> str | None:
    """The field of a mask's image. A mask of another size would be cut from another box."""
    if main := media.IMAGE.main_field(
        name for name, value in sample.items() if type(value) is bytes
    ):
        _, width, height, _ = images.read_header(sample[main])
        if labels.shape != (height, width):
            raise SampleError(
                f"it has {labels.shape[1]} x {labels.shape[0]} pixels, but its image has "
                f"{width} x {height}"
            )
    return main
