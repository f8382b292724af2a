"""`tf.Example` records as TensorFlow's Object Detection API lays them out."""

import math
import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shards.errors import SourceError
from shards.format import images
from shards.format.geometry import run_lengths

from ...annotations import detection
from ...annotations.detection import Annotation
from ...files import names
from ...jobs.tasks import Problem, Record
from ...source import picture
from .tfrecord_example import BYTES, FLOATS, INTEGERS, Example, parse

_OBJECT = "image/object/"
_CORNERS = ("bbox/xmin", "bbox/ymin", "bbox/xmax", "bbox/ymax")
_ONE_EACH = (*_CORNERS, "class/label", "class/text", "area", "is_crowd", "mask")
_KINDS = {
    **dict.fromkeys(("image/encoded", "image/caption", f"{_OBJECT}mask"), BYTES),
    **dict.fromkeys(("image/width", "image/height", f"{_OBJECT}class/label"), INTEGERS),
    **{f"{_OBJECT}{name}": FLOATS for name in (*_CORNERS, "keypoint/x", "keypoint/y")},
    f"{_OBJECT}keypoint/visibility": INTEGERS,
}
_KEY_FEATURES = ("image/filename", "image/source_id")


def are_for_detection(features: Collection[str]) -> bool:
    """Whether records with these features are for detection. ImageNet's boxes have no class."""
    classed = any(f"{_OBJECT}class/{name}" in features for name in ("label", "text"))
    return classed and "image/encoded" in features and f"{_OBJECT}bbox/xmin" in features


def unstored_features(features: Collection[str]) -> list[str]:
    """Return the features that a sample has no place for."""
    used = (*_KINDS, *_KEY_FEATURES, "image/format", "image/key/sha256")
    return sorted(name for name in features if name not in used and not name.startswith(_OBJECT))


@dataclass
class FileSurvey:
    """The classes in one file's records, and the values that could be their keys."""

    # Where each was first seen.
    classes: dict[tuple[int | None, str | None], str] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)  # By feature.

    def add(self, example: Example, where: str) -> None:
        for pair in _classes(example):
            self.classes.setdefault(pair, where)
        for feature in _KEY_FEATURES if "image/encoded" in example else ():
            self.keys.setdefault(feature, []).append(key_in(example, feature))


class Survey:
    """The classes in all the records, and which feature tells a split's images apart."""

    def __init__(self) -> None:
        self._classes: dict[tuple[int | None, str | None], str] = {}  # Where each was first seen.
        self._keys: dict[tuple[str, str], set[str] | None] = {}  # None once one is repeated.

    def include(self, file: FileSurvey, split: str) -> None:
        for pair, where in file.classes.items():
            self._classes.setdefault(pair, where)
        for feature, keys in file.keys.items():
            if (seen := self._keys.setdefault((split, feature), set())) is not None:
                count = len(seen) + len(keys)
                seen.update(filter(None, keys))
                self._keys[split, feature] = seen if len(seen) == count else None

    def key_feature(self, split: str) -> str | None:
        return next((name for name in _KEY_FEATURES if self._keys.get((split, name))), None)

    def categories(self) -> list[dict[str, Any]]:
        """Return the categories.

        Labels keep their numbers, and names without one follow, sorted.
        """
        found = detection.categories(
            (where, [{"id": label} | ({"name": text} if text else {})])
            for (label, text), where in self._classes.items()
            if label is not None
        )
        bare = {text for _, text in self._classes if text} - {each.get("name") for each in found}
        first = found[-1]["id"] + 1 if found else 1
        found += [{"id": n, "name": text} for n, text in enumerate(sorted(bare), first)]
        return [each | {"name": each.get("name", str(each["id"]))} for each in found]


def key_in(example: Example, feature: str) -> str:
    """Make a key of a file's name or an id, without folders or an image's extension."""
    name = posixpath.basename(_text(_first(example, feature, b"")).replace("\\", "/"))
    return names.stem(name) if names.is_image(name) else name


