"""Finding what describes places in an image within any value, and moving it with the pixels.

Three layouts are known: objects in COCO's terms, a table's cells, and numbers that are named as
coordinates. Anything else under a name such as `boxes` could be corners or sizes, in pixels or in
thousandths, so it is refused where it would have to move.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from shards.errors import OptionError, SampleError, SourceError
from shards.format.geometry import coordinates, objects
from shards.format.geometry.chain import Chain, Movement, Sieve
from shards.format.geometry.coordinates import UnknownLayout
from shards.format.geometry.window import Box, Size

_GEOMETRY = re.compile(
    r"(?:.*[_/. ])?(?:(?:b|bnd|bounding)?box(?:es)?|rects?|rectangles?|rois?|segmentations?"
    r"|keypoints|kpts|landmarks|polygons?|contours?|points|([xy]_?m(?:in|ax)))(?:\.\w+)?",
    re.IGNORECASE,
)
_LISTED_NUMBERS = re.compile(r"\s*[\[({]|[\d\s.,;+-]+$")
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][+-]?\d+)?")
_PLAIN = (int, float, str, bool, type(None))
_CUT_OFF = object()


def moved(members: dict[str, Any], windows: Collection[Movement]) -> dict[str, Any]:
    """Those of a sample's decoded fields or columns that change when its images pass `windows`.

    Raises OptionError for positions that cannot follow, and SampleError for malformed ones.
    """
    window = next((each for each in windows if not each.changes_nothing), None)
    if window is None:
        return {}
    try:
        changes = _changes(members, window, "", None)
    except UnknownLayout as error:
        raise OptionError(
            f"it has {error.args[0]!r}, which looks like positions in its image, in a layout that "
            "cannot be moved with the pixels"
        ) from None
    except OptionError:
        raise
    except SourceError as error:
        raise SampleError(f"its positions cannot be moved with its image: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise SampleError(f"its positions cannot be moved with its image: {error!r}") from None
    if changes and len(set(windows)) > 1:
        raise OptionError(
            f"it has positions in {next(iter(changes))!r}, and nothing says in which of its images"
        )
    return changes


def boxes_in(members: dict[str, Any], image: Size) -> list[Box]:
    """The corners of all boxes among a sample's decoded fields or columns."""
    found: dict[Box, bool] = {}
    moved(members, [Chain(image, image, (Sieve(lambda box: found.setdefault(box, True)),))])
    return list(found)


def _moved(value: Any, window: Movement, name: str, under: str | None) -> Any:
    """The same object if nothing in it moves. `under` is a name above it that means geometry."""
    if isinstance(value, dict):
        changes = _changes(value, window, name, under)
        return value | changes if changes else value
    if isinstance(value, list) and value and (value[0] is None or type(value[0]) not in _PLAIN):
        done = [_listed(each, window, name, under) for each in value]
        is_same = all(new is old for new, old in zip(done, value, strict=True))
        return value if is_same else [each for each in done if each is not _CUT_OFF]
    if under is not None:
        _refuse(value, window, under)
    return value


def _listed(value: Any, window: Movement, name: str, under: str | None) -> Any:
    if isinstance(value, dict) and objects.is_one(value):
        return _object(value, window)
    return _moved(value, window, name, under)


def _object(annotation: dict[str, Any], window: Movement) -> Any:
    done = objects.moved(annotation, window)
    if done is None:
        return _CUT_OFF
    if isinstance(parts := annotation.get(objects.PARTS), list):
        parts = (_object(part, window) if isinstance(part, dict) else part for part in parts)
        done[objects.PARTS] = [part for part in parts if part is not _CUT_OFF]
    others = {name: value for name, value in annotation.items() if name not in done}
    done |= _members(others, window, "", None)
    return annotation | done if done else annotation


