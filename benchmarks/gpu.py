"""Photos into GPU memory, and how near a ResNet-50 comes to its rate on synthetic data.

make benchmark-gpu PHOTOS=folder-of-jpegs

`--device cpu` only shows that the benchmark runs.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.measuring import measure
from benchmarks.reporting import OURS
from benchmarks.works import Copies

_PEERS = ("torchvision", "webdataset", "litdata")
_LOADERS = {OURS: OURS, "nvjpeg": OURS, **{name: name for name in _PEERS}}  # With their data.
_ENOUGH = 0.95  # Of the synthetic rate.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, which are repeated")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--count", type=int, default=40_000, help="of photos")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=6, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1")
    counts = [count for count in options.workers if count <= (os.cpu_count() or 1)]
    with tempfile.TemporaryDirectory("-benchmark") as scratch:
        data = Copies(Path(scratch), options.count, options.photos)
        data.prepare(OURS, "webdataset", "litdata")

        def rate(loader: str, workers: int, trains: bool) -> float:
            url = str(data.path(_LOADERS.get(loader, OURS)))
            call = loader, url, workers, options.batch_size, options.device, trains, options.seconds
            # CUDA cannot start in the fork of a process whose imports have looked for a GPU.
            runs = (measure("a_device", "run", *call, fresh=True) for _ in range(options.rounds))
            return median(run["steady"] for run in runs)

        synthetic = rate("synthetic", 0, True)
        name = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
        print(f"\nOn {name}, a ResNet-50 takes {synthetic:,.0f} synthetic images a second.\n")
        print("| Workers | Loader | Photos a second | Of the synthetic rate |\n|--:|---|--:|--:|")
        fewest: dict[str, int] = {}
        for workers in counts:
            rates = {}
            for loader in _LOADERS:
                rates[loader], share = (
                    rate(loader, workers, False),
                    rate(loader, workers, True) / synthetic,
                )
                if share >= _ENOUGH:
                    fewest.setdefault(loader, workers)
                print(f"| {workers} | {loader} | {rates[loader]:,.0f} | {share:.0%} |", flush=True)
            lead = rates[OURS] / max(rates[peer] for peer in _PEERS)
            print(f"| {workers} | {OURS} over the fastest peer | {lead:.2f} | |", flush=True)
        print(f"\nThe fewest workers that reach {_ENOUGH:.0%}: {fewest or 'none do'}.")


if __name__ == "__main__":
    main()
