"""Train a tiny proposal network and mask head for a few steps on a dataset with masks."""

import argparse
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits, smooth_l1_loss
from torchvision.ops import roi_align

from shards.reader.recipes import build_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=20, help="at most, within one epoch")
args = parser.parse_args()

options = dict(image_size=(192, 256), gt_mask_size=28)
loader = build_loader("maskrcnn", args.dataset, mode="train", batch_size=2, **options)

torch.manual_seed(0)
body = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
proposer = nn.Conv2d(32, 3 + 3 * 4, 3, padding=1)  # A score and four offsets for three anchors.
masker = nn.Conv2d(32, 1, 3, padding=1)
optimizer = torch.optim.AdamW(nn.ModuleList([body, proposer, masker]).parameters(), 3e-3)

for step, batch in enumerate(islice(loader, args.steps)):
    features, loss = body(batch["images"]), 0
    for level in range(2, 7):
        found = proposer(avg_pool2d(features, 2 ** (level - 2))).permute(0, 2, 3, 1)
        scores, offsets = batch[f"score_targets_{level}"], batch[f"box_targets_{level}"]
        errors = binary_cross_entropy_with_logits(found[..., :3], scores.float(), reduction="none")
        misses = smooth_l1_loss(found[..., 3:], offsets, reduction="none").unflatten(-1, (3, 4))
        loss += (errors[scores >= 0].sum() + misses[scores == 1].sum()) / (256 * len(found))

    used = batch["gt_classes"] >= 0
    if used.any():
        boxes = torch.cat([used.nonzero()[:, :1], batch["gt_boxes"][used][:, [1, 0, 3, 2]]], 1)
        guesses = masker(roi_align(features, boxes, 28, spatial_scale=1 / 4, aligned=True))
        masks = batch["cropped_gt_masks"][used][:, None, 2:-2, 2:-2]
        loss += binary_cross_entropy_with_logits(guesses, masks)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
