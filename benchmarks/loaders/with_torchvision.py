"""torchvision's ImageFolder, decoding to uint8 tensors as its notes on performance advise."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, read_file
from torchvision.transforms import v2

from benchmarks.loaders import CROP_BATCH, SIDE, WORKERS

_CROP = v2.RandomResizedCrop(SIDE)


def decoded(jpeg: bytes | torch.Tensor) -> torch.Tensor:
    data = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) if type(jpeg) is bytes else jpeg
    return decode_image(data, "RGB")


def cropped(jpeg: bytes | torch.Tensor) -> torch.Tensor:
    """Also for the peers that leave decoding to the user."""
    return _CROP(decoded(jpeg))


def crop_loader(url: str, workers: int, batch_size: int, **options: Any) -> DataLoader:
    folder = ImageFolder(url, cropped, loader=read_file)
    return DataLoader(folder, batch_size, shuffle=True, num_workers=workers, **options)


def crops(url: str) -> Iterator[int]:
    return (len(images) for images, _ in crop_loader(url, WORKERS, CROP_BATCH))
