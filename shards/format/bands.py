"""The geometry of a stored table: the spans of its cells, and the bands of its rows and columns.

The writer marks a table without bands in the index, and the `tables` recipe trains on them.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

COLUMN = "has_bands"

Span = list[int]  # Of a cell: its first column, first row, last column and last row.
Band = list[int]  # Pixels from the first up to, but not including, the second.


class Bands(NamedTuple):
    rows: list[Band]
    cols: list[Band]


def cell_spans(layout: Sequence[Sequence[int]]) -> list[Span]:
    """The span of each cell that a layout has, in the order of their numbers."""
    spans: dict[int, Span] = {}
    for y, row in enumerate(layout):
        for x, number in enumerate(row):
            left, top, right, _ = spans.get(number) or (x, y, x, y)
            spans[number] = [min(left, x), top, max(right, x), y]
    return [spans[number] for number in sorted(spans)]


def cell_box(cell: Mapping[str, Any]) -> list[float] | None:
    """The x1, y1, x2 and y2 that bound a cell's sublines, else its segmentation, else its bbox."""
    points = [point for line in cell.get("sublines") or () for point in _points(line)]
    if not (points := points or _points(cell)):
        return None
    xs, ys = zip(*points, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def _points(shape: Mapping[str, Any]) -> list[Sequence[float]]:
    points = [point for polygon in shape.get("segmentation") or () for point in polygon]
    box = shape.get("bbox")
    return points or ([box[:2], box[2:]] if box else [])


def of_table(table: Mapping[str, Any], width: int, height: int) -> Bands | None:
    """The bands of a table in an image of this size, or None if a row or column has none."""
    if not (layout := table.get("layout")):
        return None
    cells = zip(cell_spans(layout), map(cell_box, table["cells"]), strict=True)
    boxed = [(span, box) for span, box in cells if box]
    rows = _along(1, boxed, len(layout), height)
    cols = _along(0, boxed, len(layout[0]), width)
    return Bands(rows, cols) if rows and cols else None


def _along(
    axis: int, boxed: list[tuple[Span, list[float]]], count: int, length: int
) -> list[Band] | None:
    starts, ends = [math.inf] * count, [-math.inf] * count
    for span, box in boxed:
        first, last = span[axis], span[axis + 2]
        starts[first] = min(starts[first], box[axis])
        ends[last] = max(ends[last], box[axis + 2] + 1)
    if math.inf in starts or -math.inf in ends:
        return None
    edges = zip(starts, ends, strict=True)
    bands = separated([[int(min(max(edge, 1), length - 1)) for edge in pair] for pair in edges])
    return bands if all(start < end for start, end in bands) else None


def separated(bands: Sequence[Band]) -> list[Band]:
    """Bands pulled back from each other, so that there is a gap between any two."""
    pulled = [list(band) for band in bands]
    for one, following in pairwise(pulled):
        distance = max(0, math.ceil((one[1] - following[0] + 1) / 2))
        one[1] -= distance
        following[0] += distance
    return pulled


def gaps(bands: Sequence[Band], length: int) -> list[Band]:
    """What lies between the bands, and the two margins."""
    edges = [0, *(edge for band in bands for edge in band), length]
    return [edges[at : at + 2] for at in range(0, len(edges), 2)]
