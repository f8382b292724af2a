"""The `cifar` format: CIFAR-10 and CIFAR-100, in their Python and binary versions."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from shards.errors import SourceError
from shards.format import splits
from shards.storage import Storage

from ..annotations import classic
from ..files import names, pickles, splitting
from ..files.source_files import Files
from ..options import Options
from ..source import Source
from . import Format

_TEN = r"(data_batch_\d|test_batch)(\.bin)?"
_HUNDRED = r"(train|test)(\.bin)?"
_NAMING = classic.Naming(
    title="CIFAR",
    example="data_batch_1",
    data=f"{_TEN}|{_HUNDRED}",
    others=r"batches\.meta(\.txt)?|meta|(fine|coarse)_label_names\.txt",
    archive=r"cifar-100?-(python|binary)\.(tar\.gz|tgz|tar)",
)

_IMAGE_BYTES = 3 * 32 * 32
_RUN_RECORDS = 200
_TRAINING_BATCHES = "12345"


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a batch. Many things are called `train.bin`, so that needs more evidence."""
    if classic.matching(files, f"{_TEN}|{_NAMING.archive}"):
        return True
    return any(
        options.format == "cifar"
        or "cifar" in posixpath.dirname(files.storage.url(name)).rpartition("/")[2].lower()
        or classic.matching(files, _NAMING.others)
        for name in classic.matching(files, _HUNDRED)
    )


def read(files: Files, options: Options) -> Source:
    """Make a sample for each image.

    CIFAR-100's fine label is `cls`, and its coarse one a column.
    """
    files, found = _NAMING.gather(files)
    if len({_version(name) for name in found}) > 1:
        raise SourceError(
            f"{files.storage.url()} mixes versions of CIFAR: {names.some(found, 8)}. "
            "Name the files of one as the source."
        )
    hundred, binary = _version(found[0])
    grouped = defaultdict(list)
    for name in found:
        grouped["test" if posixpath.basename(name).lower()[:4] == "test" else "train"].append(name)
    for first in () if hundred else grouped.get("train", [])[:1]:
        batches = {re.sub(r"\d(?=\D*\Z)", number, first) for number in _TRAINING_BATCHES}
        splitting.check_series(files, sorted(batches.difference(found)))
    metadata = (_text_names if binary else _pickled_names)(files, found[0], hundred)
    classes = len(metadata["classes"]) or (100 if hundred else 10)
    runs = _binary_runs if binary else _pickled_runs
    made = [
        classic.split(
            split,
            chain(*(runs(files.storage, name, hundred) for name in grouped[split])),
            None,
            {number: number for number in range(classes)},
            metadata,
        )
        for split in splits.select(sorted(grouped, reverse=True), options.split)
    ]
    notes = [f"CIFAR-{100 if hundred else 10}, {'binary' if binary else 'Python'} version."]
    return Source(format="cifar", splits=made, notes=notes)


def _version(name: str) -> tuple[bool, bool]:
    """Whether a file is of CIFAR-100, and whether it is binary."""
    base_name = posixpath.basename(name).lower()
    return bool(re.fullmatch(_HUNDRED, base_name)), base_name.endswith(".bin")


def _text_names(files: Files, name: str, hundred: bool) -> dict[str, list[str]]:
    if not hundred:
        return {"classes": classic.names_beside(files, name, "batches.meta.txt")}
    return {
        "classes": classic.names_beside(files, name, "fine_label_names.txt"),
        "coarse_classes": classic.names_beside(files, name, "coarse_label_names.txt"),
    }


def _pickled_names(files: Files, name: str, hundred: bool) -> dict[str, list[str]]:
    meta = classic.find_beside(files, name, "meta" if hundred else "batches.meta")
    if meta is None:
        return {"classes": []}
    members = {"classes": "fine_label_names", "coarse_classes": "coarse_label_names"}
    loaded, found = _load(files.storage, meta), {}
    for key, member in (members if hundred else {"classes": "label_names"}).items():
        listed = loaded.get(member)
        if not isinstance(listed, list) or not all(isinstance(n, str | bytes) for n in listed):
            raise classic.damaged(files.storage.url(meta), f"it has no list of {member}")
        found[key] = [_text(each) for each in listed]
    return found


def _text(value: Any) -> Any:
    """Decode bytes, which a batch has for text if it was resaved after `encoding="bytes"`."""
    return value.decode("latin1") if isinstance(value, bytes) else value


def _load(storage: Storage, name: str) -> dict[Any, Any]:
    try:
        loaded = pickles.loads(storage.read(name))
    except SourceError as error:
        raise classic.damaged(storage.url(name), str(error)) from None
    if not isinstance(loaded, dict):
        raise classic.damaged(storage.url(name), "its pickle holds no dict")
    return {_text(key): value for key, value in loaded.items()}


def _pickled_runs(storage: Storage, name: str, hundred: bool) -> Iterator[classic.Run]:
    url, batch = storage.url(name), _load(storage, name)
    data = batch.get("data")
    if not isinstance(data, np.ndarray) or (data.dtype, data.shape[1:]) != ("u1", (_IMAGE_BYTES,)):
        raise classic.damaged(url, f"its data are not rows of {_IMAGE_BYTES} bytes")
    labels = []
    for member in ("coarse_labels", "fine_labels") if hundred else ("labels",):
        listed = batch.get(member)
        listed = listed.tolist() if isinstance(listed, np.ndarray) and listed.ndim == 1 else listed
        if not isinstance(listed, list):
            raise classic.damaged(url, f"it has no list of {member}")
        classic.check_counts(url, len(data), f"its {member!r}", len(listed))
        for at, label in enumerate(listed):
            if not isinstance(label, int | np.integer) or abs(int(label)) >= 2**63:
                raise classic.damaged(f"{url}, record {at}", "its label is not a class's number")
        labels.append(listed)
    table = np.array(labels, np.int64).T
    for first in range(0, len(data), _RUN_RECORDS):
        part = slice(first, first + _RUN_RECORDS)
        # A view would hold on to the batch.
        yield _make_run(url, first, data[part].copy(), table[part])


def _binary_runs(storage: Storage, name: str, hundred: bool) -> Iterator[classic.Run]:
    url, label_bytes = storage.url(name), 1 + hundred
    count = classic.count_records(url, storage.size(name), label_bytes + _IMAGE_BYTES)
    with storage.open(name) as file:
        for first, rows in classic.records(file, url, count, label_bytes + _IMAGE_BYTES):
            yield _make_run(url, first, rows[:, label_bytes:], rows[:, :label_bytes])


def _make_run(url: str, first: int, data: np.ndarray, labels: np.ndarray) -> classic.Run:
    """Make a Run. `labels` has a column of any coarse labels, and then one of fine labels."""
    pixels = data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    columns = {"coarse_cls": labels[:, 0]} if labels.shape[1] > 1 else {}
    return classic.Run(url, first, pixels, labels[:, -1], columns)


FORMAT = Format(
    name="cifar",
    priority=11,
    evidence="files are named as CIFAR's are",
    recognise=recognise,
    read=read,
    claimed=_NAMING.claimed,
)
