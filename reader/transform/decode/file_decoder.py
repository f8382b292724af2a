"""What our decoders of images, sounds and videos have in common."""

import random
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from shards.format.blocks import Sample
from shards.format.geometry.chain import Movement
from shards.format.media import IMAGE, Medium

from .image_stack import Placing, new_image


class FileDecoder(ABC):
    """Give one to `Stream.decode`. It also works as a handler in webdataset's own `decode`."""

    medium: ClassVar[Medium]
    LENGTH: ClassVar[str] = "__length__"  # The note that becomes the entry `<field>_lengths`.
    WINDOW: ClassVar[str] = "__window__"  # The note of what a crop or a clip shows of its file.
    WINDOWS: ClassVar[str] = "__windows__"  # Those notes, gathered for each field of a sample.
    START: ClassVar[str] = "__start__"  # The note of the second at which a sample's clip starts.
    # Notes on a clip: its frames' times, how long its sound is, whether that comes from a file
    # beside the video, and else its own track.
    TIMES: ClassVar[str] = "__times__"
    SECONDS: ClassVar[str] = "__seconds__"
    HAS_SOUND: ClassVar[str] = "__has_sound__"
    TRACK: ClassVar[str] = "__track__"
    VALUES: ClassVar[str] = "__values__"  # The note of a sample's decoded fields and columns.

    @property
    def draws(self) -> bool:
        """Whether it needs a seed."""
        return False

    def __call__(self, field: str, data: bytes) -> Any:
        return self.apply(data, {}, random.getrandbits(64)) if self.medium.holds(field) else None

    @abstractmethod
    def apply(self, data: Any, notes: Sample, seed: int, placing: Placing = new_image) -> Any:
        """Decode bytes or an Excerpt. `notes` has its sample's "__shape__", and takes more."""


class ImageDecoder(FileDecoder):
    """A crop or a Transform. A sample's boxes, points and masks follow what it does."""

    medium = IMAGE

    @property
    def needs_boxes(self) -> bool:
        """Whether it chooses by the sample's boxes, which it then finds in the note VALUES."""
        return False

    @abstractmethod
    def window(self, notes: Sample, seed: int, height: int, width: int) -> Movement:
        """Exactly what `apply` shows of an image of this size."""
