"""Any other URL scheme, through fsspec. Writes are checked first but are not conditional."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any
from urllib.parse import urlsplit

import fsspec

from shards.errors import NotFoundError, ShardsError, StorageError
from shards.storage.base import Entry, PerProcess, Storage
from shards.storage.fsspec_options import without_secrets


class FsspecStorage(Storage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        parts = urlsplit(url)
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")
        self._secrets = [parts.password, parts.query, *options.values()]
        self._opened = PerProcess(
            partial(fsspec.core.url_to_fs, url, skip_instance_cache=True, **options)
        )

    def url(self, name: str = "") -> str:
        return f"{self._shown}/{name}" if name else self._shown

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with self._file_system(name) as (system, path):
            # fsspec's own `cat_file` opens a file that reads ahead, by several blocks.
            plain = type(system).cat_file is fsspec.AbstractFileSystem.cat_file
            options = {"cache_type": "none"} if plain else {}
            end = None if size is None else start + size
            return system.cat_file(path, start=start, end=end, **options)

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        with self._file_system(name) as (system, path):
            info = system.info(path)
        if info["type"] == "directory":
            raise self._not_found(name)
        return _entry(name, info)

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        with suppress(NotFoundError), self._file_system("") as (system, root):
            found = system.find(root, maxdepth=None if recursive else 1, detail=True)
            for path, info in found.items():
                if name := path.removeprefix(root).lstrip("/"):
                    yield _entry(name, info)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        # Held back until it is whole: some file systems publish what an exception cuts short.
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            with self._file_system(name) as (system, path):
                if system.exists(path):
                    raise self.conflict(name)
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                with system.open(path, "wb") as target:
                    shutil.copyfileobj(file, target)

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        if self.read_if_present(name) != old:
            raise self.conflict(name)
        with self._file_system(name) as (system, path):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, new)

    def delete(self, name: str) -> None:
        with suppress(NotFoundError), self._file_system(name) as (system, path):
            system.rm_file(path)

    @contextmanager
    def _file_system(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            system, root = self._opened()
            yield system, f"{root.rstrip('/')}/{name}" if name else root
        except ShardsError:
            raise
        except FileNotFoundError:
            raise self._not_found(name) from None
        except Exception as error:  # Each file system has errors of its own.
            message = without_secrets(error, self._secrets)
            raise StorageError(f"{self.url(name)}: {message}") from None


def _entry(name: str, info: dict[str, Any]) -> Entry:
    return Entry(name, info["size"], str(info.get("mtime", info.get("etag", ""))))
