"""Run by torchrun: an epoch of each dataset, with a reduction at every step."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shards


def features(sample):
    """Three numbers from the image, or from the other bytes."""
    if "image" in sample:
        return sample["__key__"], sample["image"].float().mean((1, 2)) / 255
    return sample["__key__"], torch.full((3,), len(str(sample)) / 1000)


def train(url):
    data = shards.Dataset(url)
    fields = ["image"] if "jpg" in data.fields else None
    stream = shards.Stream(data, batch_size=8, shuffle=True, fields=fields)
    loader = shards.Loader(stream.decode(shards.RandomResizedCrop(32)).map(features), 2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = []
    for keys, inputs in loader:
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
        batches.append([] if loader.is_pad else keys)
    return {"length": len(loader), "batches": batches, "weights": model.module.weight.tolist()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {url: train(url) for url in sys.argv[2:]}
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
