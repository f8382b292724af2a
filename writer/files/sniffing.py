"""Whether some tars are WebDataset shards or packed folders, by their names and first members."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from shards.errors import SourceError
from shards.format import images, keys, media
from shards.storage import Storage

from . import archives, names

_MEMBERS = 200
_INFLATED_BYTES = 32 << 20
_SIDE_FILES = {"txt": "images", "json": "images", "xml": "voc"}
# Files that are each a whole table or collection, and so belong to other formats.
_COLLECTIONS = re.compile(
    r"(?:\A|\.)(?:csv|tsv|jsonl|ndjson|parquet|parq|pq|arrows?|feather|ipc|bin|mat|mdb|lrc|xml"
    r"|tfrecords?[-\w]*|record[-\w]*|zip|tar|tgz)(?:\.(?:gz|zst|bz2|xz))?\Z|\Agz\Z"
)
_NUMBERED = re.compile(r"(.*?)(\d{1,18})(?:[-_]of[-_]\d+)?")


class _Findings(NamedTuple):
    # The fields of each sample. Any plain image extension counts as MAIN.
    fields: list[frozenset[str]]
    in_folders: bool
    whole: bool  # Whether that is all that the tar holds.
    scattered: bool  # Whether most keys recur further on.


def are_shards(storage: Storage, tars: Sequence[str]) -> bool:
    """Whether some tars are WebDataset shards. SourceError if another format fits as well."""
    series = _is_series(tars)
    rivals = {}
    for name in dict.fromkeys((tars[0], tars[-1])):
        found = _inspect(storage, name)
        if not found.fields and found.whole and len(tars) > 1:
            continue
        if not (formats := _fitting_formats(found, series)):
            return False
        rivals[name] = formats[1:]
    for name, others in rivals.items():
        for other in others:
            raise SourceError(
                f"{storage.url(name)} could be read as webdataset, with its samples as they are "
                f"stored, or as a packed folder in the format {other}. "
                f"Choose with --format webdataset or --format {other}."
            )
    return bool(rivals)


def _fitting_formats(found: _Findings, series: bool) -> list[str]:
    """Return "webdataset" and any format that fits as well, or nothing for a packed folder."""
    counts = Counter(field for fields in found.fields for field in fields)
    usual = {field for field, count in counts.items() if 2 * count > len(found.fields)}
    if found.scattered and (series or "cls" in counts):
        return ["webdataset"]  # That format then reports that a sample's members must be adjacent.
    if not usual:
        return []
    if 2 * sum(len(fields) > 1 for fields in found.fields) > len(found.fields):
        sides = usual - {images.MAIN}
        if series or images.MAIN not in usual or not sides or not sides <= _SIDE_FILES.keys():
            return ["webdataset"]
        strays = any(images.MAIN not in fields for fields in found.fields)  # As metadata.csv.
        rival = max(_SIDE_FILES[side] for side in sides)
        return ["webdataset", rival][: 1 + (found.in_folders or strays or rival != "images")]
    if images.MAIN in counts:
        return ["webdataset", "images"][: 1 + found.in_folders] if series else []
    if any(map(_COLLECTIONS.search, counts)) or len(counts) > 1:
        return []
    if found.in_folders and not series and all(map(media.of_field, counts)):  # Classes of sounds.
        return []
    packed = all(field.endswith(".gz") for field in usual)  # As only a writer of shards makes them.
    return (
        ["webdataset"]
        if series or packed or (found.whole and usual.isdisjoint(_SIDE_FILES))
        else []
    )


def _is_series(tars: Sequence[str]) -> bool:
    """Whether tars are numbered as shards are: with leading zeros, or one after another."""
    numbers = defaultdict(list)
    for name in tars:
        if not (match := _NUMBERED.fullmatch(archives.SUFFIX.sub("", name))):
            return False
        numbers[match[1]].append(match[2])
    for prefix, found in numbers.items():
        # Not ImageNet's n01440764, which is a class, nor val2017.
        padded = not prefix[-1:].isalpha() and any(n[0] == "0" and len(n) > 2 for n in found)
        span = max(map(int, found)) - min(map(int, found))
        if not padded and not (len(found) > 1 and span < 2 * len(found)):
            return False
    return True


def _inspect(storage: Storage, name: str) -> _Findings:
    parts = []
    whole = False
    # Damage is reported by whichever format then reads the tar.
    with suppress(SourceError), archives.reading(name), storage.open(name) as file:
        plain = archives.decompressed(file)
        entries = archives.tar_entries(plain)
        for entry in islice(entries, _MEMBERS):
            if entry.target is None and (both := keys.split_foreign(entry.name.decode("latin-1"))):
                parts.append(both)
            if plain is not file and len(parts) > 3 and entry.start + entry.size > _INFLATED_BYTES:
                break
        else:
            whole = next(entries, None) is None
    fields = [
        frozenset(images.MAIN if field in images.EXTENSIONS else field for _, field in members)
        for _, members in groupby(parts, itemgetter(0))
    ]
    if not whole and len(fields) > 1:
        fields.pop()  # It may have more fields.
    return _Findings(
        fields,
        any("/" in names.cleaned(key) for key, _ in parts),
        whole,
        3 * len(dict(parts)) <= 2 * len(fields) and len(set(parts)) == len(parts) > 0,
    )
