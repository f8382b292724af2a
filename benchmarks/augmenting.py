"""Photos with the augmentation that people train with, beside webdataset and DALI."""

from functools import partial
from typing import Any

from benchmarks import measuring
from benchmarks.inputs import Inputs
from benchmarks.reporting import AUGMENTED, OURS
from benchmarks.works import shared_photos

WORKS = {
    "supervised": "Crop, flip, RandAugment, jitter and erasing",
    "dino": "DINO's ten views",
    "classification": "The `classification` recipe",
}
# For each column: the loader's module, its function, and whose copy of the photos it reads.
LOADERS = {
    OURS: ("augmentation", "ours", OURS),
    "webdataset, Pillow": ("augmentation", "on_pillow", "webdataset"),
    "webdataset, tensors": ("augmentation", "on_tensors", "webdataset"),
    "dali": ("dali_augmentation", "augmented", "dali"),
}


def measure(inputs: Inputs) -> dict[str, Any]:
    """Photos a second. Every loader is cut off alike, and the rest of its epoch is estimated."""
    data = shared_photos(inputs)
    measuring.preload("augmentation", "dali_augmentation")
    data.prepare(OURS, "webdataset", "dali")

    def row(work: str) -> dict[str, Any]:
        timed = partial(measuring.measure, epoch=data.count)
        runs = {
            name: partial(timed, module, function, str(data.path(copy)), work)
            for name, (module, function, copy) in LOADERS.items()
        }
        return measuring.cells(measuring.in_turn(dict(runs), inputs.rounds))

    return {AUGMENTED: {title: row(work) for work, title in WORKS.items()}}
