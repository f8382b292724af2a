"""shardstream with its defaults: zstd, checksums, and a shuffle."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import shards
from benchmarks import loaders, samples
from benchmarks.loaders import CROP_BATCH, SIDE, SMALL_BATCH, WORKERS
from shards import Audio, Buckets, Clip, Dataset, Loader, RandomResizedCrop, Stream, Writer, convert

_PIECE = 5000


def write_small(count: int, dst: str) -> None:
    with Writer(dst) as writer:
        for key, text, label in samples.small(count):
            writer.write({"__key__": key, "txt": text, "cls": label})


def _small_piece(start: int) -> Iterator[dict[str, Any]]:
    return ({"__key__": k, "txt": text, "cls": n} for k, text, n in samples.small(_PIECE, start))


def write_small_in_parallel(count: int, dst: str) -> None:
    shards.write(range(0, count, _PIECE), _small_piece, dst, items_per_task=25)


def write_photos(folder: Path, dst: str, max_side: int | None = None) -> None:
    convert(folder, dst, shuffle=False, max_side=max_side, workers=WORKERS)


def small(url: str) -> Iterator[int]:
    return (1 for _ in Stream(url, shuffle=True).decode())


def rows(url: str) -> Iterator[int]:
    return samples.at_random(Dataset(url))


def _batches(url: str) -> shards.Loader:
    return Loader(Stream(url, batch_size=SMALL_BATCH, shuffle=True).decode(), WORKERS)


def batches(url: str) -> Iterator[int]:
    return (len(batch["cls"]) for batch in _batches(url))


def resume(url: str) -> Callable[[], object]:
    before = _batches(url)
    before.skip(len(before) * 9 // 10)
    state = before.state_dict()

    def first_batch() -> object:
        loader = _batches(url)
        loader.load_state_dict(state)
        return (batches := iter(loader)), next(batches)

    return first_batch


def jpegs(url: str) -> Iterator[int]:
    return (1 for _ in Stream(url, shuffle=True))


def crops(url: str, workers: int = WORKERS) -> Iterator[int]:
    stream = Stream(url, batch_size=CROP_BATCH, shuffle=True, fields=("image", "cls"))
    loader = Loader(stream.decode(RandomResizedCrop(SIDE)), workers)
    return (len(batch["image"]) for batch in loader)


def speech(url: str) -> Iterator[float]:
    buckets = Buckets(by="duration", budget=loaders.SPEECH_SECONDS)
    stream = Stream(url, buckets=buckets, shuffle=True, fields=("audio", "txt"))
    return loaders.real_seconds(Loader(stream.decode(Audio(loaders.SPEECH_RATE)), WORKERS))


def clips(url: str) -> Iterator[int]:
    clip = Clip(loaders.CLIP_FRAMES, loaders.CLIP_STRIDE, RandomResizedCrop(SIDE))
    stream = Stream(url, batch_size=loaders.CLIP_BATCH, shuffle=True, fields=("video", "cls"))
    return (len(batch["video"]) for batch in Loader(stream.decode(clip), WORKERS))


def long_clips(url: str) -> Iterator[int]:
    """It notes the bytes that a clip fetches."""
    data = Dataset(url)
    data = data.take([n % len(data) for n in range(loaders.LONG_CLIPS)])
    clip = Clip(loaders.CLIP_FRAMES, loaders.CLIP_STRIDE, RandomResizedCrop(SIDE))
    stream = Stream(data, batch_size=loaders.CLIP_BATCH, shuffle=True, fields=("video", "cls"))
    for batch in (loader := Loader(stream.decode(clip), WORKERS)):
        loaders.FIGURES["clip_bytes"] = loader.stats.bytes_fetched / loader.stats.samples
        yield len(batch["video"])
