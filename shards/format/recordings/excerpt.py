"""`Excerpt`: what stands for a long recording, or for a segment of any, until it is decoded."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from shards.errors import SampleError
from shards.format import containers, manifest, media, sound_files, sounds, videos
from shards.format.lazy_bytes import AnyBytes, FileBytes, LazyBytes
from shards.format.sound_files import SoundFile
from shards.lazy import cached_property

from . import outline, sound_index, tracks
from .outline import Outline

LONG_BYTES = 4 << 20  # From this size on, a sound or a video is stored as frames.
# Times are often rounded, and decoders differ on the length of an MP3 file. So a segment may end
# this much after its recording, and then ends with it.
OVERRUN_SECONDS = 0.1
COLUMNS = ("recording", "start", "end")  # In the index, they say which part a segment is.

_MOST_FETCHED_PAGES = 32  # A segment with more is fetched only while it is decoded.


class Span(NamedTuple):
    """Which part of its recording a segment is."""

    start: float  # In seconds.
    end: float
    channels: tuple[int, ...] | None = None  # Of a sound. None stands for all.

    def fault(self, duration: float = math.inf) -> str | None:
        """Say why it is not within a recording of this duration, or return None if it is."""
        start, end, _ = self
        if not (math.isfinite(start) and math.isfinite(end)):
            return f"its times, {start} and {end}, are no numbers of seconds"
        if end <= start:
            return f"its end, {end:.10g} s, is not after its start, {start:.10g} s"
        if start < 0 or start >= duration or end > duration + OVERRUN_SECONDS:
            lasting = f", which lasts {duration:.10g} s" * math.isfinite(duration)
            return f"{start:.10g} s to {end:.10g} s lies outside its recording{lasting}"
        return None


class Recording:
    """A sound or a video in memory or in a source's file. Equal `identity` means equal bytes."""

    def __init__(self, medium: media.Medium, data: AnyBytes) -> None:
        self.medium, self._data = medium, data

    @property
    def size(self) -> int:
        return len(self._data)

    @cached_property
    def identity(self) -> object:
        return manifest.digest(self._data) if isinstance(self._data, bytes) else object()

    @cached_property
    def outline(self) -> Outline:
        """The header and the seek points. Raises SampleError if the file is unreadable."""
        return outline.make(self.medium, self.lazy_bytes())

    def data(self, meter: Any = None) -> AnyBytes:
        """Return its bytes. `meter` counts what is fetched of them."""
        return self._data

    def fetch_outline(self, meter: Any) -> None:
        """Fetch the outline ahead of its use, if it is stored."""

    def lazy_bytes(self) -> LazyBytes:
        data = self.data()
        return data if isinstance(data, LazyBytes) else FileBytes(io.BytesIO(data))


class Fetched(NamedTuple):
    """All that it takes to decode one segment of a sound."""

    pages: dict[int, bytes]
    points: sound_index.SoundIndex


@dataclass(eq=False)
class Excerpt:
    """A recording, or with a `span` a part of it. `meter` counts what is fetched for it."""

    recording: Recording
    span: Span | None = None
    name: str | None = None  # The recording's key, unless that is its sample's.
    meter: Any = None
    fetched: Fetched | None = field(default=None, repr=False)

    @property
    def medium(self) -> media.Medium:
        return self.recording.medium

    @property
    def needs_fetching(self) -> bool:
        return self.fetched is None and isinstance(self.recording.data(), LazyBytes)

    @property
    def start(self) -> float:
        """The second of the recording at which it starts."""
        return self.span.start if self.span else 0.0

    def part(self, start: float, end: float) -> "Excerpt":
        """Return the part between two times that count from its own start."""
        whole = self.span or Span(0.0, math.inf)
        span = Span(whole.start + start, min(whole.start + end, whole.end), whole.channels)
        return replace(self, span=span, fetched=None)

    def header(self) -> Any:
        """Return the header that it would have as a file of its own.

        Raises SampleError if it does not lie within its recording.
        """
        whole: Any = self.recording.outline.header
        if self.span is None:
            return whole
        start, end, channels = self.span
        if fault := self.span.fault(whole.duration):
            raise SampleError(fault)
        end = min(end, whole.duration)
        if self.medium is media.VIDEO:
            frames = max(round((end - start) * whole.fps), 1)
            return whole._replace(duration=round(end - start, 9), frames=frames)
        for channel in channels or ():
            if not 0 <= channel < whole.channels:
                raise SampleError(f"its recording has no channel {channel}, counting from 0")
        return whole._replace(
            duration=round(end - start, 9), channels=len(channels or ()) or whole.channels
        )

    def fetch_outline(self) -> None:
        """Fetch the recording's outline, which the process then keeps for a while."""
        self.recording.fetch_outline(self.meter)

    def check_all(self) -> None:
        """Decode all of a recording, to find damage within it."""
        if self.medium is media.VIDEO:
            with self.video() as video:
                videos.check_all(video.data)
        else:
            with self.sound() as file:
                sounds.read_through(file)

    @contextmanager
    def sound(self) -> Iterator[SoundFile]:
        """Open the sound. Whatever goes wrong in decoding it becomes a SampleError."""
        with self._open_bytes() as data, containers.reading("sound"):
            if isinstance(data, LazyBytes):
                outlined: Any = None if self.fetched else self.recording.outline
                file = sound_index.opened(
                    data, self.fetched.points if self.fetched else outlined.index()
                )
            else:
                file = sound_files.opened(data)
            with file as whole:
                yield whole if self.span is None else _Part(whole, self.span)

    @contextmanager
    def video(self) -> Iterator["OpenVideo"]:
        """Open the video."""
        with self._open_bytes() as data:
            outlined: Any = self.recording.outline if isinstance(data, LazyBytes) else None
            yield OpenVideo(data, outlined and outlined.packets(), self.span)

    @contextmanager
    def _open_bytes(self) -> Iterator[AnyBytes]:
        if not isinstance(data := self.recording.data(self.meter), LazyBytes):
            yield data
            return
        if self.fetched is None:
            self.fetch_outline()
            data.load(self.recording.outline.opening)
        else:
            data.put(self.fetched.pages)
        with data.guarded():
            yield data


