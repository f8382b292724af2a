"""Where each part of a long sound lies in its file, and decoding one from those bytes alone.

A decoder that seeks by itself bisects the file, with a request for each step. So the file is gone
through once, when it is stored, for a *point* every half second. In FLAC, MP3 and Ogg, the file's
head and the bytes between two points then make a short file, which is decoded like any other.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from typing import Literal, NamedTuple

import numpy as np

from shards.format import containers, mp3, sound_files
from shards.format.lazy_bytes import LazyBytes, pages_between
from shards.format.sound_files import SETTLING_SECONDS, Ffmpeg, Scan, Sndfile, SoundFile

from . import flac

# libsndfile seeks in a "plain" file, such as a WAV, and FFmpeg by the points' times. A "whole"
# one has no points, and is fetched whole.
Method = Literal["flac", "mp3", "ogg", "plain", "ffmpeg", "whole"]

_PLAIN_HEAD_BYTES = 4096  # With a copy of these, opening a WAV file takes no request.
_MP3_REACH_BYTES = 4096
_OPUS_GRANULES = 48_000  # In a second, whatever the sample rate.


class SoundIndex(NamedTuple):
    """How to read the parts of one sound."""

    method: Method
    head: bytes
    scan: Scan  # The places of its points are offsets, unless FFmpeg reads it.

    def pages_of(self, start: int, stop: int) -> range:
        """The pages of the file that hold some samples, as far as that is known."""
        samples, offsets = self.scan.samples, self.scan.places
        if self.method == "plain":
            first, last = np.interp([start, stop], samples, offsets).astype(int).tolist()
            return pages_between(max(first - _PLAIN_HEAD_BYTES, 0), last + _PLAIN_HEAD_BYTES)
        if self.method in ("ffmpeg", "whole"):
            return range(0)
        first, last = self.points_around(start, stop)
        return pages_between(offsets[first], offsets[last])

    def around(self, start: int, stop: int) -> "SoundIndex":
        """Return the index with only the points that some samples need."""
        first, last = self.points_around(start, stop)
        samples, places = (list(map(int, each[first : last + 1])) for each in self.scan[-2:])
        return self._replace(scan=self.scan._replace(samples=samples, places=places))

    def points_around(self, start: int, stop: int) -> tuple[int, int]:
        """Return the points between which to decode. A lossy file needs a margin on both sides."""
        samples = np.asarray(self.scan.samples)
        margin = 0 if self.method == "flac" else int(SETTLING_SECONDS * self.scan.sample_rate)
        first = min(_last_up_to(samples, start - margin), len(samples) - 2)
        if self.method == "mp3":  # A frame's data may start in earlier ones.
            offsets = np.asarray(self.scan.places)
            wanted = offsets[_last_up_to(samples, start)] - _MP3_REACH_BYTES
            first = min(first, _last_up_to(offsets, wanted))
        return first, min(int(samples.searchsorted(stop + margin)), len(samples) - 1)


def make(data: LazyBytes) -> SoundIndex:
    """Scan a file, and refuse what `sounds.read_header` would. Use it in `containers.reading`."""
    containers.check_whole(data)
    containers.check_ogg_pages(data)
    if found := flac.seek_points(data, SETTLING_SECONDS):
        head, points = found
        with _open_piece("flac", head, data[points[0][1] : points[1][1]], points[1][0]) as file:
            return _make_index("flac", head, file, points)
    if found := mp3.seek_points(data, SETTLING_SECONDS):
        head, points = found
        if len(points) > 2:  # The decoder leaves out some samples at either end.
            sample, offset = points[-2]
            with _open_piece("mp3", head, mp3.with_silent_start(data[offset:]), 0) as file:
                end = sample + file.length, len(data)
                return _make_index("mp3", head, file, [*points[:-1], end])
    with sound_files.opened(data) as file:
        ends = [(0, 0), (file.length, len(data))]
        if isinstance(file, Ffmpeg):
            return SoundIndex("ffmpeg", b"", file.scan)
        if file.extension in ("flac", "mp3"):
            return _make_index("whole", b"", file, ends)
        if file.extension in ("ogg", "opus"):
            return _index_ogg(data, file)
        return _make_index("plain", data[:_PLAIN_HEAD_BYTES], file, ends)


def opened(data: LazyBytes, index: SoundIndex) -> AbstractContextManager[SoundFile]:
    """Open a file by its index. Use it within `containers.reading`."""
    if index.method == "whole":
        return sound_files.opened(bytes(data))
    if index.method == "ffmpeg":
        return closing(Ffmpeg(data, index.scan))
    return closing(_Indexed(data, index))


class _Indexed:
    """A SoundFile that decodes each stretch from the bytes between two points."""

    def __init__(self, data: LazyBytes, index: SoundIndex) -> None:
        self._data, self._index = data, index
        self.extension, self.sample_rate, self.channels, self.length, _, _ = index.scan

    def read(self, start: int, stop: int) -> np.ndarray:
        data, (method, head, scan) = self._data, self._index
        if method == "plain":
            data.load(self._index.pages_of(start, stop))
            with closing(Sndfile(self.extension, data, source=data.open(head))) as plain:
                return plain.read(start, stop)
        first, last = self._index.points_around(start, stop)
        origin, end = int(scan.samples[first]), int(scan.samples[last])
        piece = data[scan.places[first] : scan.places[last]]
        if method == "mp3" and origin:
            piece = mp3.with_silent_start(piece)
        with _open_piece(method, head, piece, end - origin) as file:
            if method == "ogg":  # A page says where it ends, and not where it starts.
                origin = end - file.length
            if origin > start:
                raise ValueError("its pages do not hold the samples that they state")
            return file.read(0, stop - origin)[start - origin :]

    def close(self) -> None:
        """Nothing stays open between reads."""


def _last_up_to(values: np.ndarray, value: int) -> int:
    return max(int(values.searchsorted(value, "right")) - 1, 0)


def _open_piece(
    method: Method, head: bytes, piece: bytes, length: int
) -> AbstractContextManager[SoundFile]:
    """Open the short file that a head and the bytes between two points make."""
    if method == "flac":
        return closing(Sndfile("flac", flac.joined(head, piece, length)))
    return sound_files.opened(head + piece)


def _index_ogg(data: LazyBytes, file: SoundFile) -> SoundIndex:
    pages = list(containers.ogg_pages(data))
    start = max(end for granule, end in pages[:256] if granule == 0)
    # A point lies before a page that does not go on with a packet of the page before.
    ends = [(g, end) for g, end in pages[:-2] if g > 0 and not data[end + 5] & 1]
    points = [(0, start)]
    if len(ends) > 2:
        (known, end), head = ends[1], data[:start]
        with _open_piece("ogg", head, data[start:end], 0) as first:
            unit = _OPUS_GRANULES // file.sample_rate if file.extension == "opus" else 1
            for granule, end in ends[1:]:
                sample, rest = divmod(granule - known, unit)
                sample += first.length
                if not rest and sample >= points[-1][0] + SETTLING_SECONDS * file.sample_rate:
                    points.append((sample, end))
    head = _clear_pre_skip(data[: pages[0][1]]) + data[pages[0][1] : start]
    return _make_index("ogg", head, file, [*points, (file.length, pages[-1][1])])


def _clear_pre_skip(page: bytes) -> bytes:
    """Set an Opus header's pre-skip to 0.

    In a file that starts at a later page, libsndfile would drop that many samples from the end.
    """
    if (at := page.find(b"OpusHead")) < 0:
        return page
    page = page[: at + 10] + bytes(2) + page[at + 12 :]
    return page[:22] + containers.ogg_checksum(page) + page[26:]


def _make_index(
    method: Method, head: bytes, file: SoundFile, points: Sequence[tuple[int, int]]
) -> SoundIndex:
    """Make an index from a file's points, the last of which is its end."""
    samples, offsets = zip(*points, strict=True)
    scan = Scan(file.extension, file.sample_rate, file.channels, samples[-1], samples, offsets)
    return SoundIndex(method, head, scan)
