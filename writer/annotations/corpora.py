"""The lists that corpora keep beside their files, and how those arrange the files."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from shards.format import codecs, media, splits

from ..files import folders, names
from ..files.gallery import endings
from ..files.source_files import Files, head_of
from ..jobs.tasks import Problem
from ..tables.table_files import rows_of
from . import transcripts
from .metadata_rows import Lines, Row, Rows

_HEAD_BYTES = 8192

# The function that reads each list, by the list's name.
Lists = dict[str, Callable[[Files, str], Lines]]


def lists_of(medium: media.Medium, files: Files, paths: Sequence[str]) -> Lists:
    """Find the lists of transcripts or labels for the files of this medium at `paths`."""
    if medium is media.IMAGE or not paths:
        return {}
    if medium is media.VIDEO:
        return {
            name: _read_kinetics
            for name in names.ending_in(files.non_images, "csv")
            if "youtube_id"
            in head_of(files.storage, name, _HEAD_BYTES, files.options.encoding).lower()
        }
    stems = {names.folded(names.stem(posixpath.basename(path))) for path in paths}
    others = (entry.name for entry in files.non_images if not names.medium_of(entry.name))
    return {name: read for name in others if (read := transcripts.reader_of(files, name, stems))}


def add_rows(
    medium: media.Medium, files: Files, lists: Lists, paths: Sequence[str], rows: Rows
) -> None:
    """Read the lists, and add what they say of the files at `paths` to `rows`."""
    by_name = defaultdict(list)
    for path in paths if lists else ():
        name = names.folded(posixpath.basename(path))
        by_name[name].append(path)
        by_name[names.stem(name)].append(path)
    homes = {""} | {
        above for f in set(map(names.folder, paths)) for above in _folder_and_parents(f)
    }
    for name, read in lists.items():
        # A list describes the sounds below it. One in filelists/ describes those beside that
        # folder.
        home = next(filter(homes.__contains__, _folder_and_parents(names.folder(name))), "")
        missing = 0
        for place, wanted, row in read(files, name):
            where = f"{files.storage.url(name)}, {place}"
            base_names = (names.folded(posixpath.basename(names.cleaned(each))) for each in wanted)
            found = next(filter(None, map(by_name.get, base_names)), [])
            if medium is media.AUDIO:
                found = _closest([path for path in found if path.startswith(home)], wanted[0])
            if isinstance(row, str):
                reason = row
            elif not found and medium is media.VIDEO:  # Many of Kinetics' videos are gone.
                missing += 1
                continue
            elif len(found) != 1:
                reason = f"{wanted[0]!r} is " + (
                    f"any of {names.some(found)}" if found else "not among the source's sounds"
                )
            elif joined := _merge_rows(rows.by_file.get(found[0], row), row):
                rows.by_file[found[0]] = joined
                continue
            else:
                reason = f"an earlier line names {wanted[0]!r} too, and says something else of it"
            rows.problems.append((name, Problem(where, reason)))
        if missing:
            rows.notes.append(f"{name} lists {missing:,} videos that the source does not have.")


def _folder_and_parents(folder: str) -> list[str]:
    """Return a folder and those above it, each with a final slash."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:depth]) + "/" for depth in range(len(parts), 0, -1)]


def _closest(namesakes: list[str], given: str) -> list[str]:
    """Pick the files that share the most folders with a path, perhaps from another machine."""
    for ending in endings(names.folder(names.cleaned(given))) if len(namesakes) > 1 else ():
        if found := [n for n in namesakes if ending in endings(names.folder(n))]:
            return found if ending else namesakes
    return namesakes


def _merge_rows(earlier: Row, row: Row) -> Row | None:
    """Merge two rows on one file, as from a full list and a split's. None if they disagree."""
    if earlier == row:
        return row
    agree = row.text is not None and row.text == earlier.text
    if not agree or len({earlier.split, row.split} - {None}) > 1:
        return None
    return earlier._replace(split=earlier.split or row.split)


def arrange(
    found: folders.Arrangement, lists: Lists, rows: Rows, answer: splits.Answer
) -> folders.Arrangement:
    """Rearrange files by these lists. Their folders are then speakers or mere containers."""
    if not lists:
        return found
    labelled = any(row.label for row in rows.by_file.values())
    listed_splits = len({row.split for row in rows.by_file.values()}) > 1
    is_librispeech = next(iter(lists)).lower().endswith(".trans.txt")
    namesakes = Counter(map(posixpath.basename, rows.by_file))
    placed = defaultdict(list)
    for split, files in found.splits.items():
        for name, path, label in files:
            row = rows.by_file.get(name, Row())
            if is_librispeech:
                new_split = _subset_of(name) or split
                path, label = posixpath.basename(name), None
            else:
                new_split = split or (listed_splits and row.split) or ""
                if row.text is not None and namesakes[posixpath.basename(name)] == 1:
                    path = posixpath.basename(name)
                label = row.label if labelled else label
            placed[new_split if answer.splits else ""].append(folders.Placed(name, path, label))
    if answer.default is not None and any(placed) and "" in placed:
        placed[answer.default] += placed.pop("")
    outside = found.outside + [f.name for f in placed.pop("", [])] if any(placed) else found.outside
    classes = sorted({file.label for files in placed.values() for file in files if file.label})
    notes = [f"Splits: {', '.join(sorted(placed))}."] if any(placed) else []
    if classes:
        notes.append(f"Classes: {names.some(classes, 5)}.")
    return folders.Arrangement(dict(sorted(placed.items())), classes, notes, outside)


def _subset_of(name: str) -> str | None:
    """Return the folder above LibriSpeech's speakers and chapters, such as `train-clean-100`."""
    subset = "".join(name.split("/")[-4:-3])
    return subset if splits.of_path(subset) else None


def _read_kinetics(files: Files, name: str) -> Lines:
    """Read Kinetics' CSV. A video is named after its YouTube id, with or without its times."""
    for number, given in enumerate(rows_of(files.storage, name, files.options), 1):
        row = {column.lower(): value for column, value in given.items()}
        video, times = str(row.get("youtube_id")), [row.get("time_start"), row.get("time_end")]
        wanted = [video]
        if all(isinstance(time, int | float) for time in times):
            wanted.insert(0, f"{video}_{times[0]:06.0f}_{times[1]:06.0f}")
        label = str(row["label"]).strip() if row.get("label") is not None else None
        split = splits.of_folder(str(row.get("split"))) or splits.of_path(name)
        yield f"row {number}", wanted, Row(codecs.encode("json", given), label=label, split=split)
