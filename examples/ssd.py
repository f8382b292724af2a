"""Train a tiny single-shot detector for a few steps on a detection dataset."""

import argparse
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy, smooth_l1_loss

from shards.reader.recipes import build_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=20, help="at most, within one epoch")
args = parser.parse_args()

loader = build_loader("ssd", args.dataset, mode="train", batch_size=4)
defaults = loader.default_boxes
outputs = 4 + 1 + len(loader.label_to_category)  # A box, the background and the classes.
levels = {38: 4, 19: 6, 10: 6, 5: 6, 3: 4, 1: 4}  # The shapes on each grid.

torch.manual_seed(0)
body = nn.Sequential(nn.Conv2d(3, 16, 7, 4, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
heads = nn.ModuleList(nn.Conv2d(32, outputs * shapes, 1) for shapes in levels.values())
optimizer = torch.optim.AdamW([*body.parameters(), *heads.parameters()], 3e-3)

for step, batch in enumerate(islice(loader, args.steps)):
    features = body(batch["image"])
    maps = [head(adaptive_avg_pool2d(features, n)) for head, n in zip(heads, levels, strict=True)]
    found = torch.cat([each.reshape(len(each), outputs, -1) for each in maps], 2).transpose(1, 2)

    boxes, matched = batch["boxes"], batch["labels"] > 0
    shifts = (boxes[..., :2] - defaults[:, :2]) / defaults[:, 2:]
    wanted = torch.cat([10 * shifts, 5 * (boxes[..., 2:] / defaults[:, 2:]).log()], 2)
    errors = cross_entropy(found[..., 4:].transpose(1, 2), batch["labels"], reduction="none")
    hardest = errors[~matched].topk(min(3 * matched.sum(), (~matched).sum())).values
    loss = smooth_l1_loss(found[..., :4][matched], wanted[matched])
    loss = loss + torch.cat([errors[matched], hardest]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
