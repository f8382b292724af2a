"""The formats `images`, `audio` and `video`: files, with what their folders and neighbours say."""

import json
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from shards.errors import OptionError, SourceError
from shards.format import media, splits
from shards.format.media import Medium
from shards.storage import Entry, Storage

from ..annotations import companions, corpora, imagenet, listed_samples, metadata_rows, transcripts
from ..annotations.metadata_rows import Row
from ..files import folders, names, splitting
from ..files.source_files import Files, text_of
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..output import long_files, media_fields
from ..source import Source, Split
from ..transforms.shuffling import shuffle_rank
from . import Format

_NO_ROW = Row()


class _File(NamedTuple):
    name: str
    key: str
    cls: int | None
    sides: dict[str, str]  # The file for each further field.
    row: Row
    entry: Entry  # Lets a rerun see that the file has changed.


def _recognise(medium: Medium, files: Files, options: Options) -> bool:
    if medium is not media.IMAGE:
        return bool(companions.paths_of(medium, files))
    return any(names.is_image(entry.name) for entry in files.entries)


def _read(format: str, medium: Medium, files: Files, options: Options) -> Source:
    """Make a sample for each file."""
    account, storage = files.account, files.storage
    if medium is not media.IMAGE and (options.max_side or options.quality):
        raise OptionError(
            f"--max-side and --quality are for images, and {medium.noun}s are stored as they are. "
            "Leave them out."
        )
    entries = {entry.name: entry for entry in files.entries}
    paths = companions.paths_of(medium, files)
    if not paths:
        raise SourceError(
            f"{storage.url()} has no {medium.noun}s among {names.some(entries)}. "
            "Check the path and the files' extensions."
        )
    sides = names.side_files([entry.name for entry in files.non_images], medium, paths)
    lists = corpora.lists_of(medium, files, paths)
    tables = [entry.name for entry in files.non_images if metadata_rows.is_table(entry.name)]
    tables = [name for name in tables if name not in lists]
    rows = metadata_rows.read(storage, tables, medium, paths, options)
    corpora.add_rows(medium, files, lists, paths, rows)
    found = corpora.arrange(folders.arrange(paths, options.answer), lists, rows, options.answer)
    stated = {name: row.split for name, row in rows.by_file.items()}
    found = listed_samples.split_by_names(found, stated, options.answer)
    taken = imagenet.companions(files)
    found = imagenet.label_validation_images(files, taken, found)
    taken.update(lists, (own.get("txt", "") for own in sides.values()))
    found, faults = listed_samples.apply_lists(files, found, taken, medium.noun)
    chosen = splits.select(found.splits, options.split)
    numbers = {label: number for number, label in enumerate(found.classes)}
    faults += [(_split_of(path, found), problem) for path, problem in rows.problems]

    def items(split: str) -> Iterator[Item]:
        for own, problem in faults:
            if (own if own in found.splits else chosen[0]) == split:
                yield Item(problem.where, 0, problem, 0)
        placed = found.splits[split]
        keyed = list(zip(names.keys_of([file.path for file in placed]), placed, strict=True))
        if options.shuffle is not False:
            keyed.sort(key=lambda pair: shuffle_rank(pair[0], options.seed))
        for key, (name, _, label) in keyed:
            cls, row = None if label is None else numbers[label], rows.by_file.get(name, _NO_ROW)
            file = _File(name, key, cls, sides.get(name, {}), row, entries[name])
            lengths = [entries[each].size for each in (name, *file.sides.values())]
            lengths += [0] * (cls is not None) + [len(v) for v in (row.json, row.text) if v]
            yield Item(storage.url(name), sum(lengths) + 1024 * len(lengths), file)

    notes, described = found.notes + rows.notes, [*tables, *lists]
    if described and (bare := [name for name in paths if name not in rows.by_file]):
        notes.append(f"In no row of {names.some(described)}, but kept: {names.some(bare)}.")
    one = f"{'an' if medium is media.IMAGE else 'a'} {medium.noun}"
    for split, placed in found.splits.items():
        account.use(f"{medium.noun}s", storage, (file.name for file in placed), split)
        beside = (side for file in placed for side in sides.get(file.name, {}).values())
        account.use(f"text or JSON beside {one}", storage, beside, split)
    account.use(f"rows on the {medium.noun}s", storage, described)
    account.leave_out("in no split", storage, found.outside, splitting.NO_SPLIT)
    if medium is not media.IMAGE:
        _leave_out_distant_texts(files, [path for path in paths if path not in sides])
    make = partial(_make, medium, storage, options.encoding)
    metadata = {"classes": found.classes} if found.classes else {}
    return Source(
        format=format,
        splits=[
            Split(name=s, items=items(s), make=make, count=len(found.splits[s]), metadata=metadata)
            for s in chosen
        ],
        notes=notes,
        is_shuffled=True,
    )


