"""webdataset with decord or torchcodec, which seek to a clip, and torchvision's crop."""

import io
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import webdataset as wds
from decord import VideoReader
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

from benchmarks.loaders import CLIP_BATCH, CLIP_FRAMES, CLIP_STRIDE, SIDE, WORKERS, with_webdataset

_CROP = v2.RandomResizedCrop(SIDE)


def write_videos(files: str, dst: str) -> None:
    paths = sorted(Path(files).glob("*/*.mp4"))
    with_webdataset._write(
        ({"__key__": p.stem, "mp4": p.read_bytes(), "cls": 0} for p in paths), dst
    )


def _numbers(count: int) -> list[int]:
    start = random.randint(0, max(count - 1 - (CLIP_FRAMES - 1) * CLIP_STRIDE, 0))
    return [min(start + n * CLIP_STRIDE, count - 1) for n in range(CLIP_FRAMES)]


def _by_decord(data: bytes) -> torch.Tensor:
    video = VideoReader(io.BytesIO(data), num_threads=1)
    frames = torch.from_numpy(video.get_batch(_numbers(len(video))).asnumpy())
    return _CROP(frames.permute(0, 3, 1, 2))


def _by_torchcodec(data: bytes) -> torch.Tensor:
    video = VideoDecoder(data, num_ffmpeg_threads=1)
    return _CROP(video.get_frames_at(_numbers(len(video))).data)


def _clips(url: str, decode: Callable[[bytes], torch.Tensor]) -> Iterator[int]:
    pipeline = wds.WebDataset(with_webdataset.tars(url), shardshuffle=100).shuffle(100)
    pipeline = pipeline.to_tuple("mp4", "cls").map_tuple(decode, int).batched(CLIP_BATCH)
    return (len(n) for _, n in wds.WebLoader(pipeline, batch_size=None, num_workers=WORKERS))


def decord(url: str) -> Iterator[int]:
    return _clips(url, _by_decord)


def torchcodec(url: str) -> Iterator[int]:
    return _clips(url, _by_torchcodec)
