"""The `coco` format: instances, keypoints and captions, from any number of JSON files."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from shards.errors import SourceError
from shards.storage import Storage
from shards.writer.sources import coco_file, detection, images, names, splits
from shards.writer.sources.base import Options, Source, Split, picture
from shards.writer.sources.detection import Annotation, Id
from shards.writer.sources.files import Files
from shards.writer.sources.locating import Gallery
from shards.writer.tasks import Item, Problem, Record

OPTIONS = ("images",)

scaled = detection.scaled

_MOST_FILES_IN_FOLDER = 64  # More JSON files than this each describe one thing, not a dataset.


class _Listed(NamedTuple):
    """What one file says about an image."""

    url: str
    size: tuple[int, int] | None
    places: list[int]  # Of its annotations in the file.
    annotations: list[Any]  # As JSON: views of the file until they go to a worker.


@dataclass(slots=True)
class _Image:
    name: str
    size: int
    image_id: Id
    listed: list[_Listed] = field(default_factory=list)


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a COCO file."""
    return any(coco_file.looks_right(files.storage, name) for name in _candidates(files))


def claimed(files: Files, options: Options) -> set[str]:
    """The JSON files and the images."""
    found = {entry.name for entry in files.entries if names.extension(entry.name) == "json"}
    return found | images.claimed(files, options)


def _candidates(files: Files) -> list[str]:
    paths = [entry.name for entry in files.entries]
    sides = {found.get("json") for found in names.side_files(paths).values()}
    found = [path for path in paths if names.extension(path) == "json" and path not in sides]
    counts = Counter(map(posixpath.dirname, found))
    return [path for path in found if counts[posixpath.dirname(path)] <= _MOST_FILES_IN_FOLDER]


def read(files: Files, options: Options) -> Source:
    """A sample for each image that the files list."""
    every = [entry.name for entry in files.entries if names.extension(entry.name) == "json"]
    sources = [name for name in every if coco_file.looks_right(files.storage, name)]
    if not sources and len(files.entries) == 1:  # Reading it says best what is wrong with it.
        sources = [files.entries[0].name]
    if not sources:
        raise SourceError(
            f"{files.storage.url()} holds no COCO file, which is JSON with a list of images. "
            "Check the path."
        )
    grouped = splits.grouped(sources)
    chosen = splits.select(grouped, options.split)
    needed = [name for split in chosen for name in grouped[split]]
    loaded = {name: coco_file.load(files.storage, name, options.encoding) for name in needed}
    categories = detection.categories(
        (
            files.storage.url(name),
            loaded[name].categories or []
            if name in loaded
            else coco_file.categories(files.storage, name, options.encoding),
        )
        for name in sources
    )
    gallery = Gallery(files)
    make = partial(_make, gallery.storage, frozenset(category["id"] for category in categories))
    source = Source(format="coco", splits=[])
    unlisted, folders = set(gallery.sizes), set()
    for split in chosen:
        found: dict[str, _Image] = {}
        problems: list[Problem] = []
        for name in grouped[split]:
            problems += _gather(found, loaded.pop(name), files.storage, name, split, gallery)
        unlisted -= found.keys()
        folders |= set(map(posixpath.dirname, found))
        folder = posixpath.commonpath([posixpath.dirname(name) for name in found] or [""])
        source.notes.append(
            f"Read {names.some(grouped[split])}, with images in {gallery.storage.url(folder)}."
        )
        source.splits.append(
            Split(
                name=split,
                items=_items(list(found.values()), problems, folder, gallery.storage),
                make=make,
                count=len(found),
                metadata={"categories": categories},
                schema=detection.SCHEMA,
            )
        )
    source.notes.extend(names.passed_over(sorted({*every} - {*sources}), "of other JSON"))
    if len(chosen) == len(grouped):
        beside = sorted(name for name in unlisted if posixpath.dirname(name) in folders)
        source.notes.extend(names.passed_over(beside, "that no COCO file lists"))
    return source


