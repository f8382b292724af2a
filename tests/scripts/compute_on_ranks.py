"""Run by torchrun: a computation in which the last rank fails once, and then the same again."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import shards

if __name__ == "__main__":
    url, out, grouped = sys.argv[1:]
    if grouped == "grouped":
        dist.init_process_group("gloo")
    rank, seen, errors = int(os.environ["RANK"]), [], []

    def doubled(batch):
        if rank and len(seen) > 20 and not errors:
            raise ValueError("out of memory")
        seen.extend(batch["__key__"])
        return {"double.npy": batch["n"] * 2}

    stream = shards.Stream(url, batch_size=4, fields=["txt", "n"])
    for _ in range(2):
        try:
            shards.compute(stream, doubled, num_workers=1, fn_version="1")
        except shards.ShardsError as error:
            errors.append(str(error))
    result = {"seen": seen, "errors": errors, "fields": shards.Dataset(url).fields}
    Path(out, f"{rank}.json").write_text(json.dumps(result))
    if grouped == "grouped":
        dist.barrier()
        dist.destroy_process_group()
