"""What there is to draw in a sample's `json`, and what the metadata calls it.

Everything is checked against a type, so that what passes as a number is one.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from shards.cli.preview.markup import clip
from shards.format import label_maps

Number = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]  # Neither NaN nor infinite.
Point = tuple[Number, Number]
Box = tuple[Number, Number, Number, Number]

_LINES = 200


class Category(msgspec.Struct):
    id: int | str
    name: str | int
    skeleton: list[tuple[int, int]] | None = None


class _Object(msgspec.Struct):
    category_id: int | str | None = None
    bbox: Box | None = None
    segmentation: list[list[Number]] | dict[str, Any] | None = None
    keypoints: list[Number] | None = None
    iscrowd: int | bool = 0


class _Cell(msgspec.Struct):
    transcript: list[str] = []
    bbox: Box | None = None
    segmentation: list[list[Point]] | None = None


class Table(msgspec.Struct):
    layout: list[list[int]]
    cells: list[_Cell]
    head_rows: list[int] = []


@dataclass(frozen=True, kw_only=True)
class Mark:
    """An object or a table cell, in pixels of the upright image."""

    colour: int
    label: str = ""
    crowd: bool = False
    box: Box | None = None  # Left, top, right, bottom.
    polygons: list[list[Point]] = field(default_factory=list)
    runs: dict[str, Any] | None = None
    points: list[Point] = field(default_factory=list)
    bones: list[tuple[Point, Point]] = field(default_factory=list)


def checked(value: Any, kind: Any) -> Any:
    """The value as that type, or None if it has another shape."""
    with suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(value, kind)
    return None


def listed(value: Any, name: str) -> list[Any]:
    """The list that an object holds under this name, if it does."""
    found = value.get(name) if isinstance(value, dict) else None
    return found if isinstance(found, list) else []


class Names:
    """A dataset's classes and categories. A category keeps the colour that it first got."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.classes = listed(metadata, "classes")
        found = (checked(each, Category) for each in listed(metadata, "categories"))
        self.categories = {each.id: each for each in found if each}
        self.masks = label_maps.fields_in(metadata)
        self.colours: dict[str, int] = {}

    def of_class(self, number: int) -> str:
        return clip(str(self.classes[number] if 0 <= number < len(self.classes) else number))

    def objects(self, value: Any) -> list[Mark]:
        """The annotations in COCO's layout. Those of any other shape are left out."""
        found = (checked(each, _Object) for each in listed(value, "annotations"))
        return [self._mark(o) for o in found if o and (o.bbox or o.segmentation or o.keypoints)]

    def _mark(self, each: _Object) -> Mark:
        category = self.categories.get(each.category_id)
        name = category.name if category else each.category_id
        label = clip("object" if name is None else str(name), 40)
        box = None
        if each.bbox:
            x, y, width, height = each.bbox
            box = x, y, x + width, y + height
        flat = each.keypoints or []
        triples = enumerate(zip(flat[::3], flat[1::3], flat[2::3], strict=False), 1)
        points = {number: (x, y) for number, (x, y, visible) in triples if visible > 0}
        skeleton = ((category and category.skeleton) or [])[:_LINES]
        outlines = each.segmentation if isinstance(each.segmentation, list) else []
        return Mark(
            colour=self.colours.setdefault(label, len(self.colours)),
            label=label,
            crowd=bool(each.iscrowd),
            box=box,
            polygons=[list(zip(line[::2], line[1::2], strict=False)) for line in outlines],
            runs=each.segmentation if isinstance(each.segmentation, dict) else None,
            points=list(points.values()),
            bones=[(points[a], points[b]) for a, b in skeleton if a in points and b in points],
        )


def cells(table: Table) -> list[Mark]:
    """The cells whose place is known, with those of the head in a colour of their own."""
    rows = set(table.head_rows)
    head = {cell for number, row in enumerate(table.layout) if number in rows for cell in row}
    return [
        Mark(
            colour=int(number in head),
            polygons=cell.segmentation or [],
            box=None if cell.segmentation else cell.bbox,
        )
        for number, cell in enumerate(table.cells)
        if cell.bbox or cell.segmentation
    ]
