"""DALI on the CPU, reading webdataset's tars and decoding only the crop."""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nvidia.dali import fn, pipeline_def, types

from benchmarks.loaders import CROP_BATCH, SIDE, WORKERS, with_webdataset


def write_photos(folder: Path, dst: str) -> None:
    with_webdataset.write_photos(folder, dst)
    for tar in with_webdataset.tars(dst):
        command = [sys.executable, Path(sys.executable).with_name("wds2idx"), tar, f"{tar}.idx"]
        subprocess.run(command, check=True, capture_output=True)


def epoch(
    url: str, steps: Callable[[Any], list[Any]], batch_size: int, **options: Any
) -> Iterator[int]:
    """One shuffled epoch, in which `steps` turns the JPEGs into one or more batches of images."""
    tars = with_webdataset.tars(url)

    @pipeline_def(batch_size=batch_size, num_threads=WORKERS, device_id=None, **options)
    def pipeline() -> Any:
        jpegs, labels = fn.readers.webdataset(
            paths=tars,
            index_paths=[f"{tar}.idx" for tar in tars],
            ext=["jpg", "cls"],
            random_shuffle=True,
            name="reader",
        )
        return *steps(jpegs), labels

    running = pipeline()
    running.build()
    for _ in range(math.ceil(running.epoch_size("reader") / batch_size)):
        yield min(len(images.as_array()) for images in running.run()[:-1])


def _cropped(jpegs: Any) -> list[Any]:
    images = fn.decoders.image_random_crop(jpegs, output_type=types.RGB, num_attempts=10)
    return [fn.transpose(fn.resize(images, size=(SIDE, SIDE)), perm=[2, 0, 1])]


def crops(url: str) -> Iterator[int]:
    return epoch(url, _cropped, CROP_BATCH)
