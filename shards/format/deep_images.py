"""Pixels of more than 8 bits, as arrays of [height, width, channels]."""

import io
import struct
import sys
import zlib
from typing import Any

import numpy as np
from PIL import Image

from shards.format.limits import IMAGE_PIXELS

BANDS = "shards.bands"  # The key in `info` for the values of an image without a Pillow mode.
AS_FLOATS = "Decode it with an image spec that gives floats, such as 'torchl' or 'torchrgb'"
FEWEST_LEVELS = 16  # With less of the 8 bits in use, a deep image has lost its content.

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SWAPPED_ORDER = "B" if sys.byteorder == "little" else "L"
# For each of Pillow's ways to take the high bytes of 16-bit colours, the one that takes the low.
_LOW_BYTES = {
    f"{layout};16{order}": f"{layout};16{other}"
    for layout in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", _SWAPPED_ORDER))
} | {"LA;16B": "RGBA"}
_TIFF_RGB = 2


def has_wide_colours(image: Any) -> bool:
    """Whether Pillow would load only the high bytes of an image that it has not loaded yet."""
    tiles = getattr(image, "tile", None)
    return bool(tiles) and image.format in ("PNG", "TIFF") and _raw_mode(image) in _LOW_BYTES


def with_low_bytes(high: Image.Image, again: Any) -> np.ndarray:
    """Return the uint16 values of an image whose high bytes Pillow has loaded.

    `again` is the same image, opened anew. It is made to load the low bytes.
    """
    high_mode = _raw_mode(again)
    mode = _LOW_BYTES[high_mode]
    again.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile in again.tile
    ]
    low = np.asarray(again)
    return np.asarray(high).astype(np.uint16) << 8 | (
        low[..., [1, 1, 1, 3]] if "LA" in high_mode else low
    )


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0].args
    return str(arguments if isinstance(arguments, str) else arguments[0])


def tiff_with_bands(data: bytes) -> Image.Image:
    """Read a TIFF that Pillow has no mode for, such as a satellite's.

    The result's pixels are only a preview. Its real values are in `info[BANDS]`.
    """
    try:
        import tifffile
    except ImportError:
        raise ValueError("a TIFF with such bands needs shardstream[formats]") from None
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        pages: Any = file.pages
        page = pages[0]
        if page.size > 4 * IMAGE_PIXELS or page.ndim != 3:
            raise ValueError(f"a TIFF of the shape {page.shape} is too large, or no picture")
        if any(not (other.is_reduced or other.is_mask) for other in pages[1:]):
            raise ValueError("a TIFF with such bands must have one page; store it as an npy array")
        bands = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        if page.photometric == _TIFF_RGB and bands.shape[-1] > 3 and not any(page.extrasamples):
            bands = bands[..., :3]  # The file says which are its colours.
        is_picture = bands.shape[-1] == 3 or (page.photometric, bands.shape[-1]) == (_TIFF_RGB, 4)
    image = stretch_contrast(bands)
    image.format, image.info[BANDS] = "TIFF", (bands, is_picture)
    return image


def as_floats(values: np.ndarray) -> np.ndarray:
    """Convert to float32. Whole numbers become a share of 255 or of 65,535."""
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    return values.astype(np.float32) / np.float32(255 if values.itemsize == 1 else 65535)


def convert_channels(floats: np.ndarray, mode: str) -> np.ndarray:
    """Convert floats in grey, RGB or RGBA to the channels of the mode L, RGB or RGBA."""
    colours, alpha = floats[..., :3], floats[..., 3:]
    if mode == "L":
        return colours if colours.shape[-1] == 1 else (colours @ _LUMA)[..., None]
    colours = colours.repeat(3 // colours.shape[-1], -1)
    if mode == "RGB":
        return colours
    return np.dstack([colours, alpha if alpha.size else np.ones_like(floats[..., :1])])


def to_eight_bits(values: np.ndarray) -> Image.Image:
    """Make an 8-bit image of grey, RGB or RGBA values. Raise ValueError if that would ruin them."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        scaled = np.floor(values * (255 if values.max() <= 1 else 1) + 0.5)
    else:
        scaled = values >> 8 * (values.itemsize > 1)
    least, most = values[..., :3].min(), values[..., :3].max()
    is_faint = values.itemsize > 1 and least < most and scaled[..., :3].max() < FEWEST_LEVELS
    if is_faint or scaled.min() < 0 or scaled.max() > 255:
        kind = "float" if values.dtype.kind == "f" else f"{8 * values.itemsize}-bit"
        raise ValueError(
            f"8 bits cannot hold its {kind} values, {least:g} to {most:g}. {AS_FLOATS}"
        )
    return _to_image(scaled)


def stretch_contrast(values: np.ndarray) -> Image.Image:
    """Make a picture to look at, from the least value in black to the greatest in white."""
    shown: np.ndarray = values[..., : 3 if values.shape[-1] > 2 else 1].astype(np.float32)
    shown = np.nan_to_num(shown, posinf=0, neginf=0) / 2  # Then no difference overflows.
    return _to_image((shown - shown.min()) / (np.ptp(shown) or 1) * 255)


def _to_image(values: np.ndarray) -> Image.Image:
    pixels = values.astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def as_png(values: np.ndarray) -> bytes:
    """Encode uint16 RGB or RGBA as a PNG, which Pillow cannot do."""
    height, width, channels = values.shape
    rows = np.ascontiguousarray(values, ">u2").view(np.uint8).reshape(height, -1)
    rows = np.diff(rows, axis=0, prepend=np.uint8(0))  # PNG's filter 2: less the row above.
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, 16, 2 if channels == 3 else 6, 0, 0, 0),
        b"IDAT" + zlib.compress(np.insert(rows, 0, 2, axis=1).tobytes()),
        b"IEND",
    )
    framed = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
