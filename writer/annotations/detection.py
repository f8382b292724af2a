"""What the detection formats share: annotations in COCO's terms, on the image as it decodes."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from shards.errors import SourceError
from shards.format import images, index
from shards.format.geometry import run_lengths
from shards.format.geometry.objects import BOX, KEYPOINTS, PARTS, Annotation, named, numbers, pixels

from ..jobs.tasks import Record
from ..output.media_fields import Picture

Id = int | float | str

SCHEMA = index.SAMPLE_SCHEMA.append(pa.field("num_objects", pa.int64()))

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0)?")
_CROWD = {None: 0, 0: 0, 1: 1, "0": 0, "1": 1}


def identifier(value: Id) -> Id:
    """Normalise an id: 7.0 and "7" become 7, but "007" stays as it is."""
    if isinstance(value, str):
        whole = _WHOLE.fullmatch(value)
        return int(whole[1]) if whole else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def in_pixels(fractions: Sequence[float], size: tuple[int, int]) -> list[float]:
    """Convert alternating x and y from fractions of an image's size to pixels."""
    for value in fractions:
        if not -0.5 <= value <= 1.5:
            raise SourceError(f"expected fractions of the image, from 0 to 1, but got {value:g}")
    return [pixels(value * side) for value, side in zip(fractions, cycle(size))]


def box_between(left: float, top: float, right: float, bottom: float) -> list[float]:
    """Make COCO's `bbox` from its edges."""
    if right < left or bottom < top:
        raise SourceError(
            f"its box ends at ({right:g}, {bottom:g}), before it starts at ({left:g}, {top:g})"
        )
    return list(map(pixels, (left, top, right - left, bottom - top)))


def categories(lists: Iterable[tuple[str, list[dict[str, Any]]]]) -> list[dict[str, Any]]:
    """Merge the categories of several files, each given with its URL, and sort them by id."""
    merged: dict[Id, tuple[str, dict[str, Any]]] = {}
    for url, listed in lists:
        for place, category in enumerate(listed):
            if not isinstance(category.get("id"), Id):
                raise SourceError(f"{url}: categories[{place}] has no id. Give it one.")
            number = identifier(category["id"])
            first, known = merged.setdefault(number, (url, category | {"id": number}))
            known |= {name: value for name, value in category.items() if name not in known}
            if category.get("name", known.get("name")) != known.get("name"):
                raise SourceError(
                    f"Category {number} is {known['name']!r} in {first}, but {category['name']!r} "
                    f"in {url}. Give them different ids, or convert the files one at a time."
                )
    return [merged[n][1] for n in sorted(merged, key=lambda n: (isinstance(n, str), n))]


def normalise(annotation: Annotation) -> Annotation:
    """Check an object's geometry, and fill in what trainers expect: `bbox`, `area`, `iscrowd`."""
    result = dict(annotation)
    for name in ("id", "image_id", "category_id"):
        if isinstance(result.get(name), Id):
            result[name] = identifier(result[name])
    if shape := result.get("segmentation"):
        result["segmentation"] = shape = _segmentation(shape)
    if result.get("keypoints"):
        result["keypoints"] = numbers("keypoints", result["keypoints"], 3)
    if result.get("bbox"):
        box = result["bbox"] = numbers("bbox", result["bbox"], 4)
        if len(box) != 4 or min(box[2:]) < 0:
            raise SourceError(f"bbox must be x, y, width and height, got {box!r:.80}")
    elif shape:
        result["bbox"] = _bounding_box(shape)
    if result.get("area") is not None:
        result["area"] = numbers("area", [result["area"]], 1)[0]
    elif result.get("bbox"):
        result["area"] = result["bbox"][2] * result["bbox"][3]
    crowd = result.get("iscrowd")
    if isinstance(crowd, list | dict) or crowd not in _CROWD:
        raise SourceError(f"iscrowd must be 0 or 1, got {crowd!r:.80}")
    result["iscrowd"] = _CROWD[crowd]
    return result


