"""Video headers, and finding exactly the frames that a full decode would give, without one.

Packets are read in full, which is cheap, and numbered in the order in which they are shown. A clip
is then decoded from the last key frame before it. Where packets and frames do not match one to one,
frames are counted as they come from the start. A long recording's packets are read only once, when
it is stored, and `Packets` then says where to seek.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

import numpy as np

from shards.checks import from_extra
from shards.format import containers
from shards.format.lazy_bytes import PAGE_BYTES, AnyBytes, LazyBytes
from shards.format.limits import FRAME_PIXELS, VIDEO_FRAMES

# For each demuxer, the extensions of its files, the usual one first.
FORMATS = {
    "mov": ("mp4", "mov", "m4v", "3gp"),
    "matroska": ("mkv", "webm"),
    "avi": ("avi",),
    "mpeg": ("mpg", "mpeg"),
    "mpegts": ("m2ts", "mts"),
    "flv": ("flv",),
    "asf": ("wmv",),
    "ogg": ("ogv",),
}
EXTENSIONS = tuple(chain.from_iterable(FORMATS.values()))

_TIMED = ("mov", "matroska", "flv")  # The others have no times for frames that are reordered.
_HELD_BYTES = 32 << 20  # The packets of a larger file are read twice, so as not to be held.
_EMPTY_MPEG4_BYTES = 10  # A packet this small may say that its frame is left out.
_LINGERING_SECONDS = 0.25
_LONGEST_GAP_SECONDS = 10  # In a broadcast, a longer one is a jump of its clock.
_EPSILON = 1e-6  # Of a second, for the rounding of floats.
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders. An interlaced frame may take two packets.
# The EXIF orientation for the signs of the display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Header(NamedTuple):
    """A video as it decodes, which is upright and with square pixels."""

    extension: str  # Of its real format.
    duration: float  # In seconds.
    frames: int
    fps: float
    width: int
    height: int


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width, 3], as it is stored.
    orientation: int  # As in EXIF.
    shown: tuple[int, int]  # Its height and width when it is upright and has square pixels.
    decoded: Any  # PyAV's own.


class Packets(NamedTuple):
    """A table of a video's packets, as found by reading them all."""

    # For each: its time, whether it is a key frame, whether it is shown, and its page of the file.
    rows: np.ndarray
    last_duration: int
    one_each: bool  # Whether each seems to hold one frame.
    decoded_count: int  # How many frames came, if they had to be counted. Otherwise 0.


class Timeline(NamedTuple):
    """When a video's frames are shown, in seconds after the first."""

    times: np.ndarray
    end: float
    rounding: float  # By how much the container may have moved a time.

    def shown_at(self, times: Any) -> Any:
        """The number of the frame that a player shows at each of some times."""
        return np.maximum(self.times.searchsorted(times + self.rounding, "right") - 1, 0)

    def between(self, start: float, end: float) -> tuple[int, "Timeline"]:
        """Return the frames that appear between two times, and the number of the first.

        An earlier frame that stays for long, as a slide does, counts as appearing at the start.
        """
        first, stop = self.times.searchsorted(np.array([start, end]) - self.rounding / 2).tolist()
        if first and (first == stop or self.times[first] > start + _LINGERING_SECONDS):
            first -= 1
        times = np.maximum(self.times[first : max(stop, first + 1)], start)
        return first, Timeline(times, min(end, self.end), self.rounding)


Choice = Callable[[Timeline], Sequence[int]]
Take = Callable[[int, Frame], None]


class _FramesMismatch(Exception):
    """The frames that came are not those that the packets promised."""


def read_header(data: bytes) -> Header:
    """Count a video's frames, and decode the first. Its container's own figures may be wrong."""
    return scan(data)[0]