def _leave_out_distant_texts(files: Files, bare: list[str]) -> None:
    """Flag transcripts in another folder. They are not matched, since names may repeat."""
    stems = {names.stem(posixpath.basename(path)) for path in bare}
    texts = names.ending_in(files.non_images, "txt", "lab")
    files.account.leave_out(
        "named after a recording in another folder",
        files.storage,
        (name for name in texts if names.stem(posixpath.basename(name)) in stems),
        "Put each transcript beside its recording, or list both in a metadata.csv.",
    )


def _split_of(path: str, found: folders.Arrangement) -> str:
    """Return the split in whose folder a file would lie."""
    return splits.of_path(f"{names.folder(path)}/") or next(
        (split for split in found.splits if f"/{split}/" in f"/{path}"), ""
    )


def _make(
    medium: Medium, storage: Storage, encoding: str | None, file: _File | Problem
) -> Iterator[Record | Problem]:
    if isinstance(file, Problem):
        yield file
        return
    sample: dict[str, Any] = {"__key__": file.key}
    data = long_files.read(medium, storage, file.name, file.entry.size)
    sample[medium.name] = media_fields.checked(medium, data)
    if file.cls is not None:
        sample["cls"] = file.cls
    if file.row.text is not None:
        sample["txt"] = file.row.text
    for field, name in file.sides.items():
        text = text_of(storage, name, encoding).replace("\r\n", "\n")
        # A transcript's last newline is no part of what is said.
        sample[field] = text if medium is media.IMAGE else text.strip()
    if medium is media.AUDIO and "txt" in file.sides:
        is_aligned = "phn" in sample or "wrd" in sample
        sample["txt"] = transcripts.strip_timit_span(
            sample["txt"], sample["audio"].header, is_aligned
        )
    if "json" in sample:
        sample["json"] = _merge_json(sample["json"], file.row.json, storage.url(file.sides["json"]))
    elif file.row.json is not None:
        sample["json"] = file.row.json
    yield sample, file.row.columns


def _merge_json(text: str, row: bytes | None, url: str) -> Any:
    """Make the `json` field from a sample's own JSON file and its row of metadata."""
    try:
        from_file = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{url} is not valid JSON ({error})") from None
    if row is None:
        return text.encode()
    shared = json.loads(row)
    if not isinstance(from_file, dict):
        raise SourceError(f"{url} holds no JSON object, so it cannot be joined with its row")
    if disputed := [name for name in shared if from_file.get(name, shared[name]) != shared[name]]:
        raise SourceError(f"{url} and its row of metadata differ in {names.some(disputed)}")
    return shared | from_file


def _format(name: str, medium: Medium, priority: int, evidence: str) -> Format:
    return Format(
        name=name,
        priority=priority,
        evidence=evidence,
        recognise=partial(_recognise, medium),
        read=partial(_read, name, medium),
        options=("segments", "delimiter", "decimal", "header"),
        claimed=lambda files, options: companions.with_descriptions(files, medium),
        medium=medium,
        media_only=True,
    )


IMAGES = _format("images", media.IMAGE, 70, "there are images, and no annotations")
AUDIO = _format("audio", media.AUDIO, 90, "most files are sounds")
VIDEO = _format("video", media.VIDEO, 91, "most files are videos")
