"""How the images of tokenised chats become a model's inputs, as the dataset's metadata says.

The metadata holds the image processor's settings, and not only its name. So training needs no
download, and its pixels always fit the tokens that were counted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from shards.checks import from_extra
from shards.errors import OptionError
from shards.format import tokens
from shards.lazy import cached_property

MEMBER = "images"  # Of the tokenizer's entry in the metadata.


def described_in(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the image processor's `settings` and the names of its `inputs`, or an empty dict."""
    found: Any = tokens.tokenizer_of(metadata).get(MEMBER)
    is_whole = isinstance(found, dict) and isinstance(found.get("settings"), dict)
    return found if is_whole and isinstance(found.get("inputs"), list) else {}


class PixelInputs:
    """Turns images into the tensors that a model takes, given the result of `described_in`."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = description

    def __call__(self, images: Sequence[Image.Image]) -> dict[str, Any]:
        """Process a batch's images, which come as one list in the order of their tokens."""
        outputs = self._processor(images=list(images), return_tensors="pt")
        return {name: outputs[name] for name in self._description["inputs"]}

    @cached_property
    def _processor(self) -> Any:
        library, settings = from_extra("transformers", "text"), dict(self._description["settings"])
        name = str(settings.get("image_processor_type"))
        # A dataset chooses among transformers' own image processors, and can name no other code.
        kind: Any = getattr(library, name, None) if "ImageProcessor" in name else None
        if library.BaseImageProcessor not in getattr(kind, "__mro__", ()):
            raise OptionError(
                f"The dataset's images need {name!r:.80}, which is no image processor of "
                f"transformers {library.__version__}. Install the release that converted it."
            )
        return kind.from_dict(settings)
