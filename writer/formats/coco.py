"""The `coco` format: instances, keypoints, captions and panoptic masks, from JSON files."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from shards.errors import SampleError, SourceError
from shards.format import label_maps, splits
from shards.format.images import Header
from shards.storage import Storage

from ..annotations import coco_file, companions, detection
from ..annotations.detection import Annotation, Id
from ..files import names, splitting
from ..files.gallery import Gallery
from ..files.source_files import Files
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..source import Source, Split, picture
from . import Format

_MOST_FILES_IN_FOLDER = 64  # More JSON files than this each describe one thing, not a dataset.


class _ImageInFile(NamedTuple):
    """What one file says about an image."""

    url: str
    size: tuple[int, int] | None
    places: list[int]  # The positions of its annotations in the file.
    annotations: list[Any]  # As JSON: views of the file until they go to a worker.
    members: dict[str, Any]  # The members of the image's record beyond COCO's own.
    masks: list[str]  # The files of its panoptic annotations.


@dataclass(slots=True)
class _Image:
    name: str
    size: int
    image_id: Id
    listed: list[_ImageInFile] = field(default_factory=list)


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a COCO file."""
    return any(
        coco_file.looks_right(files.storage, name, options.encoding) for name in _candidates(files)
    )


def claimed(files: Files, options: Options) -> set[str]:
    """The JSON files and the images."""
    found = {entry.name for entry in files.entries if names.extension(entry.name) == "json"}
    return found | companions.with_descriptions(files)


def _candidates(files: Files) -> list[str]:
    if not names.ending_in(files.non_images, "json"):
        return []
    paths = [entry.name for entry in files.entries]
    sides = {found.get("json") for found in names.side_files(paths).values()}
    found = [path for path in paths if names.extension(path) == "json" and path not in sides]
    counts = Counter(map(posixpath.dirname, found))
    return [path for path in found if counts[posixpath.dirname(path)] <= _MOST_FILES_IN_FOLDER]


def read(files: Files, options: Options) -> Source:
    """Make a sample for each image that the files list."""
    every = [entry.name for entry in files.entries if names.extension(entry.name) == "json"]
    sources = [
        name for name in every if coco_file.looks_right(files.storage, name, options.encoding)
    ]
    if not sources and len(files.entries) == 1:  # Reading it gives the best error message.
        sources = [files.entries[0].name]
    if not sources:
        raise SourceError(
            f"{files.storage.url()} holds no COCO file, which is JSON with a list of images. "
            "Check the path."
        )
    grouped, gallery = splitting.by_split(files, sources, "annotations"), Gallery(files)
    unlabelled = gallery.unlabelled(grouped)
    grouped = dict(sorted((grouped | {split: [] for split in unlabelled}).items()))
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
    metadata: dict[str, Any] = {"categories": categories}
    mask_gallery = gallery
    if any(map(coco_file.is_panoptic, loaded.values())):
        metadata[label_maps.METADATA] = [label_maps.FIELD]
        if options.images is not None:
            mask_gallery = Gallery(replace(files, options=replace(options, images=None)))
    known = frozenset(category["id"] for category in categories)
    make = partial(_make, gallery.storage, mask_gallery.storage, known)
    source = Source(format="coco", splits=[])
    folders, bad_records = set[str](), 0
    for split in chosen:
        found = {
            name: _Image(name, gallery.sizes[name], _id_of(name))
            for name in unlabelled.get(split, ())
        }
        problems: list[Problem] = []
        for name in grouped[split]:
            problems += _add_file(
                found, loaded.pop(name), files, name, split, gallery, mask_gallery
            )
        bad_records += sum(", images[" in problem.where for problem in problems)
        files.account.use("images", gallery.storage, found)
        folders |= set(map(posixpath.dirname, found))
        folder = posixpath.commonpath([posixpath.dirname(name) for name in found] or [""])
        read_from = names.some(grouped[split]) or "no annotations"
        source.notes.append(f"Read {read_from}, with images in {gallery.storage.url(folder)}.")
        source.splits.append(
            Split(
                name=split,
                items=_items(list(found.values()), problems, folder, gallery.storage),
                make=make,
                count=len(found),
                metadata=metadata,
                schema=detection.SCHEMA,
            )
        )
    files.account.leave_out("of other JSON", files.storage, every)
    gallery.leave_out_others(
        "that no COCO file lists",
        [name for name in gallery.sizes if posixpath.dirname(name) in folders],
        all_splits=len(chosen) == len(grouped),
        bad_records=bad_records,
    )
    return source


def _id_of(name: str) -> Id:
    """Make an id for an image that no file lists. COCO's own images are named by their ids."""
    stem = names.stem(posixpath.basename(name))
    return int(stem) if stem.isdecimal() and len(stem) < 19 else stem


