"""A model's own processor, which says what tokens stand for an image."""

import json
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image

from shards.checks import from_extra
from shards.errors import OptionError, SampleError
from shards.format import pixel_inputs
from shards.format.images import Header

from .documents import Document
from .tokenizer import Tokenizer, resolve_name, why_not_loaded

_TEXT_INPUTS = ("input_ids", "attention_mask")
_MOST_SIZES = 4096  # How many image sizes have their tokens cached.


class Processor:
    """A model's processor. `given` is a name on the Hub, a folder, or a transformers object."""

    def __init__(self, given: Any) -> None:
        is_name = isinstance(given, str | os.PathLike)
        self._wrapper = wrapper = _load(resolve_name(given)) if is_name else given
        if not all(getattr(wrapper, name, None) for name in ("image_processor", "image_token")):
            raise OptionError(
                f"The processor {given if is_name else type(given)!r:.200} does not put images "
                "into chats. For text alone, give --tokenizer."
            )
        self.tokenizer, self.template = Tokenizer(wrapper.tokenizer), wrapper.chat_template
        self._placeholder = str(wrapper.image_token)
        self._placeholder_id = self.tokenizer.backend.token_to_id(self._placeholder)
        self._by_size: dict[tuple[int, int], np.ndarray] = {}
        self._owner = os.getpid()
        self.description = self._probe_and_describe()

    def expand_images(self, document: Document, images: Sequence[Header]) -> Document:
        """Replace each image's placeholder in a document with that image's tokens."""
        ids, mask = document
        places = np.flatnonzero(ids == self._placeholder_id)
        if len(places) != len(images):
            raise SampleError(
                f"it has {len(images)} images, but the chat template gives {len(places)} places"
            )
        counts = np.ones(len(ids), np.int64)
        image_tokens = [self._tokens_of(h.width, h.height) for h in images]
        counts[places] = list(map(len, image_tokens))
        in_image = (ids == self._placeholder_id).repeat(counts)
        ids = ids.repeat(counts)
        ids[in_image] = np.concatenate([ids[:0], *image_tokens])
        return Document(ids, None if mask is None else mask.repeat(counts) & ~in_image)

    def _tokens_of(self, width: int, height: int) -> np.ndarray:
        """Return an image's tokens. They depend only on its size, so a blank image is processed."""
        if (width, height) not in self._by_size:
            if os.getpid() != self._owner:  # torch's threads do not survive a fork.
                import_module("torch").set_num_threads(1)
            if len(self._by_size) == _MOST_SIZES:
                self._by_size.clear()
            blank = Image.new("RGB", (width, height))
            made = self._process(self._placeholder, [blank], do_normalize=False, do_rescale=False)
            self._by_size[width, height] = made["input_ids"][0].numpy()
        return self._by_size[width, height]

    def _probe_and_describe(self) -> dict[str, Any]:
        """Return what a reader needs to make the pixel inputs, after checking them on a probe."""
        images = [Image.radial_gradient("L").convert("RGB").resize((n, 64)) for n in (48, 160)]
        text = f"A{self._placeholder}\nand{self._placeholder}"
        try:
            expected = self._process(text, images)
            names = [name for name in expected if name not in _TEXT_INPUTS]
            settings = json.loads(self._wrapper.image_processor.to_json_string())
            description = {"settings": settings, "inputs": names}
            shape = expected["input_ids"].shape
            # Inputs shaped like the ids are masks within an image, and grids give positions.
            if unsupported := [n for n in names if expected[n].shape[:2] == shape or "grid" in n]:
                raise SampleError(
                    f"its model needs {unsupported[0]}, which a packed batch does not have"
                )
            ids = self.tokenizer.backend.encode(text, add_special_tokens=False).ids
            headers = [Header("", *image.size, 1) for image in images]
            expanded = self.expand_images(Document(np.array(ids)), headers).ids
            pixels = pixel_inputs.PixelInputs(description)(images)
            if expanded.tolist() != expected["input_ids"][0].tolist():
                raise SampleError("an image's tokens depend on the text around it")
            if not all(pixels[name].equal(expected[name]) for name in names):
                raise SampleError("its pixels do not follow from its image processor alone")
        except (SampleError, KeyError) as error:
            raise OptionError(
                f"The chats of {type(self._wrapper).__name__} cannot be packed: {error}."
            ) from None
        return description

    def _process(self, text: str, images: list[Image.Image], **options: bool) -> Any:
        try:
            return self._wrapper(
                text=[text],
                images=[images],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # Each model's processor has errors of its own.
            raise SampleError(f"the processor fails ({error!s:.200})") from None


def _load(name: str) -> Any:
    library = from_extra("transformers", "text")
    try:
        return library.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub's client and the parsers have errors of their own.
        raise OptionError(
            f"The processor {name!r} cannot be loaded ({why_not_loaded(error)}). Give a name on "
            "the Hugging Face Hub, or a folder."
        ) from None
