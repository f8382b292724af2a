"""From paths, URLs, globs and brace patterns to one folder and the files named in it."""

import glob
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from braceexpand import braceexpand

from shards.errors import ForbiddenError, NotFoundError, OptionError, SourceError, StorageError
from shards.storage import Entry, Storage, is_on_hub, open_storage
from shards.threads import AT_OPENING, in_threads

_HIDDEN = re.compile(r"/(?:\.|(?:__macosx|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin)/)")
_WILDCARD = re.compile(r"[*?\[]")

StorageOptions = Mapping[str, Any] | None


class Place(NamedTuple):
    """A path or URL, taken apart."""

    origin: str  # The scheme and host, or a dataset on the Hub, or "" on this machine.
    path: str  # Absolute, and quoted if it is on the web.
    query: str = ""  # With its question mark.

    @classmethod
    def of(cls, location: Any) -> "Place":
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise OptionError(f"Expected a path or URL, or a list of them, got {location!r:.80}.")
        url = os.fspath(location)
        scheme, mark, rest = url.partition("://")
        if not mark or scheme.lower() == "file":
            path = unquote(urlsplit(url).path) if mark else url
            return cls("", os.path.abspath(os.path.expanduser(path)))
        if is_on_hub(url):
            from shards.storage import hub  # With its HTTP client, which only it needs.

            parts = hub.parse(url)
            return cls(parts["repository"], "/" + (parts["path"] or "").rstrip("/"))
        rest, mark, query = rest.partition("?") if _is_web(url) else (rest, "", "")
        host, _, path = rest.partition("/")
        return cls(f"{scheme.lower()}://{host}", "/" + path.rstrip("/"), mark + query)

    @property
    def on_web(self) -> bool:
        return _is_web(self.origin)

    @property
    def parent(self) -> "Place":
        return self._replace(path=posixpath.dirname(self.path))

    def open(self, options: StorageOptions) -> Storage:
        return open_storage("".join(self), options)


class _Found(NamedTuple):
    folder: Place
    entries: list[Entry]
    hidden: Sequence[str] = ()
    is_choice: bool = False


class _RoutedFolder(Storage):
    """A folder on the web, in which some files have an address of their own, or a local copy."""

    def __init__(self, folder: Storage, routes: dict[str, Storage]) -> None:
        self._folder, self._routes = folder, routes

    def url(self, name: str = "") -> str:
        return self._folder.url(name)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        storage, name = self._route(name)
        return storage.read(name, start, size)

    def read_unchanged(self, entry: Entry, start: int, size: int) -> bytes:
        storage, name = self._route(entry.name)
        return storage.read_unchanged(entry._replace(name=name), start, size)

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        storage, routed_name = self._route(name)
        return storage.entry(routed_name)._replace(name=name)

    def reads_ranges(self, name: str) -> bool:
        storage, name = self._route(name)
        return storage.reads_ranges(name)

    def download(self, name: str, file: IO[bytes]) -> None:
        storage, name = self._route(name)
        storage.download(name, file)

    def _route(self, name: str) -> tuple[Storage, str]:
        return (self._routes[name], "") if name in self._routes else (self._folder, name)


class Listing(NamedTuple):
    place: Place
    storage: Storage
    entries: list[Entry]  # Sorted.
    hidden: list[str]
    # Whether files were picked by name or number, so that others may be left out.
    is_choice: bool = True


def gather(src: Any, options: StorageOptions) -> Listing:
    """List the files that `src` names, relative to the deepest folder that holds them all."""
    places = [Place.of(each) for each in (src if isinstance(src, list | tuple) else [src])]
    if not places:
        raise OptionError("The list of sources is empty. Name at least one file or folder.")
    if len({place.origin for place in places}) > 1:
        raise OptionError(
            "The sources lie on different disks, buckets or servers. "
            "Convert one at a time, with the mode 'append'."
        )
    if places[0].on_web:
        return _gather_from_web(
            [each for place in places for each in _expand_braces(place)], options
        )
    opened = cache(partial(Place.open, options=options))  # A client takes 0.1 s to make.
    found = [each for place in places for each in _find(place, opened)]
    root = places[0]._replace(path=posixpath.commonpath([each.folder.path for each in found]))
    entries: dict[str, Entry] = {}
    hidden = []
    for folder, listed, unlisted, _ in found:
        prefix = _relative_to(root, folder.path + "/")
        hidden += [prefix + name for name in unlisted]
        below = (Entry(prefix + e.name, e.size, e.stamp) for e in listed) if prefix else listed
        entries |= {entry.name: entry for entry in below}
    is_choice = any(each.is_choice for each in found)
    return Listing(root, opened(root), sorted(entries.values()), sorted(hidden), is_choice)