def _changes(
    members: dict[Any, Any], window: Movement, parent: str, under: str | None
) -> dict[Any, Any]:
    """The members of a dict that move. A `width` and `height` that are the image's follow them."""
    if isinstance(members.get("cells"), list) and "layout" in members:
        changes = _table(members["cells"], window)
    elif objects.is_one(members):
        done = _object(members, window)
        if done is _CUT_OFF:  # It is in no list that it could leave.
            empty = {"bbox": [0, 0, 0, 0], "segmentation": [], "area": 0, "num_keypoints": 0}
            empty |= {
                name: [0] * len(v) for name, v in objects.named(members, objects.KEYPOINTS, 3)
            }
            done = members | {name: empty[name] for name in empty.keys() & members.keys()}
        changes = {name: value for name, value in done.items() if value is not members[name]}
    else:
        changes = _members(members, window, parent, under)
    sides = members.get("height"), members.get("width")
    if changes and all(map(coordinates.is_number, sides)) and sides == window.image:
        return {"height": window.size[0], "width": window.size[1]} | changes
    return changes


def _members(
    members: dict[Any, Any], window: Movement, parent: str, under: str | None
) -> dict[Any, Any]:
    changes: dict[Any, Any] = {}
    names = tuple(members)
    grouped: set[str] = set()
    for group in coordinates.groups_in(names):
        grouped.update(group.names)
        if all(coordinates.is_number(members[name]) for name in group.names):
            changes |= coordinates.moved(members, group, window, parent)
            under = None  # What else the dict holds, such as a label, is no position.
        elif group.is_place or under:
            for name in group.names:
                _refuse(members[name], window, name)
    for name, least in zip(names, _least_numbers(names), strict=True):
        value = members[name]
        if name in grouped:
            continue
        if type(value) in _PLAIN or coordinates.is_number(value):
            if least or under:
                _refuse(value, window, under or name, 1 if under else least)
        elif (new := _moved(value, window, str(name), name if least else under)) is not value:
            changes[name] = new
    return changes


@lru_cache(maxsize=1024)
def _least_numbers(names: tuple[Any, ...]) -> list[int]:
    """For each name, how many numbers under it are a position, or 0. `"points": 150` is none."""
    matches = (_GEOMETRY.fullmatch(str(name)) for name in names)
    return [0 if match is None else 1 if match[1] else 2 for match in matches]


def _refuse(value: Any, window: Movement, name: str, least: int = 1) -> None:
    """Raise if a value has numbers that a window makes wrong. A resize leaves fractions right."""
    sizes = np.abs(_numbers(value))
    largest = coordinates.LARGEST_FRACTION if window.is_whole else 0
    if len(sizes) >= least and (sizes > largest).any():
        raise UnknownLayout(name)


def _numbers(value: Any) -> list[float]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [number for each in value for number in _numbers(each)]
    if isinstance(value, str) and _LISTED_NUMBERS.match(value):
        return list(map(float, _NUMBER.findall(value)))
    return [float(value)] if coordinates.is_number(value) else []


def _table(cells: list[dict[str, Any]], window: Movement) -> dict[str, Any]:
    """A cut would take rows and words out of a table, so its cells only follow a resize."""

    def point(x: float, y: float) -> list[float]:
        x, y = window.point(x, y)
        return [round(min(x, window.size[1]), 2), round(min(y, window.size[0]), 2)]

    def shape_moved(shape: dict[str, Any]) -> dict[str, Any]:
        done = dict(shape)
        if box := shape.get("bbox"):
            done["bbox"] = [*point(*box[:2]), *point(*box[2:])]
        if polygons := shape.get("segmentation"):
            done["segmentation"] = [[point(*xy) for xy in polygon] for polygon in polygons]
        if lines := shape.get("sublines"):
            done["sublines"] = list(map(shape_moved, lines))
        return done

    if cells and not window.is_whole:
        raise UnknownLayout("cells")
    done = list(map(shape_moved, cells))
    return {} if done == cells else {"cells": done}
