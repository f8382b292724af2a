"""One COCO file. Its annotations stay unparsed, which takes a tenth of the memory."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from shards.errors import SourceError
from shards.storage import Storage

from ..files.source_files import head_of, text_of
from .detection import Id, identifier

T = TypeVar("T")

_HEAD_BYTES = 1 << 20
_NAME = re.compile(r"(\A|/)(instances|person_keypoints)_[^/]*\Z|\.coco\.json\Z", re.IGNORECASE)
_LIST = re.compile(r'"(images|annotations)"\s*:\s*\[\s*\{')
_MEMBER = re.compile(r'"(file_name|coco_url|image_id)"\s*:')
_USUAL_MEMBERS = frozenset(
    ("id", "file_name", "width", "height", "license", "date_captured", "coco_url", "flickr_url")
)
_ID = re.compile(rb'"id"\s*:\s*("[^"]{0,80}"|[\d.]+(?=\D))')


class ImageRecord(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None  # All that LVIS gives.
    width: float | None = None
    height: float | None = None

    @property
    def path(self) -> str:
        return self.file_name or "/".join((self.coco_url or "").split("/")[-2:])

    @property
    def size(self) -> tuple[int, int] | None:
        return (round(self.width), round(self.height)) if self.width and self.height else None


class _Images(msgspec.Struct):
    images: list[dict[str, Any]]


class _Panoptic(msgspec.Struct):
    file_name: str = ""


class Contents(msgspec.Struct):
    images: list[ImageRecord]
    annotations: list[msgspec.Raw] = []
    categories: list[dict[str, Any]] | None = None
    # What each image's record has beyond COCO's own members. `load` fills it.
    members: list[dict[str, Any]] = msgspec.field(default_factory=list, name="(not read)")


class _Categories(msgspec.Struct):
    categories: list[dict[str, Any]] | None = None


class _Owned(msgspec.Struct, gc=False):
    image_id: Id


def looks_right(storage: Storage, name: str, encoding: str | None) -> bool:
    """Whether a JSON file is meant to be COCO, by its name or its beginning."""
    if _NAME.search(name):
        return True
    head = head_of(storage, name, _HEAD_BYTES, encoding).lstrip()
    # Neither a failed export nor another encoding may pass for images without annotations.
    if not head or "\0" in head:
        return True
    return not head.startswith("[") and bool(_LIST.search(head) and _MEMBER.search(head))


def load(storage: Storage, name: str, encoding: str | None) -> Contents:
    """Read a file, and check that its images can be told apart."""
    data = text_of(storage, name, encoding).encode()
    contents = _decode(storage, name, data, Contents)
    contents.members = [
        {member: value for member, value in record.items() if member not in _USUAL_MEMBERS}
        for record in _decode(storage, name, data, _Images).images
    ]
    places: dict[Id, int] = {}
    for place, image in enumerate(contents.images):
        image.id = identifier(image.id)
        where = f"{storage.url(name)}: images[{place}]"
        if not image.path:
            raise SourceError(f"{where} has no file_name. Give it one.")
        if (first := places.setdefault(image.id, place)) != place:
            raise SourceError(f"{where} has the id {image.id!r}, as images[{first}] has. Mend it.")
    return contents


def categories(storage: Storage, name: str, encoding: str | None) -> list[dict[str, Any]]:
    """Read only the categories of a file."""
    data = text_of(storage, name, encoding).encode()
    return _decode(storage, name, data, _Categories).categories or []


def is_panoptic(contents: Contents) -> bool:
    """Whether a file's annotations each describe a whole mask."""
    return any(b'"segments_info"' in bytes(first) for first in contents.annotations[:1])


def mask_names(contents: Contents) -> Iterator[str]:
    """Yield the file that each annotation of a panoptic file names."""
    for annotation in contents.annotations:
        try:
            yield msgspec.json.decode(annotation, type=_Panoptic).file_name
        except msgspec.ValidationError:
            yield ""


def image_ids(contents: Contents) -> Iterator[Id | None]:
    """Yield the id of each annotation's image."""
    decode = msgspec.json.Decoder(_Owned).decode
    for annotation in contents.annotations:
        try:
            yield identifier(decode(annotation).image_id)
        except msgspec.ValidationError:
            yield None


def _decode(storage: Storage, name: str, data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise SourceError(
            f"{storage.url(name)} is not as COCO has it: {error}. Mend it, or name the other files."
        ) from None
    except msgspec.DecodeError as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        at = int(byte[1]) if byte else len(data)
        line = data.count(b"\n", 0, at) + 1
        ids = _ID.findall(data, max(at - _HEAD_BYTES, 0), at)
        record = f", after the id {ids[-1].decode()}" if ids else ""
        raise SourceError(
            f"{storage.url(name)}, line {line:,}{record}: "
            + (f"{error}. Mend it." if byte else "the file is cut short. Copy it again.")
        ) from None
