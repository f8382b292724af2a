"""Finding splits in the names of files and folders, for every format. Nothing here reads a file.

`group` is for files that each hold many samples, such as tables and tars. `of_samples` is for files
that are one sample each, whose folders may as well be classes. `of_list` and `from_lists` are for
lists beside the data. Where a word may or may not be a split, they raise UnsureError, and an
Answer settles it.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from shards.errors import OptionError, SourceError

_KINDS = {
    **dict.fromkeys(("trainval", "train_val", "train-val"), "trainval"),
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "val"),
    **dict.fromkeys(("testing", "test-dev", "test"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
}
_WORD = "|".join(_KINDS)
_FOLDER = re.compile(rf"(?:seg_)?({_WORD})(?:[-_ ]?(?:\d+|set|data|images))?")
_IN_NAME = re.compile(
    rf"(?<![a-z])((?:{_WORD})(?:[-_]?(?:19|20)\d\d(?!\d))?)(?:set|data|images|list|annot)?(?![a-z])"
)
_HINT = re.compile(_WORD)  # Far quicker to look for, among a million names.
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SAFE = re.compile(r"[^\W_][\w.-]*")  # A split's name becomes that of a folder.
_PART = re.compile(r"(?:.*/)?(\w[\w.-]*?)-(\d{5})-of-(\d{5})\b.*")
_PROBES = 128  # So many of the samples' names are tried before all of them are searched.
_MOST_BY_CHANCE = 10  # So many samples may happen to have a word such as "test" in their names.


class UnsureError(SourceError):
    """Some names may or may not be those of splits. Whoever catches it adds how to answer."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What the user has said about the words that may name splits."""

    splits: bool = True  # False makes one dataset of everything.
    default: str | None = None  # The words do name splits, and the other files go to this one.

    def __post_init__(self) -> None:
        if self.default is not None and not self.splits:
            raise OptionError("--default-split cannot go with --no-splits. Give one of the two.")
        if self.default is not None and not _SAFE.fullmatch(str(self.default)):
            raise OptionError(f"{self.default!r} cannot name a split. Use letters and digits.")


UNANSWERED = Answer()


def of_folder(name: str) -> str | None:
    """Return the split that a folder is named after, as `Train`, `val2017` and `split=test` are."""
    name = name.lower()
    if name.startswith("split=") and _SAFE.fullmatch(name[6:]):
        return name[6:]
    return name if _FOLDER.fullmatch(name) else None


def of_path(path: str) -> str | None:
    """Return the split in a file's name, as in `instances_val2017.json`, or else in a folder's."""
    folder, _, name = path.rpartition("/")
    return _first_split_word(name) or _innermost_split(folder)


def kind(name: str) -> str | None:
    """What a split is for, however it is spelled: `validation` and `val2017` both give `val`."""
    found = _FOLDER.fullmatch(name.lower().removeprefix("split="))
    return _KINDS[found[1]] if found else None


def select(names: Collection[str], wanted: str | None) -> list[str]:
    """Choose the splits to convert: all, or the one that `--split` names. `val` finds `val2017`."""
    if wanted is None:
        return list(names)
    if not any(names):
        raise OptionError(f"The source has no splits, so none is {wanted!r}. Leave out --split.")
    word = str(wanted).lower()
    found = [name for name in names if name.lower() == word]
    found = found or [name for name in names if word in _KINDS and kind(name) == _KINDS[word]]
    if len(found) != 1:
        raise OptionError(f"--split must be one of {', '.join(names)}; got {wanted!r}.")
    return found


def _split_words(name: str) -> list[str]:
    if not _HINT.search(lowered := name.lower()):
        return []
    return _IN_NAME.findall(lowered if lowered == name else _CAMEL.sub("_", name).lower())


def _first_split_word(name: str) -> str:
    return next(iter(_split_words(name)), "")


def _kinds(names: Iterable[str]) -> set[str | None]:
    return set(map(kind, set(names) - {""}))


