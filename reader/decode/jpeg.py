"""Decoding no more of a JPEG than a crop needs."""

import re

import numpy as np
import simplejpeg

_BASELINE_FRAMES = (0xC0, 0xC1)
_RESTART_INTERVAL, _SCAN = 0xDD, 0xDA
_ROWS_LEFT_OVER = re.compile(r"\d+ extraneous bytes before marker 0xd9")


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def decode(data: bytes, size: tuple[int, int], shrink: int, rows: int) -> np.ndarray | None:
    """At least the first `rows` of the stored height and width `size`, at 1/shrink of the scale.

    None for a file that Pillow should judge.
    """
    try:
        if simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK"):
            return None
    except (ValueError, KeyError):
        return None
    rows += 4 * shrink  # Colour is interpolated from the rows below too.
    if rows + 16 < size[0] and (at := _height_at(data)):
        # libjpeg stops after the height in the header, and only then complains of the rest.
        shortened = bytearray(data)
        shortened[at : at + 2] = rows.to_bytes(2)
        if (pixels := _decoded(shortened, (rows, size[1]), shrink, _ROWS_LEFT_OVER)) is not None:
            return pixels
    return _decoded(data, size, shrink, None)


def _decoded(
    data: bytes | bytearray, size: tuple[int, int], shrink: int, harmless: re.Pattern[str] | None
) -> np.ndarray | None:
    height, width = (-(-side // shrink) for side in size)
    pixels = np.empty((height, width, 3), np.uint8)
    try:
        # Strictly: the lenient mode would accept half a file.
        scale = {"min_height": height, "min_width": width, "min_factor": shrink}
        if simplejpeg.decode_jpeg_header(data, **scale)[:2] != (height, width):
            return None
        simplejpeg.decode_jpeg(data, buffer=pixels, **scale)
    except ValueError as error:
        return pixels if harmless and harmless.search(str(error)) else None
    return pixels


def _height_at(data: bytes) -> int | None:
    """Where the header states the height, if the rows follow in one unbroken run."""
    at, found = 2, None
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _RESTART_INTERVAL:
        if data[at + 1] == _SCAN:
            return found
        if data[at + 1] in _BASELINE_FRAMES:
            found = at + 5
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
