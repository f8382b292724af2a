"""One Pascal VOC file: the XML that describes an image."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, XMLParser

from shards.errors import SourceError
from shards.storage import Storage

from ..files.source_files import head_of, text_of
from . import detection
from .detection import Annotation

_ROOT = re.compile(r"<annotation[\s>/]")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}\Z)\d+")  # 1,024 could be either.
_MOST_DEPTH = 32


class Contents(NamedTuple):
    filename: str
    size: tuple[int, int] | None
    objects: list[tuple[str, Annotation]]  # Each with its class.


def looks_right(storage: Storage, name: str, encoding: str | None) -> bool:
    """Whether an XML file is meant to be VOC, by its beginning."""
    head = head_of(storage, name, 4096, encoding)
    # Neither a failed export nor another encoding may pass for images without annotations.
    return not head or "\0" in head or bool(_ROOT.search(head))


def load(storage: Storage, name: str, encoding: str | None) -> Contents | None:
    """Read a file, or return None for XML of another kind. Errors do not name the file."""
    root = _parse_xml(
        (text_of(storage, name, encoding) if encoding else storage.read(name)).lstrip()
    )
    if root.tag != "annotation":
        return None
    objects = []
    for number, element in enumerate(root.iterfind("object"), 1):
        try:
            if not (label := _text(element, "name")):
                raise SourceError("it has no <name>")
            annotation = _annotation(element, "name")
            if not (annotation.get("bbox") or annotation.get("segmentation")):
                raise SourceError("it has neither a <bndbox> nor a <polygon>")
            objects.append((label, detection.normalise(annotation)))
        except SourceError as error:
            raise SourceError(f"object {number}: {error}") from None
    width, height = (
        round(_number(root, path)) if _text(root, path) else 0
        for path in ("size/width", "size/height")
    )
    size = (width, height) if width > 0 and height > 0 else None
    return Contents(_text(root, "filename") or _text(root, "path"), size, objects)


class _Builder(TreeBuilder):
    """Builds a tree of bounded depth, with tags in lower case and without their namespaces."""

    depth = 0

    def start(self, tag: Any, attributes: Any, /) -> Any:
        self.depth += 1
        if self.depth > _MOST_DEPTH:
            raise ValueError(f"its elements nest more than {_MOST_DEPTH} deep")
        return super().start(tag.rpartition("}")[2].lower(), attributes)

    def end(self, tag: Any, /) -> Any:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def _parse_xml(data: bytes | str) -> Element:
    parser = XMLParser(target=_Builder())
    position = parser.parser
    try:
        parser.feed(data)
        return parser.close()
    except DefusedXmlException:
        reason = "it has an entity of its own, and those are not expanded"
    except ParseError as error:
        hint = "; if it is not UTF-8, give its --encoding" * (not data.isascii())
        reason = f"the XML is cut or malformed ({str(error.msg).partition(': line')[0]}{hint})"
    except (ValueError, LookupError) as error:
        reason = f"{error}{'; name it with --encoding' * ('encoding' in str(error))}"
    raise SourceError(f"line {position.CurrentLineNumber}: {reason}")


def _annotation(element: Element, *without: str) -> Annotation:
    """Convert an object, or a part of one, to COCO's terms."""
    shapes = ("bndbox", "robndbox", "polygon", "point", "part")
    result = _members([child for child in element if child.tag not in (*shapes, *without)])
    if len(boxes := element.findall("bndbox")) > 1:
        raise SourceError("it has more than one <bndbox>")
    for box in boxes:
        corners = [_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
        result["bbox"] = detection.box_between(*corners)
    polygons = [*map(_polygon, element.iterfind("polygon"))]
    if polygons := [*filter(None, polygons), *map(_rotated_box, element.iterfind("robndbox"))]:
        result["segmentation"] = polygons
    if points := element.findall("point"):
        result["keypoints"] = [v for p in points for v in (_number(p, "x"), _number(p, "y"), 2)]
    if parts := element.findall("part"):
        result[detection.PARTS] = list(map(_annotation, parts))
    return result


def _members(children: list[Element]) -> dict[str, Any]:
    values = defaultdict(list)
    for child in children:
        text = (child.text or "").strip()
        values[child.tag].append(_members([*child]) if len(child) else detection.identifier(text))
    return {tag: found[0] if len(found) == 1 else found for tag, found in values.items()}


def _polygon(element: Element) -> list[float]:
    """Read a polygon. LabelMe writes <pt><x/><y/></pt>, and Roboflow <x1/><y1/><x2/>."""
    if points := element.findall("pt"):
        return [_number(point, axis) for point in points for axis in "xy"]
    by_tag = {child.tag: (child.text or "").strip() for child in element}
    count = sum(tag.startswith("x") for tag in by_tag)
    tags = [f"{axis}{n}" for n in range(1, count + 1) for axis in "xy"]
    return [_parse_pixels(tag, by_tag.get(tag, "")) for tag in tags]


def _rotated_box(element: Element) -> list[float]:
    """Return the corners of roLabelImg's box, whose angle is in radians."""
    x, y, width, height, angle = (_number(element, tag) for tag in ("cx", "cy", "w", "h", "angle"))
    turn = complex(math.cos(angle), math.sin(angle))
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    corners = (complex(x, y) + complex(a * width, b * height) / 2 * turn for a, b in signs)
    return [detection.pixels(value) for corner in corners for value in (corner.real, corner.imag)]


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str) -> float:
    return _parse_pixels(path, _text(element, path))


def _parse_pixels(tag: str, text: str) -> float:
    try:
        value = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        value = math.nan
    if not abs(value) < 1e9:
        raise SourceError(f"<{tag}> must hold a number of pixels, got {text!r:.80}")
    return int(value) if value.is_integer() else value
