"""What planning costs one of 512 ranks, and how good the plans are."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import Inputs
from shards import Buckets
from shards.reader.order.catalog import Catalog
from shards.reader.order.lanes import USUAL_WINDOW, default_window
from shards.reader.order.position import Layout, Seat
from tests.support.plans import Run, catalog, layout, photo_batches, planner, table_batches

_PHOTOS, _SMALL = (10, 110_000), (400, 2600)  # Samples in a block, and the bytes of each.


def _cost(
    samples: int, block: tuple[int, int], buckets: Buckets | None, resumed: bool
) -> dict[str, float]:
    """From the block table and columns to the samples of a rank's first step."""
    count = samples // block[0]
    starts, sizes = np.arange(count + 1), np.full(count, block[1], np.float32)
    starts *= block[0]
    earlier, now = (planner(Catalog(starts, sizes, [range(count)]), buckets) for _ in range(2))

    def place(ranks: int, blocks: Catalog) -> Layout:
        if buckets:
            return layout(ranks, 32, budget=buckets.budget, window=USUAL_WINDOW)
        return layout(ranks, 32, window=default_window(blocks))

    position = earlier.origin()
    if resumed:
        before = place(256, earlier.catalog)
        position = earlier.advanced(position, before, earlier.remaining(position, before) // 2)
    del earlier
    start = time.perf_counter()
    next(now.portions(position, place(512, now.catalog), Seat(300)))
    return {"Seconds": time.perf_counter() - start, "Peak MB": peak_bytes() / 1e6}


def _fetched(blocks: int) -> dict[str, float]:
    """How often the ranks fetch each block, on average, with 256 lanes and batches of 16."""
    found = {}
    for count, ranks in [(1, 8), (1, 3), (1, 24), (1, 48), (4, 8), (100, 8), (1000, 24)]:
        weights = np.random.default_rng(0).integers(1, 9, count)
        sizes = [[200] * max(int(blocks * weight / weights.sum()), 1) for weight in weights]
        plans = planner(catalog(*sizes), weights=list(map(sum, sizes)))
        run = Run(plans, plans.origin(), layout(ranks, 16, window=256 * 200_000))
        found[f"{count:,} on {ranks} ranks"] = len(run.reads) / len(set(run.reads))
    return found


def peak_bytes() -> int:
    """This process's peak memory. `ru_maxrss` would start from that of its parent."""
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak) * 1024


def measure(inputs: Inputs) -> dict[str, Any]:
    cases = {
        "photos": (10**8, _PHOTOS, None),
        "small samples": (10**10, _SMALL, None),
        "photos, bucketed": (10**7, _PHOTOS, Buckets(budget=4e6, max_batch_size=32)),
    }
    costs, spawn = {}, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, (full, *case) in cases.items():
            count = inputs.scaled(full, 500_000)
            new, resumed = (pool.submit(_cost, count, *case, r).result() for r in (False, True))
            costs[f"{count:,} {name}"] = new | {f"{n}, resumed": v for n, v in resumed.items()}
    tables, photos = table_batches(), photo_batches()
    return {
        "Planning for one of 512 ranks": costs,
        "Times that each block is fetched, by the datasets in a mix": _fetched(
            inputs.scaled(3000, 300)
        ),
        "Buckets": {
            "80,000 tables: padding, %": 100 * tables["padding"],
            "80,000 tables: a step's mean cost over its largest, %": 100 * tables["balance"],
            "20,000 photos of 3 MB: full batches, %": 100 * photos["full"],
            "20,000 photos of 3 MB: reads of each block": photos["reads_per_block"],
        },
    }
