"""webdataset with torchcodec, which seeks to a clip, and torchvision's crop.

Long videos are read where they lie, by PyAV or torchcodec.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
import webdataset as wds
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

from benchmarks.loaders import (
    CLIP_BATCH,
    CLIP_FRAMES,
    CLIP_STRIDE,
    LONG_CLIPS,
    SIDE,
    WORKERS,
    with_webdataset,
)

_CROP = v2.RandomResizedCrop(SIDE)


def write_videos(files: str, dst: str) -> None:
    paths = sorted(Path(files).glob("*/*.mp4"))
    with_webdataset._write(
        ({"__key__": p.stem, "mp4": p.read_bytes(), "cls": 0} for p in paths), dst
    )


def _numbers(count: int) -> list[int]:
    start = random.randint(0, max(count - 1 - (CLIP_FRAMES - 1) * CLIP_STRIDE, 0))
    return [min(start + n * CLIP_STRIDE, count - 1) for n in range(CLIP_FRAMES)]


def _by_torchcodec(data: bytes) -> torch.Tensor:
    video = VideoDecoder(data, num_ffmpeg_threads=1)
    return _CROP(video.get_frames_at(_numbers(len(video))).data)


def clips(url: str) -> Iterator[int]:
    tars = with_webdataset.tars(url)
    pipeline = wds.WebDataset(tars, shardshuffle=100, empty_check=False).shuffle(100)
    pipeline = pipeline.to_tuple("mp4", "cls").map_tuple(_by_torchcodec, int).batched(CLIP_BATCH)
    return (len(n) for _, n in wds.WebLoader(pipeline, batch_size=None, num_workers=WORKERS))


def _ranged_by_pyav(url: str) -> torch.Tensor:
    with av.open(url) as container:
        stream = container.streams.video[0]
        stream.thread_count, step = 1, stream.duration / stream.frames
        start = int(_numbers(stream.frames)[0] * step)
        container.seek(start, stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.pts >= start - step / 2)
        chosen = islice(frames, 0, (CLIP_FRAMES - 1) * CLIP_STRIDE + 1, CLIP_STRIDE)
        reformat = av.video.reformatter.VideoReformatter().reformat
        pixels = np.stack([reformat(f, format="rgb24", threads=1).to_ndarray() for f in chosen])
    return _CROP(torch.from_numpy(pixels).permute(0, 3, 1, 2))


def _ranged_by_torchcodec(url: str) -> torch.Tensor:
    video = VideoDecoder(url, num_ffmpeg_threads=1, seek_mode="approximate")
    return _CROP(video.get_frames_at(_numbers(len(video))).data)


def _ranged(urls: list[str], decode: Callable[[str], torch.Tensor]) -> Iterator[int]:
    """FFmpeg's own HTTP client reads the ranges."""
    loader = torch.utils.data.DataLoader(
        [urls[n % len(urls)] for n in range(LONG_CLIPS)],
        CLIP_BATCH,
        num_workers=WORKERS,
        collate_fn=lambda own: torch.stack(list(map(decode, own))),
    )
    return (len(batch) for batch in loader)


def ranged_pyav(urls: list[str]) -> Iterator[int]:
    return _ranged(urls, _ranged_by_pyav)


def ranged_torchcodec(urls: list[str]) -> Iterator[int]:
    return _ranged(urls, _ranged_by_torchcodec)
