"""Image headers, and the one way in which image bytes become pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shards.errors import SampleError
from shards.format import deep_images, jpeg_scans
from shards.format.arrays import as_array
from shards.format.deep_images import BANDS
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

_ENDS_OF_NAMES = frozenset((MAIN, *EXTENSIONS))
_JPEGS = ("JPEG", "MPO")  # After its first picture, an MPO has only previews and other views.
_ORIENTATION_TAG = 0x0112
_PAGE_KIND_TAG, _WIDTH_TAG = 254, 256
_PREVIEW_OR_MASK = 0b101  # Among a TIFF's kinds of page.
_AS_ARRAY = "Decode it with an image spec that gives arrays, such as 'torchrgb'"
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
    with reading():
        image = opened(data)
        orientation = _orientation(image)
    width, height = image.size[::-1] if orientation > 4 else image.size
    return Header(FORMATS.get(image.format or "", FORMATS["JPEG"])[0], width, height, orientation)


def check(data: bytes) -> Header:
    """Read the header of an image, and make sure that the file is not cut short.

    A JPEG or PNG that ends as it should is not decoded, which would cost 20 times as much.
    """
    header = read_header(data)
    if header.extension not in _ENDINGS or not data.endswith(_ENDINGS[header.extension]):
        check_all(data)
    return header


def check_all(data: bytes) -> tuple[int, int]:
    """Decode every page of an image to find damage, and give the first's width and height."""
    sizes = []
    with reading():
        for page in pages(data):
            is_turned = _orientation(page) > 4
            width, height = load(page, data).size
            sizes.append((height, width) if is_turned else (width, height))
    return sizes[0]


def encode(extension: str, value: Any) -> bytes:
    """Encode a Pillow image, an array or a tensor as a file of this extension."""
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
    is_alike = extension == MAIN or name == ("JPEG" if value.format in _JPEGS else value.format)
    if is_alike and (data := file_of(value)):
        return data
    value = upright(value, _orientation(value))
    value.save(file := io.BytesIO(), name, **_SAVE_OPTIONS.get(name, {}))
    return file.getvalue()


def lossless(image: Image.Image) -> bytes:
    """Encode a Pillow image as a PNG, or as a TIFF if no PNG can hold its values."""
    return encode("tif" if image.mode in ("F", "I", "CMYK", "LAB", "YCbCr") else "png", image)


def file_of(image: Any) -> bytes | None:
    """Return the file that a Pillow image was opened from, unless the image has been changed."""
    is_decoded = not getattr(image, "tile", None)
    if image.format not in _JPEGS and (is_decoded or getattr(image, "is_animated", False)):
        return None  # Other formats lose nothing when they are encoded again.
    with suppress(OSError, SampleError), reading():
        if image.fp is None or image.fp.closed:
            data = Path(image.filename).read_bytes()
        else:
            image.fp.seek(0)
            data = image.fp.read()
        current, stored = (
            (
                each.size,
                each.mode,
                each.tell(),
                each.info.get("exif"),
                is_decoded and each.tobytes(),
            )
            for each in (image, opened(data))
        )
        return data if current == stored else None
    return None


def decode(data: bytes, mode: str | None = "RGB") -> Image.Image:
    """Decode an image upright, in a Pillow mode of 8 bits or, with None, in its own."""
    with reading():
        image = _open_single_page(data)
        orientation = _orientation(image)
        image = load(image, data) if mode is None else _load_in_mode(image, data, mode)
        return upright(image, orientation)


