"""litdata's Parquet reader. It refuses `fork`, so its workers come from a server that is warm."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming.item_loader import ParquetLoader

from benchmarks.loaders import CROP_BATCH, WORKERS, with_parquet
from benchmarks.tables import BATCH


def _loader(bucket: str, batch_size: int, collate: Any) -> Any:
    with_parquet.allow_http()
    reader, cache = ParquetLoader(low_memory=False), tempfile.mkdtemp()
    data = StreamingDataset(
        f"s3://{bucket}/data", item_loader=reader, cache_dir=cache, shuffle=True
    )
    return StreamingDataLoader(
        data,
        batch_size=batch_size,
        num_workers=WORKERS,
        collate_fn=collate,
        worker_init_fn=with_parquet.allow_http,
        multiprocessing_context="forkserver",
    )


def litdata_crops(bucket: str) -> Iterator[int]:
    return (len(images) for images, _ in _loader(bucket, CROP_BATCH, with_parquet.crops_of))


def litdata_rows(bucket: str) -> Iterator[int]:
    return (len(batch["label"]) for batch in _loader(bucket, BATCH, with_parquet.tensors_of))


def before_the_clock() -> None:
    """Imports are not timed, also in the workers."""
    multiprocessing.set_forkserver_preload([with_parquet.__name__, "polars"])
    first = multiprocessing.get_context("forkserver").Process(target=int)
    first.start()
    first.join()
