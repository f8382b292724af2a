"""The true length of an MP3 file, from counting its frames.

libsndfile believes the count in a Xing header, and without one guesses from the first frame's size.
It stops reading there, so a joined file or one with a variable bit rate would lose its end.
"""

from functools import lru_cache
from typing import NamedTuple

from shards.format.lazy_bytes import AnyBytes

_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # MPEG-1.
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = (44100, 48000, 32000, 0)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # By the header's version bits.
_LONGEST_PADDING = 1 << 16  # Before the first frame.
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")


class _Frame(NamedTuple):
    size: int
    samples: int
    rate: int


def after_tags(data: AnyBytes, at: int = 0) -> int:
    """Return where any ID3v2 tags that start at `at` end."""
    while data.startswith(b"ID3", at):
        size = sum(byte << 7 * n for n, byte in enumerate(reversed(data[at + 6 : at + 10])))
        at += 10 + size
    return at


def repair_length(data: AnyBytes) -> tuple[bytes, int | None] | None:
    """Rewrite a file so that libsndfile reads all of it.

    Returns the new bytes and the true length in samples, which is None if their header states it.
    For anything but an MP3 file it returns None. Raises ValueError if frames are missing.
    """
    start, first = _first_frame(data)
    if first is None:
        return None
    runs, offsets = _frame_runs(data, start, first.rate)
    frames, count = b"".join(data[run] for run in runs), len(offsets)
    tag = _find_xing_header(frames, 0)
    if tag < 0 or not frames[tag + 7] & 1:
        if tag >= 0:
            frames, count = frames[first.size :], count - 1
        # Zeros, which are never read, make the guess long enough.
        size = (_parse_frame_header(frames[:3]) or first).size
        return frames.ljust((count + 1) * (size + 1), b"\0"), count * first.samples
    _check_count(frames, tag, count)
    figures = (count - 1).to_bytes(4) + (len(frames).to_bytes(4) if frames[tag + 7] & 2 else b"")
    return frames[: tag + 8] + figures + frames[tag + 8 + len(figures) :], None


def seek_points(data: AnyBytes, seconds: float) -> tuple[bytes, list[tuple[int, int]]] | None:
    """Return a head, and the first sample and the offset of a frame every so many seconds.

    The head is the frame that holds any Xing header. With the frames from a point on, it makes a
    file that starts with the point's sample. For anything but an MP3 file it returns None.
    """
    start, first = _first_frame(data)
    if first is None:
        return None
    (_, offsets), head = _frame_runs(data, start, first.rate), data[start : start + first.size]
    if (tag := _find_xing_header(head, 0)) < 0:
        head = b""
    else:
        if head[tag + 7] & 1:
            _check_count(head, tag, len(offsets))
            head = head[: tag + 8] + bytes(4) + head[tag + 12 :]
        del offsets[0]
    numbers = range(0, len(offsets), max(int(seconds * first.rate / first.samples), 1))
    return head, [
        (number * first.samples, offsets[number])
        for number in numbers
        if head or _find_xing_header(data, offsets[number]) < 0  # Skip an appended file's header.
    ]


def with_silent_start(frames: bytes) -> bytes:
    """Silence the first of some frames from within a file, which may need earlier ones.

    The decoder would print a complaint about each. They still carry their bits for later frames.
    """
    changed, at, carried = bytearray(frames), 0, 0
    while frame := _parse_frame_header(frames[at : at + 3]):
        is_mono, is_mpeg1 = frames[at + 3] >= 0xC0, frame.samples == 1152
        bits = 9 if is_mpeg1 else 8  # Of the number that says how far back its data starts.
        if carried >> bits:
            break
        start = at + 4 + 2 * (~frames[at + 1] & 1)  # After any checksum.
        stop = start + ((32, 17) if is_mpeg1 else (17, 9))[is_mono]
        changed[start:stop] = (carried << 16 - bits).to_bytes(2).ljust(stop - start, b"\0")
        at += frame.size
        carried += at - stop
    return bytes(changed)


def _first_frame(data: AnyBytes) -> tuple[int, _Frame | None]:
    start = after_tags(data)
    start += len(head := data[start : start + _LONGEST_PADDING]) - len(head.lstrip(b"\0"))
    return start, _parse_frame_header(data[start : start + 3])


def _check_count(frames: bytes, tag: int, count: int) -> None:
    stated = int.from_bytes(frames[tag + 8 : tag + 12])
    if stated > count:  # Some encoders count the frame that holds the header, and others do not.
        raise ValueError(f"it is cut short: {count - 1:,} of its {stated:,} frames are there")


def _find_xing_header(data: AnyBytes, frame: int) -> int:
    """Return the offset of the Xing header in a frame, or -1."""
    return max(data.find(name, frame + 13, frame + 42) for name in (b"Xing", b"Info"))


def _frame_runs(data: AnyBytes, at: int, rate: int) -> tuple[list[slice], list[int]]:
    """Return the runs of whole frames from here on, and the offset of each frame.

    Frames may break off for a tag, or where another file was appended. Any other gap is a hole.
    """
    runs, offsets = [], []
    while 0 <= at < len(data):
        start = at
        while (frame := _parse_frame_header(data[at : at + 3])) and at + frame.size <= len(data):
            if frame.rate != rate:
                raise ValueError(f"its sample rate changes from {rate:,} to {frame.rate:,} Hz")
            offsets.append(at)
            at += frame.size
        runs.append(slice(start, at))
        end, at = at, _find_next_run(data, after_tags(data, at))
        if at >= 0 and not data.startswith(_TAGS, end) and _find_xing_header(data, at) < 0:
            raise ValueError(f"it is damaged: bytes {end:,} to {at:,} are no frames")
    return runs, offsets


def _find_next_run(data: AnyBytes, at: int) -> int:
    """Find three frames in a row, which other bytes hardly imitate. Return -1 if there are none."""
    while (at := data.find(b"\xff", at)) >= 0:
        end, rates = at, list[int]()
        while len(rates) < 3 and (frame := _parse_frame_header(data[end : end + 3])):
            end += frame.size
            rates.append(frame.rate)
        if len(rates) == 3 and len(set(rates)) == 1:
            return at
        at += 1
    return -1


@lru_cache(maxsize=1024)
def _parse_frame_header(header: bytes) -> _Frame | None:
    """Parse the first three bytes of a Layer III frame. None if they are no such thing."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    kilobits, rate = _KILOBITS[version == 3][header[2] >> 4], _RATES[header[2] >> 2 & 3]
    if not (kilobits and rate and version in _RATE_DIVISORS):
        return None
    rate //= _RATE_DIVISORS[version]
    samples = 1152 if version == 3 else 576
    return _Frame(samples * kilobits * 125 // rate + (header[2] >> 1 & 1), samples, rate)