@lru_cache(maxsize=4096)
def _innermost_split(folder: str) -> str | None:
    return next(filter(None, map(of_folder, reversed(folder.split("/")))), None)


def _a_few(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _group_by_split(named: Mapping[str, str], answer: Answer) -> dict[str, list[str]]:
    """Group paths, given the split of each, which is "" where its name has none."""
    groups = defaultdict(list)
    for path, split in named.items():
        groups[split].append(path)
    if "" in groups and len(groups) > 1:
        if answer.default is None:
            worded = [path for path, split in named.items() if split]
            raise UnsureError(
                f"There is a split's name in {_a_few(worded)}, but none in {_a_few(groups[''])}."
            )
        return _group_by_split(
            {path: split or answer.default for path, split in named.items()}, answer
        )
    return dict(sorted(groups.items()))


# Files that hold many samples


def group(paths: Collection[str], answer: Answer = UNANSWERED) -> dict[str, list[str]]:
    """Return the files of each split in the given order, or all under "" if none names a split.

    A partition such as `split=test/` counts first, then a folder such as `test/`, then a word in
    the file's name, and last a word in a folder's. UnsureError if only some files name a split.

    Example:
        >>> group(["data/train-0.parquet", "data/train-1.parquet", "test/0.parquet"])
        {'test': ['test/0.parquet'], 'train': ['data/train-0.parquet', 'data/train-1.parquet']}
    """
    if not answer.splits:
        return {"": list(paths)}
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)
    shared = len(posixpath.commonprefix([f"{folder}/" for folder in by_folder]).rpartition("/")[0])
    stems, named = _splits_of_series(paths), dict[str, str]()
    for folder, inside in by_folder.items():
        by_name = {
            path: stems.get(path) or _only_split_word(path, len(paths) > 1) for path in inside
        }
        partition = next((f for f in folder.lower().split("/") if f.startswith("split=")), "")
        if split := of_folder(partition):
            named |= dict.fromkeys(inside, split)
        elif split := _innermost_split(folder):
            named |= _splits_in_folder(split, by_name)
        else:
            word = next(
                filter(None, map(_first_split_word, reversed(folder[shared:].split("/")))), ""
            )
            named |= {path: split or word for path, split in by_name.items()}
    return _group_by_split({path: named[path] for path in paths}, answer)


def missing_parts(paths: Iterable[str]) -> list[str]:
    """List the absent files of series such as `train-00003-of-00010.parquet`."""
    series: dict[tuple[str, int], tuple[str, set[int]]] = {}
    for part in _match_series(paths):
        before, after = part[0][: part.start(2)], part[0][part.end(2) :]
        series.setdefault((before, int(part[3])), (after, set()))[1].add(int(part[2]))
    return [
        f"{before}{number:05d}{after}"
        for (before, total), (after, found) in series.items()
        for number in range(total in found, total + (total in found))  # Some count from 1.
        if number not in found
    ]


def _match_series(paths: Iterable[str]) -> list[re.Match[str]]:
    return [part for path in paths if "-of-" in path and (part := _PART.fullmatch(path))]


def _only_split_word(path: str, refuse_several: bool) -> str:
    words = _split_words(path.rpartition("/")[2])
    if refuse_several and len(words) > 1 and len(_kinds(words)) > 1:
        raise UnsureError(f"The name of {path} has the words of several splits.")
    return words[0] if words else ""


def _splits_of_series(paths: Iterable[str]) -> dict[str, str]:
    """Take the whole name before `-00000-of-` as the split, where its usual word is not enough.

    Hugging Face puts any split's name there, and test_matched is not test_mismatched.
    """
    stems = {part[0]: part[1].lower() for part in _match_series(paths)}
    words = {stem: _first_split_word(stem) for stem in set(stems.values())}
    if len(words) < 2 or not any(words.values()):
        return {}
    are_distinct = len(set(words.values()) - {""}) == len(words)
    return {} if are_distinct and not any(map(str.startswith, words, words.values())) else stems


