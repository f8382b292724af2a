"""Sound files, opened so that their true length is known and any stretch of them can be read.

libsndfile reads the usual formats. FFmpeg, through PyAV, reads M4A, AAC and the rest.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import cache
from itertools import chain, dropwhile, pairwise
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from shards.checks import from_extra
from shards.format import containers, mp3
from shards.format.lazy_bytes import AnyBytes, as_file
from shards.format.limits import SOUND_VALUES

# libsndfile gets no other bytes, since for those it would look for a resource fork on the disk.
_BY_START = {b"RIFF": "wav", b"RF64": "wav", b"FORM": "aiff", b"NIST": "sph", b"OggS": "ogg"}
_BY_DEMUXER = {"mov": "m4a", "matroska": "mka", "asf": "wma", "nistsphere": "sph"}
_OGG_START = b"OggS\0\x02"
_FLAC_LENGTH = slice(21, 26)  # Its last 36 bits.
_FLAC_LONGEST = (1 << 36) - 1
_COUNTED_VALUES = 8 * SOUND_VALUES  # Where counting by decoding gives up.
_COUNTING_STEP = 1 << 16

SETTLING_SECONDS = 0.5  # A lossy decoder needs what comes before a stretch.


class SoundFile(Protocol):
    extension: str  # Of its real format.
    sample_rate: int
    channels: int
    length: int  # The samples in each channel.

    def read(self, start: int, stop: int) -> np.ndarray:
        """Float32 [samples, channels]. There are fewer than were asked for if the file is cut."""

    def close(self) -> None: ...


def opened(data: AnyBytes, whole: bool = False) -> AbstractContextManager[SoundFile]:
    """Open a file by what it holds, whatever its name. Use it within `containers.reading`.

    `whole` says that all of the file will be read at once. It changes only the speed.
    """
    containers.check_whole(data)
    start = mp3.after_tags(data)
    if data.startswith(b"fLaC", start):
        return closing(_open_flac(data[start : -128 if data[-128:-125] == b"TAG" else None], whole))
    if repaired := mp3.repair_length(data):
        return closing(Sndfile("mp3", *repaired))
    extension = _BY_START.get(data[:4])
    # Of Ogg streams that follow one another, libsndfile would read only the first.
    if extension and not (extension == "ogg" and data.find(_OGG_START, 1) >= 0):
        with suppress(from_extra("soundfile", "audio").LibsndfileError):  # A codec that it lacks.
            if (file := Sndfile(extension, data)).is_exact:
                return closing(file)
            file.close()
    return closing(Ffmpeg(data))


class Sndfile:
    """A file that libsndfile reads. `source` is the same data, if it is open already."""

    def __init__(
        self,
        extension: str,
        data: AnyBytes,
        length: int | None = None,
        source: IO[bytes] | None = None,
    ) -> None:
        self._file = file = _reader_class()(source or as_file(data))
        self.extension = "opus" if file.subtype == "OPUS" else extension
        self.sample_rate: int = file.samplerate
        self.channels: int = file.channels
        self.length: int = file.frames if length is None else length
        # It cannot seek in GSM and some ADPCM, and guesses the length of an MP3 inside a WAV file.
        can_seek = from_extra("soundfile", "audio").SoundFile.seekable(file)
        self.is_exact = can_seek and not file.subtype.startswith("MPEG")
        self.decoded: np.ndarray | None = None  # All samples, where opening has read them.
        self._at = 0
        # libsndfile lands in the wrong place when it seeks into the last page of a Vorbis file.
        self._seek_limit = (
            _samples_before_last_page(data) if self.extension == "ogg" else self.length
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.decoded is not None:
            return self.decoded[start:stop]
        first = start
        if start != self._at:
            if self.extension in ("mp3", "opus", "ogg"):
                first = max(
                    min(start, self._seek_limit) - int(SETTLING_SECONDS * self.sample_rate), 0
                )
            self._file.seek(first)
        # libsndfile converts in small pieces, each of which it asks Python for.
        as_stored = self._file.subtype == "PCM_16"
        values = self._file.read(stop - first, "int16" if as_stored else "float32", always_2d=True)
        self._at = first + len(values)
        return np.multiply(values, 2.0**-15, dtype="f4") if as_stored else values[start - first :]

    def close(self) -> None:
        self._file.close()


def _samples_before_last_page(data: AnyBytes) -> int:
    """The samples that an Ogg file has on all pages but its last."""
    at = data.rfind(b"OggS\0", 0, data.rfind(b"OggS\0"))
    return max(int.from_bytes(data[at + 6 : at + 14], "little", signed=True), 0)


@cache
def _reader_class() -> type:
    def seekable(self: Any) -> bool:
        """Keep soundfile from seeking after each read, which upsets MP3 and a FLAC's end."""
        return False

    return type("Reader", (from_extra("soundfile", "audio").SoundFile,), {"seekable": seekable})


