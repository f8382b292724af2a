"""A read-only storage in which archives look as they would after unpacking."""

import io
import os
import posixpath
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

from shards.errors import SourceError
from shards.storage import Entry, Storage

from . import archives, names
from .archives import Member, Scratch, Zipped

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields after it.
_ZIP_SLACK_BYTES = 1024  # Fetched with a member, so that its header needs no request of its own.


class Unpacked(Storage):
    """The files of a folder, with each archive replaced by its members.

    A lone archive becomes the folder itself, without any single top folder inside it. Of several
    archives, each becomes a folder of its name, unless it has a single top folder.
    """

    def __init__(
        self, folder: Storage, entries: list[Entry], scratch: Scratch, encoding: str | None
    ) -> None:
        self._folder = folder
        self._loose = [entry for entry in entries if not archives.SUFFIX.search(entry.name)]
        self._members: dict[str, tuple[str, str, Member]] = {}  # With its archive and path there.
        self._alone = entries[0].name if len(entries) == 1 else ""
        self.hidden: list[str] = []  # Below their archives' names.
        taken = {entry.name for entry in self._loose}
        for archive in (entry.name for entry in entries if entry.name not in taken):
            every = archives.members(folder, archive, scratch, encoding)
            found = {path: member for path, member in every.items() if not names.is_hidden(path)}
            self.hidden += [f"{archive}/{path}" for path in every if path not in found]
            for name, (path, member) in zip(
                self._member_names(archive, found), found.items(), strict=True
            ):
                if name in self._members or name in taken:
                    raise SourceError(
                        f"{folder.url(archive)} holds {path}, which is also at {self.url(name)}. "
                        "Name only one of the two."
                    )
                self._members[name] = archive, path, member

    def _member_names(self, archive: str, found: dict[str, Member]) -> list[str]:
        tops = {"".join(path.partition("/")[:2]) for path in found}
        top = tops.pop() if len(tops) == 1 else ""
        wrapped = top.endswith("/")
        if self._alone:
            return [path.removeprefix(top) if wrapped else path for path in found]
        prefix = posixpath.dirname(archive) if wrapped else archives.SUFFIX.sub("", archive)
        return [posixpath.join(prefix, path) for path in found]

    def url(self, name: str = "") -> str:
        if name in self._members:
            archive, path, _ = self._members[name]
            return f"{self._folder.url(archive)}/{path}"
        return self._folder.url("/".join(filter(None, (self._alone, name))))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        member = self._member(name)
        if member is None:
            return self._folder.read(name, start, size)
        size = member.size - start if size is None else min(size, member.size - start)
        if size <= 0:
            return b""
        if member.zipped is None:
            data = member.storage.read(member.file, member.start + start, size)
        elif member.zipped.deflated or size == member.size:
            data = _unzip(member, member.zipped)[start : start + size]
        else:
            header = member.storage.read(member.file, member.start, _ZIP_HEADER.size)
            data = member.storage.read(
                member.file, member.start + _contents_offset(header) + start, size
            )
        if len(data) != size:
            raise SourceError(f"{self.url(name)} is damaged. Copy the archive again.")
        return data

    def open(self, name: str) -> IO[bytes]:
        member = self._member(name)
        if member is None:
            return self._folder.open(name)
        if member.zipped is None:
            return io.BufferedReader(_TarMemberFile(member))
        return super().open(name)

    def size(self, name: str) -> int:
        member = self._member(name)
        return self._folder.size(name) if member is None else member.size

    def _member(self, name: str) -> Member | None:
        found = self._members.get(name) or self._members.get(names.cleaned(name))
        if found is None and self._alone:  # Paths in an archive do not lead to files beside it.
            raise self._not_found(name)
        return found[2] if found else None

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        packed = (Entry(name, member.size, "") for name, (*_, member) in self._members.items())
        return (entry for entry in (*self._loose, *packed) if recursive or "/" not in entry.name)


class _TarMemberFile(io.RawIOBase):
    """A member of a plain tar as a file, which reads no further ahead than the tar's own does."""

    def __init__(self, member: Member) -> None:
        self._member, self._at = member, 0
        self._file = member.storage.open(member.file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._member.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._member.start + self._at)
        data = self._file.read(max(min(len(buffer), self._member.size - self._at), 0))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


def _contents_offset(header: bytes) -> int:
    """Return how far a zip member's contents lie from the start of its header."""
    name_bytes, extra_bytes = _ZIP_HEADER.unpack_from(header.ljust(_ZIP_HEADER.size))
    return _ZIP_HEADER.size + name_bytes + extra_bytes


def _unzip(member: Member, zipped: Zipped) -> bytes:
    """Read a zip member. The result is empty if it fails its checksum."""
    data = member.storage.read(member.file, member.start, zipped.stored_size + _ZIP_SLACK_BYTES)
    skip = _contents_offset(data[: _ZIP_HEADER.size])
    if skip > _ZIP_SLACK_BYTES:
        data += member.storage.read(member.file, member.start + len(data), skip)
    data = data[skip : skip + zipped.stored_size]
    try:
        if zipped.deflated:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size)
    except zlib.error:
        return b""
    return data if zlib.crc32(data) == zipped.crc else b""
