"""YOLO's files: the YAML that describes a dataset, and the labels of one image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from shards.errors import SourceError
from shards.format import splits
from shards.format.images import Header
from shards.storage import Storage

from ..files.source_files import head_of, text_of
from . import detection
from .detection import Annotation

_KEY = re.compile(r"(?:\A|[\r\n])\W{0,4}(names|nc|train|val)[\"']? *:")
_MOST_YAML_BYTES = 1 << 20
_MOST_ALIASES = 16  # Each can double the work.
_MOST_CLASSES = 100_000


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the YAML says. Its `download` script is never looked at."""

    path: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)  # Folders and lists of images.
    names: dict[int, str] = field(default_factory=dict)
    keypoints: tuple[int, int] | None = None  # How many, and 2 or 3 numbers for each.


def is_config(storage: Storage, name: str, encoding: str | None) -> bool:
    """Whether a YAML file describes a dataset, rather than a model or a run."""
    head = head_of(storage, name, _MOST_YAML_BYTES, encoding)
    keys = set(_KEY.findall(head))
    return "names" in keys or keys > {"nc"} or "\0" in head  # Reading it will ask for --encoding.


def is_label(storage: Storage, name: str, encoding: str | None) -> bool:
    """Whether a text file begins with a class and four fractions."""
    head = head_of(storage, name, 512, encoding)
    if "\0" in head:  # Reading it will ask for --encoding.
        return "labels" in name.lower().split("/")
    head = head.rstrip("eE+-")  # The last number may have been cut.
    try:
        label, *values = next(filter(None, map(_numbers, head.splitlines())), [-1.0])
    except ValueError:
        return False
    return label.is_integer() and len(values) >= 4 and all(-0.5 <= v <= 1.5 for v in values[:4])


def config(storage: Storage, name: str, encoding: str | None) -> Config:
    """Read the YAML."""
    try:
        given = _load_yaml(text_of(storage, name, encoding))
        listed = {
            key.lower(): [paths] if isinstance(paths, str) else paths
            for key, paths in given.items()
            if isinstance(key, str) and splits.of_folder(key) and paths
        }
        for split, paths in listed.items():
            if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
                raise ValueError(f"{split} must be a path or a list of paths")
        path = given.get("path")
        return Config(
            path=str(path) if isinstance(path, str | int) else "",
            splits=listed,
            names=_names(given),
            keypoints=_keypoints(given.get("kpt_shape")),
        )
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{storage.url(name)}: {error}. Mend it.") from None


def _load_yaml(text: str) -> dict[Any, Any]:
    if len(text) > _MOST_YAML_BYTES:
        raise ValueError("it is longer than the limit of 1 MiB")
    try:
        aliases = depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            aliases += isinstance(event, yaml.AliasEvent)
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if max(aliases, depth) > _MOST_ALIASES:
                raise ValueError(f"it has more than {_MOST_ALIASES} aliases or levels")
        given = yaml.safe_load(text)
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # The others: a wrong !!tag.
        mark = getattr(error, "problem_mark", None)
        line = f"line {mark.line + 1}: " if mark else ""
        raise ValueError(
            f"{line}it is not plain YAML ({getattr(error, 'problem', error)})"
        ) from None
    if not isinstance(given, dict):
        raise ValueError("it must map keys such as train and names to their values")
    # YAML reads classes such as no, on and 010 as False, True and 8, so take them as spelled.
    for key, node in yaml.compose(text, yaml.SafeLoader).value:
        if key.value == "names" and isinstance(node, yaml.SequenceNode):
            given["names"] = {str(n): name.value for n, name in enumerate(node.value)}
        elif key.value == "names" and isinstance(node, yaml.MappingNode):
            given["names"] = {_digits(n.value): name.value for n, name in node.value}
            if len(given["names"]) < len(node.value):
                raise ValueError("two of its names have the same number")
    return given


def _digits(number: Any) -> str:
    if not isinstance(number, str) or not number.isdecimal():
        raise ValueError("names must be a list, or map the numbers of classes to names")
    return str(int(number))


