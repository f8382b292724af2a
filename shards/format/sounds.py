"""Sound headers, and the one way in which a sound file becomes samples."""

import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shards.checks import from_extra
from shards.format import containers, sound_files
from shards.format.arrays import as_array
from shards.format.limits import SOUND_VALUES

EXTENSIONS = (
    *("wav", "flac", "mp3", "opus", "ogg", "m4a", "aac"),
    *("sph", "aiff", "aif", "oga", "mka", "wma", "weba", "m4b", "aifc"),
)

_CHECKED_VALUES = 1 << 24
_CHECKED_OGG_BYTES = 1 << 20  # For a stretch of a larger file, that would outweigh the decoding.
_FILTER_SAMPLES = 512  # The resampler looks no further to either side, at the lower of its rates.

Choice = Callable[[int, int], range]


class Header(NamedTuple):
    """A sound as it decodes."""

    extension: str  # Of its real format.
    duration: float  # In seconds.
    sample_rate: int
    channels: int


def read_header(data: bytes) -> Header:
    """Read a sound's format and length, and make sure that it ends where it says."""
    with containers.reading("sound"), sound_files.opened(data) as file:
        containers.check_ogg_pages(data)
        return header_of(file)


def header_of(file: sound_files.SoundFile) -> Header:
    """Return the header of an open file, and check that its last sample can be read."""
    _read_exactly(file, max(file.length - 1, 0), file.length)
    extension = file.extension if file.extension in EXTENSIONS else "mka"
    return Header(extension, file.length / file.sample_rate, file.sample_rate, file.channels)


def decode(
    data: bytes,
    sample_rate: int | None = None,
    mono: bool = False,
    choose: Choice | None = None,
) -> np.ndarray:
    """Decode a sound, or only a stretch of it, as float32 [channels, samples].

    `choose` takes the length and the rate of the whole result, and gives the samples that are
    wanted of it.
    """
    with containers.reading("sound"), sound_files.opened(data, whole=choose is None) as file:
        if choose is None or len(data) <= _CHECKED_OGG_BYTES:
            containers.check_ogg_pages(data)
        return samples_of(file, sample_rate, mono, choose)


def samples_of(
    file: sound_files.SoundFile, sample_rate: int | None, mono: bool, choose: Choice | None
) -> np.ndarray:
    """Decode an open file, as `decode` does."""
    file_rate = file.sample_rate
    rate = sample_rate or file_rate
    length = max((2 * file.length * rate + file_rate) // (2 * file_rate), 1)
    wanted = range(length) if choose is None else choose(length, rate)
    # The part that is read starts where samples of both rates coincide, so that a stretch has
    # the values that it has within the whole.
    margin = 0 if rate == file_rate else _FILTER_SAMPLES * max(rate // file_rate, 1)
    period = rate // math.gcd(rate, file_rate)
    first = max(wanted.start - margin, 0) // period * period
    start, stop = first * file_rate // rate, -(-(wanted.stop + margin) * file_rate // rate)
    stop = min(stop, file.length)
    count = max((stop - start) * file.channels, len(wanted) * (1 if mono else file.channels))
    if count > SOUND_VALUES:
        raise ValueError(
            f"its {count:,} values are over the limit of {SOUND_VALUES:,}; "
            "Audio(seconds=...) takes a stretch of it"
        )
    values = _read_exactly(file, start, stop)
    if mono and file.channels > 1:  # FFmpeg's own downmix weights the channels.
        values = np.einsum("tc->t", values)[:, None] / np.float32(file.channels)
    if rate != file_rate:
        values = from_extra("soxr", "audio").resample(values, file_rate, rate)
    values = values[wanted.start - first : wanted.stop - first]
    if len(values) < len(wanted):  # The resampler has rounded the other way.
        values = np.pad(values, ((0, len(wanted) - len(values)), (0, 0)))
    return np.ascontiguousarray(values.T)


def check_all(data: bytes) -> None:
    """Decode a whole sound, a piece at a time, to find damage within it."""
    with containers.reading("sound"), sound_files.opened(data) as file:
        containers.check_ogg_pages(data)
        read_through(file)


def read_through(file: sound_files.SoundFile) -> None:
    """Decode all of an open file, a piece at a time, to find damage."""
    step = _CHECKED_VALUES // file.channels
    for start in range(0, max(file.length, 1), step):
        _read_exactly(file, start, min(start + step, file.length))


def encode(extension: str, value: Any) -> bytes:
    """Encode a pair of samples, as [time] or [channels, time], and their rate, as a file."""
    if not isinstance(value, tuple) or len(value) != 2:
        raise TypeError("give the file's bytes, or a pair of samples and their rate")
    values = np.atleast_2d(as_array(value[0])).T
    if values.ndim != 2 or values.shape[1] > len(values):
        raise ValueError("the samples must have the shape [time] or [channels, time]")
    if values.dtype.kind == "f" and not np.abs(values).max() <= 1:
        raise ValueError("float samples must lie between -1 and 1")
    file, name = io.BytesIO(), extension if extension in EXTENSIONS else "flac"
    from_extra("soundfile", "audio").write(file, values, value[1], format=name)
    return file.getvalue()


def _read_exactly(file: sound_files.SoundFile, start: int, stop: int) -> np.ndarray:
    if file.length < 1:
        raise ValueError("it holds no samples")
    values = file.read(start, stop)
    if len(values) != stop - start:
        raise ValueError("it is cut short: it ends before the length that it states")
    return values
