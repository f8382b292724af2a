"""litdata on uncompressed chunks of 64 MB, which is its fastest."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache, downloader

from benchmarks import samples
from benchmarks.loaders import CROP_BATCH, SMALL_BATCH, WORKERS
from benchmarks.loaders.with_torchvision import cropped


def _write(rows: Iterable[dict[str, Any]], dst: str) -> None:
    Path(dst).mkdir()
    cache = Cache(dst, chunk_bytes="64MB")  # What `optimize` runs, without starting processes.
    for number, row in enumerate(rows):
        cache[number] = row
    cache.done()
    cache.merge()


def write_small(count: int, dst: str) -> None:
    _write(({"key": k, "txt": text, "cls": n} for k, text, n in samples.small(count)), dst)


def write_photos(folder: Path, dst: str) -> None:
    _write(({"jpg": path.read_bytes(), "cls": n} for _, path, n in samples.photos(folder)), dst)


def _shuffled(url: str, **options: Any) -> Any:
    if "://" in url:
        options["cache_dir"] = tempfile.mkdtemp()
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # MinIO on loopback has no TLS.
    return StreamingDataset(url, shuffle=True, **options)


def small(url: str) -> Iterator[int]:
    return (1 for _ in _shuffled(url))


jpegs = small


def rows(url: str) -> Iterator[int]:
    return samples.at_random(StreamingDataset(url))


def _batches(url: str) -> Any:
    return StreamingDataLoader(_shuffled(url), batch_size=SMALL_BATCH, num_workers=WORKERS)


def batches(url: str) -> Iterator[int]:
    return (len(batch["cls"]) for batch in _batches(url))


def resume(url: str) -> Callable[[], object]:
    before = _batches(url)
    for _ in islice(before, len(before) * 9 // 10):
        pass
    state = before.state_dict()

    def first_batch() -> object:
        loader = _batches(url)
        loader.load_state_dict(state)
        return (batches := iter(loader)), next(batches)

    return first_batch


def crop_loader(url: str, workers: int, batch_size: int, **options: Any) -> Any:
    dataset = _shuffled(url, transform=lambda row: (cropped(row["jpg"]), row["cls"]))
    return StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers, **options)


def crops(url: str) -> Iterator[int]:
    return (len(images) for images, _ in crop_loader(url, WORKERS, CROP_BATCH))