def _open_flac(data: bytes, whole: bool) -> Sndfile:
    """Open a FLAC file with its true length.

    That is the header's if the frames end there. Otherwise it is found by decoding them all.
    """
    field = int.from_bytes(data[_FLAC_LENGTH])
    stated = field & _FLAC_LONGEST

    def open_with_length(length: int) -> Sndfile:
        changed = (field - stated + length).to_bytes(5)
        parts = data[: _FLAC_LENGTH.start], changed, memoryview(data)[_FLAC_LENGTH.stop :]
        return Sndfile("flac", b"".join(parts), stated)

    if 0 < stated < _FLAC_LONGEST:
        file = open_with_length(stated + 1)
        # Seeking to the end adds a tenth to decoding an utterance, which finds the end anyway.
        start = 0 if whole and stated * file.channels <= SOUND_VALUES else stated - 1
        with suppress(RuntimeError):
            if start + len(values := file.read(start, stated + 1)) == stated:
                file.decoded = None if start else values
                return file
        file.close()
    length = 0
    with closing(open_with_length(0)) as file, suppress(RuntimeError):  # Damage ends the count.
        while step := len(file.read(length, length + _COUNTING_STEP)):
            length = _check_counted_length(length + step, file.channels)
    if length < stated:
        raise ValueError(f"it is cut short or damaged: its header promises {stated:,} samples")
    file = open_with_length(length)
    file.length = length
    return file


def _check_counted_length(length: int, channels: int) -> int:
    if length * channels > _COUNTED_VALUES:
        raise ValueError(f"it states no length, and has more than {_COUNTED_VALUES:,} values")
    return length


class Scan(NamedTuple):
    """A sound's format, length and seek points, as found by going through all of it."""

    extension: str
    sample_rate: int
    channels: int
    length: int
    # The points from which it can be decoded: the first sample of each, and where it lies.
    samples: Sequence[int]
    places: Sequence[int]


class Ffmpeg:
    """A file that FFmpeg reads. The places of its points are times, in its stream's unit."""

    def __init__(self, data: AnyBytes, scan: Scan | None = None) -> None:
        self._data = data
        self.scan = scan or self._scan_file()
        self.extension, self.sample_rate, self.channels, self.length, _, _ = self.scan

    def read(self, start: int, stop: int) -> np.ndarray:
        values, done = np.empty((stop - start, self.channels), np.float32), start
        # The rate and the channels stay, so it only changes the type, and holds nothing back.
        as_floats = from_extra("av", "video").AudioResampler("flt", threads=1)
        with closing(self._frames(start)) as frames:
            for at, frame in frames:
                if (frame.rate, frame.layout.nb_channels) != (self.sample_rate, self.channels):
                    raise ValueError("its sample rate or its channels change on the way")
                if at > done or done == stop:
                    break
                if at + frame.samples > done:
                    piece = as_floats.resample(frame)[0].to_ndarray().reshape(-1, self.channels)
                    piece = piece[done - at : stop - at]
                    values[done - start : done - start + len(piece)] = piece
                    done += len(piece)
        return values[: done - start]

    def close(self) -> None:
        """Nothing stays open between reads."""

    def _scan_file(self) -> Scan:
        """Find the length and the seek points: from an MP4's packets, or else by decoding."""
        with containers.opened(self._data) as container:
            if not container.streams.audio:
                raise ValueError("it has no sound track")
            stream, demuxer = container.streams.audio[0], containers.demuxer_of(container)
            extension, rate, channels = (
                _BY_DEMUXER.get(demuxer, demuxer),
                stream.rate,
                stream.channels,
            )
            times = [(p.pts, p.duration) for p in container.demux(stream) if p.size]
            # In MP4, packets of one length at exact times tell where each sample lies.
            if demuxer == "mov" and stream.time_base * rate == 1 and len(times) > 2:
                steps = {duration for _, duration in times[:-1]}
                if steps == {stream.codec_context.frame_size} and times[-1][1] <= max(steps):
                    origin, step = max(times[0][0], 0), int(SETTLING_SECONDS * rate / max(steps))
                    places = [time for time, _ in times[:: step + 1] if time >= origin]
                    samples = [time - origin for time in places]
                    return Scan(extension, rate, channels, sum(times[-1]) - origin, samples, places)
        length, samples, places = 0, [], []
        for at, frame in self._from_start():
            if not at:  # The container may know only half of HE-AAC's rate and channels.
                rate, channels = frame.rate, frame.layout.nb_channels
            if frame.pts is not None and (
                not samples or at >= samples[-1] + SETTLING_SECONDS * rate
            ):
                samples.append(at)
                places.append(frame.pts)
            length = _check_counted_length(at + frame.samples, channels)
        if any(earlier >= later for earlier, later in pairwise(places)):  # Times start afresh.
            samples, places = [], []
        return Scan(extension, rate, channels, length, samples, places)

    def _frames(self, start: int) -> Any:
        """Yield frames with their first sample, from the last point before the sample `start`."""
        if (point := bisect_right(self.scan.samples, start) - 1) > 1:
            at, time = int(self.scan.samples[point]), self.scan.places[point]
            with closing(self._decode_from(int(self.scan.places[point - 1]))) as decoded:
                frames = dropwhile(lambda frame: (frame.pts or 0) < time, decoded)
                if (first := next(frames, None)) is not None and first.pts == time:
                    yield from _with_first_samples(chain([first], frames), at)
                    return
        yield from self._from_start()

    def _from_start(self) -> Iterator[tuple[int, Any]]:
        return _with_first_samples(self._decode_from(None), 0)

    def _decode_from(self, time: int | None) -> Any:
        with containers.opened(self._data) as container:
            stream = container.streams.audio[0]
            if time is not None:
                container.seek(time, stream=stream)
            yield from container.decode(stream)


def _with_first_samples(frames: Iterator[Any], at: int) -> Iterator[tuple[int, Any]]:
    for frame in frames:
        yield at, frame
        at += frame.samples
