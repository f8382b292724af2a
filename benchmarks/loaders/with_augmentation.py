"""The same transforms of torchvision's, run by shardstream and by webdataset.

webdataset gets them both ways: on Pillow's images, and on tensors from torchvision's own decoder.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import default_collate
from torchvision.transforms import InterpolationMode, v2

from benchmarks.loaders import AUGMENTED_BATCH, DEVIATION, MEAN, SIDE, WORKERS, with_webdataset
from benchmarks.loaders.with_torchvision import decoded
from shards import Loader, Stream, Transform
from shards.reader.recipes import build_loader

_FLIP = v2.RandomHorizontalFlip()
_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION)]


def _dino_view(side: int, scale: tuple[float, float], blurs: float, solarizes: float = 0) -> Any:
    return v2.Compose(
        [
            v2.RandomResizedCrop(side, scale, interpolation=InterpolationMode.BICUBIC),
            _FLIP,
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2))], blurs),
            v2.RandomSolarize(128, solarizes),
            *_FLOATS,
        ]
    )


_CROP = [v2.RandomResizedCrop(SIDE), _FLIP]
_TRANSFORMS = {
    "supervised": v2.Compose(
        [*_CROP, v2.RandAugment(), v2.ColorJitter(0.4, 0.4, 0.4), *_FLOATS, v2.RandomErasing(0.25)]
    ),
    "dino": [
        _dino_view(SIDE, (0.4, 1), 1),
        _dino_view(SIDE, (0.4, 1), 0.1, 0.2),
        *[_dino_view(96, (0.05, 0.4), 0.5)] * 8,
    ],
    "classification": v2.Compose(
        [*_CROP, v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.AutoAugment(), *_FLOATS]
    ),
}


def ours(url: str, work: str) -> Iterator[int]:
    if work == "classification":
        loader: Loader = build_loader(work, url, batch_size=AUGMENTED_BATCH, num_workers=WORKERS)
    else:
        stream = Stream(url, batch_size=AUGMENTED_BATCH, shuffle=True, fields=("image", "cls"))
        loader = Loader(stream.decode(Transform(_TRANSFORMS[work])), WORKERS)
    return (len(batch["__key__"]) for batch in loader)


def _on_webdataset(url: str, work: str, decoder: str | Callable[..., Any]) -> Iterator[int]:
    transform = _TRANSFORMS[work]

    def augmented(image: Any) -> Any:
        return [view(image) for view in transform] if work == "dino" else transform(image)

    samples = with_webdataset.shuffled(url).decode(decoder).to_tuple("jpg", "cls")
    batches = samples.map_tuple(augmented, None).batched(AUGMENTED_BATCH, default_collate)
    return (len(n) for _, n in wds.WebLoader(batches, batch_size=None, num_workers=WORKERS))


def on_pillow(url: str, work: str) -> Iterator[int]:
    return _on_webdataset(url, work, "pil")


def on_tensors(url: str, work: str) -> Iterator[int]:
    return _on_webdataset(url, work, wds.handle_extension("jpg", decoded))
