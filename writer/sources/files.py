"""The files of a source, wherever they lie."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from shards.errors import SourceError
from shards.lazy import cached_property
from shards.storage import Entry, Storage
from shards.writer.sources import archives, listing
from shards.writer.sources.base import Options
from shards.writer.sources.unpacked import Unpacked


@dataclass(frozen=True, kw_only=True)
class Files:
    """The files that SRC names. Read them with `storage.read(name)` or `storage.open(name)`.

    An archive is one file here, and a folder in `unpacked`.
    """

    storage: Storage  # The folder that holds them all. Other files in it can be read too.
    entries: list[Entry]  # Sorted by name, without hidden files.
    place: listing.Place | None = None  # Of that folder, unless it is inside an archive.
    options: Options = field(default_factory=Options)
    stack: ExitStack = field(default_factory=ExitStack)  # Closes when the conversion ends.
    seen: list[Entry] = field(default_factory=list)  # All that was listed for it, anywhere.

    @cached_property
    def unpacked(self) -> "Files":
        """The same files, with each zip or tar replaced by its members."""
        if self.place is None or not any(archives.SUFFIX.search(e.name) for e in self.entries):
            return self
        scratch = archives.Scratch(self.stack)
        storage = Unpacked(self.storage, self.entries, scratch, self.options.encoding)
        if not (entries := sorted(storage.list())):
            raise SourceError(
                f"{storage.url()} is empty, or holds only hidden files. Check the archive."
            )
        return replace(self, storage=storage, entries=entries, place=None)

    @property
    def sealed(self) -> "Files":
        """The same files, but `unpacked` leaves their archives shut."""
        return replace(self, place=None)

    def without(self, names: Collection[str]) -> "Files":
        """The files that have none of these names."""
        return replace(self, entries=[entry for entry in self.entries if entry.name not in names])


@contextmanager
def open_files(src: Any, options: Options, without: str = "") -> Iterator[Files]:
    """List a file, folder, glob or brace pattern, or a list of them. Each must name some file.

    A folder within the source that has the URL `without` is left out.
    """
    place, storage, entries = listing.gather(src, options.storage_options)
    if without.startswith(root := storage.url().rstrip("/") + "/"):
        inside = without.removeprefix(root) + "/"
        entries = [entry for entry in entries if not entry.name.startswith(inside)] or entries
    with ExitStack() as stack:
        yield Files(
            storage=listing.seekable(storage, entries, stack),
            entries=entries,
            place=place,
            options=options,
            stack=stack,
            seen=[*entries],
        )


def text_of(storage: Storage, name: str, encoding: str | None) -> str:
    """The text in a file."""
    try:
        return storage.read(name).decode(encoding or "utf-8-sig")
    except UnicodeError as error:
        raise SourceError(
            f"{storage.url(name)} is not {encoding or 'UTF-8'} text ({error}). "
            "Give its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
