"""Image bytes to pixels, decoding no more than the result needs.

The compiled core takes ordinary JPEGs. Pillow takes all else, and words every error.
"""

import math

import numpy as np
from PIL import Image

from shards import native
from shards.format import deep_images, images, limits, videos
from shards.format.geometry.window import Box, Size

# For each EXIF orientation: whether the stored image is the upright one with its columns reversed,
# its rows reversed, and then its axes swapped.
_TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def decode(data: bytes, mode: str = "RGB", floats: bool = False) -> np.ndarray:
    """As `images.decode_to_array`."""
    header = _ordinary_jpeg(data) if mode == "RGB" else None
    if header is not None and header.orientation == 1:
        pixels = np.empty((header.height, header.width, 3), np.uint8)
        if native.core.decode_jpeg(data, pixels):
            return deep_images.as_floats(pixels) if floats else pixels
    return images.decode_to_array(data, mode, floats)


class EncodedImage:
    """An image file of which only the header has been read."""

    def __init__(self, data: bytes) -> None:
        ordinary = _ordinary_jpeg(data)
        header = ordinary or images.read_header(data)
        self._data, self._is_ordinary, self._orientation = data, bool(ordinary), header.orientation
        self.size: Size = header.height, header.width

    def cut(self, box: Box, out: np.ndarray, sees_around: bool, bicubic: bool = False) -> None:
        """Resize a part of the image into uint8 [3, height, width], with antialiasing.

        With `sees_around`, the box is a part of the resized image, so its edges may lie within
        pixels, and are blended with those around it.
        """
        # A JPEG can be decoded at a half, a quarter or an eighth of its size for much less.
        spare = min((box[3] - box[1]) / out.shape[1], (box[2] - box[0]) / out.shape[2])
        shrink = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        box = _as_stored(box, *self.size, self._orientation)
        stored = out if self._orientation == 1 else _unturned(out, self._orientation)
        if not self._is_ordinary or not native.core.crop_jpeg(
            self._data, shrink, _shrunk(box, shrink), stored, sees_around, bicubic
        ):
            image, shrink = images.decode_as_stored(self._data, shrink)
            # `Image.crop` would apply Pillow's own limit on pixels, which is lower than ours.
            _resize(np.asarray(image), _shrunk(box, shrink), stored, sees_around, bicubic)
        if stored is not out:
            _turn(stored, self._orientation, out)

    def decode(self) -> "DecodedImage":
        """Decode all of it, so that many parts can be cut from it."""
        padded = np.empty((*self.size, 4), np.uint8)  # The core resizes pixels of four bytes.
        is_plain = self._is_ordinary and self._orientation == 1
        if not (is_plain and native.core.decode_jpeg(self._data, padded)):
            planes = np.empty((3, *self.size), np.uint8)
            self.cut((0, 0, self.size[1], self.size[0]), planes, False)
            padded[..., :3] = planes.transpose(1, 2, 0)
        return DecodedImage(padded[..., :3])


class DecodedImage:
    """The same for uint8 [height, width, 3]."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.size: Size = pixels.shape[0], pixels.shape[1]

    def cut(self, box: Box, out: np.ndarray, sees_around: bool, bicubic: bool = False) -> None:
        _resize(self._pixels, box, out, sees_around, bicubic)


def crop_frame(frame: videos.Frame, box: Box, out: np.ndarray, resized_first: bool) -> None:
    """`crop` for a video's frame, with a box in the picture that a player shows."""
    orientation = frame.orientation
    height, width = frame.pixels.shape[:2][:: -1 if orientation > 4 else 1]
    left, right = (min(x * width / frame.shown[1], width) for x in box[::2])
    top, bottom = (min(y * height / frame.shown[0], height) for y in box[1::2])
    stored = out if orientation == 1 else _unturned(out, orientation)
    box = _as_stored((left, top, right, bottom), height, width, orientation)
    _resize(frame.pixels, box, stored, resized_first)
    if stored is not out:
        _turn(stored, orientation, out)


def _as_stored(box: Box, height: int, width: int, orientation: int) -> Box:
    """The work is done on an image as it is stored, and only the result is turned upright."""
    left, top, right, bottom = box
    mirrored, flipped, swapped = _TURNS[orientation]
    if mirrored:
        left, right = width - right, width - left
    if flipped:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if swapped else (left, top, right, bottom)


def _unturned(out: np.ndarray, orientation: int) -> np.ndarray:
    return np.empty((3, *out.shape[:0:-1]) if orientation > 4 else out.shape, np.uint8)


def _turn(stored: np.ndarray, orientation: int, out: np.ndarray) -> None:
    mirrored, flipped, swapped = _TURNS[orientation]
    turned = stored.transpose(0, 2, 1) if swapped else stored
    out[...] = turned[:, :: -1 if flipped else 1, :: -1 if mirrored else 1]


def whole_box(box: Box, height: int, width: int) -> tuple[int, int, int, int]:
    """The nearest box of whole pixels within an image."""
    left, right = _whole_pixels(box[0], box[2], width)
    top, bottom = _whole_pixels(box[1], box[3], height)
    return left, top, right, bottom


def _ordinary_jpeg(data: bytes) -> images.Header | None:
    """The header of a file that the core may decode."""
    found = native.core.jpeg_header(data) if native.core else None
    if found is None or found[0] * found[1] > limits.IMAGE_PIXELS:
        return None
    height, width, may_be_turned = found
    return images.read_header(data) if may_be_turned else images.Header("jpg", width, height, 1)


def _whole_pixels(start: float, stop: float, length: int) -> tuple[int, int]:
    first = min(round(start), length - 1)
    return first, min(max(round(stop), first + 1), length)


def _shrunk(box: Box, shrink: int) -> Box:
    return box[0] / shrink, box[1] / shrink, box[2] / shrink, box[3] / shrink


def _resize(
    pixels: np.ndarray, box: Box, out: np.ndarray, sees_around: bool, bicubic: bool = False
) -> None:
    """Unless it `sees_around`, the filter has only the pixels that the box touches."""
    reach = sees_around * (1.5 if bicubic else 0.5)
    across = reach * max((box[2] - box[0]) / out.shape[2], 1)
    down = reach * max((box[3] - box[1]) / out.shape[1], 1)
    left, top = int(max(box[0] - across, 0)), int(max(box[1] - down, 0))
    region = pixels[top : math.ceil(box[3] + down), left : math.ceil(box[2] + across)]
    box = box[0] - left, box[1] - top, box[2] - left, box[3] - top
    if native.core:
        native.core.resize(region, box, out, True, bicubic)
        return
    kind = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    resized = Image.fromarray(region).resize((out.shape[2], out.shape[1]), kind, box)
    out[...] = np.asarray(resized).transpose(2, 0, 1)
