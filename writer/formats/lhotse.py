"""Lhotse's manifests: cuts, or recordings with their supervisions."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import msgspec

from shards.errors import SampleError, SourceError
from shards.format import limits, media

from ..annotations import segments
from ..annotations.segments import ListedRecording, Segment
from ..files import names, text_lines
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from . import Format

_KIND = re.compile(r"[-_.]?(?:cuts|recordings|supervisions)(?![a-z])|(?:\.\d+)?\.jsonl?(?:\.\w+)?$")
_HEAD_CHARACTERS = 1 << 14
_UNNAMED_SNIFFED = 2  # Of the files whose names do not say that they are manifests.
_COLUMNS = ("speaker", "language", "gender")

_Record = dict[str, Any]


class _Source(msgspec.Struct):
    type: str
    channels: list[int]
    source: Any
    video: Any = None


class _Recording(msgspec.Struct):
    id: str
    sources: list[_Source]
    transforms: list[Any] | None = None


class _Timed(msgspec.Struct):
    """A supervision or a cut."""

    id: str
    start: float
    duration: float
    channel: int | list[int] = 0
    recording_id: str = ""
    recording: _Recording | None = None
    supervisions: list[_Record] | None = None


def _kind_of(files: Files, name: str) -> str | None:
    """Recognise a manifest's kind by its first members. Shar's cuts, without files, give None."""
    head = ""
    lines = text_lines.read(files.storage, name, files.options, _HEAD_CHARACTERS, sniffing=True)
    with suppress(SourceError), closing(lines):  # type: ignore[type-var]
        head = next(lines, "")
    members = set(re.findall(r'"(\w+)"\s*:', head))
    if "supervisions" in members and {"duration", "start"} <= members:
        has_files = "sources" in members or len(head) == _HEAD_CHARACTERS
        return "cuts" if has_files and '"shar"' not in head else None
    if {"sources", "sampling_rate", "num_samples"} <= members:
        return "recordings"
    is_timed = {"recording_id", "start", "duration"} <= members
    return "supervisions" if is_timed and "storage_type" not in members else None


def _candidates(files: Files) -> list[str]:
    found = (entry.name for entry in files.non_images)
    return [n for n in found if names.extension(names.uncompressed(n)) in ("jsonl", "json")]


def _recognise(files: Files, options: Options) -> bool:
    found = names.one_of_each_series(_candidates(files))
    named = [name for name in found if re.search("cuts|recordings", name.rpartition("/")[2])]
    sniffed = named[:8] or [name for name in found if ".jsonl" in name][:_UNNAMED_SNIFFED]
    return any(_kind_of(files, name) in ("cuts", "recordings") for name in sniffed)


def _read(files: Files, options: Options) -> Source:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in _candidates(files):
        if kind := _kind_of(files, name):
            folder, slash, last = name.rpartition("/")
            groups[(folder + slash + _KIND.sub("", last).strip("-_.")).rstrip("/")][kind].append(
                name
            )
    if not groups:
        raise SourceError(f"{files.storage.url()} has no manifest of Lhotse's. Check the path.")
    # One list of recordings may serve the supervisions of several splits.
    shared = [
        name
        for by_kind in groups.values()
        if [*by_kind] == ["recordings"]
        for name in by_kind["recordings"]
    ]
    if any([*by_kind] == ["supervisions"] for by_kind in groups.values()):
        groups = {
            group: by_kind for group, by_kind in groups.items() if [*by_kind] != ["recordings"]
        }
    listed: dict[str, list[Segment | Problem]] = {}
    known: list[ListedRecording] = []
    for by_kind, split in zip(
        groups.values(), segments.split_names([*groups], options), strict=True
    ):
        if "cuts" in by_kind:
            used, found = by_kind["cuts"], _segments_of_cuts(files, by_kind["cuts"])
            others = [*by_kind["recordings"], *by_kind["supervisions"]]
            files.account.leave_out("from which the cuts were made", files.storage, others, "")
        else:
            recordings = by_kind["recordings"] or shared
            used = [*recordings, *by_kind["supervisions"]]
            found = _segments_of_supervisions(files, recordings, by_kind["supervisions"], known)
        files.account.use("Lhotse's manifests", files.storage, used, split)
        listed.setdefault(split, []).extend(found)
    return Source(format="lhotse", splits=segments.splits_of(files, listed, known))


def _records(files: Files, manifests: list[str]) -> Iterator[tuple[str, str, Any]]:
    """Yield each record, or its line's error, with its file and its place for messages."""
    for name in manifests:
        url, lines = files.storage.url(name), text_lines.read(files.storage, name, files.options)
        if ".jsonl" in name:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield name, f"{url}, line {number}", _parse_json(line)
        elif isinstance(records := _parse_json("".join(lines)), list):
            yield from ((name, f"{url}, record {n}", each) for n, each in enumerate(records, 1))
        else:
            raise SourceError(f"{url} is no JSON list of records. Check the file.")


