"""Train with NCCL on GPUs, or with gloo on the CPU, and resume half way. Each sample comes once."""

import os
import sys
from itertools import islice

import torch
import torch.distributed as dist

import shards

url, kind = sys.argv[1:]
device = torch.device(kind, int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device(kind)
if kind == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3 * 128 * 128, 3).to(device))
stream = shards.Stream(url, batch_size=5, shuffle=True, fields=("image", "cls"))
stream = stream.decode(shards.RandomResizedCrop(128))

keys, state = [], None
for steps in (2, None):
    loader = shards.Loader(stream, 2, device=kind)
    if state:
        loader.load_state_dict(state)
    for batch in islice(loader, steps):
        assert batch["image"].device == device
        scores = model(batch["image"].flatten(1) / 255)
        torch.nn.functional.cross_entropy(scores, batch["cls"]).backward()
        keys += [] if loader.is_pad else batch["__key__"]
    state = loader.state_dict()

gathered = [None] * dist.get_world_size()
dist.all_gather_object(gathered, keys)
assert sorted(key for own in gathered for key in own) == sorted(
    shards.Dataset(url).index("key")["key"].to_pylist()
)
del model
dist.destroy_process_group()