def _splits_in_folder(split: str, words: dict[str, str]) -> dict[str, str]:
    """Return the split of each file in a split's folder.

    `train/dev-docs.jsonl` is training data.
    """
    kinds = _kinds(map(_first_split_word, set(words.values())))
    if all(words.values()) and (len(kinds) > 1 or kinds == {kind(split)}):
        return words
    return {
        path: word
        if word and of_folder(posixpath.basename(path).partition(".")[0]) and len(words) > 1
        else split
        for path, word in words.items()
    }


# Files that are one sample each


class Placement(NamedTuple):
    """Where samples' files belong."""

    splits: dict[str, dict[str, str]]  # Each split's files, with their paths less its folder.
    outside: list[str]  # The files that are in no split, although others are.


def of_samples(paths: Sequence[str], answer: Answer = UNANSWERED) -> Placement:
    """Sort files into splits by their folders, at any depth, or else by their own names.

    Example:
        >>> of_samples(["cat/train/1.jpg", "cat/test/2.jpg"]).splits["test"]
        {'cat/test/2.jpg': '2.jpg'}
    """
    if not answer.splits:
        return Placement({"": dict(zip(paths, paths, strict=True))}, [])
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)
    if not (found := _split_folders(by_folder, answer)):
        groups = _group_by_file_name(paths, answer)
        return Placement(
            {s: dict(zip(files, files, strict=True)) for s, files in groups.items()}, []
        )
    above = posixpath.join(posixpath.commonpath([*map(posixpath.dirname, found)]), "")
    placement = Placement({found[folder].split: {} for folder in sorted(found)}, [])
    for folder, inside in by_folder.items():
        while folder and folder not in found:
            folder = folder.rpartition("/")[0]
        if folder:
            kept, cut = found[folder].kept.removeprefix(above), len(folder) + 1
            placement.splits[found[folder].split].update(
                {path: kept + path[cut:] for path in inside}
            )
        elif answer.default is not None:
            files = placement.splits.setdefault(answer.default, {})
            files.update({path: path.removeprefix(above) for path in inside})
        else:
            placement.outside.extend(inside)
    if (
        placement.outside
        and list(placement.splits) == ["train"]
        and "train" not in map(str.lower, found)
    ):
        return of_samples(paths, Answer(splits=False))  # As in vehicles/train beside pets/cat.
    return placement


class _Folder(NamedTuple):
    split: str
    kept: str  # What stays of its path in those of its files.


def _split_folders(folders: Collection[str], answer: Answer) -> dict[str, _Folder]:
    """Find the folders that are splits. Each set of siblings is judged alone, from the top down."""
    everything = "\n".join(folders).lower()
    if "split=" not in everything and not _HINT.search(everything):
        return {}
    below: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            below[folder].add(name)
    found, doubtful, parents = {}, [], [""]
    while parents:
        parent = parents.pop()
        prefix = posixpath.join(parent, "")
        inner = {name: below.get(prefix + name, set()) for name in sorted(below[parent])}
        named = _splits_among(inner)
        unsure = {} if named else _maybe_splits_among(inner)
        doubtful += [prefix + name for name in unsure]
        for name, subfolders in inner.items():
            holds_splits = len(subfolders) > 1 and all(map(of_folder, subfolders))
            if name in named and not holds_splits:
                found[prefix + name] = _Folder(named[name], prefix)
            elif name in unsure:
                kept = prefix if of_folder(name) else f"{prefix}{name}/"
                found[prefix + name] = _Folder(unsure[name], kept)
            elif subfolders:
                parents.append(prefix + name)
    if doubtful and answer.default is None:
        raise UnsureError(f"The folders {_a_few(sorted(doubtful))} may be splits, or classes.")
    return found


