"""Another writer's tar, read once from start to end and cut at sample boundaries."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from shards.errors import SourceError
from shards.format import keys, tar
from shards.format.limits import SAMPLE_BYTES

from . import archives, names
from .exclusions import UNUSED, Exclusions, as_flags
from .names import Tally

_METADATA = re.compile(r"__[^/]*__(?:/|\Z)")  # What webdataset keeps apart from the samples.
_CHUNK_BYTES = 4 << 20
_GAP_BYTES = 16 << 20  # Of members that belong to no sample. No more of them is held in memory.
_REMEMBERED_KEYS = 1000  # Of each tar. If it is sorted by extension, its first keys recur.


class Run(NamedTuple):
    """Whole samples, which `blocks.samples(raw, len(keys), foreign=True)` reads."""

    offset: int  # In the plain tar.
    raw: bytes
    keys: list[str]


@dataclass
class Leftovers:
    """The members that are part of no sample, apart from hidden ones."""

    members: Tally = field(default_factory=Tally)

    def include(self, more: "Leftovers") -> None:
        self.members.add(*more.members.first, count=more.members.count)

    def notes(self) -> list[str]:
        count = self.members.count
        return [f"Passed over members of no sample ({count:,}): {self.members}."] * bool(count)


class _Tape:
    """A stream that buffers what has been read or skipped, until it is dropped."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._kept = bytearray()
        self._base = 0  # Where in the stream the kept bytes start.
        self._wanted = 0  # What lies before this is not kept.
        self.at = 0

    def seek(self, offset: int) -> int:
        self.at = self._reach(offset)
        return self.at

    def read(self, size: int) -> bytes:
        start, self.at = self.at, self._reach(self.at + size)
        return self.between(start, self.at)

    def between(self, start: int, end: int) -> bytes:
        return bytes(self._kept[start - self._base : end - self._base])

    def drop(self, offset: int) -> None:
        """Forget the bytes before an offset, which may lie ahead of what has been read."""
        self._wanted = offset
        count = min(offset - self._base, len(self._kept))
        del self._kept[:count]
        self._base += count

    def _reach(self, offset: int) -> int:
        while (end := self._base + len(self._kept)) < offset:
            if not (chunk := self._stream.read(_CHUNK_BYTES)):
                return end
            self._kept += chunk
            self.drop(self._wanted)
        return offset


def runs(
    plain: IO[bytes], url: str, run_bytes: int, left: Leftovers, allowed: Exclusions
) -> Iterator[Run]:
    """Yield a tar's samples in runs of at most `run_bytes`. A larger sample is a run of its own.

    A member that is part of no sample, and may be data, is an error unless it is `allowed`.
    """
    tape = _Tape(plain)
    found: list[str] = []
    start = end = 0
    with archives.reading(url):
        for key, begin, stop in _sample_ranges(tape, url, left, allowed):
            if found and (key is None or stop - start > run_bytes):
                yield Run(start, tape.between(start, end), found)
                found = []
            if key is None:
                tape.drop(stop)
                continue
            if not found:
                tape.drop(start := begin)
            found.append(key)
            end = stop
        last = tape.between(start, end) if found else b""
        # Reading to the end also makes gzip compare its checksum.
        while rest := tape.read(_CHUNK_BYTES):
            if rest.strip(b"\0"):
                raise SourceError(
                    f"{url} goes on after its end marker, where no reader would look. "
                    "If tars were joined with cat, use them one by one or tar --concatenate."
                )
            tape.drop(tape.at)
    if found:
        yield Run(start, last, found)


def _sample_ranges(
    tape: _Tape, url: str, left: Leftovers, allowed: Exclusions
) -> Iterator[tuple[str | None, int, int]]:
    """Yield each sample's key, start and end. A long stretch without samples has the key None."""
    key = ""
    fields: set[str] = set()
    begin = end = 0
    closed = True
    adjacency = _Adjacency(url)
    for entry in archives.tar_entries(tape):
        stop = entry.start + tar.padded(entry.size)
        stem, is_reference, field = entry.name.decode(errors="replace").partition(".__")
        if is_reference and stem == key and field.lower() in fields:
            continue  # Our own shards have one after each long recording.
        parts = _key_and_field(entry, url, left, allowed)
        if parts is None:
            if stop - end > _GAP_BYTES:
                if not closed:
                    yield key, begin, end
                closed = True
                yield None, end, stop
            continue
        if parts[0] != key or parts[1] in fields:
            adjacency.check(key, fields)
            if not closed:
                yield key, begin, end
            key, fields, begin, closed = parts[0], set(), entry.begin, False
        elif closed:
            raise SourceError(
                f"{url}: over {_GAP_BYTES >> 20} MiB of other files lie between the fields of "
                f"{key!r}. Pack it again without them."
            )
        if stop - begin > SAMPLE_BYTES:
            raise SourceError(
                f"{url}: {key!r} is over the limit of {SAMPLE_BYTES >> 30} GiB for a sample. "
                "Split it, or pack the tar again without it."
            )
        fields.add(parts[1])
        end = stop
    adjacency.check(key, fields)
    if not closed:
        yield key, begin, end


class _Adjacency:
    """Detects a tar whose samples' members are not adjacent.

    A key may repeat. But if many keys recur with wholly different fields, the samples have been
    scattered.
    """

    def __init__(self, url: str) -> None:
        self._url, self._pieces = url, 0
        self._earlier: dict[str, set[str]] = {}  # The fields of the first samples, by key.

    def check(self, key: str, fields: set[str]) -> None:
        if key not in self._earlier:
            if fields and len(self._earlier) < _REMEMBERED_KEYS:
                self._earlier[key] = fields
        elif self._earlier[key].isdisjoint(fields):
            self._pieces += 1
            if self._pieces >= max(2, len(self._earlier) // 10):
                raise SourceError(
                    f"{self._url}: {key}.{min(self._earlier[key])} and {key}.{min(fields)} are not "
                    "adjacent, so they would be two samples. Pack it again with tar --sort=name."
                )


def _key_and_field(
    entry: archives.TarEntry, url: str, left: Leftovers, allowed: Exclusions
) -> tuple[str, str] | None:
    try:
        name = entry.name.decode()
    except UnicodeError:
        raise SourceError(
            f"{url}: the name {entry.name!r:.200} is not UTF-8. Rename it, and pack it again."
        ) from None
    parts = keys.split_foreign(name)
    if parts is not None and entry.target is None:
        return parts
    if not (names.is_hidden(names.cleaned(name)) or _METADATA.match(names.cleaned(name))):
        if not (names.is_paperwork(name) or allowed.allow(f"{url}/{name}")):
            what = (
                "is a link, which webdataset passes over. Pack the tar again with "
                "tar --dereference --hard-dereference"
                if parts
                else "is not named key.field, so it is part of no sample. Rename it"
            )
            raise SourceError(
                f"{url}/{name} {what}, or go on without such members: {as_flags([f'{UNUSED}*'])}"
            )
        left.members.add(f"{url}/{name}")
    return None
