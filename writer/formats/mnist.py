"""The `mnist` format: IDX files of grey images and of labels, plain or gzip."""

import posixpath
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from shards.format import splits
from shards.storage import Storage

from ..annotations import classic
from ..files import compression
from ..files.source_files import Files
from ..options import Options
from ..source import Source
from . import Format

_NAMING = classic.Naming(
    title="MNIST",
    example="train-images-idx3-ubyte",
    data=r"(train|t10k)-images[-.]idx3-ubyte(\.gz)?",
    others=r"(train|t10k)-labels[-.]idx1-ubyte(\.gz)?",
)

_PREFIXES = {"train": "train", "test": "t10k"}
_BYTES_MAGIC = 0x800  # Plus the number of dimensions.
_LONGEST_SIDE = 1024
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The sets share their file names and hold no class names, but their first labels tell them apart.
_CLASSES = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): classic.DIGITS,
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): classic.DIGITS,
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): _CLOTHES,
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): _CLOTHES,
}


def read(files: Files, options: Options) -> Source:
    """A sample for each image."""
    files, found = _NAMING.gather(files)
    notes = []
    storage = files.storage
    found.sort(key=lambda name: name.lower().endswith(".gz"))  # The plain file is quicker.
    sources = {
        split: named[0]
        for split, prefix in _PREFIXES.items()
        if (named := [n for n in found if posixpath.basename(n).lower().startswith(prefix)])
    }
    labels = {}
    for split in splits.select(sources, options.split):
        spellings = [f"{_PREFIXES[split]}-labels{mark}idx1-ubyte" for mark in "-."]
        name = classic.labels_beside(files, sources[split], *spellings, f"{spellings[0]}.gz")
        labels[split] = _labels(storage, name, sources[split])
    known = {_CLASSES.get(tuple(each[:10].tolist()), ()) for each in labels.values()}
    classes = known.pop() if len(known) == 1 else ()
    if classes:
        notes.append(f"The labels are those of {'Fashion-' * (classes == _CLOTHES)}MNIST.")
    numbers = {number: number for number in range(len(classes) or 256)}
    made = [
        classic.split(s, _runs(storage, sources[s], each), len(each), numbers, {"classes": classes})
        for s, each in labels.items()
    ]
    return Source(format="mnist", splits=made, notes=notes)


@contextmanager
def _open_idx(
    storage: Storage, name: str, dimensions: int
) -> Iterator[tuple[IO[bytes], list[int]]]:
    """Open an IDX file, and give it with its shape, positioned after the header."""
    url, header = storage.url(name), struct.Struct(f">{1 + dimensions}I")
    with storage.open(name) as stored:
        file = compression.decompressed(stored)  # Browsers unpack it, and keep the name.
        with classic.inflating(url):
            data = file.read(header.size)
        if len(data) < header.size:
            raise classic.damaged(url, "it ends within its header")
        magic, *shape = header.unpack(data)
        if magic != _BYTES_MAGIC + dimensions:
            what = "labels" if dimensions == 1 else "images"
            raise classic.damaged(url, f"it does not start as an IDX file of {what} does")
        if not all(1 <= side <= _LONGEST_SIDE for side in shape[1:]):
            size = f"{shape[2]} x {shape[1]}"
            raise classic.damaged(url, f"its images are {size}, not 1 to {_LONGEST_SIDE} a side")
        yield file, shape


def _labels(storage: Storage, name: str, images_name: str) -> np.ndarray:
    with (
        _open_idx(storage, images_name, 3) as (_, shape),
        _open_idx(storage, name, 1) as (file, label_shape),
    ):
        classic.check_counts(storage.url(images_name), shape[0], storage.url(name), label_shape[0])
        pieces = [rows for _, rows in classic.records(file, storage.url(name), label_shape[0], 1)]
    return np.frombuffer(b"".join(rows.tobytes() for rows in pieces), np.uint8)


def _runs(storage: Storage, name: str, labels: np.ndarray) -> Iterator[classic.Run]:
    url = storage.url(name)
    with _open_idx(storage, name, 3) as (file, (count, height, width)):
        for first, rows in classic.records(file, url, count, height * width):
            pixels = rows.reshape(-1, height, width)
            yield classic.Run(url, first, pixels, labels[first : first + len(rows)])


FORMAT = Format(
    name="mnist",
    priority=10,
    evidence="files are named as MNIST's are",
    recognise=_NAMING.recognise,
    read=read,
    claimed=_NAMING.claimed,
)
