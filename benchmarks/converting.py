"""Converting at the usual size and at ten times that, and a dry run."""

import os
import time
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks import processes
from benchmarks.inputs import Inputs
from shards import convert


def timed(src: Path, dst: Path | str, options: dict[str, Any]) -> dict[str, float]:
    start = time.perf_counter()
    convert(src, dst, **options)
    return {"seconds": time.perf_counter() - start}


def cost(src: Path, dst: Path | str, **options: Any) -> dict[str, float]:
    """The seconds after the imports, and the peak memory of all of a conversion's processes."""
    result = processes.call(f"{__name__}:timed", src, dst, options, memory=True)
    return {"Seconds": result["seconds"], "Peak MB": result["peak_bytes"] / 1e6}


def _photos(folder: Path, originals: list[Path], count: int) -> Path:
    """Links to a few photos, in 100 classes."""
    for label in range(100):
        (folder / str(label)).mkdir(parents=True)
    for number, original in zip(range(count), cycle(originals)):
        os.symlink(original, folder / f"{number % 100}/{number}.jpg")
    return folder


def _rows(folder: Path, count: int) -> Path:
    folder.mkdir()
    with (folder / "rows.csv").open("w") as file:
        file.write("id,score,text\n")
        file.writelines(f"{n},{n % 977 / 8},the text of row {n}\n" for n in range(count))
    return folder


def measure(inputs: Inputs) -> dict[str, Any]:
    folder, originals, sources = inputs.scratch, sorted(inputs.photos.iterdir()), {}
    for count in (inputs.scaled(4000, 100) * times for times in (1, 10)):
        sources[f"{count:,} photos"] = _photos(folder / f"photos{count}", originals, count)
    for count in (inputs.scaled(50_000) * times for times in (1, 10)):
        sources[f"{count:,} rows of CSV"] = _rows(folder / f"rows{count}", count)
    found = {title: cost(src, f"{src}-converted") for title, src in sources.items()}
    count = inputs.scaled(100_000, 100)
    many = _photos(folder / "many", originals, count)
    found[f"A dry run on {count:,} photos"] = cost(many, folder / "dry", dry_run=True)
    return {"Converting": found}
