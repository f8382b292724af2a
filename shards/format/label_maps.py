"""Masks: images whose pixels are labels, which may never be blended."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from shards.errors import SampleError
from shards.format import images

FIELD = "mask.png"
METADATA = "masks"  # The entry of a dataset's metadata that lists its fields of masks.
MODES = ("1", "L", "P", "I", "I;16", "I;16B")  # Pillow's modes with one whole number a pixel.


def fields_in(metadata: Mapping[str, Any]) -> list[str]:
    """The fields that a dataset's metadata names as masks."""
    listed = metadata.get(METADATA)
    names = listed if isinstance(listed, list) else []
    return [name for name in names if isinstance(name, str) and images.is_image(name)]


def decode(data: bytes) -> np.ndarray:
    """Decode a mask's labels as [height, width], in a type that is wide enough for them."""
    return labels_of(images.decode(data, None))


def labels_of(image: Image.Image) -> np.ndarray:
    """A palette's indices, grey values, or R + 256 G + 65,536 B as in COCO's panoptic masks."""
    if image.mode in MODES:
        values = np.asarray(image)
        return (values != 0).astype(np.uint8) if image.mode == "1" else values
    if image.mode == "LA":
        return np.asarray(image)[..., 0]
    if image.mode not in ("RGB", "RGBA"):
        raise SampleError(
            f"a mask must hold whole numbers or colours, but its mode is {image.mode}"
        )
    return (np.asarray(image.convert("RGBA")).view("<u4")[..., 0] & 0xFFFFFF).astype(np.int32)


def encode(labels: np.ndarray) -> bytes:
    """Encode labels as a PNG that `decode` gives back exactly."""
    least, most = int(labels.min()), int(labels.max())
    if least < 0 or most >= 1 << 24:
        raise SampleError(f"a mask's labels must lie from 0 to 2^24 - 1, not {least} to {most}")
    if most >= 1 << 16:
        return images.encode("png", labels.astype("<u4")[..., None].view(np.uint8)[..., :3])
    return images.encode("png", labels.astype(np.uint8 if most < 256 else np.uint16))


def aligned(labels: np.ndarray, photo: images.Header) -> np.ndarray:
    """Line labels up with the upright photo. If they have its stored size, they turn with it."""
    if labels.shape == (photo.height, photo.width):
        return labels
    if photo.orientation > 4 and labels.shape == (photo.width, photo.height):
        whole = Image.fromarray(labels.astype(np.int32))
        return np.asarray(images.upright(whole, photo.orientation))
    raise SampleError(
        f"it has {labels.shape[1]} x {labels.shape[0]} pixels, but its image has "
        f"{photo.width} x {photo.height}, so the two would not line up"
    )