def scan(data: AnyBytes) -> tuple[Header, Packets]:
    """Return a video's header, and the table of its packets."""
    with containers.reading("video"), _Video(data) as video:
        if video.numbers is None:
            video.count_by_decoding()
        size, fps = video.shown_size(next(video.decode_frames([0])))[::-1], video.stated_rate
        # Matroska rounds its times, so a stated rate that agrees with them is the better one.
        if video.seconds and abs(video.seconds * fps - video.count) > 0.5:
            fps = video.count / video.seconds
        header = Header(_extension(video.demuxer, data), video.count / fps, video.count, fps, *size)
        return header, video.packets


def decode(data: AnyBytes, choose: Choice, take: Take, packets: Packets | None = None) -> None:
    """Decode some frames, and hand each to `take` with its place.

    `choose` takes the frames' times, and gives the rising numbers of those that are wanted. If
    the count proves wrong, it is asked again, and `take` starts again from place 0.
    """
    with containers.reading("video"), _Video(data, packets) as video:
        try:
            _give_frames(video, choose(video.timeline()), take)
        except _FramesMismatch:
            video.count_by_decoding()
            _give_frames(video, choose(video.timeline()), take)


def check_all(data: AnyBytes) -> None:
    """Decode every frame, to find damage within a video."""
    with containers.reading("video"), _Video(data) as video:
        video.count_by_decoding()


def picture_of(container: Any) -> Any:
    """Return the first stream of moving pictures in an open file."""
    moving = containers.moving_pictures(container)
    if not moving or containers.demuxer_of(container) not in FORMATS:
        raise ValueError("it has no picture")
    return moving[0]


def _give_frames(video: "_Video", wanted: Sequence[int], take: Take) -> None:
    # One reformatter for all, since setting one up costs as much as using it.
    reformatter = from_extra("av.video.reformatter", "video").VideoReformatter()
    for place, frame in enumerate(video.decode_frames(wanted)):
        if not place:  # A stream may change its size on the way.
            size, orientation = (frame.width, frame.height), _orientation(frame)
            shown = video.shown_size(frame)
        pixels = reformatter.reformat(frame, *size, "rgb24", threads=1).to_ndarray()
        take(place, Frame(pixels, orientation, shown, frame))


