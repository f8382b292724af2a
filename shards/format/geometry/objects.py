"""The geometry of an object in COCO's terms: boxes, keypoints, polygons, masks and the area."""

import math
import re
from typing import Any

import numpy as np

from shards.errors import SourceError
from shards.format.geometry import run_lengths
from shards.format.geometry.chain import Movement

Annotation = dict[str, Any]

PARTS = "parts"  # Of an annotation, such as VOC's head and hands, each with its own geometry.
BOX, KEYPOINTS = re.compile(r"(.*_)?b?box"), re.compile(r"(.*_)?(keypoints|kpts)")

_NUMBERS = {int, float}


def is_one(members: dict[Any, Any]) -> bool:
    """Whether a dict spells an object as COCO or LVIS does. Detectron2's boxes may be corners."""
    marked = "iscrowd" in members or ("category_id" in members and "image_id" in members)
    return marked and "bbox_mode" not in members


def pixels(value: float) -> float:
    """A computed position or area, to COCO's two decimals."""
    rounded = round(float(value), 2)
    return int(rounded) if rounded.is_integer() else rounded


def numbers(name: str, values: Any, group: int) -> list[Any]:
    """A list of finite numbers, `group` at a time, from such a list or one with their texts."""
    try:
        if type(values) is list and len(values) % group == 0:
            found = values
            if not _NUMBERS.issuperset(map(type, values)):
                found = [v if type(v) in _NUMBERS else _number(v) for v in values]
            if math.isfinite(sum(found)):
                return found
    except (TypeError, ValueError, OverflowError):
        pass
    amount = "a number" if group == 1 else f"a list of numbers, {group} at a time"
    raise SourceError(f"{name} must be {amount}, got {values!r:.80}")


def _number(text: Any) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def named(annotation: Annotation, names: re.Pattern[str], group: int) -> list[tuple[str, Any]]:
    """The members that are named as boxes or keypoints are, such as WholeBody's `face_kpts`."""
    found = [
        (name, numbers(name, value, group))
        for name, value in annotation.items()
        if isinstance(value, list) and value and names.fullmatch(name)
    ]
    if long := [name for name, value in found if group == 4 and len(value) > 4]:
        raise SourceError(f"{long[0]} must be x, y, width and height")
    return found


def moved(annotation: Annotation, window: Movement) -> Annotation | None:
    """An object's members of geometry as a window shows them, or None if all of it is cut off."""
    done: Annotation = {}
    share = 1.0  # Of the object, what is left.
    for name, (x, y, width, height) in named(annotation, BOX, 4):
        left, top, right, bottom = window.corners(x, y, x + width, y + height)
        done[name] = list(map(pixels, (left, top, right - left, bottom - top)))
        if name == "bbox":
            if window.drops((x, y, x + width, y + height)):
                return None
            whole = width * height * window.area_factor
            share = min((right - left) * (bottom - top) / whole, 1) if whole else window.shows(x, y)
    for name, keypoints in named(annotation, KEYPOINTS, 3):
        done[name] = _keypoints(keypoints, window)
    if "keypoints" in done and "num_keypoints" in annotation and not window.is_whole:
        done["num_keypoints"] = sum(seen > 0 for seen in done["keypoints"][2::3])
    if shape := annotation.get("segmentation"):
        move = _polygons if isinstance(shape, list) else _mask
        done["segmentation"], own_share = move(shape, window)
        share = share if own_share is None else own_share
    if annotation.get("area"):
        done["area"] = pixels(annotation["area"] * window.area_factor * share)
    return done if share or window.is_whole else None


def _keypoints(values: list[float], window: Movement) -> list[float]:
    """A point that is cut off becomes 0, 0, 0, which COCO writes for one that is not labelled."""
    done: list[float] = []
    for x, y, seen in zip(values[::3], values[1::3], values[2::3], strict=True):
        is_there = (seen or x or y) and window.shows(x, y)
        done += [*map(pixels, window.point(x, y)), seen] if is_there else [0, 0, 0]
    return done


def _polygons(polygons: list[Any], window: Movement) -> tuple[list[Any], float | None]:
    """The polygons, and the share of their area that is left, if they had any."""
    listed = polygons if isinstance(polygons[0], list) else [polygons]
    outlines = [np.array(polygon, float).reshape(-1, 2) for polygon in listed]
    before = 0 if window.is_whole else sum(map(_area, outlines)) * window.area_factor
    for move in window.moves:
        outlines = [np.stack(move.point(*points.T), 1) for points in outlines]
        if not move.is_whole:
            for axis, side in enumerate(move.size[::-1]):
                outlines = [_clipped(points, points[:, axis]) for points in outlines]
                outlines = [_clipped(points, side - points[:, axis]) for points in outlines]
            outlines = [points for points in outlines if len(points) > 2]
    share = sum(map(_area, outlines)) / before if before else None
    return [(points.round(2) + 0.0).ravel().tolist() for points in outlines], share


def _area(points: np.ndarray) -> float:
    if len(points) < 3:
        return 0.0
    x, y = (points - points[0]).T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def _clipped(points: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """The part of a polygon on the side of a line where its points' `depths` are not negative."""
    inside = depths >= 0
    if inside.all() or not inside.any():
        return points[inside]
    following = np.arange(1, len(points) + 1) % len(points)
    crosses = inside != inside[following]
    along = depths / np.where(crosses, depths - depths[following], 1)
    crossings = points + along[:, None] * (points[following] - points)
    return np.stack([points, crossings], 1)[np.stack([inside, crosses], 1)]


def _mask(runs: dict[str, Any], window: Movement) -> tuple[dict[str, Any], float | None]:
    """A run-length mask, and the share of its pixels that is left, if it had any."""
    if tuple(map(int, runs["size"])) != window.image:
        raise SourceError(f"a mask has the size {runs['size']}, but its image {[*window.image]}")
    mask, share = run_lengths.decode(runs), None
    if not window.is_whole and (before := np.count_nonzero(mask)):
        share = window.pixels_shown(mask) / before
    return run_lengths.encode(window.cut(mask), packed=isinstance(runs["counts"], str)), share