def seekable(storage: Storage, entries: list[Entry], stack: ExitStack) -> Storage:
    """Return the storage, or local copies of its files if its server ignores ranges.

    The copies last until `stack` closes.
    """
    if storage.reads_ranges(max(entries, key=lambda entry: entry.size).name):
        return storage
    folder = stack.enter_context(tempfile.TemporaryDirectory("-shards"))
    copies = {entry.name: os.path.join(folder, str(n)) for n, entry in enumerate(entries)}
    for name, path in copies.items():
        try:
            with open(path, "xb") as file:
                storage.download(name, file)
        except OSError as error:
            raise StorageError(
                f"{storage.url(name)} must be fetched whole, but {tempfile.gettempdir()} cannot "
                f"take it: {error.strerror}. Set TMPDIR to a folder with room for it."
            ) from None
    return _RoutedFolder(storage, {name: open_storage(path) for name, path in copies.items()})


def is_hidden(name: str) -> bool:
    """Whether a file, or a folder above it, is hidden or was left by a file manager."""
    return _HIDDEN.search(f"/{name.lower()}/") is not None


def visible(storage: Storage) -> list[Entry]:
    """List the files under a folder, sorted, without hidden ones."""
    return sorted(entry for entry in storage.list() if not is_hidden(entry.name))


def natural(name: str) -> str:
    """Return a sort key under which part-2 comes before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _relative_to(root: Place, path: str) -> str:
    return path[len(root.path) :].lstrip("/")


def _expand_braces(place: Place) -> list[Place]:
    try:
        return [place._replace(path=path) for path in braceexpand(place.path, escape=False)]
    except ValueError:  # A brace without its partner is part of a name.
        return [place]


def _gather_from_web(places: list[Place], options: StorageOptions) -> Listing:
    root = places[0]._replace(path=posixpath.commonpath([place.parent.path for place in places]))
    named = {unquote(_relative_to(root, place.path)): place for place in places}
    routes = {
        name: place.open(options)
        for name, place in named.items()
        if place.query != root.query or quote(name) != _relative_to(root, place.path)
    }
    storage = _RoutedFolder(root.open(options), routes)
    try:
        return Listing(root, storage, in_threads(storage.entry, sorted(named), AT_OPENING), [])
    except NotFoundError as error:
        raise NotFoundError(
            f"{error} A web server cannot be listed, so name the files, as in part-{{00..15}}.csv."
        ) from None


def _find(place: Place, opened: Callable[[Place], Storage]) -> Iterator[_Found]:
    """Find what one path names. One that exists is taken literally, despite braces or brackets."""
    if found := _find_literal(place, opened):
        yield found
        return
    for each in _expand_braces(place):
        found = _find_literal(each, opened) if each != place else None
        if found is None and _WILDCARD.search(each.path):
            found = _find_glob(each, opened)
        if found is None:
            raise NotFoundError(f"{opened(each).url()} does not exist. Check the path.")
        yield found


def _find_literal(place: Place, opened: Callable[[Place], Storage]) -> _Found | None:
    name = posixpath.basename(place.path)
    # A policy for the prefix team/* forbids even asking whether there is a file named team.
    refusal = None
    try:
        return _Found(place.parent, [opened(place.parent).entry(name)], is_choice=True)
    except ForbiddenError as error:
        refusal = error
    except NotFoundError:
        pass
    storage = opened(place)
    entries, hidden = [], []
    for entry in storage.list():
        if is_hidden(entry.name):
            hidden.append(entry.name)
        else:
            entries.append(entry)
    if entries:
        return _Found(place, entries, hidden)
    if hidden or (not place.origin and os.path.isdir(place.path)):
        raise SourceError(f"{storage.url()} is empty, or holds only hidden files. Check the path.")
    if refusal is not None:
        raise refusal
    return None


def _find_glob(place: Place, opened: Callable[[Place], Storage]) -> _Found:
    parts = place.path.split("/")
    fixed = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    folder, pattern = place._replace(path="/".join(parts[:fixed]) or "/"), parts[fixed:]
    storage = opened(folder)
    if place.origin:
        entries = [e for e in visible(storage) if _matches(e.name.split("/"), pattern)]
    else:  # glob avoids walking the folders that cannot match.
        entries = []
        for name in glob.glob("/".join(pattern), root_dir=folder.path, recursive=True):
            if is_hidden(name):
                continue
            if not os.path.isdir(storage.url(name)):
                entries.append(storage.entry(name))
            elif pattern[-1] != "**":
                inside = visible(open_storage(storage.url(name)))
                entries += [entry._replace(name=f"{name}/{entry.name}") for entry in inside]
    if not entries:
        raise NotFoundError(f"No file matches {storage.url('/'.join(pattern))}. Check the pattern.")
    return _Found(folder, entries, is_choice=bool(re.search(r"[\d\[]", pattern[-1])))


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a pattern matches a path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[at:], pattern[1:]) for at in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
