"""One image made smaller, or stored at another quality."""

import io
from typing import Any

import numpy as np
from PIL import Image

from shards.errors import OptionError, SampleError
from shards.format import images

from ...media_fields import Picture

_USUAL_QUALITY = 90


def fitted(header: images.Header, max_side: int | None) -> tuple[int, int]:
    """The width and height within `max_side`. Nothing is enlarged."""
    factor = min((max_side or np.inf) / max(header.width, header.height), 1)
    return max(round(header.width * factor), 1), max(round(header.height * factor), 1)


def reencoded(source: Picture, size: tuple[int, int], quality: int | None) -> Picture:
    """The image upright and at this size, without EXIF data.

    A quality asks for JPEG, which an image with transparency or more than 8 bits does not become.
    Without one, what was lossless stays so.
    """
    same_size = size == (source.header.width, source.header.height)
    try:
        image, profile = _decoded(source, size)
        extension, options = _saving(image, source, quality)
        if same_size and extension != "jpg":
            return source
        image.info.clear()
        buffer = io.BytesIO()
        image.save(buffer, images.EXTENSIONS[extension], icc_profile=profile, **options)
    except (SampleError, OptionError):
        raise
    except Exception as error:  # Pillow raises nearly anything on bad bytes.
        raise SampleError(f"its image cannot be re-encoded ({error})") from None
    return Picture(buffer.getvalue(), images.Header(extension, *size, 1))


def _decoded(source: Picture, size: tuple[int, int]) -> tuple[Image.Image, bytes | None]:
    """The upright pixels at a size, and their colour profile if it still describes them."""
    box, orientation = None, 1
    if source.header.extension == "jpg":
        orientation = source.header.orientation
        size = (size[1], size[0]) if orientation > 4 else size
        image = images.opened(source.data)
        # The decoder shrinks by up to 8 for free. The box leaves out what it pads.
        _, box = images.drafted(image, source.data, size) or (None, None)
    else:
        image = images.decode(source.data, None)
        if image.info.get(images.BANDS):
            raise OptionError("its TIFF has several deep bands, which cannot be written back")
    profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        return _resized_deep(image, size), profile
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
    if not image.has_transparency_data or np.asarray(image.getchannel("A")).min() == 255:
        image = image.convert("L" if grey else "RGB")
    image = image.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=3)
    return images.upright(image, orientation), profile


def _resized_deep(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Measurements, such as depths: averaged, since a sharper filter would overshoot."""
    values = np.asarray(image)
    resized = Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BOX)
    if image.mode == "F":
        return resized
    kind = np.uint16 if values.min() >= 0 and values.max() < 2**16 else np.int32
    return Image.fromarray(np.asarray(resized).round().astype(kind))


def _saving(image: Image.Image, source: Picture, quality: int | None) -> tuple[str, dict[str, Any]]:
    """The extension to store an image under, and Pillow's options for it."""
    was = source.header.extension
    if image.mode in ("I", "F"):
        return "tif", {}
    if image.mode in ("L", "RGB") and (quality or was in ("jpg", "avif")):
        return "jpg", {"quality": quality or _USUAL_QUALITY}
    if was == "webp":
        return "webp", {"quality": quality or _USUAL_QUALITY, "lossless": _is_lossless(source.data)}
    return "png", {}


def _is_lossless(webp: bytes) -> bool:
    """Whether the first of the two kinds of picture chunk is the lossless one."""
    return b"VP8L" in webp.partition(b"VP8 ")[0]