def _parse_json(text: str) -> Any:
    try:
        limits.check_nesting(text.encode(errors="replace"))
        return json.loads(text.lstrip("\ufeff"))
    except ValueError as error:
        return SampleError(f"it is not valid JSON ({error})")


def _convert_record(record: Any, kind: type[Any]) -> Any:
    if isinstance(record, SampleError):
        raise record
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise SampleError(f"it is not what Lhotse writes ({error})") from None


def _segments_of_cuts(files: Files, manifests: list[str]) -> Iterator[Segment | Problem]:
    for name, where, record in _records(files, manifests):
        try:
            if isinstance(record, dict) and record.get("type") in ("MixedCut", "PaddingCut"):
                raise SampleError(
                    f"it is a {record['type']}, which is no part of one file. Save its sound first"
                )
            if (cut := _convert_record(record, _Timed)).recording is None:
                raise SampleError("it has no recording")
            kept = {n: value for n, value in record.items() if n not in ("recording", "features")}
            yield _segment(where, cut, name, cut.recording, cut.supervisions or [], kept)
        except SampleError as error:
            yield Problem(where, str(error))


def _segments_of_supervisions(
    files: Files, recordings: list[str], supervisions: list[str], named_files: list[ListedRecording]
) -> Iterator[Segment | Problem]:
    """Yield a segment for each supervision, or for each recording if there are none.

    The files of all the recordings are added to `named_files`.
    """
    known: dict[str, tuple[str, _Recording]] = {}
    for name, where, record in _records(files, recordings):
        try:
            recording = _convert_record(record, _Recording)
            known[recording.id] = name, recording
            for source in recording.sources:
                with suppress(SampleError):  # It is reported for the segments that need it.
                    named_files.append(_file_of(name, recording, source.channels)[0])
            if not supervisions:
                channels = [channel for each in recording.sources for channel in each.channels]
                named, file_channels = _file_of(name, recording, channels)
                yield Segment(where, recording.id, named, 0.0, None, {}, {}, file_channels)
        except SampleError as error:
            yield Problem(where, str(error))
    for _, where, record in _records(files, supervisions):
        try:
            if (supervision := _convert_record(record, _Timed)).recording_id not in known:
                raise SampleError(f"no manifest has its recording {supervision.recording_id!r}")
            yield _segment(where, supervision, *known[supervision.recording_id], [record], record)
        except SampleError as error:
            yield Problem(where, str(error))


def _segment(
    where: str,
    timed: _Timed,
    listed_in: str,
    recording: _Recording,
    supervisions: list[_Record],
    record: Mapping[str, Any],
) -> Segment:
    wanted = timed.channel if isinstance(timed.channel, list) else [timed.channel]
    named, channels = _file_of(listed_in, recording, wanted)
    texts = [each["text"] for each in supervisions if isinstance(each.get("text"), str)]
    fields = {"json": record} | ({"txt": " ".join(texts)} if texts else {})
    columns = {"recording": recording.id}
    for name in _COLUMNS:
        if (
            len(values := {str(each[name]) for each in supervisions if each.get(name) is not None})
            == 1
        ):
            columns[name] = values.pop()
    end = round(timed.start + timed.duration, 9)
    return Segment(where, timed.id, named, timed.start, end, fields, columns, channels)


def _file_of(
    listed_in: str, recording: _Recording, channels: list[int]
) -> tuple[ListedRecording, tuple[int, ...]]:
    """Find the file of a recording that has some channels, and their positions in it."""
    if recording.transforms:
        raise SampleError(
            f"its recording {recording.id!r} has transforms, such as another speed, so its times "
            "are not those of the file. Convert the manifests from before that step"
        )
    for number, source in enumerate(recording.sources):
        if channels and set(channels) <= set(source.channels):
            if source.type not in ("file", "url") or not isinstance(source.source, str):
                never = ", which is never run" * (source.type == "command")
                raise SampleError(f"its recording's source is of the type {source.type!r}{never}")
            key = recording.id + f"/{number}" * (len(recording.sources) > 1)
            paths = ((media.VIDEO if source.video else media.AUDIO, source.source),)
            return ListedRecording(key, listed_in, paths), tuple(
                map(source.channels.index, channels)
            )
    raise SampleError(f"no one file of its recording has the channels {channels}")


FORMAT = Format(
    name="lhotse",
    priority=6,
    evidence="there are Lhotse's manifests of cuts or recordings",
    recognise=_recognise,
    read=_read,
    options=("images",),
    claimed=lambda files, options: {entry.name for entry in files.entries},
)
