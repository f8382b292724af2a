"""Each loader on the same Parquet files, in the bucket that `benchmarks.parquet` fills."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
from litdata.streaming import downloader
from torch.utils.data import DataLoader, default_collate

import shards
from benchmarks.loaders import CROP_BATCH, FIGURES, PARQUET_FILES, SIDE, WORKERS
from benchmarks.loaders.with_torchvision import cropped
from benchmarks.planning import peak_bytes
from benchmarks.tables import BATCH, DENSE, SPARSE, tensors

_COLUMNS = {"dense": DENSE, "sparse": SPARSE, "label": "clicked"}
_ = shards.Loader, shards.RandomResizedCrop, shards.Dataset  # Imports are not timed.
# It sleeps for 5 s when its files end, which would weigh on so short an epoch only.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def shardstream_crops(bucket: str) -> Iterator[int]:
    stream = shards.Stream(
        f"s3://{bucket}/data/*.parquet",
        batch_size=CROP_BATCH,
        shuffle=True,
        fields=("image", "label"),
    )
    loader = shards.Loader(stream.decode(shards.RandomResizedCrop(SIDE)), WORKERS)
    return (len(batch["image"]) for batch in loader)


def shardstream_rows(bucket: str) -> Iterator[int]:
    url = f"s3://{bucket}/data/*.parquet"
    stream = shards.Stream(url, batch_size=BATCH, shuffle=True, columns=_COLUMNS)
    return (len(batch["label"]) for batch in shards.Loader(stream))


def _streamed(bucket: str) -> Any:
    """Over HTTP, as it reads the Hub."""
    folder = f"{os.environ['AWS_ENDPOINT_URL']}/{bucket}/data"
    urls = [f"{folder}/{number}.parquet" for number in range(PARQUET_FILES)]
    return datasets.IterableDataset.from_parquet(urls, cache_dir=tempfile.mkdtemp())


def crops_of(rows: list[dict[str, Any]]) -> tuple[Any, Any]:
    return default_collate([(cropped(row["image"]["bytes"]), row["label"]) for row in rows])


def datasets_crops(bucket: str) -> Iterator[int]:
    data = _streamed(bucket).cast_column("image", datasets.Image(decode=False)).shuffle(seed=0)
    loader = DataLoader(data, CROP_BATCH, num_workers=WORKERS, collate_fn=crops_of)
    return (len(images) for images, _ in loader)


def datasets_rows(bucket: str) -> Iterator[int]:
    data = _streamed(bucket).shuffle(seed=0, buffer_size=100_000).with_format("arrow")
    return (len(tensors(table)["label"]) for table in data.iter(BATCH))


def allow_http(*_: Any) -> None:
    """For litdata and its workers, since MinIO on loopback has no TLS."""
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def opening(url: str) -> Iterator[int]:
    yield len(data := shards.Dataset(url))
    yield len(shards.Stream(data, batch_size=CROP_BATCH, shuffle=True, fields=("image", "label")))


def memory(folder: str) -> Iterator[int]:
    """An epoch without decoding. It notes how far the process's peak memory rises."""
    before = peak_bytes()
    wanted: Any = (
        {"columns": _COLUMNS} if folder.endswith("rows") else {"fields": ("image", "label")}
    )
    size = BATCH if folder.endswith("rows") else CROP_BATCH
    for batch in shards.Loader(shards.Stream(folder, batch_size=size, shuffle=True, **wanted)):
        FIGURES["added_bytes"] = peak_bytes() - before
        yield len(batch["label"])
