"""Run by torchrun: trains on photos for some steps and saves, or goes on from what was saved."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

import shards
from shards import native
from shards.format import images

if __name__ == "__main__":
    url, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo")
    layers = torch.nn.Conv2d(3, 4, 32, 32), torch.nn.Flatten(), torch.nn.Linear(4 * 49, 250)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stream = shards.Stream(url, batch_size=8, shuffle=True, fields="image")
    loader = shards.Loader(stream.decode(shards.RandomResizedCrop(224)), num_workers=2)
    parts = {"model": model, "loader": loader}
    if (folder / "saved.pt").exists():
        for name, state in torch.load(folder / "saved.pt").items():
            parts[name].load_state_dict(state)
    if native.core:  # Then no photo may take the Python path.
        del images.decode_as_stored
    keys = shards.Dataset(url).index("key")["key"].to_pylist()
    seen, classes = [], {key: n for n, key in enumerate(keys)}  # There is one photo of each class.
    for batch in islice(loader, steps):
        optimizer.zero_grad()
        labels = torch.tensor([classes[key] for key in batch["__key__"]])
        torch.nn.functional.cross_entropy(model(batch["image"] / 255), labels).backward()
        optimizer.step()
        seen += [] if batch["__pad__"] else batch["__key__"]
    dist.barrier()
    if dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "saved.pt")
    name = f"seen-{dist.get_world_size()}-{dist.get_rank()}.json"
    (folder / name).write_text(json.dumps(seen))
    del model, parts
    dist.destroy_process_group()
