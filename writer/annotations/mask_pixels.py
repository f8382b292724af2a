"""From a mask as its tool saved it to a PNG of labels that lines up with its image."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from shards.errors import SampleError
from shards.format import images, label_maps

MOST_COLOURS = 4096
FEW_COLOURS = 64  # A possible mask with at most this many colours counts as a mask.
_JPEG_NOISE = 48  # How far from black or white nearly all pixels of a two-tone JPEG lie.


class Colours(NamedTuple):
    """The label of each colour, which is R + 256 G + 65,536 B."""

    labels: Mapping[int, int]
    has_greys: bool = False  # Whether a grey mask's values are colours too, and not labels.


def palette_of(data: bytes) -> bytes | None:
    """Read a mask's palette, if it has one, without decoding the pixels."""
    with images.reading():
        image = images.opened(data)
        return bytes(image.palette.palette) if image.mode == "P" and image.palette else None


def decode(data: bytes) -> Image.Image:
    """Decode a mask, and refuse one whose labels would be altered."""
    if data.startswith(b"\x89PNG") and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06"):
        raise SampleError("it has several channels of 16 bits. Save its labels as 16-bit grey")
    image = images.decode(data, None)
    if images.read_header(data).extension == "jpg":
        grey = np.asarray(image.convert("L"))
        if np.mean(np.minimum(grey, 255 - grey) > _JPEG_NOISE) > 0.02:
            raise SampleError(
                "it is a JPEG with more than black and white, which has blurred its labels. "
                "Export the masks as PNG"
            )
        return Image.fromarray((grey >= 128).astype(np.uint8) * 255)
    if image.mode in ("LA", "RGBA"):
        alpha, shades = image.getchannel("A"), image.convert("RGB")
        if shades.getcolors(1) and not alpha.getcolors(1):  # Only its transparency says anything.
            return alpha
        return shades
    if image.mode == "F" and not (np.asarray(image) % 1).any():
        return Image.fromarray(np.asarray(image).astype(np.int32))
    return image


def colours_of(image: Image.Image) -> set[int]:
    """Return the colours that a mask uses, as R + 256 G + 65,536 B."""
    counted = image.convert("RGB").getcolors(MOST_COLOURS)
    if counted is None:
        raise SampleError(
            f"it has over {MOST_COLOURS:,} colours, so it is a photo or was resized with blending "
            "(if these are no masks, give --format images)"
        )
    return {int.from_bytes(colour, "little") for _, colour in counted}  # type: ignore[arg-type]


def is_coloured(image: Image.Image) -> bool:
    """Whether a mask's pixels are colours, and neither greys nor a palette's indices."""
    return image.mode == "RGB" and not _is_grey(image)


def palette_in_use(image: Image.Image) -> dict[int, int]:
    """Return the colour of each index that a mask with a palette uses."""
    palette = bytes(image.getpalette() or [])
    used = np.flatnonzero(image.histogram()).tolist()
    return {index: int.from_bytes(palette[3 * index : 3 * index + 3], "little") for index in used}


def to_png(data: bytes, photo: images.Header, colours: Colours) -> bytes:
    """Return the PNG of labels to store, which is the file itself if it is one already."""
    image, header = decode(data), images.read_header(data)
    labels = _to_labels(image, colours)
    turned = label_maps.aligned(labels, photo)
    same = header.extension == "png" and turned is labels and header.orientation == 1
    if (
        same
        and images.opened(data).mode == image.mode
        and np.array_equal(labels, label_maps.labels_of(image))
    ):
        return data
    return label_maps.encode(turned)


def _is_grey(image: Image.Image) -> bool:
    pixels = np.asarray(image)
    return bool((pixels[..., :1] == pixels[..., 1:]).all())


def _to_labels(image: Image.Image, known_colours: Colours) -> np.ndarray:
    colours, has_greys = known_colours
    if image.mode not in ("RGB", "P") and not has_greys:
        return label_maps.labels_of(image)
    used = colours_of(image) if colours else set()
    if colours and used <= colours.keys():
        known = np.array(sorted(used))
        places = known.searchsorted(label_maps.labels_of(image.convert("RGB")))
        return np.array([colours[colour] for colour in known.tolist()], np.int32)[places]
    if image.mode == "P":
        if all(
            colours.get(colour, index) == index for index, colour in palette_in_use(image).items()
        ):
            return np.asarray(image)
    elif _is_grey(image):
        return np.asarray(image)[..., 0]
    odd = max((used or colours_of(image)) - colours.keys())
    raise SampleError(
        f"it has the colour {tuple(odd.to_bytes(3, 'little'))}, which no class has. List every "
        "class as 'name, r, g, b' in a class_dict.csv"
    )
