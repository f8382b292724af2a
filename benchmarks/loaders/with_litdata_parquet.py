"""litdata's Parquet reader. It refuses `fork`, so its workers come from a server that is warm."""

import multiprocessing
import tempfile
from collections.abc import Iterator

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming.item_loader import ParquetLoader

from benchmarks.loaders import CROP_BATCH, WORKERS, with_parquet


def litdata_crops(bucket: str) -> Iterator[int]:
    with_parquet.allow_http()
    reader, cache = ParquetLoader(low_memory=False), tempfile.mkdtemp()
    data = StreamingDataset(
        f"s3://{bucket}/data", item_loader=reader, cache_dir=cache, shuffle=True
    )
    loader = StreamingDataLoader(
        data,
        batch_size=CROP_BATCH,
        num_workers=WORKERS,
        collate_fn=with_parquet.crops_of,
        worker_init_fn=with_parquet.allow_http,
        multiprocessing_context="forkserver",
    )
    return (len(images) for images, _ in loader)


def before_the_clock() -> None:
    """Imports are not timed, also in the workers."""
    multiprocessing.set_forkserver_preload([with_parquet.__name__, "polars"])
    first = multiprocessing.get_context("forkserver").Process(target=int)
    first.start()
    first.join()
