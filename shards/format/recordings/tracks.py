"""A video's own sound, placed by its times, so that it stays with the picture across any gap."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from shards.checks import from_extra
from shards.format import containers, videos
from shards.format.lazy_bytes import AnyBytes
from shards.format.limits import SOUND_VALUES
from shards.format.sound_files import SETTLING_SECONDS

_JITTER_SECONDS = 0.02  # Containers round their times. A frame that is further off follows a gap.
_LEADS_SECONDS = (SETTLING_SECONDS, 10.0, math.inf)  # A demuxer may land after where it is sent.


@dataclass
class Decoded:
    """A SoundFile in memory."""

    values: np.ndarray  # Float32 [samples, channels].
    sample_rate: int
    extension = "wav"

    def __post_init__(self) -> None:
        self.length, self.channels = self.values.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.values[start:stop]

    def close(self) -> None:
        """Nothing is open."""


def between(data: AnyBytes, start: float, end: float) -> Decoded | None:
    """Decode the first sound track between two times, which count from the first picture.

    It is silent before the track starts and in its gaps, and ends early where the track does. The
    result is None if the video has no track.
    """
    for lead in _LEADS_SECONDS:
        with containers.opened(data) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                return None
            sound, picture = container.streams.audio[0], videos.picture_of(container)
            origin = _start_of(picture)
            if seeks := start > lead:
                # Matroska's cues are only for pictures.
                by = sound if containers.demuxer_of(container) == "mov" else picture
                container.seek(int((origin + start - lead) / by.time_base), stream=by)
            frames = _decode_from(container, sound, origin + start)
            first = next(frames, None)
            latest = max(origin + start, _start_of(sound)) + _JITTER_SECONDS
            if first is None:
                return Decoded(np.zeros((0, sound.channels), np.float32), sound.rate)
            if not seeks or (first.time is not None and first.time <= latest):
                return _place_by_time(first, frames, origin + start, end - start)
    raise AssertionError("The last lead does not seek.")


def _start_of(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def _decode_from(container: Any, stream: Any, start: float) -> Iterator[Any]:
    """Yield the frames from a little before a time on."""
    for packet in container.demux(stream):
        end = (
            math.inf
            if packet.pts is None
            else (packet.pts + (packet.duration or 0)) * stream.time_base
        )
        try:
            yield from packet.decode() if end >= start - SETTLING_SECONDS else ()
        except from_extra("av", "video").InvalidDataError:
            if end > start:  # In MPEG, the first packets after a seek may be only pieces.
                raise


def _place_by_time(first: Any, later: Iterator[Any], start: float, seconds: float) -> Decoded:
    """Put each frame's samples where its time says, with silence in any gaps."""
    rate, channels = first.rate, first.layout.nb_channels
    if (size := max(round(seconds * rate), 1)) * channels > SOUND_VALUES:
        raise ValueError(f"its {seconds:,.0f} s are over the limit of {SOUND_VALUES:,} values")
    values, at = np.zeros((size, channels), np.float32), round(((first.time or 0) - start) * rate)
    as_floats = from_extra("av", "video").AudioResampler("flt", threads=1)
    for frame in chain([first], later):
        if (frame.rate, frame.layout.nb_channels) != (rate, channels):
            raise ValueError("its sample rate or its channels change on the way")
        stated = at if frame.time is None else round((frame.time - start) * rate)
        if (at := stated if abs(stated - at) > _JITTER_SECONDS * rate else at) >= size:
            break
        if at + frame.samples > 0:
            piece = as_floats.resample(frame)[0].to_ndarray().reshape(-1, channels)
            piece = piece[max(-at, 0) : size - at]
            values[max(at, 0) :][: len(piece)] = piece
        at += frame.samples
    return Decoded(values[: max(at, 0)], rate)
