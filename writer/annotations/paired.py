"""What the formats share that have one annotation file for each image."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shards.errors import SourceError
from shards.format import images, splits
from shards.storage import Entry, Storage
from shards.threads import ReadingThreads

from ..files import names
from ..files.gallery import Gallery
from ..jobs.tasks import Item, Problem, Record
from ..source import Split, picture
from . import detection
from .detection import Annotation

T = TypeVar("T")

_PROBES = 24
_READS_AHEAD = 1024


def probes(paths: Sequence[str]) -> Sequence[str]:
    """Pick a few files from all over a list, by which to recognise a format."""
    return paths[:: -(-len(paths) // _PROBES) or 1]


def inspect_files(
    storage: Storage, paths: Sequence[str], inspect: Callable[[str], T]
) -> Iterator[tuple[str, T | SourceError]]:
    """Yield what `inspect` finds in each of many small files, or the error that it raises."""

    def attempt(path: str) -> T | SourceError:
        try:
            return inspect(path)
        except SourceError as error:
            return error.with_traceback(None)

    with ReadingThreads(storage.concurrency, "shards-read") as pool:
        for at in range(0, len(paths), _READS_AHEAD):
            some = paths[at : at + _READS_AHEAD]
            yield from zip(some, pool.map(attempt, some), strict=True)


def images_of(gallery: Gallery, stated: Mapping[str, str]) -> dict[str, Entry]:
    """Find the image of each annotation file. `stated` has the path that each gives, or "".

    The file's own name counts first, since renaming a pair leaves the stated path stale.
    """
    by_folder = defaultdict(list)
    for name in stated:
        by_folder[posixpath.dirname(name)].append(name)
    claims = defaultdict(list)
    for folder, group in by_folder.items():
        split = next(filter(None, map(splits.of_folder, reversed(folder.split("/")))), "")
        wanted = [_with_image_extension(names.stem(name), stated[name]) for name in group]
        found = dict(zip(group, gallery.find(wanted, group[0], split, stems=True), strict=True))
        if rest := [name for name in group if found[name] is None and stated[name]]:
            wanted = [_with_image_extension(stated[name], "") for name in rest]
            found |= zip(rest, gallery.find(wanted, rest[0], split, stems=True), strict=True)
        for name, image in found.items():
            if image is not None:
                claims[image].append(name)
    return {name: image for image, rivals in claims.items() for name in _closest(image, rivals)}


def _with_image_extension(path: str, like: str) -> str:
    if names.is_image(path):
        return path
    return f"{path}{posixpath.splitext(like)[1] if names.is_image(like) else '.jpg'}"


def _closest(image: Entry, rivals: list[str]) -> list[str]:
    """Of the files that claim one image, pick the one whose path is most like the image's."""
    if len(rivals) == 1:
        return rivals
    parts = set(names.folded(names.stem(image.name)).split("/")) | {"labels", "annotations"}
    shared = [len(parts & set(names.folded(names.stem(name)).split("/"))) for name in rivals]
    best = [name for name, count in zip(rivals, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        raise SourceError(
            f"{names.some(best)} all describe the image {image.name}. "
            "Name one folder of annotations as SRC, or remove the copies."
        )
    return best


def by_folders(paths: Collection[str], answer: splits.Answer) -> dict[str, list[str]]:
    """Group files by their splits' folders, or all under "" if the folders are no splits."""
    return {split: [*found] for split, found in splits.of_samples([*paths], answer).splits.items()}


@dataclass(frozen=True)
class Maker:
    """Makes the sample of an image and its annotation file, in a worker."""

    pictures: Storage
    # Reads a file's annotations, normalised and aligned.
    objects: Callable[[str, images.Header], list[Annotation]]

    def __call__(self, value: tuple[str, str, str | None] | Problem) -> Iterator[Record | Problem]:
        if isinstance(value, Problem):
            yield value
            return
        key, name, described_in = value
        image = picture(self.pictures.read(name))
        image_id = detection.identifier(key)
        found = self.objects(described_in, image.header) if described_in else []
        yield detection.record(key, image, image_id, [o | {"image_id": image_id} for o in found])


def split_of(
    name: str,
    pairs: Mapping[Entry, str | None],
    problems: Sequence[Problem],
    make: Maker,
    categories: list[dict[str, Any]],
) -> Split:
    """Make a split of images, each with its annotation file if it has one."""

    def items() -> Iterator[Item]:
        for problem in problems:
            yield Item(problem.where, 0, problem, 0)
        found = sorted(pairs)
        folder = posixpath.commonpath([posixpath.dirname(image.name) for image in found] or [""])
        keys = names.keys_of([image.name[len(folder) :].lstrip("/") for image in found])
        for key, image in zip(keys, found, strict=True):
            value = (key, image.name, pairs[image])
            yield Item(make.pictures.url(image.name), image.size + 3072, value)

    return Split(
        name=name,
        items=items(),
        make=make,
        count=len(pairs),
        metadata={"categories": categories},
        schema=detection.SCHEMA,
    )
