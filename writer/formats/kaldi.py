"""Kaldi's data folders: `wav.scp`, with any of `segments`, `text` and `utt2spk` beside it."""

import posixpath
import re
from collections.abc import Iterator

from shards.errors import SourceError
from shards.format import media

from ..annotations import segments
from ..annotations.segments import ListedRecording, Segment
from ..files import names, text_lines
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from ..tables.times import clock_seconds
from . import Format

_RECORDINGS = "wav.scp"
_COLUMNS = {"utt2spk": "speaker", "utt2lang": "language"}
_READ = (_RECORDINGS, "segments", "text", *_COLUMNS, "spk2gender")
_SHARE = re.compile(r"(?:^|/)split\d+(?:utt)?/\d+$")
_IN_ARCHIVE = re.compile(r".*\.ark:\d+")

_Lines = dict[str, tuple[str, str]]  # The place and the rest of each line, by its first word.


def _folders(files: Files) -> list[str]:
    """Find the data folders, except those such as `split8/1`, which repeat part of another."""
    found = {
        names.folder(e.name) for e in files.non_images if posixpath.basename(e.name) == _RECORDINGS
    }
    return sorted(folder for folder in found if not _SHARE.search(folder))


def _read(files: Files, options: Options) -> Source:
    if not (folders := _folders(files)):
        raise SourceError(f"{files.storage.url()} has no {_RECORDINGS}. Check the path.")
    present = {entry.name for entry in files.non_images}
    listed: dict[str, list[Segment | Problem]] = {}
    known: list[ListedRecording] = []
    for folder, split in zip(folders, segments.split_names(folders, options), strict=True):
        paths = {n: path for n in _READ if (path := posixpath.join(folder, n)) in present}
        files.account.use("Kaldi's lists", files.storage, paths.values(), split)
        lists = {name: _lines(files, path) for name, path in paths.items()}
        recordings = _recordings(paths[_RECORDINGS], lists[_RECORDINGS])
        known += recordings.values()
        listed.setdefault(split, []).extend(_segments(recordings, lists))
    return Source(format="kaldi", splits=segments.splits_of(files, listed, known))


def _lines(files: Files, path: str) -> _Lines:
    found: _Lines = {}
    url = files.storage.url(path)
    for number, line in enumerate(text_lines.read(files.storage, path, files.options), 1):
        if words := line.lstrip("\ufeff").split(maxsplit=1):
            if words[0] in found:
                raise SourceError(f"{url}, line {number}: an earlier line is for {words[0]!r} too.")
            found[words[0]] = f"{url}, line {number}", "".join(words[1:]).strip()
    return found


def _recordings(listed_in: str, lines: _Lines) -> dict[str, ListedRecording]:
    recordings = {}
    for key, (where, path) in lines.items():
        if path.endswith("|") or path.startswith("|") or _IN_ARCHIVE.fullmatch(path):
            what = "a command, which is never run" if "|" in path else "a place in an archive"
            raise SourceError(
                f"{where}: {path!r:.200} is {what}. List each recording's file instead: WAV, "
                "FLAC, MP3, SPHERE and others are read as they are."
            )
        recordings[key] = ListedRecording(key, listed_in, ((media.AUDIO, path),))
    return recordings


def _segments(
    recordings: dict[str, ListedRecording], lists: dict[str, _Lines]
) -> Iterator[Segment | Problem]:
    wholes = {key: (where, f"{key} 0 -1") for key, (where, _) in lists[_RECORDINGS].items()}
    utterances = lists.get("segments", wholes)
    for key, (where, rest) in utterances.items():
        recording, *numbers = rest.split() or [""]
        start, end, *_ = *map(clock_seconds, numbers), None, None
        channel = " ".join(numbers[2:]) or "0"
        if start is None or end is None or not channel.isdecimal():
            yield Problem(where, f"{rest!r:.80} is not a recording, a start and an end in seconds")
        elif recording not in recordings:
            yield Problem(where, f"{_RECORDINGS} has no recording {recording!r}")
        elif "text" in lists and key not in lists["text"]:
            yield Problem(where, f"the file text has no line for {key!r}")
        else:
            text_field = {"txt": lists["text"][key][1]} if "text" in lists else {}
            yield Segment(
                where,
                key,
                recordings[recording],
                start,
                None if end == -1 else end,
                text_field,
                _columns(key, lists),
                channels=(int(channel),),
                rounds_ends=True,
            )
    for key, (where, _) in lists.get("text", {}).items():
        if key not in utterances:
            yield Problem(
                where,
                f"{'segments' if 'segments' in lists else _RECORDINGS} has no line for {key!r}",
            )


def _columns(key: str, lists: dict[str, _Lines]) -> dict[str, str]:
    found = {c: lists[name][key][1] for name, c in _COLUMNS.items() if key in lists.get(name, ())}
    if (speaker := found.get("speaker", "")) in lists.get("spk2gender", ()):
        found["gender"] = lists["spk2gender"][speaker][1]
    return found


FORMAT = Format(
    name="kaldi",
    priority=5,
    evidence=f"there is a {_RECORDINGS}",
    recognise=lambda files, options: bool(_folders(files)),
    read=_read,
    options=("images",),
    claimed=lambda files, options: {entry.name for entry in files.entries},
)
