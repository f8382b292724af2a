"""The containers of sound and video: whether one is whole, and opening one with FFmpeg safely."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from shards.checks import from_extra
from shards.errors import SampleError, ShardsError
from shards.format.lazy_bytes import AnyBytes, LazyBytes, as_file
from shards.format.limits import FRAME_PIXELS

# FFmpeg's other demuxers include playlists, such as hls and concat, which open what they name.
_DEMUXERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,aac,mp3,wav,flac,aiff,nistsphere"
_OPTIONS = {
    "format_whitelist": _DEMUXERS,
    "protocol_whitelist": "none",
    "max_pixels": str(FRAME_PIXELS),
}
# A program that writes to a pipe cannot go back to fill in a size, and leaves one from here up.
_OPEN_ENDED = 0x7FFF0000
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"<?xml", b"<MPD")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn whatever the libraries raise on bad bytes into a SampleError."""
    try:
        yield
    except ShardsError:
        raise
    except Exception as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise SampleError(f"not a readable {what} ({str(reason).rstrip('.')})") from None


def opened(data: AnyBytes | IO[bytes]) -> Any:
    """A PyAV container over these bytes, which can reach no other file and no URL.

    Its decoders start no threads. The workers already use every core, and a forked process hangs
    when it frees an object of FFmpeg's that had threads. So it is for encoders and resamplers too.
    """
    av = from_extra("av", "video")
    file = as_file(data) if isinstance(data, bytes | bytearray | memoryview | LazyBytes) else data
    container = av.open(file, "r", options=dict(_OPTIONS), metadata_errors="replace")
    for stream in container.streams:
        if stream.codec_context is not None:
            stream.codec_context.thread_count = 1
    return container


def moving_pictures(container: Any) -> list[Any]:
    """Return the video streams of an open container, without any album cover."""
    cover = from_extra("av.stream", "video").Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def demuxer_of(container: Any) -> str:
    """The first name of an open container's format, such as "mov" for MP4 too."""
    return str(container.format.name.partition(",")[0])


def check_whole(data: AnyBytes) -> None:
    """Raise ValueError for a file that is not as long as its container says.

    The decoders would silently give only what is there.
    """
    if not data:
        raise ValueError("the file is empty")
    if data.startswith(_PLAYLISTS):
        raise ValueError("it is a playlist, and the files that it names are never opened")
    end = 0
    if data.startswith(b"RIFF") and data[8:12] == b"WAVE":
        end = _wave_end(data)
    elif data.startswith((b"RIFF", b"FORM")):
        size = int.from_bytes(data[4:8], "little" if data.startswith(b"RIFF") else "big")
        end = size + 7 if size < _OPEN_ENDED else 0  # A last byte of padding is often left out.
    elif data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        end = _boxes_end(data)
    elif data.startswith(_MATROSKA):
        end = _segment_end(data)
    elif data.startswith(b"OggS"):
        end = _page_end(data, data.rfind(b"OggS\0"))
    if end > len(data):
        raise ValueError(f"it is cut short: {len(data):,} of at least {end:,} bytes are there")


def check_ogg_pages(data: AnyBytes) -> None:
    """Raise ValueError if a page of an Ogg file fails its checksum. The decoders would skip it."""
    at = 0 if data.startswith(b"OggS") else -1
    while at >= 0:
        end = _page_end(data, at)
        page = data[at:end]
        following = data.find(b"OggS\0", end)
        is_gap = following > end and data[following + 5 : following + 6] != b"\x02"  # No new file.
        if is_gap or ogg_checksum(page) != page[22:26]:
            raise ValueError(f"it is damaged: bytes {at:,} to {max(end, following):,} are no page")
        at = following


def edits_to_hide_sound(data: AnyBytes) -> dict[int, bytes]:
    """Return the bytes to change, by offset, so that an MP4 file shows no sound tracks.

    FFmpeg takes twice as long to list an hour's packets of sound as those of its pictures.
    """
    top = _boxes(data, 0, len(data)) if data[4:8] == b"ftyp" else ()
    start, end = next((box[1:] for box in top if box[0] == b"moov"), (0, 0))
    inner, changes = list(_boxes(data, start + 8, end)), {}
    for name, start, end in () if any(box[0] == b"mvex" for box in inner) else inner:
        for inner_name, first, last in _boxes(data, start + 8, end) if name == b"trak" else ():
            handlers = _boxes(data, first + 8, last) if inner_name == b"mdia" else ()
            if any(n == b"hdlr" and data[at + 16 : at + 20] == b"soun" for n, at, _ in handlers):
                changes[start + 4] = b"free"
    return changes


def ogg_checksum(page: bytes) -> bytes:
    """Compute the checksum that a page of an Ogg file should have in its bytes 22 to 25."""
    # Ogg's CRC is zlib's with the bits in the other order, and with nothing inverted.
    reversed_page = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(reversed_page, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_REVERSED_BITS)


def ogg_pages(data: AnyBytes) -> Iterator[tuple[int, int]]:
    """Yield the granule position and the offset at which each page of an Ogg file ends."""
    at = 0
    while data.startswith(b"OggS\0", at):
        granule, at = (
            int.from_bytes(data[at + 6 : at + 14], "little", signed=True),
            _page_end(data, at),
        )
        yield granule, at


def _wave_end(data: AnyBytes) -> int:
    at = 12
    while at + 8 <= len(data):
        name, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        at += 8 + size
        if name == b"data":
            if size >= _OPEN_ENDED:
                return 0
            if at + 16 < len(data) and not _is_metadata(data, at):
                raise ValueError(f"its header leaves out the last {len(data) - at:,} bytes")
            return at
        at += size % 2
    return 0


def _is_metadata(data: AnyBytes, at: int) -> bool:
    """Whether a WAV file's samples are followed by a chunk, a tag or padding, not by more sound."""
    for start in (at, at + 1):
        name, size = data[start : start + 4], int.from_bytes(data[start + 4 : start + 8], "little")
        named = name.isascii() and name.decode().isprintable()
        if name.startswith((b"TAG", b"ID3", b"APET")) or (named and start + size <= len(data)):
            return True
    return data.count(0, at) == len(data) - at


def _boxes_end(data: AnyBytes) -> int:
    """Find the end of the last box with samples or their index. Cameras append other data."""
    ends = (
        end for name, _, end in _boxes(data, 0, len(data)) if name in (b"mdat", b"moov", b"moof")
    )
    return max(ends, default=0)


def _boxes(data: AnyBytes, at: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, the start and the end of each box of an MP4 file between two offsets."""
    while at + 8 <= stop:
        size, name = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:  # It runs to the end of the file.
            return
        yield name, at, at + size
        at += size


def _segment_end(data: AnyBytes) -> int:
    at = data.find(_SEGMENT, 0, 256) + 4
    if not 4 <= at < len(data):
        return 0
    width = 9 - data[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size


def _page_end(data: AnyBytes, at: int) -> int:
    segments = int.from_bytes(data[at + 26 : at + 27])
    return at + 27 + segments + sum(data[at + 27 : at + 27 + segments])
