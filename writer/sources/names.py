"""What the names of a source's files say, and how messages list them."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from shards.format import images

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def is_hidden(name: str) -> bool:
    """Whether a file, or a folder above it, is hidden or was left by a file manager."""
    return any(part.startswith(".") or part in _LITTER for part in name.lower().split("/"))


def extension(name: str) -> str:
    """A name's last extension, in lower case and without the dot."""
    return posixpath.splitext(name)[1][1:].lower()


def stem(name: str) -> str:
    """A path without its last extension."""
    return posixpath.splitext(name)[0]


def is_image(name: str) -> bool:
    """Whether a file is named as an image of a format that we read."""
    return extension(name) in images.EXTENSIONS


def cleaned(path: str) -> str:
    """A path that was written on any system, with forward slashes and without `./`."""
    return posixpath.normpath(path.replace("\\", "/"))


def folded(path: str) -> str:
    """The same for all paths that Windows or macOS take for one file."""
    return unicodedata.normalize("NFC", path).lower()


def keys_of(paths: Sequence[str]) -> list[str]:
    """Each path without its extension. Paths that would then share a key keep theirs."""
    stems = list(map(stem, paths))
    counts = Counter(stems)
    counts.update(paths)
    return [key if counts[key] == 1 else path for key, path in zip(stems, paths, strict=True)]


def some(names: Collection[str], most: int = 3) -> str:
    """The first few of some names, for a message."""
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
