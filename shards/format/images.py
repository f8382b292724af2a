"""Image headers, and the one way in which image bytes become pixels."""

import io
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shards.errors import SampleError
from shards.format.arrays import as_array
from shards.format.limits import IMAGE_PIXELS

# Pillow's name of each format that we read, and its extensions, the usual one first.
# Others stay out: for some, such as EPS, Pillow would run a program on the data.
FORMATS = {
    "JPEG": ("jpg", "jpeg", "jpe", "jfif", "mpo"),
    "PNG": ("png", "apng"),
    "WEBP": ("webp",),
    "AVIF": ("avif",),
    "TIFF": ("tif", "tiff"),
    "BMP": ("bmp",),
    "GIF": ("gif",),
    "PPM": ("ppm", "pgm", "pbm", "pnm"),
    "JPEG2000": ("jp2", "j2k"),
}
EXTENSIONS = {extension: name for name, extensions in FORMATS.items() for extension in extensions}
MAIN = "image"
BANDS = "shards.bands"  # In the `info` of an image that shows only some of its file's bands.

_ENDS_OF_NAMES = frozenset((MAIN, *EXTENSIONS))
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}
_LOSSLESS_MARKERS = (b"\xff\xc3", b"\xff\xcb")
_LONG_TEXT_BYTES = 1000  # Less cannot expand to Pillow's limit of 1 MiB.
_ENDINGS = {"jpg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}


class Header(NamedTuple):
    """An image as it decodes, which is after its EXIF orientation."""

    extension: str  # Of its real format.
    width: int
    height: int
    orientation: int  # 1 to 8; from 5 on, the stored pixels have width and height swapped.


def is_image(field: str) -> bool:
    """Whether a field's name says that it holds an image."""
    return field.rpartition(".")[2].lower() in _ENDS_OF_NAMES


def read_header(data: bytes) -> Header:
    """Read an image's format and size without decoding it."""
    try:
        image = opened(data)
        orientation = _orientation(image)
    except Exception as error:  # Pillow's plugins raise nearly anything on bad bytes.
        raise _unreadable(error) from None
    width, height = image.size[::-1] if orientation > 4 else image.size
    return Header(FORMATS.get(image.format or "", FORMATS["JPEG"])[0], width, height, orientation)


def check(data: bytes) -> Header:
    """Read the header of an image, and make sure that the file is not cut short.

    A JPEG or PNG that ends as it should is not decoded, which would cost 20 times as much.
    """
    header = read_header(data)
    if header.extension not in _ENDINGS or not data.endswith(_ENDINGS[header.extension]):
        decode(data, None)
    return header


def encode(extension: str, value: Any) -> bytes:
    """A Pillow image, an array or a tensor as a file of this extension."""
    if isinstance(value, str):
        raise TypeError("give the file's bytes, not its name")
    if not isinstance(value, Image.Image):
        pixels = as_array(value)
        if hasattr(value, "detach") and pixels.ndim == 3 and len(pixels) in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)  # Tensors have their channels first.
        if pixels.dtype.kind == "f":
            if not (pixels.min() > -0.001 and pixels.max() < 1.001):
                raise ValueError("float pixels must lie between 0 and 1")
            pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
        value = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    name = EXTENSIONS.get(extension, "PNG")
    value.save(file := io.BytesIO(), name, **_SAVE_OPTIONS.get(name, {}))
    return file.getvalue()


def decode(data: bytes, mode: str | None = "RGB") -> Image.Image:
    """Decode an image upright, in a Pillow mode or, with None, in its own."""
    try:
        image = opened(data)
        orientation = _orientation(image)
        image.load()
        return upright(image if mode is None else _convert(image, mode), orientation)
    except Exception as error:
        raise _unreadable(error) from None


def decode_as_stored(data: bytes, shrink: int) -> tuple[Image.Image, int]:
    """Decode an image as RGB without turning it, a JPEG at 1/shrink of its size if that can be.

    The second result is the factor by which the image was really shrunk.
    """
    try:
        image = opened(data)
        width, size = image.width, (image.width // shrink, image.height // shrink)
        draft = drafted(image, data, size) if shrink > 1 else None
        image.load()
        return _convert(image, "RGB"), round(width / draft[1][2]) if draft else 1
    except Exception as error:
        raise _unreadable(error) from None


def drafted(image: Image.Image, data: bytes, size: tuple[int, int]) -> Any:
    """As `Image.draft`. libjpeg does not scale a lossless JPEG, and would overrun its buffer."""
    return None if any(marker in data for marker in _LOSSLESS_MARKERS) else image.draft(None, size)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Turn stored pixels as an EXIF orientation asks."""
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def opened(data: bytes) -> Image.Image:
    """As `Image.open`, whose limit on pixels is a global setting and too low for new cameras."""
    for factory, accept in _openers():
        if accept(data[:16]) is True:
            try:
                image = factory(io.BytesIO(_without_long_text(data)), "")
            except SyntaxError:
                if factory.format != "TIFF":
                    raise
                image = _deep_tiff(data)
            if image.width * image.height > IMAGE_PIXELS:
                raise ValueError(
                    f"{image.width} x {image.height} is over the limit of {IMAGE_PIXELS:,} pixels"
                )
            return image
    raise ValueError("unknown format")


def _without_long_text(data: bytes) -> bytes:
    """A PNG without its compressed texts, such as Photoshop's XMP, which Pillow may refuse."""
    if not data.startswith(b"\x89PNG"):
        return data
    kept, start, at = [], 0, 8
    while at + 8 <= len(data) and data[at + 4 : at + 8] != b"IEND":
        size, kind = int.from_bytes(data[at : at + 4]) + 12, data[at + 4 : at + 8]
        if kind in (b"iTXt", b"zTXt") and size > _LONG_TEXT_BYTES:
            kept.append(data[start:at])
            start = at + size
        at += size
    return b"".join([*kept, data[start:]]) if kept else data


def _deep_tiff(data: bytes) -> Image.Image:
    """The first three bands of a TIFF that Pillow has no mode for, such as a satellite's."""
    try:
        import tifffile
    except ImportError:
        raise ValueError("a TIFF with such bands needs shardstream[formats]") from None
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page: Any = file.pages[0]
        if page.size > 4 * IMAGE_PIXELS or page.ndim != 3:
            raise ValueError(f"a TIFF of the shape {page.shape} is too large, or no picture")
        bands = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
    image = Image.fromarray(_eight_bits(bands[..., [0, 1, 2] if bands.shape[-1] > 2 else [0] * 3]))
    image.format, image.info[BANDS] = "TIFF", bands.shape[-1]
    return image


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Pillow would clip 16-bit grey to white, and fractions to black."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        return (values * 255 + 0.5 if values.max() <= 1 else values).clip(0, 255).astype(np.uint8)
    return (values.astype(np.int64).clip(0, 65535) >> 8 * (values.itemsize > 1)).astype(np.uint8)


@lru_cache(maxsize=1)
def _openers() -> list[Any]:
    Image.init()
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # About odd EXIF data.
    return [Image.OPEN[name] for name in FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image) -> int:
    """The orientation still to apply. Pillow turns a TIFF by itself, and reports that size."""
    if "exif" not in image.info or image.format == "TIFF":
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        value = exif.get(_ORIENTATION_TAG)
    except Exception:  # Broken EXIF data does not spoil the picture.
        return 1
    return int(value) if value in _UPRIGHT else 1


def _convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _unreadable(error: Exception) -> SampleError:
    return SampleError(f"not a readable image ({error})")
