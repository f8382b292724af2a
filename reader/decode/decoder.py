"""The `decode` stage: webdataset's handlers, with upright images and without pickles."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from webdataset import autodecode

from shards.checks import choice
from shards.errors import OptionError, SampleError, ShardsError
from shards.format import images, values
from shards.format.blocks import Sample

from . import pixels
from .crops import Crop

Handler = Callable[[str, bytes], Any]


@dataclass(frozen=True)
class _ImageHandler:
    """Decodes as one of webdataset's image specs says, such as "pil", "rgb8" or "torchrgb"."""

    spec: str

    def __call__(self, field: str, data: bytes) -> Any:
        if not images.is_image(field):
            return None
        kind, element, mode = autodecode.imagespecs[self.spec]
        if kind == "pil":
            return images.decode(data, mode.upper())
        array = pixels.decode(data, mode.upper())
        if element == "float":
            array = array.astype(np.float32) / 255
        if mode == "l":
            array = array[..., 0]
        if kind == "numpy":
            return array
        return torch.from_numpy(array if mode == "l" else array.transpose(2, 0, 1).copy())


class Decoder:
    """Decodes each field that holds bytes, with the first handler that knows it."""

    def __init__(
        self,
        handlers: Sequence[Handler | str],
        *,
        pre: Sequence[Handler] | None,
        post: Sequence[Handler] | None,
        only: str | Collection[str] | None,
        columns: Collection[str],
        allow_pickle: bool,
    ) -> None:
        given = [_handler(each) for each in (*(pre or ()), *handlers, *(post or ()))]
        self.draws = any(getattr(h, "draws", not isinstance(h, _ImageHandler)) for h in given)
        self._handlers = (
            [autodecode.gzfilter] * (pre is None) + given + [values.decode] * (post is None)
        )
        self._builtin = pre is None and post is None and all(map(_only_images, given))
        self._only = set(only.split()) if isinstance(only, str) else only
        self._columns, self._allow_pickle = frozenset(columns), allow_pickle

    def shortcut(self, fields: Collection[str]) -> "Shortcut | None":
        """A quicker way for samples that come as they are stored, with some of these fields."""
        if not self._builtin:
            return None
        wanted = [field for field in fields if self._only is None or field in self._only]
        decoders = {field: values.plain_decoder(field) for field in wanted}
        pictures = any(map(_only_images, self._handlers))
        rest = [f for f in wanted if values.is_special(f) or (pictures and images.is_image(f))]
        return Shortcut(
            {f: each for f, each in decoders.items() if each}, not rest and not self.draws
        )

    def __call__(self, sample: Sample) -> Sample:
        if not isinstance(sample, dict):
            raise OptionError("decode needs dict samples. Put it before to_tuple.")
        decoded = dict(sample)
        seed = random.getrandbits(64) if self.draws else 0
        for field, data in sample.items():
            wanted = self._only is None or field in self._only
            if wanted and type(data) is bytes and field[:2] != "__" and field not in self._columns:
                try:
                    decoded[field] = self._decode(f".{field}", data, decoded, seed)
                except Exception as error:
                    if isinstance(error, ShardsError) and not isinstance(error, SampleError):
                        raise
                    raise SampleError(f"field {field!r} cannot be decoded: {error}") from error
        return decoded

    def _decode(self, name: str, data: bytes, sample: Sample, seed: int) -> Any:
        for handler in self._handlers:
            if isinstance(handler, Crop):
                result = handler.apply(data, sample, seed) if images.is_image(name) else None
            elif handler is values.decode or handler is autodecode.basichandlers:
                return values.decode(name, data, self._allow_pickle)
            else:
                result = handler(name, data)
                if result is None and name == ".image" and handler is not autodecode.gzfilter:
                    result = handler(f".{images.read_header(data).extension}", data)
            if isinstance(result, autodecode.Continue):
                name, data = result.key, result.data
            elif result is not None:
                return result
        return data


@dataclass(frozen=True)
class Shortcut:
    """Decodes text, numbers and JSON a field at a time, ten times as fast as a stage can."""

    decoders: dict[str, Callable[[bytes], Any]]
    complete: bool  # Whether no other field needs decoding.

    def __call__(self, samples: list[Sample]) -> bool:
        try:
            for field, decode in self.decoders.items():
                for sample in samples:
                    if type(data := sample.get(field)) is bytes:
                        sample[field] = decode(data)
        except Exception:  # The stage will meet it again, and knows what to do about it.
            return False
        return self.complete


def _only_images(handler: Any) -> bool:
    return isinstance(handler, Crop | _ImageHandler)


def _handler(handler: Handler | str) -> Handler:
    if isinstance(handler, autodecode.ImageHandler):
        handler = handler.imagespec
    if isinstance(handler, str):
        return _ImageHandler(choice("An image spec", handler, autodecode.imagespecs))
    if isinstance(handler, type) or not callable(handler):
        raise OptionError(f"decode takes image specs, crops and handlers; got {handler!r}.")
    return handler
