"""Cutting an excerpt out as a file of its own, without loss, for code that needs its bytes."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from shards.checks import from_extra
from shards.format import containers, media, sounds, videos
from shards.format.lazy_bytes import LazyBytes

from .excerpt import Excerpt, OpenVideo

_TICK = Fraction(1, 90_000)
_TRACK_STEP = 1 << 16


def bytes_of(value: Any) -> Any:
    """Return a long recording's bytes, or a segment as a WAV, FLAC or MP4 file.

    Other values stay.
    """
    if isinstance(value, list) and any(isinstance(each, Excerpt) for each in value):
        return list(map(bytes_of, value))
    if not isinstance(value, Excerpt):
        return value
    return bytes(value.recording.data(value.meter)) if value.span is None else cut(value)[1]


def with_bytes(sample: Any) -> Any:
    """Replace a sample's excerpts by their bytes. Only a plain dict or tuple can hold any."""
    if type(sample) is dict:
        return {name: bytes_of(value) for name, value in sample.items()}
    return tuple(map(bytes_of, sample)) if type(sample) is tuple else sample


def as_pieces(field: str, value: "bytes | Excerpt") -> tuple[str, Iterable[bytes]]:
    """Return a field's name with its value's real extension, and the bytes a piece at a time."""
    if not isinstance(value, Excerpt):
        return field, [value]
    if value.span is None:
        data = value.recording.data()
        return field, data.pages() if isinstance(data, LazyBytes) else [data]
    extension, data = cut(value)
    stem, dot, _ = field.rpartition(".")
    return stem + dot + extension, [data]


def cut(segment: Excerpt) -> tuple[str, bytes]:
    """Encode a segment as a file, and return its extension and bytes."""
    if segment.medium is media.VIDEO:
        with segment.video() as video:
            return "mp4", _VideoCutter(video).to_mp4()
    with segment.sound() as sound:
        values = sounds.samples_of(sound, None, False, None).T
        extension = "flac" if sound.extension == "flac" else "wav"
        for bits in (16, 24):
            whole = values * np.float32(1 << bits - 1)
            if (whole == whole.round()).all() and values.min() >= -1 and values.max() < 1:
                values, subtype = whole.astype(np.int32) << 32 - bits, f"PCM_{bits}"
                break
        else:
            extension, subtype = "wav", "FLOAT"
        write = from_extra("soundfile", "audio").write
        write(file := io.BytesIO(), values, sound.sample_rate, subtype, format=extension)
        return extension, file.getvalue()


class _VideoCutter:
    """Encodes a segment's frames as lossless H.264 at their own times, and its sound as FLAC."""

    def __init__(self, video: OpenVideo) -> None:
        self._video, self._av = video, from_extra("av", "video")

    def to_mp4(self) -> bytes:
        self._video.decode(self._choose_all_frames, self._encode_frame)
        with containers.reading("video"), self._container:
            self._mux(self._pictures.encode(None))
            if self._sound is not None:
                self._add_sound(self._sound.read(0, self._sound.length))
        return self._file.getvalue()

    def _choose_all_frames(self, timeline: videos.Timeline) -> range:
        start = float(timeline.times[0])
        self._sound = self._video.track(start, timeline.end - start)
        ticks = np.rint((np.append(timeline.times, timeline.end) - start) / float(_TICK))
        self._ticks = ticks.astype(int).tolist()
        return range(len(timeline.times))

    def _encode_frame(self, place: int, frame: videos.Frame) -> None:
        if not place:
            self._open_output(frame)
        frame.decoded.pts, frame.decoded.time_base = self._ticks[place], _TICK
        frame.decoded.pict_type = 0
        self._mux(self._pictures.encode(frame.decoded))

    def _open_output(self, frame: videos.Frame) -> None:
        first, self._file, self._muxed = frame.decoded, io.BytesIO(), 0
        self._container = self._av.open(self._file, "w", "mp4")
        options = {"qp": "0", "preset": "veryfast", "bf": "0"}
        name = "libx264rgb" if first.format.is_rgb or first.format.has_palette else "libx264"
        stream = self._pictures = self._container.add_stream(name, options=options, time_base=_TICK)
        codec = stream.codec_context
        codec.thread_count = 1
        known = first.format.name in [each.name for each in codec.codec.video_formats]
        is_even = not (first.width | first.height) & 1
        usual = "rgb24" if name == "libx264rgb" else "yuv444p"
        codec.pix_fmt = first.format.name if known and is_even else usual
        codec.width, codec.height, codec.time_base = first.width, first.height, _TICK
        codec.color_range, codec.colorspace = first.color_range, first.colorspace
        codec.sample_aspect_ratio = Fraction(frame.shown[frame.orientation <= 4], first.width)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            stream.set_display_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())
        if self._sound is not None and self._sound.length:
            rate, layout = self._sound.sample_rate, f"{self._sound.channels}c"
            self._track = self._container.add_stream("flac", rate, layout=layout, format="s32")
            self._track.codec_context.thread_count = 1
        else:
            self._sound = None

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = max(self._ticks[self._muxed + 1] - self._ticks[self._muxed], 1)
            self._muxed += 1
            self._container.mux(packet)

    def _add_sound(self, values: np.ndarray) -> None:
        for start in range(0, len(values), _TRACK_STEP):
            piece = values[start : start + _TRACK_STEP].reshape(1, -1)
            frame = self._av.AudioFrame.from_ndarray(piece, "flt", self._track.layout.name)
            frame.rate, frame.pts = self._track.rate, start
            self._container.mux(self._track.encode(frame))
        self._container.mux(self._track.encode(None))
