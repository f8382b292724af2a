"""A folder on a local or network file system."""

import fcntl
import os
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from shards import native
from shards.errors import NotFoundError, StorageError
from shards.storage.base import Entry, Storage

_ONE_CALL_BYTES = 16 << 20


class LocalStorage(Storage):
    concurrency = 2

    def __init__(self, path: str) -> None:
        self._root = os.path.abspath(os.path.expanduser(path))

    def url(self, name: str = "") -> str:
        if not name or name[0] == "/":
            return name or self._root
        return f"{self._root.rstrip('/')}/{name}"  # As os.path.join does, in a fifth of the time.

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        in_one_call = native.core and size is not None and size <= _ONE_CALL_BYTES
        if in_one_call and (data := native.core.read_range(self.url(name), start, size or 0)):
            return data
        with self._reading(name), open(self.url(name), "rb") as file:
            file.seek(start)
            return file.read(None if size is None else min(size, os.fstat(file.fileno()).st_size))

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        with self._reading(name):
            status = os.stat(self.url(name))
        if stat.S_ISDIR(status.st_mode):
            raise self._not_found(name)
        return Entry(name, status.st_size, str(status.st_mtime_ns))

    def modified(self, name: str) -> float:
        with self._reading(name):
            return os.stat(self.url(name)).st_mtime

    def open(self, name: str) -> IO[bytes]:
        with self._reading(name):
            return open(self.url(name), "rb")

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        if os.path.isdir(self._root):
            yield from self._walk("", frozenset(), recursive)

    def names(self, prefix: str = "") -> Sequence[str]:
        with suppress(NotFoundError), self._reading(""):
            return [name for name in os.listdir(self._root) if name.startswith(prefix)]
        return []

    def _walk(self, folder: str, above: frozenset[str], recursive: bool) -> Iterator[Entry]:
        with self._reading(folder):
            real = os.path.realpath(self.url(folder))
            if real in above:  # A link back to a parent.
                return
            with os.scandir(real) as children:
                for child in children:
                    name = folder + child.name
                    if child.is_dir():
                        if recursive:
                            yield from self._walk(name + "/", above | {real}, recursive)
                    elif child.is_file():
                        with suppress(FileNotFoundError):  # Another writer's draft comes and goes.
                            status = child.stat()
                            yield Entry(name, status.st_size, str(status.st_mtime_ns))
                    elif child.is_symlink():  # Broken: listed, so that reading it reports it.
                        yield Entry(name, 0, "")

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._write_then_rename(name, lambda: not os.path.lexists(self.url(name)))

    def excludes_rivals(self) -> bool:
        with self._writing(""):
            os.makedirs(self._root, exist_ok=True)
            with self._locked() as has_lock:
                return has_lock

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        with self._write_then_rename(name, lambda: self.read_if_present(name) == old) as file:
            file.write(new)

    @contextmanager
    def _write_then_rename(self, name: str, allowed: Callable[[], bool]) -> Iterator[IO[bytes]]:
        """Write under another name, and rename the file if that is then still allowed."""
        draft = self.url(f".{uuid.uuid4().hex}.tmp")
        try:
            with self._writing(name):
                os.makedirs(os.path.dirname(self.url(name)), exist_ok=True)
                with open(draft, "xb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                with self._locked():
                    if not allowed():
                        raise self.conflict(name)
                    try:
                        os.replace(draft, self.url(name))
                    except FileNotFoundError:
                        # A writer that has published meanwhile has removed the draft.
                        raise self.conflict(name) from None
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def delete(self, name: str) -> None:
        with self._writing(name), suppress(FileNotFoundError):
            os.unlink(self.url(name))

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Hold the folder's lock, which the system frees when its holder dies, if there is one."""
        folder = os.open(self._root, os.O_RDONLY)
        try:
            has_lock = False
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(folder, fcntl.LOCK_EX)
                has_lock = True
            yield has_lock
            with suppress(OSError):
                os.fsync(folder)
        finally:
            with suppress(OSError):  # A forked child may hold the same open folder.
                fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise self._not_found(name) from None
        except OSError as error:
            raise StorageError(f"{self.url(name)} cannot be read: {error.strerror}.") from error

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"{self.url(name)} cannot be written: {error.strerror}. "
                "Check the path, its permissions and the free space."
            ) from error
