"""Run by torchrun: takes each recipe through an epoch, a resume and an evaluation."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from shards.reader.recipes import build_loader
from tests.support.common import keys
from tests.support.recipes import assert_same_batches


def in_step(loader, states):
    """Every step is a collective, which would fail or hang if the ranks took different numbers."""
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        states.append(json.loads(json.dumps(loader.state_dict())))
        yield batch


def run(recipe, source, options):
    def build(mode, **more):
        return build_loader(recipe, source, mode=mode, seed=5, **options, **more)

    training = {"global_batch_size": 8, "num_workers": 2}
    loader, states = build("train", **training, log_events=True), []
    whole = list(in_step(loader, states))
    resumed = build("train", **training, batch_multiplier=2)
    resumed.load_state_dict(states[0])
    assert_same_batches(list(in_step(resumed, [])), whole[1:])
    evaluated = list(in_step(build("eval", batch_size=1), []))
    return {
        "steps": [len(whole), len(loader), len(evaluated)],
        "states": states,
        "num_samples": loader.num_samples,
        "train": keys(whole),
        "eval": keys(evaluated),
        "pads": sum(batch["__pad__"] for batch in evaluated),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    cases = json.loads((folder / "cases.json").read_text())
    results = {recipe: run(recipe, *case) for recipe, case in cases.items()}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