def make(
    numbers: Mapping[str, int], key_feature: str | None, value: tuple[int, bytes] | Problem
) -> Iterator[Record | Problem]:
    """Make the sample of a record, given its number in the split."""
    if isinstance(value, Problem):
        yield value
        return
    example = parse(value[1])
    for name, kind in _KINDS.items():
        if _values(example, name) and example[name].kind != kind:
            raise SourceError(f"{name} must hold {kind}, not {example[name].kind}")
    image = picture(_first(example, "image/encoded", b""))
    key = key_in(example, key_feature) if key_feature else f"{value[0]:09d}"
    image_id = detection.identifier(_text(_first(example, "image/source_id", b"")) or key)
    size = (image.header.width, image.header.height)
    stated = (_first(example, "image/width", 0), _first(example, "image/height", 0))
    # Fractions hold at any size, so a stated one only tells whether they are of the stored pixels.
    size = stated if image.header.orientation > 4 and stated == size[::-1] else size
    annotations = []
    for number, (given, (label, text)) in enumerate(_objects(example), 1):
        try:
            if min(stated) > 0 and stated != size:
                given.pop("area", None)
            ids = {"image_id": image_id, "category_id": numbers[text] if label is None else label}
            annotation = detection.normalise(_annotation(given, size) | ids)
            annotations.append(detection.align(annotation, image.header, size))
        except SourceError as error:
            raise SourceError(f"object {number}: {error}") from None
    captions = list(map(_text, _values(example, "image/caption")))
    yield detection.record(key, image, image_id, annotations, captions)


def _objects(example: Example) -> list[tuple[dict[str, Any], Any]]:
    """Return each object's values from the parallel lists, with its label and class name."""
    lists = {n.removeprefix(_OBJECT): f.values for n, f in example.items() if n.startswith(_OBJECT)}
    count = max(len(lists.get(name, ())) for name in _CORNERS)
    for name in _ONE_EACH:
        if len(found := lists.get(name, ())) != count and (found or name in _CORNERS):
            raise SourceError(f"{_OBJECT}{name} has {len(found)} values for {count} boxes")
    classes = _classes(example)
    if len(classes) != count or (None, None) in classes:
        raise SourceError(f"a box has neither {_OBJECT}class/label nor {_OBJECT}class/text")
    objects: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, values in lists.items():
        if count and values and not len(values) % count and not name.startswith("class/"):
            each = len(values) // count
            for at, given in enumerate(objects):
                several = each > 1 or name.startswith("keypoint/")
                given[name] = values[at * each : (at + 1) * each] if several else values[at]
    return list(zip(objects, classes, strict=True))


def _annotation(given: dict[str, Any], size: tuple[int, int]) -> Annotation:
    corners = detection.in_pixels([given.pop(name) for name in _CORNERS], size)
    result: Annotation = {"bbox": detection.box_between(*corners)}
    result["iscrowd"] = given.pop("is_crowd", 0)
    if data := given.pop("mask", None):
        mask = np.asarray(images.decode(data, None))
        if mask.shape != size[::-1]:
            raise SourceError(f"its mask is not one channel of {size[0]} x {size[1]} pixels")
        result |= {
            "segmentation": run_lengths.encode(mask, packed=True),
            "area": int((mask != 0).sum()),
        }
    if xs := given.pop("keypoint/x", None):
        ys, seen = given.pop("keypoint/y", ()), given.pop("keypoint/visibility", [2] * len(xs))
        if not len(xs) == len(ys) == len(seen):
            raise SourceError("its keypoints' x, y and visibility differ in length")
        result["keypoints"] = [
            value
            for x, y, v in zip(xs, ys, seen, strict=True)
            for value in ([0] * 3 if math.isnan(x + y) else [*detection.in_pixels([x, y], size), v])
        ]
    return result | {name: _plain(value) for name, value in given.items()}


def _classes(example: Example) -> list[tuple[int | None, str | None]]:
    labels = [v for v in _values(example, f"{_OBJECT}class/label") if isinstance(v, int)]
    texts = [_text(value) or None for value in _values(example, f"{_OBJECT}class/text")]
    if labels and len(labels) != len(texts):
        return [(label, None) for label in labels]
    return list(zip(labels, texts, strict=True)) if labels else [(None, text) for text in texts]


def _values(example: Example, name: str) -> list[Any]:
    return example[name].values if name in example else []


def _first(example: Example, name: str, default: Any) -> Any:
    return next(iter(_values(example, name)), default)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return _text(value) if isinstance(value, bytes) else value


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
