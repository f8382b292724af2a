"""Train a click model with embeddings: torchrun --nproc-per-node 2 clicks.py DATASET

The table has float columns i1, i2, ..., id columns c1, c2, ... and a column `clicked`, as Criteo's
click logs do. Convert it first with `shards convert clicks.parquet DATASET --columnar`.
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.nn  # Import it early, or it keeps the process group from ending.
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import shards

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--dense", type=int, default=13, help="how many float columns there are")
parser.add_argument("--sparse", type=int, default=26, help="how many id columns there are")
parser.add_argument("--batch-size", type=int, default=8192)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

SLOTS, WIDTH = 1000, 8  # Each column's ids are hashed into this many embeddings of this width.


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(args.sparse * SLOTS, WIDTH)
        inputs = args.dense + args.sparse * WIDTH
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense, sparse):
        vectors = self.embeddings(sparse % SLOTS + torch.arange(args.sparse) * SLOTS)
        return self.layers(torch.cat([dense.float().nan_to_num(), vectors.flatten(1)], 1))[:, 0]


dist.init_process_group("gloo")
columns = {
    "dense": [f"i{n + 1}" for n in range(args.dense)],
    "sparse": [f"c{n + 1}" for n in range(args.sparse)],
    "label": "clicked",
}
train, val = shards.Dataset(args.dataset).split([0.9, 0.1])
options = {"batch_size": args.batch_size, "columns": columns, "fill": 0}
loader = shards.Loader(shards.Stream(train, shuffle=True, **options))

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(ClickModel())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        logits = model(batch["dense"], batch["sparse"])
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, batch["label"].float()).backward()
        optimizer.step()

    counts = torch.zeros(2)
    for batch in shards.Loader(shards.Stream(val, pad=False, **options)):
        with torch.no_grad():
            right = (model.module(batch["dense"], batch["sparse"]) > 0) == batch["label"].bool()
        counts += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {counts[0] / counts[1]:.3f} on {counts[1]:.0f} rows")
del model  # The model holds the process group, which must end before Python does.
dist.destroy_process_group()