def _gather(
    found: dict[str, _Image],
    contents: coco_file.Contents,
    storage: Storage,
    name: str,
    split: str,
    gallery: Gallery,
) -> Iterator[Problem]:
    """Add what one file says to the images found so far, which are told apart by their files."""
    url = storage.url(name)
    paths = [image.path for image in contents.images]
    entries = gallery.find(paths, name, split) if paths else []
    if paths and not any(entries):
        raise SourceError(
            f"{url} names images, such as {paths[0]}, that are not in {gallery.storage.url()}. "
            "Give their folder with --images, or pick another split with --split."
        )
    listed = {image.id: _Listed(url, image.size, [], []) for image in contents.images}
    firsts: dict[str, int] = {}
    for place, (image, entry) in enumerate(zip(contents.images, entries, strict=True)):
        where = f"{url}, images[{place}]"
        if entry is None:
            yield Problem(where, f"{image.path} was not found in {gallery.storage.url()}")
        elif paths[first := firsts.setdefault(entry.name, place)] != image.path:
            yield Problem(where, f"{image.path} is not there, or is the file of images[{first}]")
        else:
            known = found.setdefault(entry.name, _Image(entry.name, entry.size, image.id))
            known.listed.append(listed[image.id])
    for place, owner in enumerate(coco_file.owners(contents)):
        if owner is not None and owner in listed:
            listed[owner].places.append(place)
            listed[owner].annotations.append(contents.annotations[place])
        else:
            reason = "it has no image_id" if owner is None else f"no image has the id {owner!r}"
            yield Problem(f"{url}, annotations[{place}]", reason)


def _items(
    found: list[_Image], problems: list[Problem], folder: str, storage: Storage
) -> Iterator[Item]:
    for problem in problems:
        yield Item(problem.where, 0, problem, 0)
    keys = names.keys_of([image.name[len(folder) :].lstrip("/") for image in found])
    for key, image in zip(keys, found, strict=True):
        listed = [one._replace(annotations=[*map(bytes, one.annotations)]) for one in image.listed]
        size = image.size + sum(len(text) for one in listed for text in one.annotations) + 2048
        yield Item(storage.url(image.name), size, (key, image.name, image.image_id, listed))


def _make(
    storage: Storage,
    category_ids: frozenset[Id],
    value: tuple[str, str, Id, list[_Listed]] | Problem,
) -> Iterator[Record | Problem]:
    if isinstance(value, Problem):
        yield value
        return
    key, name, image_id, listed = value
    image = picture(storage.read(name))
    captions: list[str] = []
    by_file: list[list[Annotation]] = []
    for url, size, places, texts in listed:
        by_file.append([])
        for place, text in zip(places, texts, strict=True):
            try:
                given = msgspec.json.decode(text)
                if "category_id" not in given and isinstance(given.get("caption"), str):
                    captions.append(given["caption"])
                    continue
                annotation = detection.tidied(given) | {"image_id": image_id}
                _check_category(annotation, category_ids)
                by_file[-1].append(detection.aligned(annotation, image.header, size))
            except (SourceError, msgspec.DecodeError) as error:
                raise SourceError(f"annotations[{place}] in {url}: {error}") from None
    yield detection.record(key, image, image_id, _merged(by_file), captions)


def _check_category(annotation: Annotation, known: frozenset[Id]) -> None:
    number = annotation.get("category_id")
    if "segments_info" in annotation:
        raise SourceError("it is panoptic, which cannot be converted. Name the other files as SRC")
    if not isinstance(number, Id):
        raise SourceError("it has neither a category_id nor a caption")
    if known and number not in known:
        raise SourceError(f"its category_id {number!r} is not among the categories")


def _merged(by_file: list[list[Annotation]]) -> list[Annotation]:
    """Each object once. Where two files have it, the one without keypoints has the last word."""
    by_file.sort(key=lambda annotations: any("keypoints" in each for each in annotations))
    merged: list[Annotation] = []
    for annotations in by_file:
        earlier = defaultdict(list)
        for each in merged:
            earlier[str(each.get("id"))].append(each)
        for annotation in annotations:
            namesakes = earlier[str(annotation["id"])] if "id" in annotation else []
            if twin := next((each for each in namesakes if _same_object(each, annotation)), None):
                namesakes.remove(twin)
                twin |= {name: value for name, value in annotation.items() if name not in twin}
            else:
                merged.append(annotation)
    return merged


def _same_object(one: Annotation, other: Annotation) -> bool:
    """Files that were numbered apart can give one id to two objects."""
    boxes = zip(one.get("bbox") or (), other.get("bbox") or (), strict=False)
    return one["category_id"] == other["category_id"] and all(abs(a - b) <= 1 for a, b in boxes)