def _add_file(
    found: dict[str, _Image],
    contents: coco_file.Contents,
    files: Files,
    name: str,
    split: str,
    gallery: Gallery,
    mask_gallery: Gallery,
) -> Iterator[Problem]:
    """Add one file's annotations to the images `found` so far, which are keyed by file name."""
    url = files.storage.url(name)
    paths = [image.path for image in contents.images]
    entries = gallery.find(paths, name, split) if paths else []
    if paths and not any(entries):
        raise SourceError(
            f"{url} names images, such as {paths[0]}, that are not in {gallery.storage.url()}. "
            "Give their folder with --images, or pick another split with --split."
        )
    listed = {
        image.id: _ImageInFile(url, image.size, [], [], members, [])
        for image, members in zip(contents.images, contents.members, strict=True)
    }
    masks = _find_panoptic_masks(contents, files, name, split, mask_gallery)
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
    for place, owner in enumerate(coco_file.image_ids(contents)):
        if owner is not None and owner in listed:
            listed[owner].places.append(place)
            listed[owner].annotations.append(contents.annotations[place])
            listed[owner].masks.extend(filter(None, masks[place : place + 1]))
        else:
            reason = "it has no image_id" if owner is None else f"no image has the id {owner!r}"
            yield Problem(f"{url}, annotations[{place}]", reason)


def _find_panoptic_masks(
    contents: coco_file.Contents, files: Files, name: str, split: str, mask_gallery: Gallery
) -> list[str]:
    """Find the PNG of each panoptic annotation, or "". Their folder is named like the file."""
    if not coco_file.is_panoptic(contents):
        return []
    folder = names.stem(posixpath.basename(name))
    paths = [f"{folder}/{path}" for path in coco_file.mask_names(contents)]
    found = [entry.name if entry else "" for entry in mask_gallery.find(paths, name, split)]
    if not any(found):
        raise SourceError(
            f"{files.storage.url(name)} is panoptic, but its masks, such as {paths[0]}, are not in "
            f"{mask_gallery.storage.url()}. Unpack them beside it, or name the other files as SRC."
        )
    files.account.use("masks", mask_gallery.storage, filter(None, found))
    return found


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
    mask_storage: Storage,
    category_ids: frozenset[Id],
    value: tuple[str, str, Id, list[_ImageInFile]] | Problem,
) -> Iterator[Record | Problem]:
    if isinstance(value, Problem):
        yield value
        return
    key, name, image_id, listed = value
    image = picture(storage.read(name))
    captions: list[str] = []
    by_file: list[list[Annotation]] = []
    more: dict[str, Any] = {}
    mask = None
    for url, size, places, texts, members, masks in listed:
        by_file.append([])
        more = members | more
        for place, text in zip(places, texts, strict=True):
            try:
                given = msgspec.json.decode(text)
                if "segments_info" in given:
                    if mask is not None or not masks:
                        raise SourceError("its image has two panoptic masks, or its own is missing")
                    mask = _panoptic_mask(mask_storage, masks[0], image.header)
                    more["segments_info"] = _segments(given, category_ids, image.header, size)
                    continue
                placed = any(given.get(shape) for shape in ("bbox", "segmentation", "keypoints"))
                if not placed and isinstance(given.get("caption"), str):
                    captions.append(given["caption"])
                    continue
                annotation = detection.normalise(given) | {"image_id": image_id}
                _check_category(annotation, category_ids)
                by_file[-1].append(detection.align(annotation, image.header, size))
            except (SourceError, msgspec.DecodeError) as error:
                raise SourceError(f"annotations[{place}] in {url}: {error}") from None
    sample, columns = detection.record(
        key, image, image_id, _merge_annotations(by_file), captions, more
    )
    yield {**sample, label_maps.FIELD: mask} if mask else sample, columns


def _panoptic_mask(storage: Storage, name: str, header: Header) -> bytes:
    """Read a mask, and turn it if its image is turned. Its colours are the segments' ids."""
    try:
        labels = label_maps.decode(data := storage.read(name))
        turned = label_maps.aligned(labels, header)
    except SampleError as error:
        raise SourceError(f"its mask {storage.url(name)}: {error}") from None
    return data if turned is labels else label_maps.encode(turned)


def _segments(
    given: Annotation, known: frozenset[Id], header: Header, size: tuple[int, int] | None
) -> list[Annotation]:
    segments = list(
        map(detection.normalise, msgspec.convert(given["segments_info"], list[Annotation]))
    )
    for segment in segments:
        _check_category(segment, known)
    return [detection.align(segment, header, size) for segment in segments]


def _check_category(annotation: Annotation, known: frozenset[Id]) -> None:
    number = annotation.get("category_id")
    if not isinstance(number, Id):
        raise SourceError("it has neither a category_id nor a caption")
    if known and number not in known:
        raise SourceError(f"its category_id {number!r} is not among the categories")


def _merge_annotations(by_file: list[list[Annotation]]) -> list[Annotation]:
    """Merge the objects of several files. Where two have one, the file without keypoints wins."""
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
    """Compare class and box too, since separately numbered files can reuse an id."""
    boxes = zip(one.get("bbox") or (), other.get("bbox") or (), strict=False)
    return one["category_id"] == other["category_id"] and all(abs(a - b) <= 1 for a, b in boxes)


FORMAT = Format(
    name="coco",
    priority=40,
    evidence="a JSON file lists images and their annotations",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
