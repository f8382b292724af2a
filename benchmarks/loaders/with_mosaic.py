"""Mosaic streaming with zstd. It unpacks a shard once, and from then on reads the plain copy."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from streaming import MDSWriter, StreamingDataLoader, StreamingDataset

from benchmarks import samples
from benchmarks.loaders import CROP_BATCH, SMALL_BATCH, WORKERS
from benchmarks.loaders.with_torchvision import cropped


def _write(rows: Iterable[dict[str, Any]], dst: str, **columns: str) -> None:
    with MDSWriter(out=dst, columns=columns, compression="zstd") as writer:
        for row in rows:
            writer.write(row)


def write_small(count: int, dst: str) -> None:
    rows = ({"key": k, "txt": text, "cls": n} for k, text, n in samples.small(count))
    _write(rows, dst, key="str", txt="str", cls="int")


def write_photos(folder: Path, dst: str) -> None:
    rows = ({"jpg": path.read_bytes(), "cls": n} for _, path, n in samples.photos(folder))
    _write(rows, dst, jpg="bytes", cls="int")


def unpack(url: str) -> None:
    dataset = StreamingDataset(local=url, batch_size=1, keep_zip=True)
    for shard in range(dataset.num_shards):
        dataset.prepare_shard(shard)


class _Cropped(StreamingDataset):
    def __getitem__(self, number: int) -> Any:
        row = super().__getitem__(number)
        return cropped(row["jpg"]), row["cls"]


def _shuffled(url: str, batch_size: int, kind: Any = StreamingDataset) -> Any:
    place = {"remote": url, "local": tempfile.mkdtemp()} if "://" in url else {"local": url}
    dataset = kind(**place, batch_size=batch_size, shuffle=True, keep_zip=True)
    dataset.streams[0]._downloader.clean_up()  # Or forked workers would share one connection.
    return dataset


def small(url: str) -> Iterator[int]:
    return (1 for _ in _shuffled(url, SMALL_BATCH))


jpegs = small


def rows(url: str) -> Iterator[int]:
    return samples.at_random(StreamingDataset(local=url, batch_size=1, keep_zip=True))


def _batches(url: str) -> Any:
    dataset = _shuffled(url, SMALL_BATCH)
    return StreamingDataLoader(dataset, batch_size=SMALL_BATCH, num_workers=WORKERS)


def batches(url: str) -> Iterator[int]:
    return (len(batch["cls"]) for batch in _batches(url))


def resume(url: str) -> Callable[[], object]:
    def first_batch() -> object:
        loader = _batches(url)
        loader.load_state_dict(loader.dataset.state_dict(len(loader) * 9 // 10 * SMALL_BATCH, True))
        return (batches := iter(loader)), next(batches)

    return first_batch


def crops(url: str) -> Iterator[int]:
    dataset = _shuffled(url, CROP_BATCH, _Cropped)
    loader = StreamingDataLoader(dataset, batch_size=CROP_BATCH, num_workers=WORKERS)
    return (len(images) for images, _ in loader)
