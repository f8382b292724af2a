"""Re-encoding one image at a smaller size or at another quality."""

import io
from typing import Any

import numpy as np
from PIL import Image

from shards.errors import OptionError, SampleError
from shards.format import deep_images, images

from ..output.media_fields import Picture

_USUAL_QUALITY = 90


def size_within(header: images.Header, max_side: int | None) -> tuple[int, int]:
    """Return the width and height that fit within `max_side`. Nothing is enlarged."""
    factor = min((max_side or np.inf) / max(header.width, header.height), 1)
    return max(round(header.width * factor), 1), max(round(header.height * factor), 1)


def reencode(source: Picture, size: tuple[int, int], quality: int | None) -> Picture:
    """Turn an image upright and resize it. All pages or frames stay, and EXIF data goes.

    With a `quality`, an opaque 8-bit image of one frame becomes a JPEG. Without one, a lossless
    image stays lossless.
    """
    try:
        extension, data = _resize_and_encode(source, size, quality)
    except (SampleError, OptionError):
        raise
    except Exception as error:  # Pillow raises nearly anything on bad bytes.
        raise SampleError(f"its image cannot be re-encoded ({error})") from None
    if size == (source.header.width, source.header.height) and extension != "jpg":
        return source
    return Picture(data, images.Header(extension, *size, 1))


def _resize_and_encode(
    source: Picture, size: tuple[int, int], quality: int | None
) -> tuple[str, bytes]:
    """Return the extension and the bytes of the resized image."""
    resized: list[Any] = []
    milliseconds, sizes = [], set()
    for page in images.pages(source.data, frames=True):
        if deep_images.BANDS in page.info:
            raise OptionError("its TIFF has several deep bands, which cannot be written back")
        sizes.add(page.size)
        resized.append(_resize_page(page, source, size))
        milliseconds.append(page.info.get("duration", 0))
    has_wide_colours = any(isinstance(each, np.ndarray) for each in resized)
    if len(sizes) > 1 or (has_wide_colours and len(resized) > 1):
        raise OptionError("its pages differ in size or have 16-bit colours, and cannot be written")
    if has_wide_colours:
        return "png", deep_images.as_png(resized[0])
    first, *others = resized
    extension, options = _choose_format(first, source, quality, bool(others))
    if others:
        options |= {"save_all": True, "append_images": others, "duration": milliseconds}
    # The colour profile stays if it still describes the pixels.
    profile = None if page.mode in ("CMYK", "LAB") else page.info.get("icc_profile")
    for image in resized:
        image.info.clear()
    first.save(buffer := io.BytesIO(), images.EXTENSIONS[extension], icc_profile=profile, **options)
    return extension, buffer.getvalue()


def _resize_page(image: Image.Image, source: Picture, size: tuple[int, int]) -> Any:
    """Resize a page and turn it upright. One with 16-bit colours is returned as an array."""
    box, orientation = None, source.header.orientation
    stored = (size[1], size[0]) if orientation > 4 else size
    if (values := images.deep_values(image, source.data)) is not None:
        return _resize_deep(values, stored, orientation)
    if source.header.extension == "jpg":
        # The decoder shrinks by up to 8 for free. The box leaves out what it pads.
        _, box = images.drafted(image, source.data, stored) or (None, None)
    images.load(image, source.data)
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
    if not image.has_transparency_data or np.asarray(image.getchannel("A")).min() == 255:
        image = image.convert("L" if grey else "RGB")
    image = image.resize(stored, Image.Resampling.LANCZOS, box, reducing_gap=3)
    return images.upright(image, orientation)


def _resize_deep(values: np.ndarray, size: tuple[int, int], orientation: int) -> Any:
    """Resize measurements such as depths by averaging, since a sharper filter would overshoot."""
    planes = map(Image.fromarray, np.moveaxis(values, -1, 0).astype(np.float32))
    resized = np.dstack([np.asarray(each.resize(size, Image.Resampling.BOX)) for each in planes])
    resized = images.upright_values(resized, orientation)
    if values.dtype.kind != "f":
        kind = np.uint16 if values.min() >= 0 and values.max() < 2**16 else np.int32
        resized = resized.round().astype(kind)
    return resized if resized.shape[-1] > 1 else Image.fromarray(resized[..., 0])


def _choose_format(
    image: Image.Image, source: Picture, quality: int | None, is_multiframe: bool
) -> tuple[str, dict[str, Any]]:
    """Return the extension to store an image under, and Pillow's options for it."""
    original = source.header.extension
    if image.mode in ("I", "F") or (is_multiframe and original == "tif"):
        return "tif", {}
    if (
        image.mode in ("L", "RGB")
        and (quality or original in ("jpg", "avif"))
        and not is_multiframe
    ):
        return "jpg", {"quality": quality or _USUAL_QUALITY}
    if original == "webp" or is_multiframe:
        lossless = _is_lossless(source.data) if original == "webp" else original != "avif"
        return "webp", {"quality": quality or _USUAL_QUALITY, "lossless": lossless}
    return "png", {}


def _is_lossless(webp: bytes) -> bool:
    """Whether a WebP's first image chunk is lossless (VP8L) and not lossy (VP8)."""
    return b"VP8L" in webp.partition(b"VP8 ")[0]
