"""The `stl10` format: raw pixels and labels, without any header."""

import posixpath
from collections.abc import Iterator

import numpy as np

from shards.format import splits
from shards.storage import Storage

from ..annotations import classic
from ..files.source_files import Files
from ..options import Options
from ..source import Source
from . import Format

_NAMING = classic.Naming(
    title="STL-10",
    example="train_X.bin",
    data=r"(train|test|unlabeled)_X\.bin",
    others=r"(train|test)_y\.bin|class_names\.txt|fold_indices\.txt",
    archive=r"stl10_binary\.(tar\.gz|tgz|tar)",
)

_SIDE = 96
_IMAGE_BYTES = 3 * _SIDE * _SIDE


def read(files: Files, options: Options) -> Source:
    """A sample for each image."""
    files, found = _NAMING.gather(files)
    storage = files.storage
    sources = {posixpath.basename(name).lower().partition("_")[0]: name for name in found}
    classes = classic.names_beside(files, found[0], "class_names.txt")
    source = Source(format="stl10", splits=[])
    for split in splits.select(sources, options.split):
        name, url = sources[split], storage.url(sources[split])
        count = classic.count_records(url, storage.size(name), _IMAGE_BYTES)
        if split == "unlabeled":
            labels, numbers = np.zeros(count, np.uint8), {0: classic.UNLABELLED}
        else:
            labels_name = classic.labels_beside(files, name, f"{split}_y.bin")
            classic.check_counts(url, count, storage.url(labels_name), storage.size(labels_name))
            labels = np.frombuffer(storage.read(labels_name), np.uint8)
            numbers = {number + 1: number for number in range(len(classes) or 10)}
        runs = _runs(storage, name, labels)
        source.splits.append(classic.split(split, runs, count, numbers, {"classes": classes}))
    return source


def _runs(storage: Storage, name: str, labels: np.ndarray) -> Iterator[classic.Run]:
    with storage.open(name) as file:
        yield from classic.column_major(file, storage.url(name), (_SIDE, _SIDE), labels)


FORMAT = Format(
    name="stl10",
    priority=13,
    evidence="files are named as STL-10's are",
    recognise=_NAMING.recognise,
    read=read,
    claimed=_NAMING.claimed,
)
