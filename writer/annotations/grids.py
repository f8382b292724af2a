"""A table's structure as it is stored in `json`: made from spans, and checked."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from shards.errors import SourceError
from shards.format import bands
from shards.format.bands import Span

Cell = dict[str, Any]
Table = dict[str, Any]
_Coordinate = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]

MOST_PLACES = 100_000  # Rows times columns.


def unlabelled() -> Table:
    """Return what is stored for an image whose structure is not known."""
    return {"layout": None, "cells": [], "head_rows": [], "body_rows": []}


def check_size(rows: int, cols: int) -> None:
    """Refuse a grid that only a wrong span or position could ask for."""
    if rows * cols > MOST_PLACES:
        raise SourceError(
            f"its cells reach over {rows:,} rows and {cols:,} columns, "
            f"and the limit is {MOST_PLACES:,} places"
        )


def table(spans: Sequence[Span], cells: Sequence[Any], head_rows: Sequence[int]) -> Table:
    """Place cells on their grid, and number them in reading order. Gaps become empty cells."""
    if not spans:
        raise SourceError("its table has no cells")
    cols, rows = (1 + max(span[at] for span in spans) for at in (2, 3))
    check_size(rows, cols)
    owners: dict[tuple[int, int], int] = {}
    for given, (left, top, right, bottom) in enumerate(spans):
        if not (0 <= left <= right and 0 <= top <= bottom):
            raise SourceError(f"cells[{given}] starts before the table, or ends before it starts")
        for place in ((y, x) for y in range(top, bottom + 1) for x in range(left, right + 1)):
            if (first := owners.setdefault(place, given)) != given:
                raise SourceError(
                    f"cells[{first}] and cells[{given}] overlap in row {place[0]}, "
                    f"column {place[1]}"
                )
    numbers: dict[int | tuple[int, int], int] = {}  # By the cell given, or the place without one.
    layout = [
        [numbers.setdefault(owners.get((y, x), (y, x)), len(numbers)) for x in range(cols)]
        for y in range(rows)
    ]
    head = set(head_rows)
    if not head <= set(range(rows)):
        raise SourceError(f"its head_rows are {head_rows!r:.80}, but it has {rows} rows")
    return {
        "layout": layout,
        "cells": [
            _check_cell(cells[given], given) if isinstance(given, int) else {"transcript": []}
            for given in numbers
        ],
        "head_rows": [row for row in range(rows) if row in head],
        "body_rows": [row for row in range(rows) if row not in head],
    }


def _check_cell(cell: Any, number: int) -> Cell:
    try:
        cell = _check_geometry(cell)
        tokens = cell.get("transcript") or []
        if not isinstance(tokens, list | str) or not all(isinstance(t, str) for t in tokens):
            raise SourceError(f"its text must be a list of tokens, got {tokens!r:.80}")
        cell["transcript"] = list(tokens)
        if lines := cell.pop("sublines", None):
            cell["sublines"] = [_check_geometry(line) for line in _require_list("sublines", lines)]
    except SourceError as error:
        raise SourceError(f"cells[{number}]: {error}") from None
    if "bbox" not in cell and (box := bands.cell_box(cell)):
        cell["bbox"] = box
    return cell


def _check_geometry(given: Any) -> dict[str, Any]:
    """Check the geometry of a cell or a subline, and drop any that is empty."""
    if not isinstance(given, dict):
        raise SourceError(f"expected named attributes, got {given!r:.80}")
    shape = dict(given)
    if box := shape.pop("bbox", None):
        points = _points("bbox", box)
        if len(points) != 2 or points[0][0] > points[1][0] or points[0][1] > points[1][1]:
            raise SourceError(f"bbox must be x1, y1, x2 and y2, got {box!r:.80}")
        shape["bbox"] = [*points[0], *points[1]]
    if polygons := shape.pop("segmentation", None):
        shape["segmentation"] = [
            _points("a polygon", p) for p in _require_list("segmentation", polygons)
        ]
    return shape


def _require_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list):
        raise SourceError(f"{name} must be a list, got {values!r:.80}")
    return values


def _points(name: str, values: Any) -> list[list[float]]:
    """Read pairs of x and y, from such pairs or from a flat list."""
    points = _require_list(name, values)
    if points and not isinstance(points[0], list):
        points = [points[at : at + 2] for at in range(0, len(points), 2)]
    with suppress(msgspec.ValidationError):  # "4" and 4.0 are both 4.
        pairs = msgspec.convert(points, list[tuple[_Coordinate, _Coordinate]], strict=False)
        return [[int(v) if v.is_integer() else v for v in pair] for pair in pairs]
    raise SourceError(f"{name} must hold pairs of numbers, got {values!r:.80}")
