"""A long recording's header and seek points, found once so that no reader has to scan it."""

from typing import Any

import msgspec
import numpy as np
import zstandard

from shards.format import containers, media, sounds, videos
from shards.format.lazy_bytes import LazyBytes
from shards.format.limits import VIDEO_FRAMES
from shards.format.sound_files import Scan

from . import sound_index
from .sound_index import Method, SoundIndex


class Sound(msgspec.Struct, frozen=True, tag="audio"):
    """The outline of a sound. docs/format.md describes the members."""

    header: sounds.Header
    opening: list[int]
    length: int
    method: Method
    head: bytes
    points: bytes

    def index(self) -> SoundIndex:
        samples, places = _unpack_deltas(self.points, 2)
        extension, _, rate, channels = self.header
        scan = Scan(extension, rate, channels, self.length, samples, places)
        return SoundIndex(self.method, self.head, scan)


class Video(msgspec.Struct, frozen=True, tag="video"):
    """The outline of a video."""

    header: videos.Header
    opening: list[int]
    rows: bytes
    last_duration: int
    one_each: bool
    decoded_count: int

    def packets(self) -> videos.Packets:
        rows = _unpack_deltas(self.rows, 4).T
        return videos.Packets(rows, self.last_duration, self.one_each, self.decoded_count)


Outline = Sound | Video


def make(medium: media.Medium, data: LazyBytes) -> Outline:
    """Scan a file for its outline. Raises SampleError if it is unreadable."""
    with data.guarded():
        if medium is media.VIDEO:
            header, packets = videos.scan(data)
            return Video(header, _pages_to_open(data), _pack_deltas(packets.rows.T), *packets[1:])
        with containers.reading("sound"):
            method, head, scan = index = sound_index.make(data)
            with sound_index.opened(data, index) as file:
                found = sounds.header_of(file)
            opening = _pages_to_open(data) if method == "ffmpeg" else []
            return Sound(found, opening, scan.length, method, head, _pack_deltas(scan[-2:]))


def _pages_to_open(data: LazyBytes) -> list[int]:
    """Find the pages that FFmpeg reads to open a file and to seek in it, such as its index's."""
    with data.recording_reads() as pages, containers.opened(data) as container:
        if containers.demuxer_of(container) == "matroska":  # It reads its cues only then.
            container.seek(0)
    return sorted(pages)


def _pack_deltas(rows: Any) -> bytes:
    """Compress some rows of whole numbers, as the differences within each."""
    return zstandard.compress(np.diff(np.asarray(rows, "<i8"), prepend=0).tobytes())


def _unpack_deltas(data: bytes, count: int) -> np.ndarray:
    steps = zstandard.ZstdDecompressor().stream_reader(data)
    size = min(zstandard.frame_content_size(data), 8 * count * VIDEO_FRAMES)
    return np.frombuffer(steps.read(size), "<i8").reshape(count, -1).cumsum(axis=1)