def _splits_among(siblings: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return the split of each sibling folder, given its subfolders.

    Beside `bus`, `train` is none.
    """
    named = [name for name in siblings if of_folder(name)]
    is_evidence = len(named) > 1 or any(len(siblings) == 1 or len(siblings[n]) > 1 for n in named)
    if is_evidence and 2 * len(named) >= len(siblings):
        spelled = {name: of_folder(name) or name for name in siblings}
        is_distinct = len(set(spelled.values())) == len(spelled)  # Train may lie beside train.
        return spelled if is_distinct else {name: name for name in siblings}
    if len(siblings) < 2 or not all(map(_first_split_word, siblings)):
        return {}
    words = {name: _first_split_word(name) for name in siblings}
    if len({name.lower().replace(word, "", 1) for name, word in words.items()}) == 1:
        return words  # Such as img_train and img_val.
    if len(_kinds(words.values())) > 1 and all(siblings.values()):
        return {name: name.lower() for name in siblings}  # Such as train-clean-100 and dev-other.
    return {}


def _maybe_splits_among(siblings: Collection[str]) -> dict[str, str]:
    """Find folders that may be splits. As classes, they would put test data into training."""
    named = {name: split for name in siblings if (split := of_folder(name))}
    if _kinds(named.values()) - {"train"}:
        return named
    words = {name: word for name in siblings if (word := _first_split_word(name))}
    plain = {name.lower() for name in siblings}
    has_twin = any(
        name.lower().replace(w, "", 1).strip("-_ ") in plain for name, w in words.items()
    )
    kinds = _kinds(words.values())
    are_many = len(kinds) > 1 and 2 * len(words) >= len(siblings)
    return words if are_many or (has_twin and kinds - {"train"}) else {}


def _group_by_file_name(paths: Sequence[str], answer: Answer) -> dict[str, list[str]]:
    """Find splits as in `train_001.jpg` and `test_001.jpg`. A lone `test.jpg` is none."""
    probes = [*paths[:: len(paths) // _PROBES + 1], *paths[-1:]]
    if any(_first_split_word(path.rpartition("/")[2]) for path in probes):
        named = {path: _first_split_word(path.rpartition("/")[2]) for path in paths}
        counts = Counter(named.values())
        held_out = sum(count for word, count in counts.items() if word and kind(word) != "train")
        are_most = len(_kinds(counts)) > 1 and 2 * counts[""] <= len(paths)
        if are_most or (counts[""] and held_out > max(_MOST_BY_CHANCE, len(paths) // 20)):
            return _group_by_split(named, answer)
    return {"": list(paths)}


# Lists beside the data


def of_list(path: str) -> str | None:
    """Return the split that a file may list, as `train.txt` and `testlist01.txt` do."""
    stem = path.rpartition("/")[2].rpartition(".")[0]
    if not (words := _split_words(stem)):
        return None
    return of_folder(stem) or (words[0] if len(_kinds(words)) == 1 else None)


def from_lists(
    lists: Mapping[str, Collection[str]], paths: Iterable[str], answer: Answer = UNANSWERED
) -> dict[str, set[str]]:
    """Return the files of each split, given those that each list names, and all the `paths`.

    If only held-out files are listed, as in Speech Commands, the others are `train`.
    """
    groups: dict[str, set[str]] = defaultdict(set)
    for name, listed in lists.items():
        groups[of_list(name) or ""].update(listed)
    training = [name for name in lists if kind(of_list(name) or "") == "train"]
    held_out = [name for name in lists if kind(of_list(name) or "") not in ("train", "trainval")]
    for one in training:
        members = set(lists[one])
        for other in held_out:
            if both := members.intersection(lists[other]):
                raise SourceError(
                    f"{one} and {other} both list {_a_few(sorted(both))}, so held-out data would "
                    "be trained on. If the lists are of several folds, keep one with --exclude."
                )
    default = answer.default or ("train" if len(held_out) == len(lists) else None)
    if default and (rest := set(paths).difference(*groups.values())):
        groups[default] |= rest
    return dict(sorted(groups.items()))


def without_unions(names: Collection[str], wanted: str | None) -> list[str]:
    """Drop `trainval` where it only repeats `train` and `val`, unless a split is asked for."""
    repeats = wanted is None and {"train", "val"} <= _kinds(names)
    return [name for name in names if not (repeats and kind(name) == "trainval")]