def _names(given: dict[Any, Any]) -> dict[int, str]:
    names, count = given.get("names"), given.get("nc")
    count = int(count) if isinstance(count, str) and count.isdecimal() else count
    if count is not None and (type(count) is not int or not 0 < count <= _MOST_CLASSES):
        raise ValueError(f"nc must be a whole number from 1 to {_MOST_CLASSES:,}")
    if not names:
        return {number: str(number) for number in range(count or 0)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError("names must be a list of names, or map the numbers of classes to names")
    if count not in (None, len(names)):
        raise ValueError(f"nc is {count}, but there are {len(names)} names")
    return {int(number): name for number, name in names.items()}


def _keypoints(shape: Any) -> tuple[int, int] | None:
    match shape:
        case None:
            return None
        case [int(count), 2 | 3 as numbers] if count > 0:
            return count, int(numbers)
    raise ValueError("kpt_shape must be the number of keypoints and 2 or 3, as in [17, 3]")


def rows(
    storage: Storage, name: str, encoding: str | None
) -> Iterator[tuple[str, int, list[float]]]:
    """Yield the place, the class and the other numbers of each line in a label file."""
    for number, line in enumerate(text_of(storage, name, encoding).splitlines(), 1):
        where = f"{storage.url(name)}, line {number}"
        try:
            values = _numbers(line)
        except ValueError:
            values = [-1.0]
        if values and (values[0] < 0 or not values[0].is_integer()):
            raise SourceError(f"{where}: expected a class and numbers, got {line!r:.80}")
        if values:
            yield where, int(values[0]), values[1:]


def _numbers(line: str) -> list[float]:
    """Parse a line. Commas are decimal marks if it has no point and spaces separate the numbers."""
    text = line.partition("#")[0]
    decimal_commas = "." not in text and len(text.split()) > 4 and ", " not in text
    return list(map(float, text.replace(",", "." if decimal_commas else " ").split()))


def objects(
    storage: Storage, encoding: str | None, config: Config, name: str, header: Header
) -> list[Annotation]:
    """Read the annotations in a label file. Its fractions refer to the upright image."""
    found = []
    for where, label, values in rows(storage, name, encoding):
        try:
            if label not in config.names:
                raise SourceError(f"class {label} is not among the {len(config.names)} names")
            shape = _shape(values, config.keypoints, (header.width, header.height))
            found.append(detection.normalise({"category_id": label} | shape))
        except SourceError as error:
            raise SourceError(f"{where}: {error}") from None
    return found


def _shape(
    values: list[float], keypoints: tuple[int, int] | None, size: tuple[int, int]
) -> Annotation:
    def box() -> list[float]:
        x, y, width, height = values[:4]
        detection.in_pixels(values[:4], size)  # Refuses pixels in the file's own terms.
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return detection.box_between(*(v * size[at % 2] for at, v in enumerate(corners)))

    if keypoints:
        count, step = keypoints
        if len(values) != 4 + count * step:
            raise SourceError(
                f"kpt_shape asks for {4 + count * step} numbers after the class, got {len(values)}"
            )
        points: list[float] = []
        for at in range(4, len(values), step):
            x, y = values[at : at + 2]
            seen = values[at + 2] if step == 3 else 2 * (min(x, y) >= 0 and x + y > 0)
            points += (
                [*detection.in_pixels([x, y], size), detection.pixels(seen)] if seen else [0] * 3
            )
        return {"bbox": box(), "keypoints": points, "num_keypoints": sum(map(bool, points[2::3]))}
    if len(values) == 4:
        return {"bbox": box()}
    if len(values) == 5 and 0 <= values[4] <= 1:
        return {"bbox": box(), "score": values[4]}
    if len(values) < 6 or len(values) % 2:
        raise SourceError(
            f"the class is followed by {len(values)} numbers, which make neither a box nor a "
            "polygon (keypoints need kpt_shape in the YAML)"
        )
    polygon = detection.in_pixels(values, size)
    xs, ys = polygon[::2], polygon[1::2]
    twice = sum(xs[at - 1] * ys[at] - xs[at] * ys[at - 1] for at in range(len(xs)))
    outline = detection.box_between(min(xs), min(ys), max(xs), max(ys))
    return {"bbox": outline, "segmentation": [polygon], "area": detection.pixels(abs(twice) / 2)}
