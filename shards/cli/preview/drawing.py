"""Thumbnails, and the marks on them."""

import base64
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from shards.cli.preview.annotations import Mark, Point
from shards.cli.preview.markup import Content, Html, percent, tag
from shards.errors import SampleError, SourceError
from shards.format import images
from shards.format.geometry import run_lengths
from shards.format.geometry.window import Window

# Each is bright enough to stand out on a photo and to carry dark text.
COLOURS = (
    *("#38bdf8", "#fb923c", "#4ade80", "#f472b6", "#facc15", "#a78bfa"),
    *("#2dd4bf", "#f87171", "#a3e635", "#e879f9", "#93c5fd", "#fde7b0"),
    *("#06d6f0", "#ffb3a7", "#b9f6ca", "#7c8cff", "#d4a017"),
)
TINY = 64  # Up to this side, an image is kept exactly and shown with its pixels sharp.
MARKED_TILE = 300  # The least width, in CSS pixels, of a tile with objects.
_LETTER, _LINE = 6, 13  # The approximate width of a label's letter and height of its line.

# Limits for one image, which bound the page's size and the time to make it.
_MARKS, _POINTS, _MASK_PIXELS = 1000, 8000, 1 << 28
_POLYGON_POINTS = 200
_PACKED_RUNS = re.compile(r"(?:[P-o]{0,12}[0-O])*+")  # Counts of at most 65 bits.


class Picture:
    """A re-encoded image of at most `side` pixels. Raises SampleError if it does not decode."""

    def __init__(self, data: bytes, side: int) -> None:
        image = images.decode_to_show(data)
        self.size = image.size
        self._tiny = max(image.size) <= TINY
        image.thumbnail((side, side))
        self._shown = image.size
        self._source = _data_url(image, lossless=self._tiny)
        self._masks: Image.Image | None = None
        self._marks: list[Mark] = []

    def draw(self, marks: Sequence[Mark]) -> int:
        """Put marks on the image, large ones first, and return how many had to be left out."""
        points = pixels = 0
        for mark in sorted(marks, key=_area, reverse=True)[:_MARKS]:
            points += sum(1 + min(len(line), _POLYGON_POINTS) for line in mark.polygons)
            points += len(mark.points) + len(mark.bones)
            pixels += math.prod(self.size) if mark.runs else 0
            if points > _POINTS or pixels > _MASK_PIXELS:
                break
            if not mark.runs or self._paint(mark.runs, COLOURS[mark.colour % len(COLOURS)]):
                self._marks.append(mark)
        return len(marks) - len(self._marks)

    def paint_labels(self, labels: np.ndarray) -> dict[int, int]:
        """Lay a mask over the image, leaving 0 clear. Return the colour of each other label."""
        if labels.shape != self.size[::-1]:
            raise SampleError("it has another size than its image")
        shown = Window.resizing(labels.shape, self._shown[::-1]).cut(labels)
        present, places = np.unique(shown, return_inverse=True)
        # Large numbers are the ids of segments, whose neighbours should differ.
        colours = present if present[-1] < 1 << 16 else np.arange(len(present))
        table = np.array([ImageColor.getcolor(c, "RGBA") for c in COLOURS], np.uint8)
        table = table[colours % len(COLOURS)] * (present != 0)[:, None].astype(np.uint8)
        self._masks = Image.fromarray(table[places.reshape(shown.shape)])
        return {
            label: n for label, n in zip(present.tolist(), colours.tolist(), strict=True) if label
        }

    def _paint(self, runs: dict[str, Any], colour: str) -> bool:
        counts = runs.get("counts")
        if runs.get("size") != list(self.size[::-1]):
            return False
        if isinstance(counts, str) and not _PACKED_RUNS.fullmatch(counts):
            return False
        try:
            pixels = run_lengths.decode(runs)
        except (SourceError, TypeError, ValueError, OverflowError):
            return False
        self._masks = self._masks or Image.new("RGBA", self._shown)
        mask = Image.fromarray(pixels).resize(self._shown, Image.Resampling.NEAREST)
        self._masks.paste(colour, mask=Image.fromarray(np.asarray(mask) > 0))
        return True

    @property
    def layers(self) -> set[str]:
        """The kinds of marks that were drawn, which are also their classes in the style sheet."""
        present = {
            "boxes": any(mark.box for mark in self._marks),
            "labels": any(mark.box and mark.label for mark in self._marks),
            "masks": bool(self._masks) or any(mark.polygons for mark in self._marks),
            "keypoints": any(mark.points for mark in self._marks),
        }
        return {name for name in present if present[name]}

    def image(self, description: str) -> Html:
        return tag("img", src=self._source, alt=description, class_="tiny" if self._tiny else None)

    def framed(self, description: str, ratio: float) -> Html:
        """Render the image and its marks, centred in a frame of this aspect ratio."""
        return tag("div", self.image(description), self._overlay(ratio), class_="frame")

    def _overlay(self, ratio: float) -> Html | None:
        if not self._marks and not self._masks:
            return None
        fill = self._shown[0] / self._shown[1] / ratio
        width, height = min(fill, 1), min(1 / fill, 1)
        whole = {"width": "100%", "height": "100%", "preserveAspectRatio": "none"}
        painted = self._masks and _data_url(self._masks, lossless=True)
        view = "0 0 {} {}".format(*self.size)
        inner = tag(
            "svg",
            tag("image", href=painted, class_="masks", **whole) if painted else None,
            tag("svg", map(_shapes, self._marks), viewBox=view, **whole),
            self._labels(MARKED_TILE * width, MARKED_TILE / ratio * height),
            x=percent((1 - width) / 2),
            y=percent((1 - height) / 2),
            width=percent(width),
            height=percent(height),
        )
        return tag("svg", inner, class_="overlay")

    def _labels(self, width: float, height: float) -> Iterator[Html]:
        """Yield the names above their boxes, for an image that is shown at this size.

        Where one would cover another, it is left to the box's tooltip.
        """
        taken: list[tuple[float, float, float]] = []
        for mark in self._marks:
            if not (mark.box and mark.label):
                continue
            text = mark.label + " (crowd)" * mark.crowd
            length = _LETTER * (len(text) + 1)
            x = min(max(mark.box[0] / self.size[0], 0), 1)
            y = min(max(mark.box[1] / self.size[1], 0), 1)
            at_end, inside = x * width + length > width, y * height < _LINE
            left, top = (width - length if at_end else x * width), y * height - _LINE * (not inside)
            if any(
                left < x2 and x1 < left + length and abs(top - y1) < _LINE for x1, x2, y1 in taken
            ):
                continue
            taken.append((left, left + length, top))
            yield tag(
                "foreignObject",
                tag("span", text, class_="end" if at_end else None),
                x=percent(0 if at_end else x),
                y=percent(y),
                width="100%",
                height=_LINE,
                transform=None if inside else f"translate(0 -{_LINE})",
                class_=f"labels {colour_class(mark.colour)}",
            )


