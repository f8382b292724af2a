"""Train a small GAN for a few steps on any images."""

import argparse
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import softplus

from shards.reader.recipes import build_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--steps", type=int, default=200, help="at most, within one epoch")
args = parser.parse_args()

loader = build_loader("generative", args.dataset, mode="train", batch_size=64)

torch.manual_seed(0)
values = 3 * 28 * 28
generator = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, values), nn.Tanh())
critic = nn.Sequential(nn.Linear(values, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
optimizers = {
    model: torch.optim.Adam(model.parameters(), 2e-4, (0.5, 0.999)) for model in (generator, critic)
}


def descend(model, loss):
    optimizers[model].zero_grad()
    loss.backward()
    optimizers[model].step()
    return loss.item()


for step, batch in enumerate(islice(loader, args.steps)):
    real = batch["image"].flatten(1)
    fake = generator(torch.randn(len(real), 64))
    loss = descend(critic, (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean())
    fooling = descend(generator, softplus(-critic(fake)).mean())
    print(f"step {step}: loss {loss:.3f}, generator's loss {fooling:.3f}")
