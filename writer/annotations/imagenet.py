"""What ImageNet's downloads keep beside their images, and the classes of the flat `val` folder."""

import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial

from shards.errors import SourceError

from ..files import archives, folders, names
from ..files.source_files import Files, text_of
from . import classic, matlab, paired, voc_file

_IMAGE = re.compile(r"(?:.*/)?(?:n\d{8}_\d+|ILSVRC20\d\d_(?:val|test)_\d{8})\.jpeg", re.IGNORECASE)
_VAL = re.compile(r"(?:.*/)?ILSVRC2012_val_(\d{8})\.\w+", re.IGNORECASE)
_COMPANION = re.compile(
    r"devkit|imagesets/|(?:\A|/)loc_\w+\.(?:csv|txt)\Z|synset|(?:\A|/)meta\.(?:mat|bin)\Z"
    r"|validation_ground_truth|map_clsloc|class_index\.json|ilsvrc2012_bbox_",
    re.IGNORECASE,
)
_CLASS = re.compile(r"n\d{8}")

_Labels = dict[int, str]  # By the number in a validation image's name.


def companions(files: Files) -> set[str]:
    """Return the boxes, lists and devkit that come with ImageNet, or nothing for other data."""
    if not files.non_images or not any(
        _IMAGE.fullmatch(entry.name) for entry in files.entries[:: len(files.entries) // 64 + 1]
    ):
        return set()
    boxes = names.ending_in(files.non_images, "xml")
    are_few = len(boxes) < len(files.entries) - len(files.non_images)
    if boxes and not are_few and "cls-loc/" not in boxes[0].lower():
        return set()  # Each image has boxes, so this is a set for detection.
    others = (entry.name for entry in files.non_images if not entry.name.endswith(".xml"))
    return {*boxes, *filter(_COMPANION.search, others)}


def label_validation_images(
    files: Files, companion_files: set[str], found: folders.Arrangement
) -> folders.Arrangement:
    """Give the images of the flat `val` folder the classes that a companion file states."""
    if not companion_files:
        return found
    numbers = {
        file.name: int(named[1])
        for placed in found.splits.values()
        for file in placed
        if not (file.label and found.classes[1:]) and (named := _VAL.fullmatch(file.name))
    }
    for origin, labels in _label_sources(files, sorted(companion_files)) if numbers else ():
        known = set(filter(_CLASS.fullmatch, found.classes))
        if bare := [name for name, n in numbers.items() if not _CLASS.fullmatch(labels.get(n, ""))]:
            raise SourceError(f"{origin} gives no class to {names.some(bare)}. Download it again.")
        if found.classes[1:] and not known:
            raise SourceError(
                f"{origin} has classes such as n01440764, but a folder is {found.classes[0]}. "
                "Sort the validation images into folders too, or leave it out with --exclude."
            )
        given = {name: labels[number] for name, number in numbers.items()}
        found = folders.relabel(found, given, f"the folders and {posixpath.basename(origin)}")
        break
    files.account.leave_out(
        "of ImageNet's boxes, lists and devkit", files.storage, sorted(companion_files), ""
    )
    return found


def _label_sources(files: Files, companion_files: list[str]) -> Iterator[tuple[str, _Labels]]:
    """Yield each file that states the classes, with those classes, the quickest to read first."""
    for name in companion_files:
        read = _reader_of(posixpath.basename(name).lower())
        if read and (labels := read(files, name)):
            files.account.use("classes of the validation images", files.storage, [name])
            yield files.storage.url(name), labels
    for name in companion_files:
        if "devkit_t12" in name.lower() and archives.SUFFIX.search(name):
            devkit = classic.only(files, [name]).unpacked
            inside = [entry.name for entry in devkit.entries]
            files.account.leave_out("of ImageNet's devkit", devkit.storage, inside, "")
            yield from _label_sources(devkit, inside)
    if boxes := [
        name for name in companion_files if name.endswith(".xml") and _VAL.fullmatch(name)
    ]:
        files.account.use("classes of the validation images", files.storage, boxes)
        yield files.storage.url(names.folder(boxes[0])), _read_box_labels(files, boxes)


def _reader_of(name: str) -> Callable[[Files, str], _Labels] | None:
    if name == "loc_val_solution.csv":
        return _read_kaggle_solution
    if name.endswith("validation_synset_labels.txt"):
        return lambda files, name: dict(enumerate(_words(files, name), 1))
    return _read_devkit if name.endswith("validation_ground_truth.txt") else None


def _words(files: Files, name: str) -> list[str]:
    return text_of(files.storage, name, files.options.encoding).split()


def _read_kaggle_solution(files: Files, name: str) -> _Labels:
    """Read Kaggle's rows: an image's name, and then a class and a box for each object."""
    text = text_of(files.storage, name, files.options.encoding)
    return {int(n): label for n, label in re.findall(r"_val_(\d{8})\W+(n\d{8})", text)}


def _read_devkit(files: Files, name: str) -> _Labels:
    """Read the devkit's labels. Its class numbers are not in the classes' sorted order."""
    if table := classic.find_beside(files, name, "map_clsloc.txt"):
        text = text_of(files.storage, table, files.options.encoding)
        classes = {number: label for label, number in re.findall(r"(n\d{8})\s+(\d+)", text)}
    elif table := classic.find_beside(files, name, "meta.mat"):
        synsets = matlab.structs(files.storage, table, "synsets")
        classes = {str(each.get("ILSVRC2012_ID")): str(each.get("WNID")) for each in synsets}
    else:
        files.account.leave_out(
            "with the devkit's numbers for classes",
            files.storage,
            [name],
            "Put meta.mat beside it.",
        )
        return {}
    return {n: classes.get(word, "") for n, word in enumerate(_words(files, name), 1)}


def _read_box_labels(files: Files, boxes: list[str]) -> _Labels:
    labels = {}
    load = partial(voc_file.load, files.storage, encoding=files.options.encoding)
    for name, contents in paired.inspect_files(files.storage, boxes, load):
        if isinstance(contents, SourceError):
            raise SourceError(f"{files.storage.url(name)}: {contents}. Download it again.")
        if contents and contents.objects:
            labels[int(names.stem(name)[-8:])] = contents.objects[0][0]
    return labels
