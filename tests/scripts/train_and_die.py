"""Run by torchrun: trains without a break and is then killed in a second run, or resumes that."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shards


def noisy(sample):
    return torch.tensor([sample["width"], sample["height"]]) / 100 + torch.rand(2), sample["cls"]


def train(folder, name, die_at=None):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    fields = ("cls", "width", "height")
    stream = shards.Stream(
        folder / "data", batch_size=4, shuffle=True, window=60_000, fields=fields
    )
    loader = shards.Loader(stream.decode().map(noisy), num_workers=2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path = folder / f"{name}.pt"
    if path.exists():
        for part, state in torch.load(path).items():
            parts[part].load_state_dict(state)
    for epoch in range(loader.epoch, 3):
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            step = loader.state_dict()["step"]
            if step % 7 == 0 and dist.get_rank() == 0:
                torch.save({part: each.state_dict() for part, each in parts.items()}, path)
            if (epoch, step) == die_at:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or torch would notice first.
                for worker in multiprocessing.active_children():
                    worker.kill()
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[2] == "kill":
        train(Path(sys.argv[1]), "unbroken")
    train(Path(sys.argv[1]), "broken", die_at=(1, 10) if sys.argv[2] == "kill" else None)
    dist.destroy_process_group()
