"""LanceDB's StreamingDataset, which shuffles by a full permutation.

As in its guide, the DataLoader has no workers: the dataset's own threads fetch and transform, on
all cores. Two workers were slower. What it would import on first use is imported here, untimed.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import lance  # noqa: F401
import lancedb
import pandas  # noqa: F401
import pyarrow as pa
from lancedb.streaming import StreamingDataset
from torch.utils.data import DataLoader

from benchmarks import samples
from benchmarks.loaders import CROP_BATCH, SMALL_BATCH, lance_storage_options
from benchmarks.loaders.with_torchvision import cropped

_TABLE = "samples"
# Its guide advises larger reads where fetching is the limit. These were its fastest.
_SMALL_READ, _JPEG_READ = 1024, 256


def _write(rows: Iterable[dict[str, Any]], dst: str, size: int, **types: pa.DataType) -> None:
    rows, schema = iter(rows), pa.schema(types)
    pieces = iter(lambda: list(islice(rows, size)), [])
    batches = (pa.RecordBatch.from_pylist(piece, schema) for piece in pieces)
    lancedb.connect(dst).create_table(_TABLE, pa.RecordBatchReader.from_batches(schema, batches))


def write_small(count: int, dst: str) -> None:
    rows = ({"key": k, "txt": text, "cls": n} for k, text, n in samples.small(count))
    _write(rows, dst, 10_000, key=pa.string(), txt=pa.string(), cls=pa.int64())


def write_photos(folder: Path, dst: str) -> None:
    rows = ({"jpg": path.read_bytes(), "cls": n} for _, path, n in samples.photos(folder))
    _write(rows, dst, 256, jpg=pa.binary(), cls=pa.int64())


def _table(url: str) -> Any:
    options = lance_storage_options() if "://" in url else None
    return lancedb.connect(url, storage_options=options).open_table(_TABLE)


def _small(url: str) -> StreamingDataset:
    return StreamingDataset(_table(url), read_batch_size=_SMALL_READ)


def small(url: str) -> Iterator[int]:
    return (1 for _ in _small(url))


def batches(url: str) -> Iterator[int]:
    return (len(batch["cls"]) for batch in DataLoader(_small(url), SMALL_BATCH))


def rows(url: str) -> Iterator[int]:
    """Through the Lance dataset beneath, which is three times as fast as the table's own ways."""
    data = _table(url).to_lance()
    for row in random.Random(0).choices(range(data.count_rows()), k=samples.ROWS_READ):
        yield len(data.take([row]).to_pylist())


def resume(url: str) -> Callable[[], object]:
    consumed = [len(_table(url)) * 9 // 10]
    counts = dict.fromkeys(["samples_consumed_per_split", "positions_consumed_per_split"], consumed)
    state = _small(url).state_dict() | counts

    def first_batch() -> object:
        dataset = _small(url)
        dataset.load_state_dict(state)
        return (batches := iter(DataLoader(dataset, SMALL_BATCH))), next(batches)

    return first_batch


def jpegs(url: str) -> Iterator[int]:
    return (1 for _ in StreamingDataset(_table(url), read_batch_size=_JPEG_READ))


def _crops_of(batch: pa.RecordBatch) -> list[tuple[Any, int]]:
    return [(cropped(row["jpg"]), row["cls"]) for row in batch.to_pylist()]


def crops(url: str) -> Iterator[int]:
    dataset = StreamingDataset(_table(url), transform=_crops_of)
    return (len(images) for images, _ in DataLoader(dataset, CROP_BATCH))
