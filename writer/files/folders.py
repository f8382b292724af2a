"""What the folders of a collection of files mean: splits first, then classes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from shards.format import splits

from . import names

_NO_CLASS = (
    *("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "data"),
    *("audio", "audios", "wav", "wavs", "flac", "mp3", "recordings", "clips", "video", "videos"),
)


class Placed(NamedTuple):
    name: str  # The file's name in the source.
    path: str  # Its path within its split.
    label: str | None


class Arrangement(NamedTuple):
    splits: dict[str, list[Placed]]
    classes: list[str]
    notes: list[str]
    outside: list[str]  # The files that are in no split.


def arrange(images: Sequence[str], answer: splits.Answer) -> Arrangement:
    """Sort image files into splits, and give them classes from one list."""
    if not answer.splits:
        with suppress(splits.UnsureError):  # train/cat and test/cat are one class.
            apart = arrange(images, splits.UNANSWERED)
            if all(map(splits.kind, apart.splits)) and not apart.outside:
                joined = (f._replace(path=f.name) for found in apart.splits.values() for f in found)
                return _make_arrangement({"": sorted(joined)}, [], "the folders' names")
    placement = splits.of_samples(images, answer)
    placed = {split: _label_by_folder(found) for split, found in placement.splits.items()}
    labels = {name: {i.label for i in found if i.label} for name, found in placed.items()}
    real = {label for found in labels.values() if len(found) > 1 for label in found}
    for name, found in labels.items():
        # A lone folder, as in val/images or test/unknown, only holds the images.
        if len(found) == 1 and not found <= real and (real or _is_container(*found)):
            placed[name] = [image._replace(label=None) for image in placed[name]]
    return _make_arrangement(placed, placement.outside, "the folders' names")


def regroup(found: Arrangement, groups: Mapping[str, Collection[str]]) -> Arrangement:
    """Move files to the splits that lists give. Any other file stays in its folder's split."""
    every = {name: Placed(name, name, None) for name in found.outside}
    every |= {file.name: file for files in found.splits.values() for file in files}
    listed = set[str]().union(*groups.values())
    placed = {
        split: [file for file in files if file.name not in listed]
        for split, files in found.splits.items()
    }
    outside = [name for name in found.outside if name not in listed]
    outside += [file.name for file in placed.pop("", [])]
    for split, group in groups.items():
        placed[split] = sorted([*placed.get(split, ()), *map(every.__getitem__, group)])
    placed = {split: files for split, files in sorted(placed.items()) if files}
    return _make_arrangement(placed, outside, "the folders' names")


def relabel(found: Arrangement, labels: Mapping[str, str], origin: str) -> Arrangement:
    """Give some files the classes in `labels`. `origin` names their source, for the notes."""
    placed = {
        split: [f._replace(label=labels[f.name]) if f.name in labels else f for f in files]
        for split, files in found.splits.items()
    }
    relabelled = _make_arrangement(placed, found.outside, origin)
    if not found.classes and all(map(str.isdecimal, relabelled.classes)):
        relabelled.classes.sort(key=lambda number: (len(number), number))  # So that 10 stays 10.
    return relabelled


def _make_arrangement(
    placed: dict[str, list[Placed]], outside: list[str], origin: str
) -> Arrangement:
    notes = [f"Splits: {', '.join(placed)}."] if any(placed) else []
    labels = {file.label for found in placed.values() for file in found}
    if classes := sorted(filter(None, labels)):
        notes.append(f"Classes, from {origin}: {names.some(classes, 5)}.")
        if None in labels:
            bare = [file.name for found in placed.values() for file in found if file.label is None]
            notes.append(f"In no class folder, so without cls: {names.some(bare)}.")
    return Arrangement(placed, classes, notes, outside)


def _is_container(folder: str) -> bool:
    return folder.lower() in _NO_CLASS or splits.of_folder(folder) is not None


def _by_folder(images: Sequence[str], prefix: str) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in images:
        folder, slash, _ = name[len(prefix) :].partition("/")
        grouped[folder if slash else ""].append(name)
    return dict(grouped)


def _label_by_folder(paths: Mapping[str, str]) -> list[Placed]:
    """Label each file by the first folder in which the paths differ, or else by its own."""
    shared = _prefix_above_classes(list(paths.values()))
    placed = []
    for name, path in paths.items():
        folder, slash, _ = path[len(shared) :].partition("/")
        placed.append(Placed(name, path, folder if slash and path.startswith(shared) else None))
    return placed


def _prefix_above_classes(paths: Sequence[str]) -> str:
    """Return the path above the class folders. A few loose files on the way do not count."""
    if len(folders := set(map(names.folder, paths))) == 1:
        return ""
    if len({folder.partition("/")[0] for folder in folders} - {""}) > 1:
        return ""
    prefix = ""
    while True:
        grouped = _by_folder(paths, prefix)
        loose = grouped.pop("", [])
        if len(grouped) != 1:
            return prefix
        ((folder, paths),) = grouped.items()
        if loose and (len(loose) >= len(paths) or len(set(map(names.folder, paths))) == 1):
            return prefix
        prefix += f"{folder}/"
