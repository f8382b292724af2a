"""The splits and classes that lists give to a folder of images, sounds or videos."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from shards.errors import SourceError
from shards.format import splits

from ..files import folders, names
from ..files.source_files import Files
from ..jobs.tasks import Problem
from . import file_lists
from .file_lists import Listed


def apply_lists(
    files: Files, found: folders.Arrangement, taken: Collection[str], noun: str
) -> tuple[folders.Arrangement, list[tuple[str, Problem]]]:
    """Rearrange files by the lists beside them, and return the lists' problems by split."""
    paths = [file.name for placed in found.splits.values() for file in placed] + found.outside
    if not (lists := file_lists.candidates(files, paths, taken)):
        return found, []
    has_classes = len(found.classes) > 1
    labels = {f.name: f.label for placed in found.splits.values() for f in placed if has_classes}
    known = {splits.kind(splits.of_path(split) or "") for split in found.splits}
    adds_splits = any(splits.kind(splits.of_list(name) or "") not in known for name in lists)
    if has_classes and all(labels.values()) and any(found.splits) and not adds_splits:
        return found, []
    lookup, notes = file_lists.Lookup(paths), list[str]()
    contents = {
        name: file_lists.read(files, name, lookup, noun, notes)
        for name in file_lists.that_name_files(files, lists, lookup)
    }
    # Such a file names a split on each line. Only words are trusted there, not numbers.
    split_tables = {
        n: contents.pop(n) for n in list(contents) if _gives_each_a_split(n, contents[n])
    }
    if files.options.splits and (adds_splits or not any(found.splits)):
        found = _split_by_lists(files, found, contents, split_tables, paths)
    if given := _labels_from_lists(files, contents, labels, found.classes if has_classes else None):
        origin = names.some(
            [name for name, listed in contents.items() if any(listed.files.values())]
        )
        found = folders.relabel(found, given, f"{'the folders and ' * has_classes}{origin}")
    if any(file.label is None for placed in found.splits.values() for file in placed):
        files.account.leave_out(
            "that may give classes, in a way that is not understood",
            files.storage,
            (n for n in lists if splits.of_list(n) and "label" in posixpath.basename(n).lower()),
            "Write a file's name and its class on each line.",
        )
    for name in contents:  # Food-101 has each list as JSON too.
        files.account.leave_out(
            "that repeat a list", files.storage, [f"{names.stem(name)}.json"], ""
        )
    found.notes.extend(notes)
    problems = [
        (splits.of_list(n) or "", p) for n, listed in contents.items() for p in listed.problems
    ]
    return found, problems


def _gives_each_a_split(name: str, listed: Listed) -> bool:
    is_so_named = re.search("split|partition", posixpath.basename(name).lower())
    return bool(is_so_named) and any(listed.files.values())


def _split_by_lists(
    files: Files,
    found: folders.Arrangement,
    contents: Mapping[str, Listed],
    split_tables: Mapping[str, Listed],
    paths: list[str],
) -> folders.Arrangement:
    for name, listed in split_tables.items():
        named = {file: splits.of_folder(rest) for file, rest in listed.files.items()}
        if all(named.values()) and len(split_tables) == 1 and not listed.problems:
            files.account.use("lists of splits", files.storage, [name])
            return split_by_names(found, named, files.options.answer)
    if lists := {name: listed for name, listed in contents.items() if splits.of_list(name)}:
        unplaced = found.outside if any(found.splits) else paths
        groups = file_lists.of_splits(files, lists, unplaced)
        members = {s: [each for each in g if isinstance(each, str)] for s, g in groups.items()}
        kept = splits.without_unions(members, files.options.split)
        return folders.regroup(found, {split: members[split] for split in kept})
    return found


def split_by_names(
    found: folders.Arrangement, named: Mapping[str, str | None], answer: splits.Answer
) -> folders.Arrangement:
    """Put files in the splits that a column names, unless their folders already give splits."""
    if any(found.splits) or not answer.splits or len(set(named.values()) - {None}) < 2:
        return found
    groups = defaultdict(list)
    for file in found.splits[""]:
        if split := named.get(file.name) or answer.default:
            groups[split].append(file.name)
    return folders.regroup(found, groups)


def _labels_from_lists(
    files: Files,
    lists: Mapping[str, Listed],
    by_folders: Mapping[str, str | None],
    classes: Collection[str] | None,
) -> dict[str, str]:
    """Read the class after each file's name, for the files whose folders give none.

    Beside class folders, a number means the class whose files the lists give that number.
    """
    meanings = defaultdict(set, {label: {label} for label in classes or ()})
    for listed in lists.values():
        for file, rest in listed.files.items():
            if rest and (label := by_folders.get(file)):
                meanings[rest.split()[0]].add(label)
    labels: dict[str, str] = {}
    for name, listed in lists.items():
        for file, rest in listed.files.items():
            if not rest or by_folders.get(file):
                continue
            word, *more = rest.split()
            meant = meanings[word] if classes else set() if more else {word}
            if len(meant) != 1 or labels.setdefault(file, min(meant)) not in meant:
                wanted = "the name of one class folder" if classes else "one class"
                raise SourceError(
                    f"{files.storage.url(name)} gives {file} {rest!r:.80}, which is not "
                    f"{wanted}. Mend it, convert it as a table with --image-column, or leave it "
                    "out with --exclude."
                )
        if any(listed.files.values()):
            files.account.use("lists of classes", files.storage, [name])
    return labels
