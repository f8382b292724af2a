"""Sounds and videos with SRT or WebVTT files beside them. Each cue becomes a sample."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from shards.errors import SourceError
from shards.format import media

from ..annotations import companions, segments
from ..annotations.segments import ListedRecording, Segment
from ..files import folders, names, text_lines
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from ..tables.times import clock_seconds
from . import Format

_TIMING = re.compile(r"(\d+:[\d:.,]+)\s*-->\s*(\d+:[\d:.,]+)(?:\s.*)?")
_LONGEST_TIMING = 80
# What is meant as a cue's times, even if it is mistyped.
_ANY_TIMING = re.compile(r"\d+:\d+:\d\S*\s*[-\u2013\u2014]|\d:[\d:.,]+\s*-+>|-->\s*\d+:\d")
_MARKUP = re.compile(r"</?(?:[ibuscv]|font|lang|ruby)(?:[. ][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.I)
# A ruby annotation, which only repeats its base text.
_READING = re.compile(r"<rt>[^<]*(?:</rt>)?")
_VOICE = re.compile(r"<v(?:\.[^ <>]*)? ([^<>]+)>")
_NO_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")


class _Cue(NamedTuple):
    line: int
    timing: str
    text: list[str]


def _pairs(
    files: Files,
) -> tuple[dict[str, dict[str, str]], dict[str, list[tuple[media.Medium, str]]]]:
    """Return the subtitles by language, and the recordings, both by path without extension."""
    subtitles: dict[str, dict[str, str]] = defaultdict(dict)
    recordings: dict[str, list[tuple[media.Medium, str]]] = defaultdict(list)
    if listed := names.ending_in(files.non_images, "srt", "vtt"):
        for medium in media.RECORDED:
            for stem, path in {
                names.stem(p): p for p in companions.paths_of(medium, files)
            }.items():
                recordings[stem].append((medium, path))
    for name in sorted(listed, key=names.extension):
        stem, language = names.stem(name), ""
        for _ in range(2):  # As in talk.en.srt, talk.mp4.srt and talk.mp4.en.srt.
            if stem not in recordings:
                language = language or names.extension(stem) * (not names.medium_of(stem))
                stem = names.stem(stem)
        if stem in recordings:
            # WebVTT names speakers, so it replaces the same subtitles as SRT.
            subtitles[stem][language] = name
    return subtitles, recordings


def _recognise(files: Files, options: Options) -> bool:
    subtitles, recordings = _pairs(files)
    pictures = len(files.entries) - len(files.non_images)  # A download has a thumbnail for each.
    return options.segments and 2 * len(subtitles) >= max(len(recordings), pictures, 1)


def _read(files: Files, options: Options) -> Source:
    (subtitles, recordings), storage = _pairs(files), files.storage
    if not subtitles:
        raise SourceError(f"{storage.url()} has no SRT or WebVTT file beside a sound or a video.")
    found = folders.arrange([recordings[stem][0][1] for stem in sorted(subtitles)], options.answer)
    listed: dict[str, list[Segment | Problem]] = {}
    for split, placed in found.splits.items():
        for name, path, label in placed:
            stem = names.stem(name)
            named = ListedRecording(names.stem(path), "", tuple(recordings[stem]))
            fields = {} if label is None else {"cls": found.classes.index(label)}
            files.account.use("recordings", storage, (path for _, path in named.paths), split)
            files.account.use("subtitles", storage, subtitles[stem].values(), split)
            for language, file in sorted(subtitles[stem].items()):
                listed.setdefault(split, []).extend(_segments(files, file, named, language, fields))
    bare = (path for stem in recordings.keys() - subtitles for _, path in recordings[stem])
    remedy = "Add their subtitles, or store all the files whole with --no-segments."
    files.account.leave_out("without subtitles", storage, bare, remedy)
    metadata = {"classes": found.classes} if found.classes else {}
    splits = segments.splits_of(files, listed, (), metadata=metadata)
    return Source(format="subtitles", splits=splits, notes=found.notes)


def _segments(
    files: Files, name: str, named: ListedRecording, language: str, fields: dict[str, Any]
) -> Iterator[Segment | Problem]:
    url, is_vtt, number = files.storage.url(name), names.extension(name) == "vtt", 0
    for number, (line, timing, lines) in enumerate(_cues(files, name, is_vtt), 1):
        where, match = f"{url}, line {line}", _TIMING.fullmatch(timing)
        start, end = map(clock_seconds, match.groups()) if match else (None, None)
        if start is None or end is None:
            yield Problem(where, f"{timing!r:.80} is not like 00:01:02,500 --> 00:01:04,000")
            continue
        text = " ".join(lines)
        columns = {"language": language} if language else {}
        if len(voices := set(_VOICE.findall(text))) == 1:
            columns["speaker"] = html.unescape(voices.pop().strip())
        text = _MARKUP.sub("", _READING.sub("", text))
        text_field = {"txt": (html.unescape(text) if is_vtt else text).strip()}
        key = "/".join(filter(None, (named.key, language, f"{number:05d}")))
        yield Segment(where, key, named, start, end, fields | text_field, columns)
    if not number:
        yield Problem(url, "it has no cue, which starts like 00:01:02,500 --> 00:01:04,000")


def _cues(files: Files, name: str, is_vtt: bool) -> Iterator[_Cue]:
    """Yield the cues. Each ends at the next one's times, since blank lines are unreliable."""
    cue = None
    for number, line in enumerate(text_lines.read(files.storage, name, files.options), 1):
        line = line.lstrip("\ufeff").strip()
        if _ANY_TIMING.search(line[:_LONGEST_TIMING]):
            if cue is not None:
                yield cue._replace(text=_spoken_lines(_without_label(cue.text, is_vtt), is_vtt))
            cue = _Cue(number, line, [])
        elif cue is not None:
            cue.text.append(line)
    if cue is not None:
        yield cue._replace(text=_spoken_lines(cue.text, is_vtt))


def _without_label(lines: list[str], is_vtt: bool) -> list[str]:
    """Remove the next cue's number or name from the end of a cue's lines."""
    filled = [place for place, line in enumerate(lines) if line]
    if not filled:
        return lines
    last = filled[-1]
    is_next, starts_block = last == len(lines) - 1, last > 0 and not lines[last - 1]
    if is_vtt:
        is_label = is_next and starts_block
    else:
        is_label = lines[last].isdecimal() and (is_next or (starts_block and len(filled) > 1))
    return lines[:last] if is_label else lines


def _spoken_lines(lines: list[str], is_vtt: bool) -> list[str]:
    """Return the lines that are neither blank nor in a block of comments or styles."""
    blocks = [list(block) for _, block in groupby(lines, bool)]
    is_aside = [n and is_vtt and _NO_CUE.match(block[0]) for n, block in enumerate(blocks)]
    return [line for n, block in enumerate(blocks) if not is_aside[n] for line in block if line]


FORMAT = Format(
    name="subtitles",
    priority=7,
    evidence="sounds or videos have subtitles beside them",
    recognise=_recognise,
    read=_read,
    claimed=lambda files, options: {entry.name for entry in files.entries},
)
