"""The files that a table's cells name."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass

from shards.errors import NotFoundError, SourceError
from shards.storage import Storage, open_storage
from shards.writer import fingerprints
from shards.writer.sources.base import Options


@dataclass(frozen=True, kw_only=True)
class Linked:
    """Finds them in the folder that `--images` names, or else in the table's own."""

    tables: Storage
    folder: Storage | None

    @classmethod
    def of(cls, tables: Storage, options: Options) -> "Linked":
        folder = open_storage(options.images, options.storage_options) if options.images else None
        return cls(tables=tables, folder=folder)

    def read(self, table: str, path: str) -> bytes:
        storage, name = self._locate(table, path)
        try:
            return storage.read(name)
        except NotFoundError:
            raise SourceError(
                f"{storage.url(name)} does not exist (--images names the folder to look in)"
            ) from None

    def size(self, table: str, path: str) -> int | None:
        """None for a file that `read` will complain of."""
        with suppress(NotFoundError, SourceError):
            storage, name = self._locate(table, path)
            return storage.size(name)
        return None

    def stamp(self, table: str, path: str) -> tuple[int, int] | None:
        """What changes with a local file. Asking a server about each would double the requests."""
        with suppress(SourceError):
            storage, name = self._locate(table, path)
            return fingerprints.of_file(storage.url(name))
        return None

    def _locate(self, table: str, path: str) -> tuple[Storage, str]:
        storage = self.folder or self.tables
        name = path.strip().replace("\\", "/")
        if not name or "\0" in name:
            raise SourceError(f"{path!r:.80} names no file")
        root = storage.url().rstrip("/") + "/"
        if name.startswith(root):
            return storage, name.removeprefix(root)
        # A cell must not make us send the source's credentials to a host of its choosing.
        if "://" in name or (name.startswith("/") and not os.path.isabs(root)):
            raise SourceError(
                f"{path!r:.200} lies outside {root} (download it, or give --images its prefix)"
            )
        base = "" if self.folder else posixpath.dirname(table)
        return storage, posixpath.normpath(posixpath.join(base, name))
