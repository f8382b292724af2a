"""What the folders of an image collection mean: splits first, then classes."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shards.writer.sources import names, splits

_NO_CLASS = ("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "data")


class Placed(NamedTuple):
    name: str  # Of the image's file.
    path: str  # Within its split.
    label: str | None


class Arrangement(NamedTuple):
    splits: dict[str, list[Placed]]
    classes: list[str]
    notes: list[str]


def arrange(images: Sequence[str]) -> Arrangement:
    """Sort image files into splits, and give them classes from one list."""
    notes: list[str] = []
    wrapper = _wrapper(images)
    grouped = _by_folder(images, wrapper)
    loose = grouped.pop("", [])
    if _are_splits(grouped, wrapper):
        notes += names.passed_over(loose, "outside the splits' folders")
        spelled = {folder: splits.of_folder(folder) or folder for folder in grouped}
        if len(set(spelled.values())) < len(spelled):  # Train beside train.
            spelled = {folder: folder for folder in grouped}
        placed = {spelled[f]: _labelled(grouped[f], f"{wrapper}{f}/") for f in sorted(grouped)}
        notes.append(f"Splits: {', '.join(placed)}.")
    else:
        placed = {"": _labelled(images, "")}
    labels = {name: {i.label for i in found if i.label} for name, found in placed.items()}
    real = {label for found in labels.values() if len(found) > 1 for label in found}
    for name, found in labels.items():
        # A lone folder, as in val/images or test/unknown, only holds the images.
        if len(found) == 1 and not found <= real and (real or _is_container(*found)):
            placed[name] = [image._replace(label=None) for image in placed[name]]
            found.clear()
    classes = sorted(set().union(*labels.values()))
    if classes:
        notes.append(f"Classes, from the folders' names: {names.some(classes, 5)}.")
        if bare := [i.name for found in placed.values() for i in found if i.label is None]:
            notes.append(f"In no class folder, so without cls: {names.some(bare)}.")
    return Arrangement(placed, classes, notes)


def _is_container(folder: str) -> bool:
    return folder.lower() in _NO_CLASS or splits.of_folder(folder) is not None


def _wrapper(images: Sequence[str]) -> str:
    """The folders that all the images share, up to one that is named as a split."""
    wrapper = ""
    for folder in posixpath.commonpath([posixpath.dirname(name) for name in images]).split("/"):
        if not folder or splits.of_folder(folder):
            break
        wrapper += f"{folder}/"
    return wrapper


def _by_folder(images: Sequence[str], prefix: str) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in images:
        folder, slash, _ = name[len(prefix) :].partition("/")
        grouped[folder if slash else ""].append(name)
    return dict(grouped)


def _are_splits(grouped: dict[str, list[str]], prefix: str) -> bool:
    """Whether folders are splits. Beside `bus` and `car`, `train` is a class."""
    named = [folder for folder in grouped if splits.of_folder(folder)]
    if not named:
        return False
    if len(named) == len(grouped):
        return True
    nested = len(_by_folder(grouped[named[0]], f"{prefix}{named[0]}/")) > 1
    return 2 * len(named) >= len(grouped) and (len(named) > 1 or nested)


def _labelled(images: Sequence[str], root: str) -> list[Placed]:
    """The class is the first folder in which the images' paths differ, or the one they are in."""
    paths = [name[len(root) :] for name in images]
    folders = {posixpath.dirname(path) for path in paths}
    shared = posixpath.commonpath(list(folders))
    depth = len(shared.split("/")) if shared else 0
    if len(folders) == 1:
        depth = 0
    placed = []
    for name, path in zip(images, paths, strict=True):
        below = path.split("/")[depth:-1]
        placed.append(Placed(name, path, below[0] if below else None))
    return placed
