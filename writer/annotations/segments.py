"""Lists of segments as a split: each recording is one item, with all the segments that it has."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shards.errors import SampleError, SourceError
from shards.format import media, splits, tar
from shards.format.recordings import excerpt
from shards.format.recordings.excerpt import Excerpt, Span

from ..files.source_files import Files
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..output import media_fields
from ..source import Split
from ..tables import times
from ..tables.linked import Linked

_SEGMENT_BYTES = 6 * tar.RECORD
_FOLDERS_ABOVE = 4


class ListedRecording(NamedTuple):
    """A recording, as a list names it."""

    key: str
    listed_in: str  # The file from whose folder its paths start.
    paths: tuple[tuple[media.Medium, str], ...]  # A sound, a video, or one of each.


class Segment(NamedTuple):
    where: str  # For messages: its file and line.
    key: str
    recording: ListedRecording
    start: float
    end: float | None  # None stands for the end of the recording.
    fields: Mapping[str, Any]
    columns: Mapping[str, Any]
    channels: tuple[int, ...] | None = None
    rounds_ends: bool = False  # Whether its end, and not its length, is rounded to a whole sample.


def split_names(groups: Sequence[str], options: Options) -> list[str]:
    """Name a split for each folder or set of lists, by the words in which their paths differ.

    So `train_clean_100` and `train_clean_360` stay separate splits, as in their recipe.
    """
    if len(groups) < 2 or not options.splits:
        return [""] * len(groups)
    words = [re.split("[/_.]", group) for group in groups]
    while all(
        group_words[1:] and group_words[0] == words[0][0] and not splits.kind(group_words[0])
        for group_words in words
    ):
        words = [group_words[1:] for group_words in words]
    return ["_".join(filter(None, group_words)) or "all" for group_words in words]


def splits_of(
    files: Files,
    listed: Mapping[str, Sequence[Segment | Problem]],
    known: Iterable[ListedRecording],
    **more: Any,
) -> list[Split]:
    """Make a split of each list. `known` recordings may lack segments. `more` goes to `Split`."""
    grouped: dict[str, dict[ListedRecording, list[Segment]]] = {
        name: defaultdict(list) for name in listed
    }
    for name, entries in listed.items():
        for segment in (each for each in entries if isinstance(each, Segment)):
            grouped[name][segment.recording].append(segment)
    used = [named for entries in grouped.values() for named in entries]
    linked = _locate_recordings(files, dict.fromkeys([*used, *(known := list(known))]))
    account = files.account

    def urls(recordings: Iterable[ListedRecording]) -> list[str]:
        return [u for _, at, paths in recordings for u in linked.urls(at, (p for _, p in paths))]

    account.use_listed("recordings", urls(used))
    account.revise("of which no segment is listed", account.unclaimed(urls(known)), "")
    found = []
    for name, entries in listed.items():
        problems = [Item(each.where, 0, each, 0) for each in entries if isinstance(each, Problem)]
        items, count = _items(problems, grouped[name], linked), len(entries) - len(problems)
        found.append(
            Split(name=name, items=items, make=partial(_make, linked), count=count, **more)
        )
    return found


def _locate_recordings(files: Files, recordings: Iterable[ListedRecording]) -> Linked:
    """Find where the recordings lie. Recipes name them from a folder above the lists."""
    paths_by_list: dict[str, list[str]] = defaultdict(list)
    for named in recordings:
        paths_by_list[named.listed_in] += [path for _, path in named.paths]
    linked = Linked.of(files, dict(paths_by_list), in_memory=False)
    roots = [*("../" * count for count in range(1, _FOLDERS_ABOVE + 1)), os.getcwd()]
    if os.path.isabs(files.storage.url()) and not files.options.images:
        for name, paths in paths_by_list.items():
            trials = (replace(linked, below={**linked.below, name: root}) for root in roots)
            if linked.none_found({name: paths}):
                linked = next((t for t in trials if not t.none_found({name: paths})), linked)
    return linked


def _items(
    problems: list[Item], by_recording: Mapping[ListedRecording, list[Segment]], linked: Linked
) -> Iterator[Item]:
    yield from problems
    for (_, listed_in, paths), segments in by_recording.items():
        size = sum(linked.size(listed_in, path) or 0 for _, path in paths)
        value = segments, [linked.stamp(listed_in, path) for _, path in paths]
        yield Item(segments[0].where, size + _SEGMENT_BYTES * len(segments), value, len(segments))


def _make(linked: Linked, value: tuple[list[Segment], Any] | Problem) -> Iterator[Record | Problem]:
    if isinstance(value, Problem):
        yield value
        return
    segments, opened = value[0], list[tuple[Any, Excerpt]]()
    name, listed_in, paths = segments[0].recording
    for medium, path in paths:
        try:
            file: Any = media_fields.checked(medium, linked.read(listed_in, path, medium.name))
        except (SampleError, SourceError) as error:
            yield from (
                Problem(each.where, f"its recording {path!r:.200}: {error}") for each in segments
            )
            return
        opened.append((file, replace(excerpt.excerpt_of(medium, file.data), name=name)))
    for segment in segments:
        sample = {"__key__": segment.key, **segment.fields}
        try:
            for file, whole in opened:
                span = _span(segment, file.header)
                if (
                    len(segments) > 1
                    or span.channels
                    or not times.covers(span, file.header.duration)
                ):
                    file = _cut_segment(whole, span)
                sample[whole.medium.name] = file
        except SampleError as error:
            yield Problem(segment.where, str(error))
        else:
            place = name, span.start, round(span.start + file.header.duration, 9)
            yield sample, dict(zip(excerpt.COLUMNS, place, strict=True)) | dict(segment.columns)


def _span(segment: Segment, header: Any) -> Span:
    start, end = segment.start, header.duration if segment.end is None else segment.end
    if fault := Span(start, end).fault(header.duration):
        raise SampleError(fault)
    if segment.rounds_ends:
        start, end = (
            int(time * header.sample_rate + 0.5 + 1e-8) / header.sample_rate
            for time in (start, end)
        )
    has_all = not hasattr(header, "channels") or segment.channels == tuple(range(header.channels))
    return Span(start, end, None if has_all else segment.channels)


def _cut_segment(whole: Excerpt, span: Span) -> media_fields.Recording:
    part = replace(whole, span=span)
    return media_fields.Recording(part, part.header())
