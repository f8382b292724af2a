"""`Picture`: an image on its way through the steps of a Transform.

Work is put off for as long as it can be merged with what follows:

1. Crops, a resize and flips become one window, and only that part of the file is decoded.
2. Changes of colour are made in place, on bytes.
3. Conversion to floats and normalising become one table, which is applied last, straight into
   the batch's tensor. Erasing waits for it.

A transform that we do not know takes the image out as torchvision would give it. If it returns RGB
bytes, the picture goes on as before. Anything else is held as it is.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from shards.checks import from_extra
from shards.format.blocks import Sample
from shards.format.geometry.chain import Chain, Link, Unknown, Warp
from shards.format.geometry.window import Box, Size, Window

from ...views import Views
from ..image_stack import Placing, new_image
from ..pixels import DecodedImage, EncodedImage
from . import kernels
from .conversions import Conversion, tables_of

Source = EncodedImage | DecodedImage
# What torchvision would hold the image in: PIL's class, tv_tensors.Image, or a plain tensor.
Container = Literal["pil", "image", "tensor"]

_NOTHING: Any = object()


class Picture:
    """The image, and the links through which its boxes and masks follow it."""

    def __init__(self, source: Source, notes: Sample, container: Container = "tensor") -> None:
        self.notes, self.container = notes, container
        self.size: Size = source.size
        self.links: list[Link] = []
        self.conversions: tuple[Conversion, ...] = ()
        self._first_size = source.size
        self._source: Source | None = source  # None once `_pixels` holds the image.
        self._pixels: np.ndarray = _NOTHING
        self._window: Window | None = None  # What is still to be cut.
        self._sees_around = self._bicubic = False  # How it is to be resized.
        self._mirrored = False  # Whether left and right are still to be swapped, after the cut.
        self._erasure: tuple[tuple[slice, ...], torch.Tensor] | None = None
        self._other = _NOTHING  # What a transform has returned, if that is not RGB bytes.

    @property
    def has_bytes(self) -> bool:
        """Whether it is still RGB bytes underneath, so that it can be cut, flipped or converted."""
        return self._other is _NOTHING and self._erasure is None

    @property
    def is_bytes(self) -> bool:
        """Whether torchvision would see RGB bytes too."""
        return self._other is _NOTHING and not self.conversions

    def chain(self) -> Chain:
        return Chain(self._first_size, self.size, tuple(self.links))

    def crop(self, left: int, top: int, size: Size) -> None:
        self.reframe(Window(self.size, (left, top, left + size[1], top + size[0]), size))

    def reframe(self, window: Window, *, sees_around: bool = False, bicubic: bool = False) -> None:
        """Show only a box of the picture, at some size. See `EncodedImage.cut` for the options."""
        if window.changes_nothing:
            return
        self.links.append(window)
        left, top, right, bottom = window.box
        if self._mirrored:
            left, right = self.size[1] - right, self.size[1] - left
        box: Box = left, top, right, bottom
        before = self._window
        if before and before.factors == (1, 1) and not (sees_around or self._sees_around):
            box = _in_source(box, before)  # A crop, and then anything.
        elif before and before.is_whole and window.factors == (1, 1):
            box = _in_source(box, before)  # A resize, and then a crop.
            sees_around, bicubic = True, self._bicubic
        else:
            self._cut()
        self._window = (self._window or window)._replace(box=box, size=window.size)
        self._sees_around, self._bicubic, self.size = sees_around, bicubic, window.size

    def mirror(self) -> None:
        """Swap left and right."""
        self.links.append(Warp.along_axes(self.size, x=(-1, self.size[1])))
        self._mirrored = not self._mirrored

    def turn_upside_down(self) -> None:
        self.links.append(Warp.along_axes(self.size, y=(-1, self.size[0])))
        self._pixels = self.pixels()[:, ::-1].copy()

    def pad(self, sides: tuple[int, ...], fill: kernels.Colour, mode: str, label: int) -> None:
        """Add pixels at the left, top, right and bottom. A mask gets `label` there."""
        left, top, right, bottom = sides
        old, (height, width) = self.pixels(), self.size
        self.size = top + height + bottom, left + width + right
        if mode == "constant":
            self.links.append(Warp.along_axes(self.size, x=(1, left), y=(1, top), fill=label))
            self._pixels = np.empty((3, *self.size), np.uint8)
            self._pixels.T[...] = fill
            self._pixels[:, top : top + height, left : left + width] = old
        else:
            self.links.append(Unknown(f"padding_mode={mode!r} shows parts of the image twice"))
            self._pixels = np.pad(old, ((0, 0), (top, bottom), (left, right)), mode)  # type: ignore[call-overload]

    def erase(self, left: int, top: int, size: Size, values: torch.Tensor) -> None:
        """Overwrite a box with values that broadcast to [3, height, width]."""
        place = np.s_[:, top : top + size[0], left : left + size[1]]
        if self.conversions:
            self._erasure = place, values
        else:
            torch.from_numpy(self.pixels())[place] = values

    def pixels(self) -> np.ndarray:
        """The bytes as uint8 [3, height, width], which the caller may change."""
        self._cut(always=True)
        if self._mirrored:
            kernels.mirror(self._pixels)
            self._mirrored = False
        return self._pixels

    def pass_through(self, transform: Callable[[Any], Any]) -> Any:
        """Let a foreign transform do its work, and return what it was given."""
        given = self._other
        if given is _NOTHING:
            given = self.finish(new_image)
            if self.container == "pil":
                planes = [Image.fromarray(plane) for plane in given.numpy()]
                given = Image.merge("RGB", planes)
            elif self.container == "image":
                given = from_extra("torchvision.tv_tensors", "vision").Image(given)
        self._hold(transform(given))
        return given

    def finish(self, placing: Placing, view: int = 0) -> Any:
        """The result: a tensor in the place that `placing` gives, or what a transform returned."""
        if self._other is not _NOTHING:
            return _as_result(self._other)
        shape = 3, *self.size
        if self.conversions:
            tables, dtype = tables_of(self.conversions)
            out = placing(shape, tables.dtype, view)
            kernels.look_up(self.pixels(), tables, out)
            result = torch.from_numpy(out)
            result = result if result.dtype == dtype else result.view(dtype)
            if self._erasure:
                result[self._erasure[0]] = self._erasure[1]
            return result
        self._cut(always=True, into=placing(shape, np.uint8, view))
        return torch.from_numpy(self.pixels())

    def _cut(self, *, always: bool = False, into: np.ndarray | None = None) -> None:
        """Carry out the window, if there is one. With `always`, decode the image in any case."""
        window, source = self._window, self._source
        if window is None and not (always and source):
            if into is not None:
                into[...] = self._pixels
                self._pixels = into
            return
        box = window.box if window else (0, 0, self.size[1], self.size[0])
        out = np.empty((3, *self.size), np.uint8) if into is None else into
        if source is None and window and window.factors == (1, 1) and not self._sees_around:
            out[...] = self._pixels[:, int(box[1]) : int(box[3]), int(box[0]) : int(box[2])]
        else:
            source = source or DecodedImage(self._pixels.transpose(1, 2, 0))
            source.cut(box, out, self._sees_around, self._bicubic)
        self._pixels, self._source, self._window = out, None, None

    def _hold(self, value: Any) -> None:
        self.conversions, self._erasure, self._other = (), None, value
        if isinstance(value, Image.Image):
            self.container, self.size = "pil", (value.height, value.width)
            if value.mode == "RGB":
                self._pixels = np.stack([np.asarray(plane) for plane in value.split()])
                self._other = _NOTHING
        elif isinstance(value, torch.Tensor) and value.ndim == 3:
            self.container = "tensor" if type(value) is torch.Tensor else "image"
            self.size = value.shape[1], value.shape[2]
            if value.dtype == torch.uint8 and len(value) == 3:
                self._pixels, self._other = value.numpy().copy(), _NOTHING


def _in_source(box: Box, window: Window) -> Box:
    """A box of a window's result, in the image from which that is cut."""
    left, top, right, bottom = window.box
    height, width = window.size
    x1, x2 = (min(left + x * (right - left) / width, right) for x in box[::2])
    y1, y2 = (min(top + y * (bottom - top) / height, bottom) for y in box[1::2])
    return x1, y1, x2, y2


def _as_result(value: Any) -> Any:
    """Images become plain tensors, and several of them become views."""
    if isinstance(value, Image.Image):
        return from_extra("torchvision.transforms.functional", "vision").pil_to_tensor(value)
    if isinstance(value, list | tuple):
        return Views(map(_as_result, value))
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
