"""Each loader's crops on a device, by themselves or through a ResNet-50's training step."""

import time
from collections.abc import Callable, Iterator
from itertools import repeat

import torch
from torchvision.io import decode_jpeg
from torchvision.models import resnet50
from torchvision.transforms import v2

import shards
from benchmarks.loaders import FIGURES, SIDE, with_litdata, with_torchvision, with_webdataset

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
_PEERS = {"torchvision": with_torchvision, "webdataset": with_webdataset, "litdata": with_litdata}


def _batches(loader: str, url: str, workers: int, size: int, device: str) -> Batches:
    """Epoch after epoch. The peers pin their batches, and copy them without blocking."""
    if loader == "synthetic":
        images = torch.randint(256, (size, 3, SIDE, SIDE), dtype=torch.uint8, device=device)
        yield from repeat((images, torch.zeros(size, dtype=torch.int64, device=device)))
    elif loader in _PEERS:
        options = {"pin_memory": device != "cpu", "persistent_workers": True}
        epochs = _PEERS[loader].crop_loader(url, workers, size, **options)
        for images, labels in (batch for epoch in repeat(epochs) for batch in epoch):
            yield images.to(device, non_blocking=True), torch.as_tensor(labels).to(device)
    stream = shards.Stream(url, batch_size=size, shuffle=True, fields=("image", "cls"))
    if loader == "shardstream":
        stream = stream.decode(shards.RandomResizedCrop(SIDE)).to_tuple("image", "cls")
        for epoch in repeat(shards.Loader(stream, workers, device=device, persistent_workers=True)):
            yield from epoch
    crop = v2.RandomResizedCrop(SIDE)
    for epoch in repeat(shards.Loader(stream.decode(), workers, persistent_workers=True)):
        for batch in epoch:  # With nvJPEG, the workers only fetch.
            files = [
                torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in batch["image"]
            ]
            images = decode_jpeg(files, "RGB", device=device)
            yield torch.stack(list(map(crop, images))), batch["cls"].to(device)


def _training_step(device: str) -> Callable[[torch.Tensor, torch.Tensor], None]:
    torch.backends.cudnn.benchmark = True
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        images = images.contiguous(memory_format=torch.channels_last) / 255
        with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
            loss = torch.nn.functional.cross_entropy(model(images), labels % 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def run(
    loader: str, url: str, workers: int, size: int, device: str, trains: bool, seconds: float
) -> Iterator[int]:
    """The clock starts when the batches are used up that the workers had made in advance."""
    step = _training_step(device) if trains else lambda images, labels: None
    settle = torch.cuda.synchronize if device != "cpu" else lambda: None
    start, count = None, 0
    for number, (images, labels) in enumerate(_batches(loader, url, workers, size, device)):
        if len(images) == size:  # Another shape would make cuDNN try its algorithms again.
            step(images, labels)
            count += size
        if number == 4 * workers + 2:
            settle()
            start, count = time.perf_counter(), 0
        if start and count and time.perf_counter() - start > seconds:
            settle()
            FIGURES["steady"] = count / (time.perf_counter() - start)
            break
    yield count
