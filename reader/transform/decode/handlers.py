"""What `decode` may be given: webdataset's image specs, our decoders, and the user's functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from webdataset import autodecode

from shards.checks import choice
from shards.errors import OptionError
from shards.format import images

from . import pixels
from .crops import CenterCrop, Resize
from .file_decoder import FileDecoder

Handler = Callable[[str, bytes], Any]


@dataclass(frozen=True)
class ImageSpec:
    """Decodes as one of webdataset's image specs says, such as "pil", "rgb8" or "torchrgb"."""

    spec: str
    extensions: frozenset[str] | None = None  # None stands for those of all images.

    def takes(self, field: str) -> bool:
        if self.extensions is None:
            return images.is_image(field)
        return field.rpartition(".")[2].lower() in self.extensions

    def __call__(self, field: str, data: bytes) -> Any:
        if not self.takes(field):
            return None
        kind, element, mode = autodecode.imagespecs[self.spec]
        if kind == "pil":
            return images.decode(data, mode.upper())
        array = pixels.decode(data, mode.upper(), floats=element == "float")
        if array.shape[-1] == 1:
            array = array[..., 0]
        elif kind == "torch":
            array = np.moveaxis(array, -1, -3).copy()
        return torch.from_numpy(array) if kind == "torch" else array


def takes(handler: Any, field: str) -> bool:
    """Whether a handler is one of ours that decodes a field's files."""
    if isinstance(handler, FileDecoder):
        return handler.medium.holds(field)
    return isinstance(handler, ImageSpec) and handler.takes(field)


def checked(given: Sequence[Handler | str]) -> list[Any]:
    """The handlers, of which none may be left without files by an earlier one.

    `Resize(256), CenterCrop(224)` become one crop, with the meaning that they have in torchvision.
    """
    kept: list[Any] = []
    handler: Any
    for handler in map(_handler, given):
        name = handler.medium.name if isinstance(handler, FileDecoder) else None
        first = next((each for each in kept if name and takes(each, name)), None)
        if first is None:
            kept.append(handler)
            continue
        is_pair = (type(first), type(handler)) == (Resize, CenterCrop)
        if not is_pair or np.ndim(first.size) or handler.resize:
            raise idle(handler, repr(getattr(first, "spec", first)))
        kept[kept.index(first)] = CenterCrop(handler.size, first.size)
    return kept


def idle(handler: FileDecoder, earlier: str) -> OptionError:
    """The error for a decoder that would never get a file."""
    return OptionError(
        f"{handler!r} would do nothing, since {earlier} takes every {handler.medium.noun} first. "
        "A file gets one crop or decoder: give only that one, or all steps in one Transform. For "
        "different fields, call decode for each with only=."
    )


def _handler(handler: Handler | str) -> Handler:
    if isinstance(handler, autodecode.ImageHandler):
        usual = handler.extensions == set(autodecode.IMAGE_EXTENSIONS)
        return ImageSpec(handler.imagespec, None if usual else frozenset(handler.extensions))
    if isinstance(handler, str):
        return ImageSpec(choice("An image spec", handler, autodecode.imagespecs))
    if isinstance(handler, type) or not callable(handler):
        raise OptionError(
            "decode takes image specs, crops, Transform, Audio, Clip and handlers; "
            f"got {handler!r}."
        )
    if type(handler).__module__.startswith("torchvision.transforms"):
        raise OptionError(
            f"To decode with a {type(handler).__name__}, wrap it in shards.Transform."
        )
    return handler
