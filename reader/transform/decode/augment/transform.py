"""`Transform`, the decoder that runs a user's augmentation."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np

from shards.errors import OptionError
from shards.format.blocks import Sample
from shards.format.geometry.chain import Chain, Unknown

from ...views import Views
from ..file_decoder import ImageDecoder
from ..image_stack import Placing, new_image
from ..pixels import DecodedImage, EncodedImage
from .framing import AroundObjects
from .picture import Picture, Source
from .translation import first_container, translate

_AMONG_VIEWS = Unknown("it has several views, and nothing says in which of them its positions lie")


class Transform(ImageDecoder):
    """Decodes an image through torchvision's transforms, v1 or v2.

    The usual crops, flips, changes of colour, policies, erasing and normalising run in the compiled
    core, with torchvision's distributions. Any other transform or function runs as it is, in its
    place. All draws follow from the sample's seed. Boxes, keypoints and masks follow the image.

    Args:
        transform: A transform, such as a `Compose`, which may also hold our own crops. A list of
            them gives a list of views from one decode, and a batch then has a tensor for each view.

    Example:
        >>> import torch
        >>> from torchvision.transforms import v2
        >>> augment = v2.Compose(
        ...     [v2.RandomResizedCrop(64), v2.RandAugment(), v2.ToDtype(torch.float32, scale=True)]
        ... )
        >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "cls"))
        >>> next(iter(stream.decode(shards.Transform(augment))))["image"].shape
        torch.Size([8, 3, 64, 64])
    """

    draws = True

    def __init__(self, transform: Callable[..., Any] | Sequence[Callable[..., Any]]) -> None:
        self.transform, self._has_views = transform, isinstance(transform, list | tuple)
        views = transform if isinstance(transform, list | tuple) else [transform]
        if not views:
            raise OptionError("Transform needs at least one view.")
        self._views = [(step, first_container(step)) for step in map(translate, views)]

    def __repr__(self) -> str:
        return f"Transform({type(self.transform).__name__})"

    @property
    def needs_boxes(self) -> bool:
        return any(
            isinstance(each, AroundObjects) for step, _ in self._views for each in step.walk()
        )

    def apply(self, data: bytes, notes: Sample, seed: int, placing: Placing = new_image) -> Any:
        image = EncodedImage(data)
        return self._run(image.decode() if len(self._views) > 1 else image, notes, seed, placing)

    def window(self, notes: Sample, seed: int, height: int, width: int) -> Chain:
        self._run(DecodedImage(np.zeros((height, width, 3), np.uint8)), notes, seed, new_image)
        return notes.pop(self.WINDOW)

    def _run(self, image: Source, notes: Sample, seed: int, placing: Placing) -> Any:
        chance, results, chains = Random(seed), Views(), []
        for view, (step, container) in enumerate(self._views):
            picture = Picture(image, notes, container)
            step(picture, chance)
            results.append(picture.finish(placing, view))
            chains.append(picture.chain())
        first = chains[0]
        agree = all(chain == first for chain in chains[1:])
        notes[self.WINDOW] = first if agree else Chain(first.image, first.size, (_AMONG_VIEWS,))
        return results if self._has_views else results[0]
