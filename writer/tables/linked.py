"""Finding and reading the files that a table's cells name."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from shards.errors import NotFoundError, SourceError
from shards.format import media, splits
from shards.storage import Storage, open_storage

from ..files import archives, gallery, names
from ..files.source_files import Files, open_files
from ..jobs import fingerprints
from ..output import long_files

_PROBES = 8
_USUAL_FOLDERS = ("clips", "wavs", "audio", "videos")  # Beside a table that names only the files.
_ABSOLUTE = re.compile(r"/|[a-z]:/")


class _Search:
    """Finds listed files by the ends of their paths, with or without their extensions."""

    def __init__(self, files: Files) -> None:
        self.storage = files.storage
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        above = files.storage.url(files.entries[0].name).removesuffix(files.entries[0].name)
        top = posixpath.basename(above.rstrip("/"))  # A cell may name it too.
        for name, _, _ in files.entries:
            for path in (name, names.stem(name))[: 1 + _is_media(name)]:
                for ending in gallery.endings(f"{top}/{path}"):
                    self._by_ending[ending].append(name)

    def find(self, table: str, path: str) -> str | None:
        """Find the one file that a cell can mean. Another split's folder is never used."""
        kind = splits.kind(splits.of_path(table) or "")
        wanted = names.folded(names.cleaned(path))
        found = self._by_ending.get(wanted, [])
        if not found and _ABSOLUTE.match(wanted):  # A path on the machine where it was written.
            endings = gallery.endings(wanted)
            found = [
                n for e in endings for n in self._by_ending.get(e, ()) if names.folded(n) == e
            ][:1]
        found = [name for name in found if not gallery.of_another_split(name, kind)]
        if len(found) > 1:
            raise SourceError(f"{path!r:.200} could be {names.some(found)} (--images chooses)")
        return next(iter(found), None)


def _is_media(name: str) -> bool:
    return names.extension(name) not in ("", "txt", "json", "xml", "csv")


@dataclass(frozen=True, kw_only=True)
class Linked:
    """Finds a table's files in the folder that `--images` names, or else in the table's own.

    For the tables whose files are not there, it searches the source's files and archives.
    """

    tables: Storage
    folder: Storage | None
    in_memory: bool
    search: _Search | None = None
    searched: frozenset[str] = frozenset()
    below: Mapping[str, str] = field(default_factory=dict)  # The subfolder of a table's files.

    @classmethod
    def of(cls, files: Files, first_paths: dict[str, Sequence[str]], in_memory: bool) -> "Linked":
        """Find where each table's files lie, by trying its `first_paths`."""
        options = files.options
        packed = options.images is not None and archives.SUFFIX.search(os.fspath(options.images))
        folder = open_storage(options.images, options.storage_options) if options.images else None
        linked = cls(tables=files.storage, folder=folder, in_memory=in_memory)
        lost = [
            table
            for table, paths in first_paths.items()
            if paths
            and (packed or all(linked.size(table, path) is None for path in paths[:_PROBES]))
        ]
        for table, name in product(() if options.images else [*lost], _USUAL_FOLDERS):
            trial = replace(linked, below={**linked.below, table: name})
            if table in lost and not trial.none_found({table: first_paths[table]}):
                linked = trial
                lost.remove(table)
        if lost and options.images:
            if not packed and os.fspath(options.images).lower().startswith(("http://", "https://")):
                return linked  # A web server cannot be listed.
            given = open_files(options.images, options, account=files.account)
            seen, files = files.seen, files.stack.enter_context(given)
            seen.extend(files.seen)
        if not lost or not files.entries:
            return linked
        while files.has_archives:
            files = files.unpacked
        return replace(linked, search=_Search(files), searched=frozenset(lost))

    def where(self, table: str) -> str:
        """Name a table for messages."""
        return table if self.in_memory else self.tables.url(table)

    def read(self, table: str, path: str, field: str = "") -> Any:
        """Read a file. If `field` is for a sound or a video, a long file gives an Excerpt."""
        storage, name = self._locate(table, path)
        try:
            return long_files.read(media.of_field(field), storage, name)
        except NotFoundError:
            raise SourceError(
                f"{storage.url(name)} does not exist (--images names the folder to look in)"
            ) from None

    def size(self, table: str, path: str) -> int | None:
        """Return a file's size, or None if `read` would raise."""
        with suppress(NotFoundError, SourceError):
            storage, name = self._locate(table, path)
            return storage.size(name)
        return None

    def none_found(self, first_paths: Mapping[str, Sequence[str]]) -> str | None:
        """If none of the tables' first paths names a file, return the first as an example."""
        tried = [(table, path) for table, paths in first_paths.items() for path in paths[:_PROBES]]
        return tried[0][1] if tried and all(self.size(*each) is None for each in tried) else None

    def stamp(self, table: str, path: str) -> tuple[int, int] | None:
        """Return a local file's stamp. Asking a server for each would double the requests."""
        with suppress(SourceError):
            storage, name = self._locate(table, path)
            return fingerprints.of_file(storage.url(name))
        return None

    def urls(self, table: str, paths: Iterable[str]) -> Iterator[str]:
        """Yield the URLs of the files that some cells name."""
        for path in paths:
            with suppress(SourceError):
                storage, name = self._locate(table, path)
                yield storage.url(name)

    def _locate(self, table: str, path: str) -> tuple[Storage, str]:
        storage = self.folder or self.tables
        name = path.strip().replace("\\", "/")
        if not name or "\0" in name:
            raise SourceError(f"{path!r:.80} names no file")
        if self.search and table in self.searched and (found := self.search.find(table, name)):
            return self.search.storage, found
        root = storage.url().rstrip("/") + "/"
        if name.startswith(root):
            return storage, name.removeprefix(root)
        # A cell must not make us send the source's credentials to a host of its choosing.
        if "://" in name or (name.startswith("/") and not os.path.isabs(root)):
            raise SourceError(
                f"{path!r:.200} lies outside {root} (download it, or give --images its prefix)"
            )
        base = "" if self.folder else posixpath.dirname(table)
        return storage, posixpath.normpath(posixpath.join(base, self.below.get(table, ""), name))
