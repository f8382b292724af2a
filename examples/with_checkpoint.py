"""Train under torchrun with torch.distributed.checkpoint. Resume on any number of ranks."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn  # Import it early, or it keeps the process group from ending.
from torch import nn

import shards

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a dataset of images with labels")
parser.add_argument("out", type=Path, help="a folder for checkpoints")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--save-every", type=int, default=100, help="in steps")
args = parser.parse_args()

dist.init_process_group("gloo")
data = shards.Dataset(args.data)
stream = shards.Stream(data, batch_size=args.batch_size, shuffle=True, fields=("image", "cls"))
loader = shards.Loader(stream.decode(shards.Resize((28, 28))), num_workers=1)

torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, len(data.metadata["classes"])))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # It has no state to store.
state = {"model": model, "loader": loader}
if args.out.exists():
    dcp.load(state, checkpoint_id=args.out)

for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"] / 255), batch["cls"]).backward()
        optimizer.step()
        if loader.state_dict()["step"] % args.save_every == 0:
            dcp.save(state, checkpoint_id=args.out)
    print(f"rank {dist.get_rank()}: epoch {epoch} is done")
del model, state  # The model holds the process group, which must end before Python does.
dist.destroy_process_group()
