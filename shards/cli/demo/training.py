"""The demo's training, which uses only what a user's would."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # Import it early, or it keeps the process group from ending.
import torch.multiprocessing
from torch import nn

import shards

_EPOCHS = 3


class _Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.filters = nn.Sequential(
            nn.Conv2d(3, 12, 5, 2, 2), nn.ReLU(), nn.Conv2d(12, 24, 5, 2, 2), nn.ReLU()
        )
        self.head = nn.Linear(24, classes)

    def forward(self, images: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        inside = mask[:, None, ::4, ::4]  # Padding takes no part in the mean.
        features = self.filters((images / 64 - 2.5) * mask[:, None]) * inside
        return self.head(features.sum((2, 3)) / inside.sum((2, 3)))


def train_on_ranks(url: str, ranks: int, rendezvous: Path) -> None:
    """Start the ranks, and wait for them."""
    torch.multiprocessing.spawn(_train, (ranks, url, rendezvous), nprocs=ranks)


def _train(rank: int, ranks: int, url: str, rendezvous: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    os.environ["no_proxy"] = "127.0.0.1"  # No proxy could reach the demo's own server.
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = shards.Dataset(url)
    stream = shards.Stream(
        dataset,
        buckets=shards.Buckets(by=("height", "width"), budget=60_000),
        shuffle=True,
        fields=("image", "cls"),
        collate=shards.pad_collate,
    )
    loader = shards.Loader(stream.decode("torchrgb8"))
    model = nn.parallel.DistributedDataParallel(_Classifier(len(dataset.metadata["classes"])))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for epoch in range(_EPOCHS):
        losses: list[float] = []
        seen: list[str] = []
        for batch in loader:
            scores = model(batch["image"], batch["image_mask"])
            loss = nn.functional.cross_entropy(scores, batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seen += [] if batch["__pad__"] else batch["__key__"]
        results: list[Any] = [None] * ranks
        dist.all_gather_object(results, (losses, seen))
        if rank == 0:
            print(_summary(epoch, dataset, results), flush=True)
    del model  # The model holds the process group, which must end before Python does.
    dist.destroy_process_group()


def _summary(epoch: int, dataset: shards.Dataset, results: list[Any]) -> str:
    losses, seen = zip(*results, strict=True)
    times = Counter(key for keys in seen for key in keys)
    counts = Counter(times[key] for key in dataset.index("key")["key"].to_pylist())
    return (
        f"epoch {epoch}: loss {torch.tensor(losses).mean():.3f}, "
        f"{' and '.join(str(len(own)) for own in losses)} steps, "
        + ", ".join(f"{count} samples seen {n} x" for n, count in sorted(counts.items()))
    )
