"""Text files that name a source's files, one on each line, to give them a split or a class."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from shards.format import splits

from ..files import names
from ..files.gallery import endings
from ..files.source_files import Files, head_of, text_of
from ..jobs.tasks import Problem

_EXTENSIONS = (".txt", ".lst", ".list")
_LIST_NAME = re.compile(r"label|annotation|ground_?truth|split|partition")
_FIRST_WORD = re.compile(r"([^\s,;]+)[\s,;]*(.*)", re.DOTALL)
_HEAD_BYTES = 4096


class Lookup:
    """Finds files by the ends of their paths, whatever their extensions and letter case."""

    def __init__(self, paths: Iterable[str]) -> None:
        # By the stem, and by the parent folder with the stem.
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        self._parents = set()
        for path in paths:
            parent, stem = _parent_and_stem(path)
            self._parents.add(parent)
            self._by_ending[stem].append(path)
            self._by_ending[f"{parent}/{stem}"].append(path)

    def find(self, given: str) -> list[str]:
        """Find the files that a path may mean. It may start with folders of another machine."""
        given = names.cleaned(given)
        has_extension = names.medium_of(given) or names.extension(given) == "xml"
        parent, stem = _parent_and_stem(given if has_extension else f"{given}.x")
        # cat/1 is never dog/1, but JPEGImages/1.jpg may stand for Annotations/1.xml.
        is_placed = parent and parent in self._parents
        found = self._by_ending.get(f"{parent}/{stem}" if is_placed else stem, [])
        for ending in endings(given) if len(found) > 1 else ():
            if closer := [
                n for n in found if ending in endings(n if has_extension else names.stem(n))
            ]:
                return closer
        return found

    def parse(self, line: str) -> tuple[list[str], str]:
        """Return the files that a line may name, and the rest of the line."""
        if (found := self.find(line)) or not (parts := _FIRST_WORD.fullmatch(line)):
            return found, ""
        if (found := self.find(parts[1])) or len(words := line.rsplit(maxsplit=1)) < 2:
            return found, parts[2]
        return self.find(words[0]), words[1]


def _parent_and_stem(path: str) -> tuple[str, str]:
    folder, _, stem = names.folded(names.stem(path)).rpartition("/")
    return folder.rpartition("/")[2], stem


class Listed(NamedTuple):
    """What one list says."""

    files: dict[str, str]  # Each with the rest of its line.
    problems: list[Problem]


def read(files: Files, name: str, lookup: Lookup, noun: str, notes: list[str]) -> Listed:
    """Read a list of files. A test list's files may be absent, since they are published apart."""
    listed, absent = Listed({}, []), []
    is_test = splits.kind(splits.of_list(name) or "") == "test"
    lines = text_of(files.storage, name, files.options.encoding).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        found, rest = lookup.parse(line) if line else ([], "")
        if len(found) == 1:
            listed.files[found[0]] = rest
        elif not found and is_test and line:
            absent.append(line)
        elif line:
            what = f"could be {names.some(found)}" if found else f"has no {noun}"
            where = f"{files.storage.url(name)}, line {number}"
            listed.problems.append(Problem(where, f"{line!r:.200} {what}"))
    notes += [f"{name} lists {names.some(absent)}, with no {noun}."] * bool(absent)
    return listed


def candidates(files: Files, paths: Iterable[str], taken: Container[str] = ()) -> list[str]:
    """Find the text files that are named like lists, and not after a file at `paths`."""
    found = [
        entry.name
        for entry in files.non_images
        if entry.name not in taken
        and entry.name.lower().endswith(_EXTENSIONS)
        and (splits.of_list(entry.name) or _LIST_NAME.search(entry.name.rpartition("/")[2].lower()))
    ]
    stems = {_parent_and_stem(path)[1] for path in paths} if found else set()
    return [name for name in found if _parent_and_stem(name)[1] not in stems]


def that_name_files(files: Files, lists: Iterable[str], lookup: Lookup) -> list[str]:
    """Return those of some text files whose first lines name files."""
    heads = {
        name: head_of(files.storage, name, _HEAD_BYTES, files.options.encoding) for name in lists
    }
    return [
        name
        for name, head in heads.items()
        if any(lookup.parse(line.strip())[0] for line in head.replace("\0", "").splitlines())
    ]


def of_splits(
    files: Files, lists: Mapping[str, Listed], paths: Iterable[str]
) -> dict[str, list[str | Problem]]:
    """Return each split that the lists give: its lists' problems, and then its files."""
    files.account.use("lists of splits", files.storage, lists)
    members = {name: listed.files for name, listed in lists.items()}
    groups: dict[str, list[str | Problem]] = {}
    for split, found in splits.from_lists(members, paths, files.options.answer).items():
        split_lists = (listed for name, listed in lists.items() if splits.of_list(name) == split)
        groups[split] = [
            *(problem for each in split_lists for problem in each.problems),
            *sorted(found),
        ]
    return {split: group for split, group in groups.items() if group}
