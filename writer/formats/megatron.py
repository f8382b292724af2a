"""Megatron's indexed datasets: a .bin file of tokens, and an .idx file that cuts it up."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shards.errors import NotFoundError, SourceError
from shards.storage import Storage

from ..files import names
from ..files.source_files import Files
from ..jobs.tasks import Item
from ..options import Options
from ..source import Source
from ..transforms.tokens import token_files
from ..transforms.tokens.token_files import ITEM_TOKENS, Documents
from . import Format

_MAGIC = b"MMIDIDX\x00\x00"
# The magic, the version, the type's code, and how many sequences and documents' edges follow.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_EDGES_AT_ONCE = 1 << 16


class _Index(NamedTuple):
    """An .idx file. After its header come the sequences' lengths and offsets, then the edges."""

    name: str
    data: str  # The name of its .bin file.
    dtype: np.dtype
    sequences: int
    documents: int


def _indices(files: Files) -> list[str]:
    """Find the .idx files, also where only a .bin file was named."""
    listed = names.ending_in(files.non_images, "idx")
    if not listed and len(files.entries) == 1:
        listed = [f"{names.stem(name)}.idx" for name in names.ending_in(files.entries, "bin")]
    return [name for name in listed if _has_magic(files.storage, name)]


def _has_magic(storage: Storage, name: str) -> bool:
    try:
        return storage.read(name, 0, len(_MAGIC)) == _MAGIC
    except NotFoundError:
        return False


def _claimed(files: Files, options: Options) -> list[str]:
    return [file for name in _indices(files) for file in (name, f"{names.stem(name)}.bin")]


def read(files: Files, options: Options) -> Source:
    """Make a sample for each document, with the tokens of all its sequences as they are."""
    storage = files.storage
    if not (found := {name: _read_header(storage, name) for name in _indices(files)}):
        raise SourceError(f"{storage.url()} has no .idx file of Megatron's. Check the path.")
    splits = token_files.splits_of(
        files,
        options,
        {name: [name, index.data] for name, index in found.items()},
        lambda name: _items(storage, found[name]),
        partial(_documents, storage),
        {name: index.documents for name, index in found.items()},
    )
    return Source(format="megatron", splits=splits)


def _read_header(storage: Storage, name: str) -> _Index:
    url, size = storage.url(name), storage.size(name)
    header = storage.read(name, 0, _HEADER.size).ljust(_HEADER.size, b"\xff")
    _, version, code, sequences, edges = _HEADER.unpack(header)
    expected = _HEADER.size + 12 * sequences + 8 * edges
    if sequences and size == expected + sequences:
        raise SourceError(f"{url} is multimodal, so not all of it is tokens of text.")
    if size != expected or not edges:
        raise SourceError(f"{url} is cut or damaged: its size does not fit its header.")
    if version != 1 or code not in _TYPES:
        raise SourceError(f"{url} has version {version} and type {code}, which hold no tokens.")
    return _Index(name, f"{names.stem(name)}.bin", np.dtype(_TYPES[code]), sequences, edges - 1)


def _items(storage: Storage, index: _Index) -> Iterator[Item]:
    """Yield runs of documents, reading a part of the index at a time."""
    damaged = SourceError(
        f"{storage.url(index.name)} does not fit {storage.url(index.data)}. One of them is cut or "
        "damaged, so copy both again."
    )

    def part(start: int, kind: str, low: int, high: int) -> np.ndarray:
        width = np.dtype(kind).itemsize
        data = storage.read(index.name, _HEADER.size + start + low * width, (high - low) * width)
        return np.frombuffer(data, kind).astype(np.int64)

    width, size = index.dtype.itemsize, storage.size(index.data)
    sequence = token = 0
    for first in range(0, index.documents, _EDGES_AT_ONCE):
        stop = min(first + _EDGES_AT_ONCE, index.documents)
        edges = part(12 * index.sequences, "<i8", first, stop + 1)
        if edges[0] != sequence or edges[-1] > index.sequences or (np.diff(edges) < 0).any():
            raise damaged
        lengths = part(0, "<i4", sequence, edges.item(-1))
        starts = token + np.append(0, lengths.cumsum())
        offsets = part(4 * index.sequences, "<i8", sequence, edges.item(-1))
        if (
            (lengths < 0).any()
            or (offsets != starts[:-1] * width).any()
            or starts[-1] * width > size
        ):
            raise damaged
        starts, low = starts[edges - sequence], 0
        sequence, token = edges.item(-1), starts.item(-1)
        while low < stop - first:
            high = max(starts.searchsorted(starts[low] + ITEM_TOKENS, "right").item() - 1, low + 1)
            item_starts = starts[low : high + 1].tolist()
            where = f"{storage.url(index.data)}, documents {first + low} to {first + high - 1}"
            stored = token_files.tar_bytes(item_starts[-1] - item_starts[0], high - low)
            yield Item(
                where, stored, (index.data, index.dtype.str, first + low, item_starts), high - low
            )
            low = high
    if sequence != index.sequences or token * width != size:
        raise damaged


def _documents(storage: Storage, item: tuple[str, str, int, list[int]]) -> Documents:
    name, dtype, first, starts = item
    ids = token_files.read_tokens(storage, name, np.dtype(dtype), 0, starts[0], starts[-1])
    for number, document in enumerate(
        np.split(ids, np.array(starts[1:-1], int) - starts[0]), first
    ):
        yield (
            f"{names.stem(name)}/{number:09d}",
            f"{storage.url(name)}, document {number}",
            document,
        )


FORMAT = Format(
    name="megatron",
    priority=5,
    evidence="an .idx file starts as Megatron's do",
    recognise=lambda files, options: bool(_indices(files)),
    read=read,
    options=("tokenizer",),
    claimed=_claimed,
)
