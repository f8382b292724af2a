"""Local copies of the byte ranges of a source that a part reads several times."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

from shards.storage import Entry, Storage, open_storage
from shards.storage.base import RangeReader

_PIECE_BYTES, _LEAST_AHEAD_BYTES = 16 << 20, 2048


class LocalCopies(Storage):
    """Reads from the copies where it can, and from the source elsewhere."""

    def __init__(self, source: Storage, folder: str) -> None:
        self._source, self._folder = source, open_storage(folder)
        self._copies: dict[str, list[tuple[range, str]]] = {}  # With the file that holds each.

    @classmethod
    def of(cls, source: Storage, wanted: Iterable[tuple[str, range]], stack: ExitStack) -> Storage:
        """Copy the `wanted` ranges until `stack` closes, unless they would fill the disk."""
        stretches = _merge_ranges(wanted)
        if 2 * sum(len(at) for _, at in stretches) > shutil.disk_usage(tempfile.gettempdir()).free:
            return source
        folder = stack.enter_context(tempfile.TemporaryDirectory("-shards"))
        copies = cls(source, folder)
        for number, (name, at) in enumerate(stretches):
            with open(f"{folder}/{number}", "xb") as file:
                for start in at[::_PIECE_BYTES]:
                    file.write(source.read(name, start, min(_PIECE_BYTES, at.stop - start)))
                copied = range(at.start, at.start + file.tell())
            copies._copies.setdefault(name, []).append((copied, str(number)))
        return copies

    def url(self, name: str = "") -> str:
        return self._source.url(name)

    def size(self, name: str) -> int:
        return self._source.size(name)

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        return self._source.list(recursive=recursive)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        at, copy = self.locate_copy(name, start)
        data = self._folder.read(copy, at.start, min(size, len(at))) if size and at else b""
        if len(data) == size:
            return data
        return data + self._source.read(name, start + len(data), size and size - len(data))

    def locate_copy(self, name: str, start: int) -> tuple[range, str]:
        """Return the range and the name of the copy that holds a file's bytes from `start` on."""
        for at, copy in self._copies.get(name, ()):
            if start in at:
                return range(start - at.start, len(at)), copy
        return range(0), ""

    def open(self, name: str) -> IO[bytes]:
        if name not in self._copies:
            return self._source.open(name)
        return io.BufferedReader(_CopyReader(self, name), buffer_size=1 << 20)


class _CopyReader(RangeReader):
    """A file that reads little ahead beyond the end of a copy."""

    _storage: LocalCopies
    _ahead = _LEAST_AHEAD_BYTES

    def readinto(self, buffer: Any) -> int:
        if size := len(self._storage.locate_copy(self._name, self._at)[0]):
            self._ahead = _LEAST_AHEAD_BYTES
        else:  # As for a long line that goes on beyond the copy.
            size, self._ahead = self._ahead, min(2 * self._ahead, _PIECE_BYTES)
        return super().readinto(memoryview(buffer)[:size])


def _merge_ranges(stretches: Iterable[tuple[str, range]]) -> list[tuple[str, range]]:
    """Merge the ranges of a file that touch or overlap."""
    found: list[tuple[str, range]] = []
    for name, at in sorted(stretches, key=lambda each: (each[0], each[1].start)):
        if found and found[-1][0] == name and at.start <= (last := found[-1][1]).stop:
            found[-1] = name, range(last.start, max(last.stop, at.stop))
        else:
            found.append((name, at))
    return found
