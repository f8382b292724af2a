"""What the names of a source's files say, and how messages list them."""

import dataclasses
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from shards.format import images, media
from shards.storage import Entry
from shards.storage.listing import is_hidden as is_hidden

_SIDE_ENDINGS = (".txt", ".json", ".lab", ".phn", ".wrd")
_PAPERWORK = re.compile(
    r"(?:readme|licen[cs]e|copying|citation|changelog|notice|authors)"
    r"(?:[-_][^.]*|(?:[-_.].*)?\.(?:txt|md|rst|html?|pdf|cff))?"
    r"|(?:readme|licen[cs]e|citation|dataset[-_](?:infos?|dict|metadata)|datapackage|croissant"
    r"|state|features|config|package|notes|_?info|sizes|stats|id2label|label2id)\.json"
    r"|(?:\w+_)?(?:sample_?|gender_)submission\w*\.csv(?:\.zip|\.gz)?|dummy_data\.zip"
)


@dataclasses.dataclass
class Tally:
    """How often something happened, and the first few cases."""

    count: int = 0
    first: list[str] = dataclasses.field(default_factory=list)

    def add(self, *cases: str, count: int = 1) -> None:
        self.count += count
        self.first += cases[: 3 - len(self.first)]

    def __str__(self) -> str:
        return ", ".join(self.first) + (", ..." if self.count > len(self.first) else "")


def is_paperwork(name: str) -> bool:
    """Whether a file is named like a README, a licence or the like, which holds no samples."""
    return _PAPERWORK.fullmatch(name.rpartition("/")[2].lower()) is not None


def extension(name: str) -> str:
    """A name's last extension, in lower case and without the dot."""
    return name[len(stem(name)) + 1 :].lower()


def uncompressed(name: str) -> str:
    """A name without an ending such as `.gz`."""
    return stem(name) if extension(name) in ("gz", "bz2", "xz", "zst", "zstd") else name


def ending_in(entries: Iterable[Entry], *extensions: str) -> list[str]:
    """The names of the files that have one of these extensions."""
    return [entry.name for entry in entries if extension(entry.name) in extensions]


def stem(name: str) -> str:
    """A path without its last extension."""
    before, _, after = name.rpartition(".")  # Five times as fast as splitext, for long listings.
    return before if before and before[-1] != "/" and "/" not in after else name


def folder(name: str) -> str:
    """The folder of a listed file, or ""."""
    return name.rpartition("/")[0]


def is_image(name: str) -> bool:
    """Whether a file is named as an image of a format that we read."""
    before, _, after = name.rpartition(".")
    return after.lower() in images.EXTENSIONS and bool(before)


def medium_of(name: str) -> media.Medium | None:
    """Return the medium that a file's name suggests: image, sound or video."""
    before, _, after = name.rpartition(".")
    return media.BY_EXTENSION.get(after.lower()) if before else None


def cleaned(path: str) -> str:
    """Normalise a path from any system to forward slashes, without `./`."""
    return posixpath.normpath(path.replace("\\", "/"))


def folded(path: str) -> str:
    """Normalise a path so that those which Windows or macOS take for one file are equal."""
    return unicodedata.normalize("NFC", path).lower()


def keys_of(paths: Sequence[str]) -> list[str]:
    """Make a key of each path by dropping its extension, unless two would then be equal."""
    stems = list(map(stem, paths))
    counts = Counter(stems)
    counts.update(counts.keys() & paths)
    return [key if counts[key] == 1 else path for key, path in zip(stems, paths, strict=True)]


def one_of_each_series(paths: Iterable[str]) -> list[str]:
    """Return the first of each set of files whose names differ only in their numbers."""
    found: dict[str, str] = {}
    for path in paths:
        found.setdefault(re.sub(r"\d+", "0", path), path)
    return list(found.values())


def some(names: Collection[str], most: int = 3) -> str:
    """Join the first few names, for a message."""
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def side_files(
    paths: Sequence[str], medium: media.Medium = media.IMAGE, mains: Iterable[str] | None = None
) -> dict[str, dict[str, str]]:
    """Find the `txt` and `json` files beside each media file, such as `a.txt` or `a.jpg.txt`.

    A sound may also have TIMIT's phones and words. `mains` lists the media files, if their names do
    not show the medium.
    """
    mains = (path for path in paths if medium_of(path) is medium) if mains is None else mains
    found = {(stem(p), extension(p)): p for p in paths if p.lower().endswith(_SIDE_ENDINGS)}
    beside: dict[str, dict[str, str]] = {}
    for path in mains if found else ():
        main_stem = stem(path)
        for field in ("txt", "json", "phn", "wrd") if medium is media.AUDIO else ("txt", "json"):
            side = found.get((path, field)) or found.get((main_stem, field))
            if not side and field == "txt" and medium is media.AUDIO:  # LibriTTS's, and aligners'.
                side = found.get((f"{main_stem}.normalized", "txt")) or found.get(
                    (main_stem, "lab")
                )
            if side:
                beside.setdefault(path, {})[field] = side
    return beside