def _segmentation(shape: Any) -> Any:
    if isinstance(shape, dict) and {"size", "counts"} <= shape.keys():
        return shape
    nested = isinstance(shape, list) and isinstance(shape[0], list)
    return [numbers("a polygon", polygon, 2) for polygon in (shape if nested else [shape])]


def _bounding_box(shape: Any) -> list[float]:
    if isinstance(shape, dict):
        rows, columns = (at.tolist() for at in np.nonzero(run_lengths.decode(shape)))
        xs, ys, pixel = columns, rows, 1
    else:
        xs, ys = ([v for polygon in shape for v in polygon[axis::2]] for axis in (0, 1))
        pixel = 0
    if not xs:
        return [0, 0, 0, 0]
    return [min(xs), min(ys), max(xs) - min(xs) + pixel, max(ys) - min(ys) + pixel]


def align(
    annotation: Annotation, header: images.Header, drawn_on: tuple[int, int] | None
) -> Annotation:
    """Map a normalised annotation onto the upright image. `drawn_on` is the size that it states.

    Only that size shows whether it was drawn on the stored pixels. Where it cannot, as for a half
    turn or a square, the annotation is taken to be drawn on the image as viewers show it.
    """
    size = (header.width, header.height)
    if drawn_on is None or drawn_on == size:
        return annotation
    if header.orientation > 4 and drawn_on == size[::-1]:
        return _turn_upright(annotation, header)
    raise SourceError(
        f"it was drawn on {drawn_on[0]} x {drawn_on[1]} pixels, but the image has "
        f"{size[0]} x {size[1]}, so the two would not line up"
    )


def _turn_upright(annotation: Annotation, header: images.Header) -> Annotation:
    """Apply an EXIF orientation from 5 to 8: swap the axes, then mirror neither, x, both or y."""

    def point(x: float, y: float) -> list[float]:
        return [
            header.width - y if header.orientation in (6, 7) else y,
            header.height - x if header.orientation in (7, 8) else x,
        ]

    def groups(values: Sequence[float], size: int) -> Iterable[Sequence[float]]:
        return (values[at : at + size] for at in range(0, len(values), size))

    result = dict(annotation)
    for name, (x, y, width, height) in named(result, BOX, 4):
        result[name] = [*map(min, point(x, y), point(x + width, y + height)), height, width]
    for name, keypoints in named(result, KEYPOINTS, 3):
        moved = (
            [*point(x, y), seen] if seen or x or y else [x, y, seen]  # 0, 0, 0 is no point.
            for x, y, seen in groups(keypoints, 3)
        )
        result[name] = [value for keypoint in moved for value in keypoint]
    if isinstance(shape := result.get("segmentation"), list):
        result["segmentation"] = [[v for xy in groups(p, 2) for v in point(*xy)] for p in shape]
    elif shape:
        mask = images.upright(Image.fromarray(run_lengths.decode(shape)), header.orientation)
        packed = isinstance(shape["counts"], str)
        result["segmentation"] = run_lengths.encode(np.asarray(mask), packed=packed)
    return result | _move_parts(result, lambda part: _turn_upright(part, header))


def _move_parts(annotation: Annotation, move: Callable[[Annotation], Annotation]) -> Annotation:
    parts = annotation.get(PARTS)
    if not isinstance(parts, list):
        return {}
    return {PARTS: [move(part) if isinstance(part, dict) else part for part in parts]}


def record(
    key: str,
    image: Picture,
    image_id: Id,
    annotations: list[Annotation],
    captions: Sequence[str] = (),
    more: dict[str, Any] | None = None,
) -> Record:
    """Make the sample and the columns of an annotated image. `more` is added to `json`."""
    described = {"image_id": image_id, "annotations": annotations, "captions": captions}
    described |= {name: value for name, value in (more or {}).items() if name not in described}
    text = msgspec.json.encode(described)  # The usual encoder is slow on polygons.
    return {"__key__": key, "image": image, "json": text}, {"num_objects": len(annotations)}