def decode_as_stored(data: bytes, shrink: int) -> tuple[Image.Image, int]:
    """Decode an image as RGB without turning it, a JPEG at 1/shrink of its size if that can be.

    The second result is the factor by which the image was really shrunk.
    """
    with reading():
        image = _open_single_page(data)
        width, size = image.width, (image.width // shrink, image.height // shrink)
        draft = drafted(image, data, size) if shrink > 1 else None
        return _load_in_mode(image, data, "RGB"), round(width / draft[1][2]) if draft else 1


def decode_to_array(data: bytes, mode: str, floats: bool) -> np.ndarray:
    """Decode an image upright as [height, width, channels], or as [pages, ...] if it has several.

    It is uint8, or float32 with all the levels that the file has. Bands that are no colours, such
    as a satellite's, all become channels, whatever the mode.
    """
    with reading():
        arrays = [_page_as_array(page, data, mode, floats) for page in pages(data)]
        if len({array.shape for array in arrays}) > 1:
            raise ValueError("its pages differ in size; give each a file of its own")
        return np.stack(arrays) if len(arrays) > 1 else arrays[0]


def decode_to_show(data: bytes) -> Image.Image:
    """Decode the first page of an image in RGBA, with deep values stretched from black to white."""
    with reading():
        image = opened(data)
        orientation, values = _orientation(image), deep_values(image, data, exact=False)
        shown = load(image, data) if values is None else deep_images.stretch_contrast(values)
        return upright(shown.convert("RGBA"), orientation)


@contextmanager
def reading() -> Iterator[None]:
    """Turn what Pillow's plugins raise on bad bytes, which is nearly anything, into SampleError."""
    try:
        yield
    except Exception as error:
        raise SampleError(f"not a readable image ({error})") from None


def pages(data: bytes, *, frames: bool = False) -> Iterator[Image.Image]:
    """Yield one opened image, set to each page of a TIFF in turn. Previews are left out.

    An animation stands for its first frame, unless `frames` asks for them all.
    """
    image = opened(data)
    numbers = _page_numbers(image, data)
    if frames and image.format not in ("TIFF", *_JPEGS):
        numbers = list(range(getattr(image, "n_frames", 1)))
    for number in numbers:
        image.seek(number)
        _check_pixels(image, len(numbers))
        yield image


def _page_numbers(image: Image.Image, data: bytes) -> list[int]:
    numbers = [0]
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        probe: Any = opened(data)
        for number in count(1):
            with suppress(Exception):  # Pillow has no mode for some masks, but reads their tags.
                probe.seek(number)
            if probe.tell() != number or _WIDTH_TAG not in probe.tag_v2:
                break
            if not probe.tag_v2.get(_PAGE_KIND_TAG, 0) & _PREVIEW_OR_MASK:
                numbers.append(number)
    return numbers


def _open_single_page(data: bytes) -> Image.Image:
    image = opened(data)
    if len(numbers := _page_numbers(image, data)) > 1:
        raise ValueError(f"it has {len(numbers):,} pages, where one is needed. {_AS_ARRAY}")
    return image


def load(image: Image.Image, data: bytes) -> Image.Image:
    """Decode an image that was opened from `data`, and give it back."""
    if image.format in _JPEGS:
        jpeg_scans.load(image, data)
    else:
        image.load()
    return image


def deep_values(image: Image.Image, data: bytes, *, exact: bool = True) -> np.ndarray | None:
    """Return the values of an opened page if it has more than 8 bits, and else None.

    Without `exact`, it is also None if the page's high bytes, which Pillow has, show enough.
    """
    if BANDS in image.info:
        return image.info[BANDS][0]
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if not deep_images.has_wide_colours(image):
        return None
    if not exact and np.asarray(image)[..., :3].max() >= deep_images.FEWEST_LEVELS:
        return None
    again = opened(data)
    again.seek(image.tell())
    return deep_images.with_low_bytes(image, again)


def _has_other_bands(image: Image.Image) -> bool:
    return BANDS in image.info and not image.info[BANDS][1]


def _load_in_mode(image: Image.Image, data: bytes, mode: str) -> Image.Image:
    if _has_other_bands(image):
        raise ValueError(f"it has {image.info[BANDS][0].shape[-1]} bands, not colours. {_AS_ARRAY}")
    values = deep_values(image, data, exact=False)
    image = load(image, data) if values is None else deep_images.to_eight_bits(values)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _page_as_array(page: Image.Image, data: bytes, mode: str, floats: bool) -> np.ndarray:
    orientation = _orientation(page)
    if _has_other_bands(page):
        bands = page.info[BANDS][0]
        if not floats and bands.dtype != np.uint8:
            raise ValueError(f"8 bits cannot hold its {bands.dtype} bands. {deep_images.AS_FLOATS}")
        return deep_images.as_floats(bands) if floats else np.ascontiguousarray(bands)
    if floats and (values := deep_values(page, data)) is not None:
        converted = deep_images.convert_channels(deep_images.as_floats(values), mode)
        return upright_values(converted, orientation)
    pixels = np.atleast_3d(np.array(upright(_load_in_mode(page, data, mode), orientation)))
    return deep_images.as_floats(pixels) if floats else pixels


def upright_values(values: np.ndarray, orientation: int) -> np.ndarray:
    """Do what `upright` does, for float32 [height, width, channels]."""
    if orientation == 1:
        return values
    planes = map(Image.fromarray, np.moveaxis(values, -1, 0))
    return np.dstack([np.asarray(upright(plane, orientation)) for plane in planes])


def drafted(image: Image.Image, data: bytes, size: tuple[int, int]) -> Any:
    """Call `Image.draft`, except for a lossless JPEG, on which libjpeg would overrun its buffer."""
    return None if any(marker in data for marker in _LOSSLESS_MARKERS) else image.draft(None, size)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Turn stored pixels as an EXIF orientation asks."""
    if orientation not in _UPRIGHT:
        return image
    turned = image.transpose(_UPRIGHT[orientation])
    turned.info.pop("exif", None)  # Or it would be turned again when it is stored.
    return turned


def opened(data: bytes) -> Image.Image:
    """Open an image as `Image.open` does, but with our own limit on pixels.

    Pillow's limit is a global setting, and too low for new cameras.
    """
    for factory, accept in _openers():
        if accept(data[:16]) is True:
            try:
                image = factory(io.BytesIO(_without_long_text(data)), "")
            except SyntaxError:
                if factory.format != "TIFF":
                    raise
                image = deep_images.tiff_with_bands(data)
            _check_pixels(image, 1)
            return image
    raise ValueError("unknown format")


def _check_pixels(image: Image.Image, depth: int) -> None:
    if image.width * image.height * depth > IMAGE_PIXELS:
        size = f"{image.width} x {image.height}" + f" x {depth}" * (depth > 1)
        raise ValueError(f"{size} is over the limit of {IMAGE_PIXELS:,} pixels")


def _without_long_text(data: bytes) -> bytes:
    """Remove a PNG's long compressed texts, such as Photoshop's XMP, which Pillow may refuse."""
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


@lru_cache(maxsize=1)
def _openers() -> list[Any]:
    Image.init()
    return [Image.OPEN[name] for name in FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image) -> int:
    """Return the orientation still to apply. Pillow turns a TIFF by itself."""
    if "exif" not in image.info or image.format == "TIFF":
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        value = exif.get(_ORIENTATION_TAG)
    except Exception:  # Broken EXIF data does not spoil the picture.
        return 1
    return int(value) if value in _UPRIGHT else 1
