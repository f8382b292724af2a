"""Finding the frames of a FLAC file by their headers, without decoding any."""

from functools import reduce
from typing import NamedTuple

from shards.format import mp3
from shards.format.lazy_bytes import AnyBytes

_INFO_BYTES = 42  # The file's mark, and the block STREAMINFO with its header.
_LONGEST_HEADER = 16
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))
_RATE_BYTES = {12: 1, 13: 2, 14: 2}
_CRC8 = [reduce(lambda c, _: (c << 1 ^ 7 * (c >> 7)) & 255, range(8), n) for n in range(256)]


class _Header(NamedTuple):
    number: int  # Of the frame, or where frames differ in size, of its first sample.
    samples: int
    kind: tuple[int, int]  # The codes of its rate and its bits, which all frames share.


def seek_points(data: AnyBytes, seconds: float) -> tuple[bytes, list[tuple[int, int]]] | None:
    """Return a head for `joined`, and the first sample and offset of a frame every `seconds`.

    The last point is the file's end. The result is None if it is no FLAC file, or if its frames are
    not numbered straight through to the length that it states.
    """
    at = mp3.after_tags(data)
    head = data[at : at + _INFO_BYTES]
    if not head.startswith(b"fLaC") or len(head) < _INFO_BYTES:
        return None
    at, is_last = at + 4, False
    while not is_last and at < len(data):
        at, is_last = at + 4 + int.from_bytes(data[at + 1 : at + 4]), data[at] >= 0x80
    end = len(data) - 128 * data.startswith(b"TAG", len(data) - 128)
    sync, stream_info = data[at : at + 2], int.from_bytes(head[18:26])
    rate, channels = stream_info >> 44, (stream_info >> 41 & 7) + 1
    stated = stream_info & (1 << 36) - 1
    if sync not in (b"\xff\xf8", b"\xff\xf9") or not (header := _parse_header(data, at)):
        return None
    points, length = [(0, at)], 0
    while header is not None:
        if length >= points[-1][0] + seconds * rate:
            points.append((length, at))
        length += header.samples
        # No frame is longer than its samples as they are, with a few bytes for each channel.
        limit = min(at + channels * (5 * header.samples + 64), end)
        at, header = _next_frame(data, at, limit, sync, header)
    if limit < end or stated not in (0, length):
        return None
    return head[:4] + b"\x80" + head[5:26] + bytes(16), [*points, (length, end)]


def joined(head: bytes, frames: bytes, length: int) -> bytes:
    """Make a file of a head and some frames, which hold `length` samples."""
    stream_info = int.from_bytes(head[18:26]) >> 36 << 36 | length
    return b"".join([head[:18], stream_info.to_bytes(8), head[26:], frames])


def _next_frame(
    data: AnyBytes, at: int, limit: int, sync: bytes, header: _Header
) -> tuple[int, _Header | None]:
    """Find the next frame and its offset. Other bytes hardly imitate its number and checksum."""
    number = header.number + (header.samples if sync[1] & 1 else 1)
    while (at := data.find(sync, at + 2, limit)) >= 0:
        found = _parse_header(data, at)
        if found and (found.number, found.kind) == (number, header.kind):
            return at, found
    return at, None


def _parse_header(data: AnyBytes, start: int) -> _Header | None:
    """Parse the header of a frame. None if the bytes at `start` are no such thing."""
    found = data[start : start + _LONGEST_HEADER].ljust(_LONGEST_HEADER + 1, b"\0")
    size_code, rate_code = divmod(found[2], 16)
    ones = 8 - (found[4] ^ 0xFF).bit_length()  # The number is spelled as in UTF-8.
    at, number = 4 + max(ones, 1), found[4] & 0x7F >> ones
    for byte in found[5:at]:
        number = number << 6 | byte & 0x3F
    samples = _BLOCK_SIZES[size_code]
    if size_code in (6, 7):
        samples, at = int.from_bytes(found[at : at + size_code - 5]) + 1, at + size_code - 5
    at += _RATE_BYTES.get(rate_code, 0)
    if not samples or reduce(lambda crc, byte: _CRC8[crc ^ byte], found[: at + 1], 0):
        return None
    return _Header(number, samples, (rate_code, found[3] & 15))
