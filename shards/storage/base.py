"""The interface that every kind of storage offers."""

import io
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, Generic, NamedTuple, TypeVar

from shards.errors import ConflictError, CorruptError, NotFoundError, StorageError

T = TypeVar("T")


class Entry(NamedTuple):
    """A listed file. Its name is relative, with forward slashes."""

    name: str
    size: int
    stamp: str  # Changes when the file does: a modification time or an ETag.


class Storage(ABC):
    """Files under one prefix. The name "" is the prefix itself, taken as a file.

    A Storage can be pickled, and used from many threads and from both sides of a fork.
    Every failure is a StorageError.
    """

    concurrency = 16  # How many reads at once keep it busy.
    single_writer = False  # Whether the user has said that nobody else writes here meanwhile.

    @abstractmethod
    def url(self, name: str = "") -> str:
        """Return a file's address for messages, without passwords or signatures."""

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Read `size` bytes, or all, from `start`. Fewer come only where the file ends."""

    @abstractmethod
    def size(self, name: str) -> int:
        """Return a file's length. A folder counts as not found."""

    def entry(self, name: str) -> Entry:
        """Return a file's size, and its stamp if there is one."""
        return Entry(name, self.size(name), "")

    def read_unchanged(self, entry: Entry, start: int, size: int) -> bytes:
        """Read as `read` does, but raise CorruptError if the file is no longer the listed one."""
        data = self.read(entry.name, start, size)
        self._check_unchanged(entry, self.entry(entry.name))
        return data

    def pinned_url(self) -> str:
        """An address at which the files stay as they are now, if the storage has such addresses."""
        return self.url()

    def modified(self, name: str) -> float | None:
        """Return when a file was written, in seconds since 1970, if the storage records it."""
        return None

    def reads_ranges(self, name: str) -> bool:
        """Whether a part of this file can be had without all that comes before it."""
        return True

    def download(self, name: str, file: IO[bytes]) -> None:
        """Copy a whole file."""
        with self.open(name) as source:
            shutil.copyfileobj(source, file)

    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading and seeking."""
        return io.BufferedReader(RangeReader(self, name), buffer_size=1 << 20)

    def open_start(self, name: str) -> IO[bytes]:
        """Open a file of which only the start will be read, so that little is fetched ahead."""
        return io.BufferedReader(RangeReader(self, name), buffer_size=1 << 14)

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        """List the files under the prefix, in no order. There are none if it does not exist."""
        raise StorageError(
            f"{self.url()} cannot be listed or written to. "
            "As a source, name the files themselves; as a destination, use a folder or S3."
        )

    def names(self, prefix: str = "") -> Sequence[str]:
        """List the names of the top-level files that start with `prefix`."""
        return [each.name for each in self.list(recursive=False) if each.name.startswith(prefix)]

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Write a file that appears whole or not at all. At the end, ConflictError if it exists."""
        raise self._read_only()

    def excludes_rivals(self) -> bool:
        """Whether `create` and `swap` hold even against a writer that acts at the same moment.

        Otherwise they check just before they write, and writers must choose names of their own.
        """
        return False

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        """Replace a file atomically, if it still holds `old` (None: if it is still absent)."""
        raise self._read_only()

    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""
        raise self._read_only()

    def read_if_present(self, name: str) -> bytes | None:
        """Read a whole file, or return None if there is none."""
        try:
            return self.read(name)
        except NotFoundError:
            return None

    def holds(self, name: str, data: bytes) -> bool:
        """Compare a file with `data`, without reading more of it. NotFoundError if it is absent."""
        return self.read(name, 0, len(data) + 1) == data

    def _check_unchanged(self, listed: Entry, now: Entry) -> None:
        # A listing and an answer may quote one ETag differently, and some answers have none.
        stamps = {each.stamp.removeprefix("W/").strip('"') for each in (listed, now)} - {""}
        if listed.size != now.size or len(stamps) > 1:
            raise CorruptError(
                f"{self.url(listed.name)} has changed since the dataset was opened. Put the "
                "earlier file back, or open the dataset again and start a new epoch."
            )

    def _read_only(self) -> StorageError:
        return StorageError(f"{self.url()} is read-only. Write to a folder or to S3.")

    def _not_found(self, name: str, answer: str = "") -> NotFoundError:
        detail = f" ({answer})" if answer else ""
        return NotFoundError(f"{self.url(name)} does not exist{detail}. Check the path.")

    def conflict(self, name: str) -> ConflictError:
        return ConflictError(
            f"{self.url(name)} was written by another writer meanwhile, so this one published "
            "nothing. Run it again when the other has finished."
        )


class PerProcess(Generic[T]):
    """A client made on first use in each process, since connections do not survive a fork."""

    _lock = threading.Lock()

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's client stays referenced in the child: closing it could end shared connections.
        self._made: dict[int, T] = {}

    def __call__(self) -> T:
        pid = os.getpid()
        with PerProcess._lock:
            if (made := self._made.get(pid)) is None:
                made = self._made[pid] = self._make()
            return made

    def forget(self) -> None:
        """Make a new client on the next call."""
        self._made.pop(os.getpid(), None)

    def __getstate__(self) -> dict[str, Any]:
        return {"_make": self._make, "_made": {}}


os.register_at_fork(after_in_child=lambda: setattr(PerProcess, "_lock", threading.Lock()))


class RangeReader(io.RawIOBase):
    """A seekable file made of range reads."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._size = storage.size(name)
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, size: int) -> bytes:
        size = min(size, self._size - self._at)
        data = self._storage.read(self._name, self._at, size) if size > 0 else b""
        self._at += len(data)
        return data