class OpenVideo(NamedTuple):
    """A video, or a part of one. Its times are those of the whole."""

    data: AnyBytes
    packets: videos.Packets | None = None
    span: Span | None = None

    def decode(self, choose: videos.Choice, take: videos.Take) -> None:
        """Decode as `videos.decode` does, among the frames of the part only."""

        def within(whole: videos.Timeline) -> Sequence[int]:
            if self.span is None:
                return choose(whole)
            if self.span.start >= whole.end:
                raise _starts_after_end(self.span)
            first, part = whole.between(self.span.start, self.span.end)
            return [first + number for number in choose(part)]

        videos.decode(self.data, within, take, self.packets)

    def track(self, start: float, seconds: float) -> SoundFile | None:
        """Decode some seconds of its sound, or as many as it has. None without a sound track."""
        with containers.reading("sound track"):
            end = min(start + seconds, self.span.end if self.span else math.inf)
            return tracks.between(self.data, start, end)


def fetch_together(excerpts: Iterable[Excerpt], meter: Any) -> None:
    """Fetch the short segments of sounds among some excerpts, with one request for neighbours."""
    stored = (e for e in excerpts if e.span and e.medium is media.AUDIO and e.needs_fetching)
    for _, of_recording in groupby(stored, lambda each: each.recording.identity):
        recording = (segments := list(of_recording))[0].recording
        recording.fetch_outline(meter)
        index, wanted = cast(outline.Sound, recording.outline).index(), []
        for segment in segments:
            samples = _sample_range(
                cast(Span, segment.span), index.scan.sample_rate, index.scan.length
            )
            if 0 < len(pages := index.pages_of(*samples)) <= _MOST_FETCHED_PAGES:
                wanted.append((segment, pages, index.around(*samples)))
        data = cast(LazyBytes, recording.data(meter))
        found = data.take(sorted({page for _, pages, _ in wanted for page in pages}))
        for segment, pages, around in wanted:
            segment.fetched = Fetched(
                {page: found[page] for page in pages if page in found}, around
            )


def excerpt_of(medium: media.Medium, value: "bytes | Excerpt") -> Excerpt:
    """Return a field's value as an Excerpt, whichever way it is stored."""
    return value if isinstance(value, Excerpt) else Excerpt(Recording(medium, value))


def among(values: Iterable[Any]) -> Iterator[Excerpt]:
    """Yield the excerpts among some values, and in their lists."""
    for value in values:
        if isinstance(value, Excerpt):
            yield value
        elif isinstance(value, list):
            yield from (each for each in value if isinstance(each, Excerpt))


def _starts_after_end(span: Span) -> SampleError:
    return SampleError(f"it starts at {span.start:.10g} s, where its recording has ended")


def _sample_range(span: Span, rate: int, length: int) -> tuple[int, int]:
    """Return the first sample of a span, and the one after its last.

    The start and the length are each rounded, so that equal durations have equal lengths.
    """
    first = int(span.start * rate + 0.5 + 1e-8)
    return first, min(first + max(int((span.end - span.start) * rate + 0.5 + 1e-8), 1), length)


class _Part:
    """A segment of an open sound, as if it were a file of its own."""

    def __init__(self, whole: SoundFile, span: Span) -> None:
        self._whole, self._channels = whole, span.channels
        self.extension, self.sample_rate = whole.extension, whole.sample_rate
        self.channels = len(span.channels or ()) or whole.channels
        self._first, stop = _sample_range(span, whole.sample_rate, whole.length)
        self.length = stop - self._first
        if self.length < 1:
            raise _starts_after_end(span)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._whole.read(self._first + start, self._first + stop)
        return values if self._channels is None else values[:, list(self._channels)]

    def close(self) -> None:
        """The whole sound is closed by whoever opened it."""