class _Video:
    """The first stream of moving pictures in a file."""

    def __init__(self, data: AnyBytes, packets: Packets | None = None) -> None:
        if packets is None:
            containers.check_whole(data)
        self._data = data
        self._open()
        self.demuxer = containers.demuxer_of(self._container)
        self._held: list[Any] | None = None
        self.packets = packets or self._read_packets()
        (times, keys, shown, _), last = self.packets.rows.T, self.packets.last_duration
        self._keys, shown = np.flatnonzero(keys), shown.astype(bool)
        self.count = int(shown.sum())
        if not self.count:
            raise ValueError("it has no frames")
        self.seconds, self._times = 0.0, times[shown]
        self.stated_rate = float(self.stream.average_rate or self.stream.guessed_rate or 0)
        self._pixel_aspect = self.stream.sample_aspect_ratio or 1
        if self.count > 1 and self._has_times():
            span = int(np.ptp(times[shown]))
            self.seconds = float((span + (last or span / (self.count - 1))) * self.stream.time_base)
        # For each packet, the number of its frame. Those that an edit list hides have -1.
        numbered = self.packets.one_each and keys[0] and not self.packets.decoded_count
        self.numbers = self._number_packets(times, shown) if numbered else None
        self.count = self.packets.decoded_count or self.count

    def __enter__(self) -> "_Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def shown_size(self, frame: Any) -> tuple[int, int]:
        """The height and width at which a player shows a frame."""
        width = max(round(frame.width * self._pixel_aspect), 1)
        return (width, frame.height) if _orientation(frame) > 4 else (frame.height, width)

    def timeline(self) -> Timeline:
        """When the frames are shown. Where the container does not tell, they are evenly spaced."""
        if self.seconds and len(self._times) == self.count:
            ticks, unit = np.sort(self._times), self.stream.time_base
            times = (ticks - ticks[0]) * float(unit.numerator) / unit.denominator
            in_milliseconds = unit * 1000 == 1
            return Timeline(times, self.seconds, 1.001e-3 if in_milliseconds else _EPSILON)
        step = self.seconds / self.count or 1 / (self.stated_rate or 1)
        return Timeline(np.arange(self.count) * step, self.count * step, _EPSILON)

    def count_by_decoding(self) -> None:
        """Give up the packets' numbers, and count the frames that really come."""
        self.numbers = None
        self.count = 0
        for frame in self._from_start():
            if frame.is_corrupt:
                raise ValueError(f"frame {self.count:,} is damaged")
            self.count += 1
        if not self.count:
            raise ValueError("none of its frames can be decoded")
        self.packets = self.packets._replace(decoded_count=self.count)

    def decode_frames(self, wanted: Sequence[int]) -> Iterator[Any]:
        """Yield pyAV's frames with these rising numbers."""
        frames = enumerate(self._from_start()) if self.numbers is None else self._around(wanted)
        latest = -1
        for number in wanted:
            while latest < number:
                before, (latest, frame) = latest, next(frames, (-1, None))
                if not before < latest <= number or frame is None:
                    raise _FramesMismatch("its frames do not match its packets")
                if frame.is_corrupt:
                    raise ValueError(f"frame {latest:,} is damaged")
            yield frame

    def _has_times(self) -> bool:
        """Whether the packets' times are those of the frames, and never start afresh."""
        if self.demuxer in _TIMED:
            return True
        if self.demuxer == "mpeg" or (
            self.demuxer != "mpegts" and self.stream.codec_context.has_b_frames
        ):
            return False
        steps = np.diff(np.sort(self._times))
        return bool(
            steps.min() > 0 and int(steps.max()) * self.stream.time_base < _LONGEST_GAP_SECONDS
        )

    def _open(self) -> None:
        file: Any = self._data
        if isinstance(file, LazyBytes):
            file = file.open(changes=containers.edits_to_hide_sound(file))
        self._container, self._has_read = containers.opened(file), False
        self.stream = picture_of(self._container)
        if (codec := self.stream.codec_context) is None:
            raise ValueError("FFmpeg has no decoder for its pictures")
        if codec.width * codec.height > FRAME_PIXELS:
            size = f"{codec.width} x {codec.height}"
            raise ValueError(f"{size} is over the limit of {FRAME_PIXELS:,} pixels")

    def _read_packets(self) -> Packets:
        is_small = isinstance(self._data, bytes) and len(self._data) <= _HELD_BYTES
        self._held = [] if is_small else None
        codec, last = self.stream.codec_context, 0
        rows: list[tuple[int, bool, bool, int]] = []
        one_each = codec.field_order in _PROGRESSIVE
        for packet in self._demux():
            if len(rows) == VIDEO_FRAMES:
                raise ValueError(f"it has more than the limit of {VIDEO_FRAMES:,} frames")
            if codec.name == "vp8":
                one_each &= bool(memoryview(packet)[0] & 0x10)  # Whether it is shown.
            elif codec.name == "mpeg4":
                one_each &= packet.size > _EMPTY_MPEG4_BYTES
            page = 0 if is_small else _page_of(packet)
            rows.append((packet.pts or 0, packet.is_keyframe, not packet.is_discard, page))
            last = packet.duration or last
            if self._held is not None:
                self._held.append(packet)
        return Packets(np.array(rows, np.int64).reshape(-1, 4), last, one_each, 0)

    def _demux(self) -> Iterator[Any]:
        self._has_read = True
        return (packet for packet in self._container.demux(self.stream) if packet.size)

    def _number_packets(self, times: np.ndarray, shown: np.ndarray) -> np.ndarray | None:
        """Return the number of each packet's frame, or None if their times do not tell."""
        if not self.stream.codec_context.has_b_frames and (np.diff(times) >= 0).all():
            return np.where(shown, shown.cumsum() - 1, -1)
        order = np.sort(times[shown])
        # Times that only rise are those of decoding. Frames before the first cannot be decoded.
        usable = self.demuxer in _TIMED and (np.diff(times) < 0).any() and times[0] <= order[0]
        if not usable or not np.diff(order).all():
            return None
        return np.where(shown, order.searchsorted(times), -1)

    def _from_start(self) -> Iterator[Any]:
        self._container.close()
        self._held = None
        self._open()
        for packet in chain(self._demux(), [None]):
            yield from self.stream.codec_context.decode(packet)

    def _around(self, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Decode the wanted frames and those that they depend on. Yield each with its number."""
        assert self.numbers is not None
        is_wanted = np.isin(self.numbers, wanted)
        needed = np.zeros(len(is_wanted), bool)
        for at in np.flatnonzero(is_wanted).tolist():
            # In an open group of pictures, a frame just after a key frame needs the group before.
            key = int(self._keys.searchsorted(at, "right")) - 1
            while key and not 0 <= self.numbers[self._keys[key]] <= self.numbers[at]:
                key -= 1
            needed[self._keys[key] : at + 1] = True
        # In other codecs, such as HEVC, a frame that is marked as no reference can still be one.
        skips = self.stream.codec_context.name == "h264"
        edges = np.flatnonzero(np.diff(needed, prepend=False, append=False)).tolist()
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            packets = self._held[start:stop] if self._held else self._read_packet_run(start, stop)
            for at, packet in enumerate(packets, start):
                codec = self.stream.codec_context  # Seeking may have opened the file again.
                packet.pts = int(self.numbers[at])  # The decoder passes it on to the frame.
                codec.skip_frame = "NONREF" if skips and not is_wanted[at] else "DEFAULT"
                frames = codec.decode(packet)
                if at + 1 == stop:
                    frames += codec.decode(None)
                    codec.flush_buffers()
                yield from ((frame.pts, frame) for frame in frames if (frame.pts or 0) >= 0)

    def _read_packet_run(self, start: int, stop: int) -> Iterator[Any]:
        """Seek to the packet `start`, which is a key frame, and yield those up to `stop`."""
        times, _, _, pages = self.packets.rows.T
        if isinstance(self._data, LazyBytes):
            self._data.load(range(pages[start], pages[min(stop, len(pages) - 1)] + 1))
        at, packets = self._seek(start)
        for time, packet in zip(times[start:stop], islice(packets, start - at, None), strict=False):
            if self.demuxer in _TIMED and (packet.pts or 0) != time:
                raise _FramesMismatch("its packets are not those that were counted")
            yield packet

    def _seek(self, start: int) -> tuple[int, Iterator[Any]]:
        """Seek to a packet at or before `start`. Return its number, and the packets from it on.

        A demuxer may land anywhere, so the key frame that comes is recognised by its time and page.
        """
        keys = self._keys[self._keys <= start]
        times, _, _, pages = self.packets.rows[self._keys].T
        for key in keys[:0:-1][:2].tolist():
            self._has_read = True
            with suppress(from_extra("av", "video").FFmpegError, StopIteration):
                self._container.seek(int(self.packets.rows[key, 0]), stream=self.stream)
                first = next(packets := dropwhile(lambda p: not p.is_keyframe, self._demux()))
                found = self._keys[(times == first.pts) & (pages == _page_of(first))]
                if len(found) == 1 and found[0] <= start:
                    return int(found[0]), chain([first], packets)
        if self._has_read:
            self._container.close()
            self._open()
        return 0, self._demux()


def _page_of(packet: Any) -> int:
    return int((packet.pos or 0) // PAGE_BYTES)


def _orientation(frame: Any) -> int:
    """Return the EXIF orientation for a frame's display matrix, which PyAV does not apply."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    signs = np.rint(corner / (np.abs(corner).max() or 1)).astype(int)
    return _ORIENTATIONS.get(tuple(signs.tolist()), 1)


def _extension(demuxer: str, data: AnyBytes) -> str:
    if demuxer == "mov" and data[8:12] == b"qt  ":
        return "mov"
    return "webm" if demuxer == "matroska" and b"webm" in data[:64] else FORMATS[demuxer][0]
