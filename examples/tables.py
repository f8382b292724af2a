"""Train a tiny model for a few steps to find the gaps between a table's rows and columns."""

import argparse
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from shards.reader.recipes import build_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=20, help="at most, within one epoch")
args = parser.parse_args()

loader = build_loader("tables", args.dataset, mode="train")

torch.manual_seed(0)
splitter = nn.Sequential(nn.Conv2d(3, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1))
optimizer = torch.optim.AdamW(splitter.parameters(), 1e-2)


def gap_loss(logits, gaps):
    wanted = torch.zeros_like(logits)
    for start, end in gaps:
        wanted[start:end] = 1
    return binary_cross_entropy_with_logits(logits, wanted)


for step, batch in enumerate(islice(loader, args.steps)):
    maps, losses = splitter(batch["images"]), []
    for at, (width, height) in enumerate(batch["images_size"]):
        rows, cols = maps[at, :, :height, :width]
        losses.append(gap_loss(rows.mean(1), batch["rows_fg_spans"][at]))
        losses.append(gap_loss(cols.mean(0), batch["cols_fg_spans"][at]))
    loss = torch.stack(losses).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
