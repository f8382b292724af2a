"""Boxes and points whose numbers each have a name, as in a table's columns `x1` to `y2`."""

import re
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from shards.format.geometry.chain import Movement

LARGEST_FRACTION = 2  # Numbers up to this are taken for fractions of the image, not for pixels.

_NAME = re.compile(
    r"(?:(.*?)[_ ./-])??"
    r"([xy]_?(?:min|max|\d{1,3})|(?:min|max)_?[xy]|left|top|right|bottom|width|height|[xyzwh])"
)
_SPELLINGS = {"width": "w", "height": "h"} | {
    end + axis: axis + end for end in ("min", "max") for axis in "xy"
}
_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
_SIZED = ("x y w h", "left top w h", "xmin ymin w h", "x1 y1 w h", "x0 y0 w h")
# Words that say that numbers are places in an image, which `velocity_x` and `margin_top` are not.
_PLACE = re.compile(
    r"box|rect|roi|face|object|point|kpt|landmark|polygon|corner|vertices|nose|eye|mouth",
    re.IGNORECASE,
)


class Group(NamedTuple):
    """The members of a dict that make up one box, or some points."""

    kind: str  # "corners", "sized" or "points".
    names: tuple[str, ...]  # Those along x and along y in turn.
    is_place: bool  # Whether its names say that it lies in an image.


class UnknownLayout(Exception):
    """The member with this name seems to hold positions, but not which or in what unit."""


@lru_cache(maxsize=1024)
def groups_in(names: tuple[Any, ...]) -> list[Group]:
    """The boxes and points that a dict with these keys has."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in names:
        if isinstance(name, str) and (match := _NAME.fullmatch(name.lower())):
            role = match[2].replace("_", "")
            by_prefix.setdefault(match[1] or "", {})[_SPELLINGS.get(role, role)] = name
    groups = []
    for prefix, roles in by_prefix.items():
        if "z" in roles:
            continue
        is_place = bool(_PLACE.search(prefix))
        # Four corners are no box, although they begin as one.
        has_more = {"x1", "x2"} <= roles.keys() and bool({"x0", "x3"} & roles.keys())
        for kind, layouts in (("corners", _CORNERS), ("sized", _SIZED)):
            for layout in map(str.split, layouts):
                if roles.keys() >= set(layout) and not (has_more and layout[0][-1].isdigit()):
                    groups.append(
                        Group(kind, tuple(map(roles.pop, layout)), is_place or not prefix)
                    )
        pairs = [(x, f"y{x[1:]}") for x in roles if x[0] == "x" and f"y{x[1:]}" in roles]
        if pairs:
            names = tuple(roles[role] for pair in pairs for role in pair)
            groups.append(Group("points", names, is_place or (has_more and not prefix)))
    return groups


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def moved(members: dict[Any, Any], group: Group, window: Movement, parent: str) -> dict[str, Any]:
    """The group's numbers as a window shows them, each in its own type, unless they stay.

    `parent` is the name under which the dict stands. Boxes are cut to the window, and points may
    come to lie outside it.
    """
    kind, names, is_place = group
    values = [float(members[name]) for name in names]
    height, width = window.image
    if kind == "sized" and values[2:] == [width, height] and any(values[:2]):
        kind, names, values, is_place = "points", names[:2], values[:2], False
    if not max(values) > 0:  # Zeros, -1 or NaN stand for none.
        return {}
    in_fractions = max(values) <= LARGEST_FRACTION
    if in_fractions and window.is_whole:
        return {}
    units = (width, height) if in_fractions else (1, 1)
    values = [value * units[n % 2] for n, value in enumerate(values)]
    fits = all(-0.5 <= value / (width, height)[n % 2] <= 1.5 for n, value in enumerate(values))
    if not (is_place or _PLACE.search(parent)):
        if fits:
            raise UnknownLayout(names[0])
        return {}
    if not fits or (in_fractions and kind == "sized"):  # YOLO's x and y are the centre.
        raise UnknownLayout(names[0])
    units = window.size[::-1] if in_fractions else (1, 1)
    return {
        name: _like(members[name], value / units[n % 2], in_fractions)
        for n, (name, value) in enumerate(zip(names, _in_result(kind, values, window), strict=True))
    }


def _in_result(kind: str, values: list[float], window: Movement) -> list[float]:
    if kind == "sized":
        x, y, width, height = values
        left, top, right, bottom = window.corners(x, y, x + width, y + height)
        return [left, top, right - left, bottom - top]
    if kind == "corners" and values[0] <= values[2] and values[1] <= values[3]:
        return [*window.corners(*values)]
    return [
        v for point in zip(values[::2], values[1::2], strict=True) for v in window.point(*point)
    ]


def _like(old: Any, new: float, is_fraction: bool) -> Any:
    """A column of whole numbers stays one."""
    if isinstance(old, Integral):
        return new if is_fraction else round(new)
    return type(old)(new)