def colour_class(colour: int) -> str:
    """Return the CSS class of one of COLOURS."""
    return f"c{colour % len(COLOURS)}"


def _shapes(mark: Mark) -> Html:
    parts: list[Content] = [tag("title", mark.label) if mark.label else None]
    if outlines := [line[:: -(-len(line) // _POLYGON_POINTS)] for line in mark.polygons if line]:
        parts += [tag("path", d="".join(_path(line) + "Z" for line in outlines), class_="masks")]
    if mark.box:
        left, top, right, bottom = mark.box
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        parts += [tag("path", d=_path(corners) + "Z", class_="boxes" + " crowd" * mark.crowd)]
    if mark.points:
        dots = "".join(_path([point]) + "h0" for point in mark.points)
        parts += [tag("path", d="".join(map(_path, mark.bones)), class_="keypoints")]
        parts += [tag("path", d=dots, class_="keypoints dots")]
    return tag("g", parts, class_=colour_class(mark.colour))


def _path(points: Sequence[Point]) -> str:
    return "M" + " ".join(f"{round(x, 1):g},{round(y, 1):g}" for x, y in points)


def _area(mark: Mark) -> float:
    return (mark.box[2] - mark.box[0]) * (mark.box[3] - mark.box[1]) if mark.box else 0


def _data_url(image: Image.Image, *, lossless: bool) -> str:
    file = io.BytesIO()
    image.save(file, "WEBP", lossless=lossless, quality=78, alpha_quality=50, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
