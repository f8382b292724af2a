"""The files of a source, wherever they lie."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from shards.errors import SourceError
from shards.lazy import cached_property
from shards.storage import Entry, Storage, listing

from ..jobs.team import Team
from ..options import Options
from . import archives, names
from .account import Account
from .unpacked import Unpacked

# The limits for archives inside archives. They may expand to so many times the outermost's size.
_MOST_DEPTH, _MOST_EXPANSION, _FREE_BYTES = 3, 100, 256 << 20


@dataclass(frozen=True, kw_only=True)
class Files:
    """The files that SRC names. Read them with `storage.read(name)` or `storage.open(name)`.

    An archive is one file here, and a folder in `unpacked`.
    """

    storage: Storage  # The folder that holds them all. Other files in it can be read too.
    entries: list[Entry]  # Sorted by name, without hidden files.
    place: listing.Place | None = None  # That folder's location. None inside an archive.
    options: Options = field(default_factory=Options)
    stack: ExitStack = field(default_factory=ExitStack)  # Closes when the conversion ends.
    # Every file that was listed for the source, anywhere.
    seen: list[Entry] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    team: Team = field(default_factory=Team)
    is_source: bool = True  # False for the files at `--images`.
    is_choice: bool = False  # As in a Listing.
    is_sealed: bool = False
    depth: int = 0  # How many archives, one inside another, have been opened to reach these files.
    room: float = math.inf  # How many bytes the archives among them may expand to.

    @cached_property
    def non_images(self) -> list[Entry]:
        """The files that are not images. Among a million files, they may be only a handful."""
        return [entry for entry in self.entries if not names.is_image(entry.name)]

    @property
    def has_archives(self) -> bool:
        """Whether `unpacked` would give other files."""
        return not self.is_sealed and any(archives.SUFFIX.search(e.name) for e in self.non_images)

    @cached_property
    def unpacked(self) -> "Files":
        """The same files, with each zip or tar replaced by its members."""
        if not self.has_archives:
            return self
        packed = [entry for entry in self.entries if archives.SUFFIX.search(entry.name)]
        if self.depth == _MOST_DEPTH:
            raise SourceError(
                f"{self.storage.url(packed[0].name)} lies inside {_MOST_DEPTH} other archives, "
                "which is the limit. Unpack the outer ones first."
            )
        scratch = archives.Scratch(self.stack, self.room)
        storage = Unpacked(self.storage, self.entries, scratch, self.options.encoding)
        if not (entries := sorted(storage.list())):
            raise SourceError(
                f"{storage.url()} is empty, or holds only hidden files. Check the archive."
            )
        self.account.use("archives", self.storage, (entry.name for entry in packed))
        self.account.admit(self.storage, [], storage.hidden)
        entries = _admit(self.account, storage, entries, (), self.is_source)
        room = min(self.room, _FREE_BYTES + _MOST_EXPANSION * sum(entry.size for entry in packed))
        return replace(
            self,
            storage=storage,
            entries=entries,
            place=None,
            is_choice=self.is_choice and len(packed) > 1,
            depth=self.depth + 1,
            room=room,
        )

    @property
    def sealed(self) -> "Files":
        """The same files, but `unpacked` leaves their archives shut."""
        return replace(self, is_sealed=True) if self.has_archives else self

    def without(self, unwanted: Collection[str]) -> "Files":
        """Return the files that have none of these names."""
        return replace(
            self, entries=[entry for entry in self.entries if entry.name not in unwanted]
        )


@contextmanager
def open_files(
    src: Any, options: Options, without: str = "", account: Account | None = None
) -> Iterator[Files]:
    """List a file, folder, glob or brace pattern, or a list of them. Each must name some file.

    A folder within the source that has the URL `without` is left out. With an `account`, the files
    are only searched for those of another source, as with `--images`.
    """
    place, storage, entries, hidden, is_choice = listing.gather(src, options.storage_options)
    if without.startswith(root := storage.url().rstrip("/") + "/"):
        inside = without.removeprefix(root) + "/"
        entries = [entry for entry in entries if not entry.name.startswith(inside)] or entries
        hidden = [name for name in hidden if not name.startswith(inside)]
    is_source = account is None
    account = account or Account(options.exclude, root)
    entries = _admit(account, storage, entries, hidden, is_source)
    with ExitStack() as stack:
        yield Files(
            storage=listing.seekable(storage, entries, stack),
            entries=entries,
            place=place,
            options=options,
            stack=stack,
            seen=[*entries],
            account=account,
            is_source=is_source,
            is_choice=is_choice,
        )


def _admit(
    account: Account, storage: Storage, entries: list[Entry], hidden: Iterable[str], is_source: bool
) -> list[Entry]:
    if kept := account.admit(storage, entries, hidden, is_source=is_source):
        return kept
    raise SourceError(f"--exclude names every file of {storage.url()}. Check the patterns.")


def head_of(storage: Storage, name: str, size: int, encoding: str | None) -> str:
    """Decode a file's first bytes, for recognising it. UTF-16 shows as NULs."""
    return storage.read(name, 0, size).decode(encoding or "utf-8-sig", "replace")


def text_of(storage: Storage, name: str, encoding: str | None) -> str:
    """Read a file as text."""
    try:
        return storage.read(name).decode(encoding or "utf-8-sig")
    except UnicodeError as error:
        raise SourceError(
            f"{storage.url(name)} is not {encoding or 'UTF-8'} text ({error}). "
            "Give its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
