"""Run under this release and an earlier one: pickles what many kinds of stream deliver."""

import pickle
import random
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import shards


def drawn(sample):
    return sample | {"drawn": [random.random(), np.random.rand(), torch.rand(()).item()]}


def streams(data):
    mixed = shards.mix([data.take(range(30)), data.take(range(30, 90))], [3, 1])
    fields = ("image", "cls", "n")
    crop = shards.RandomResizedCrop(24)
    yield "single", data, {}, lambda s: s.decode()
    yield "single, drawn", data, {}, lambda s: s.select(lambda s: s["cls"] != b"1").map(drawn)
    yield "crops", data, {"batch_size": 4, "fields": fields}, lambda s: s.decode(crop).map(drawn)
    yield "full", data, {"batch_size": 4, "drop_last": True}, lambda s: s.decode(crop)
    yield "tuples", data, {"batch_size": 7}, lambda s: s.decode().to_tuple("__key__", "cls")
    yield "mix", mixed, {"batch_size": 5, "fields": ("txt", "n")}, lambda s: s.decode()
    yield "padded", data.take([4]), {"batch_size": 2}, lambda s: s.decode(crop).map(drawn)
    yield "buckets", data, {"buckets": shards.Buckets(budget=9000)}, lambda s: s.map(drawn)
    aspects = {"batch_size": 3, "buckets": shards.AspectBuckets(area=32**2, step=8)}
    yield "aspects", data, aspects, lambda s: s.decode(shards.FitBucket(random_crop=True))


def runs(data, earlier):
    for name, source, options, stages in streams(data):
        for ranks, workers in [(1, 0), (2, 2)]:
            options |= {"shuffle": True, "window": 60_000, "rank": ranks - 1, "world_size": ranks}
            loader = shards.Loader(stages(shards.Stream(source, **options)), workers)
            label = f"{name} with {workers}"
            if name == "mix" and earlier:  # Only a mix that began earlier keeps the old order.
                loader.load_state_dict(earlier[label]["start"])
            start = loader.state_dict()
            batches = [*loader, *islice(loader, 2)]
            yield label, {"start": start, "batches": batches, "state": loader.state_dict()}


if __name__ == "__main__":
    earlier = pickle.loads(Path(sys.argv[3]).read_bytes())[1] if sys.argv[3:] else None
    found = dict(runs(shards.Dataset(sys.argv[1]), earlier))
    Path(sys.argv[2]).write_bytes(pickle.dumps((shards.__file__, found)))
