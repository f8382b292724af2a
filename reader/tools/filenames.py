"""A path for each field of each sample: inside one folder, and on any file system its own."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from xxhash import xxh3_64_hexdigest, xxh3_128_intdigest

_NAME_BYTES = 245  # Of a file system's 255. The rest is for the number that makes a name unique.
_FIELD_BYTES = 120
_PATH_BYTES = 700  # macOS allows 1,024, the folder above included.
# What would leave the folder, hide a file or make an empty name.
_UNSAFE_IN_KEY = re.compile(r"[\\\x00-\x1f\x7f]|\A[./]|(?<=/)[./]|/\Z")
_UNSAFE_IN_FIELD = re.compile(r"[\\\x00-\x1f\x7f/]")


class FileNames:
    """Gives `key.field` wherever that is safe and free. It keeps a hash of every name it gave."""

    def __init__(self) -> None:
        self._files: set[int] = set()
        self._stems: set[int] = set()
        self._folders: set[int] = set()
        self._numbers: Counter[int] = Counter()

    def of(self, key: str, fields: Sequence[str]) -> tuple[list[str], list[str]]:
        """The folders that lead to a sample's files, and the name of each field's file."""
        endings = _endings(fields)
        safe = _escaped(_UNSAFE_IN_KEY, key) or "_"
        if len(safe.encode()) > _PATH_BYTES:
            safe = _escaped(_UNSAFE_IN_FIELD, safe)
        *parts, stem = safe.split("/")
        folders: list[str] = []
        above = ""
        for part in parts:
            folders.append(self._folder(above, _shortened(part, _NAME_BYTES)))
            above += folders[-1] + "/"
        stem = _shortened(stem, _NAME_BYTES - max(len(ending.encode()) for ending in endings))
        free = stem
        while not self._claim(above + free, endings):
            self._numbers[wanted := _hash(above + stem)] += 1
            free = f"{stem}~{self._numbers[wanted] + 1}"
        return folders, [free + ending for ending in endings]

    def _folder(self, above: str, name: str) -> str:
        free, number = name, 1
        while (hashed := _hash(above + free)) in self._files:
            number += 1
            free = f"{name}~{number}"
        self._folders.add(hashed)
        return free

    def _claim(self, stem: str, endings: list[str]) -> bool:
        files = {_hash(stem + ending) for ending in endings}
        if (hashed := _hash(stem)) in self._stems or files & self._files or files & self._folders:
            return False
        self._stems.add(hashed)
        self._files |= files
        return True


def _endings(fields: Sequence[str]) -> list[str]:
    endings: dict[str, str] = {}
    for field in fields:
        ending = "." + _shortened(_escaped(_UNSAFE_IN_FIELD, field), _FIELD_BYTES)
        if _folded(ending) in endings:
            ending += f"~{len(endings) + 1}"
        while _folded(ending) in endings:
            ending += "~"
        endings[_folded(ending)] = ending
    return list(endings.values())


def _escaped(unsafe: re.Pattern[str], text: str) -> str:
    return unsafe.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _shortened(name: str, most_bytes: int) -> str:
    if len(data := name.encode()) <= most_bytes:
        return name
    return f"{data[: most_bytes - 17].decode(errors='ignore')}~{xxh3_64_hexdigest(data)}"


def _folded(path: str) -> str:
    """The same for paths that some file system takes for one."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", path).casefold())


def _hash(path: str) -> int:
    return xxh3_128_intdigest(_folded(path).encode())
