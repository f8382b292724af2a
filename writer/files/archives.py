"""Where the members of a zip or tar archive lie, so that one range read fetches each.

What cannot be read in place is copied to a numbered scratch file. No name from an archive ever
reaches the file system.
"""

import math
import os
import posixpath
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple, Protocol

from shards.errors import CorruptError, SourceError, StorageError
from shards.format import tar
from shards.lazy import cached_property
from shards.storage import Storage, open_storage

from . import compression, names

SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tzst|tar\.(gz|bz2|xz|zstd?))\Z", re.IGNORECASE)

_DAMAGE = (CorruptError, zipfile.BadZipFile, *compression.DAMAGE)
_CHUNK_BYTES = 1 << 20
_INFLATED_WHOLE_BYTES = 4 << 20  # A larger member is read in pieces, unless it is an image.
_EXTENSION_BYTES = 16 << 20
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Zipped(NamedTuple):
    """How a member is kept in a zip file."""

    stored_size: int
    deflated: bool
    crc: int


class Member(NamedTuple):
    storage: Storage
    file: str  # The archive in that storage, or a scratch file.
    start: int  # The offset of its contents or, in a zip file, of the header before them.
    size: int
    zipped: Zipped | None = None


class TarEntry(NamedTuple):
    name: bytes  # As it is stored.
    begin: int  # The offset of its first header.
    start: int  # The offset of its contents.
    size: int
    target: str | None  # Where it points, if it is a link.


class Forwards(Protocol):
    """A file that is only read forwards."""

    def seek(self, offset: int, /) -> int: ...

    def read(self, size: int, /) -> bytes: ...


class _TooLargeError(Exception):
    """Nested archives expand past the limit, which is this error's argument."""


class Scratch:
    """Temporary files, which last until `stack` closes. It counts expanded bytes against `room`."""

    def __init__(self, stack: ExitStack, room: float = math.inf) -> None:
        self._stack, self._room = stack, room
        self._expanded = 0
        self._count = 0

    @cached_property
    def _storage(self) -> Storage:
        return open_storage(self._stack.enter_context(tempfile.TemporaryDirectory("-shards")))

    def keep(self, source: IO[bytes]) -> Member:
        """Copy a stream to a new file."""
        self._count += 1
        name = str(self._count)
        with self._writing(), open(self._storage.url(name), "xb") as file:
            while chunk := source.read(_CHUNK_BYTES):
                self.check(file.tell() + len(chunk))
                file.write(chunk)
            return Member(self._storage, name, 0, file.tell())

    def check(self, size: int) -> None:
        """Refuse an archive that would add this many bytes to those of the ones before it."""
        if self._expanded + size > self._room:
            raise _TooLargeError(self._room)

    def spend(self, size: int) -> None:
        """Count an archive's expanded bytes against the limit."""
        self.check(size)
        self._expanded += size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:  # As gzip and bz2 report damage.
                raise
            raise StorageError(
                f"An archive cannot be unpacked in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for it."
            ) from None


def is_tar(name: str) -> bool:
    """Whether a file is named as a tar, plain or compressed."""
    return bool(SUFFIX.search(name)) and not name.lower().endswith(".zip")


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Turn whatever a damaged archive raises into an error that names it."""
    try:
        yield
    except _TooLargeError as error:
        raise SourceError(
            f"{url} takes the archives inside archives past {error.args[0]:,} bytes, which is the "
            "limit for a source of this size. If it is sound, unpack the outer archive first."
        ) from None
    except _DAMAGE as error:
        raise SourceError(
            f"{url} is cut short, damaged or not an archive: {error}. Copy it again."
        ) from None


def members(
    storage: Storage, name: str, scratch: Scratch, encoding: str | None
) -> dict[str, Member]:
    """Locate an archive's files, by relative path. Of two with one path, the later counts."""
    with reading(storage.url(name)):
        if name.lower().endswith(".zip"):
            found = dict(_zip_members(storage, name, scratch, encoding))
        else:
            found = _tar_members(storage, name, scratch)
            scratch.spend(sum(member.size + tar.RECORD for member in found.values()))
    for path in found:
        if path.partition("/")[0] == "..":
            raise SourceError(
                f"{storage.url(name)} holds {path!r}, which lies outside it. Pack it again."
            )
    return found


def _relative(path: str) -> str:
    return names.cleaned(path).lstrip("/")


def _zip_members(
    storage: Storage, name: str, scratch: Scratch, encoding: str | None
) -> Iterator[tuple[str, Member]]:
    url = storage.url(name)
    with storage.open(name) as file, _open_zip(file, url, encoding) as archive:
        total = sum(info.file_size + tar.RECORD for info in archive.infolist())
        scratch.check(total)
        for info in archive.infolist():
            if info.filename.endswith(("/", "\\")):
                continue
            path = _relative(info.filename)
            if info.flag_bits & _ENCRYPTED:
                raise SourceError(f"{url} needs a password. Unpack it first.")
            deflated = info.compress_type == zipfile.ZIP_DEFLATED
            small = info.file_size <= _INFLATED_WHOLE_BYTES or names.is_image(path)
            in_place = info.compress_type == zipfile.ZIP_STORED or (deflated and small)
            # An inner archive is read in many pieces, so it is inflated only once.
            if in_place and not (deflated and SUFFIX.search(path)):
                zipped = Zipped(info.compress_size, deflated, info.CRC)
                yield path, Member(storage, name, info.header_offset, info.file_size, zipped)
                continue
            try:
                with archive.open(info) as contents:
                    yield path, scratch.keep(contents)
            except NotImplementedError:
                raise SourceError(
                    f"{url}: {path} has a compression that Python cannot read. Unpack it first."
                ) from None
        scratch.spend(total)


def _open_zip(file: IO[bytes], url: str, encoding: str | None) -> zipfile.ZipFile:
    try:  # zipfile assumes code page 437, but macOS and Linux write UTF-8 without saying so.
        return zipfile.ZipFile(file, metadata_encoding=encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise SourceError(
            f"{url}: the name {error.object!r:.200} is not {encoding or 'UTF-8'}. "
            "Give the encoding, such as --encoding cp437, or unpack it first."
        ) from None


def _tar_members(storage: Storage, name: str, scratch: Scratch) -> dict[str, Member]:
    whole = Member(storage, name, 0, storage.size(name))
    with storage.open(name) as file:
        if (plain := decompressed(file)) is not file:
            whole = scratch.keep(plain)
    found: dict[str, Member] = {}
    links = {}
    with whole.storage.open(whole.file) as file:
        for path, start, size, target in walk_tar(file, whole.size):
            if target is None:
                found[path] = whole._replace(start=start, size=size)
            else:
                links[path] = target
    while reached := [path for path, target in links.items() if target in found]:
        found |= {path: found[links.pop(path)] for path in reached}
    for path, target in links.items():
        if not names.is_hidden(path):
            raise SourceError(
                f"{storage.url(name)}: {path} is a link to {target}, which is no file in it. "
                "Pack it again with tar --dereference."
            )
    return found


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a tar's plain bytes, to be read forwards. An uncompressed `file` is returned as is."""
    head = file.read(tar.RECORD)
    file.seek(0)
    return file if _is_header(head) else compression.decompressed(file)


def walk_tar(file: IO[bytes], length: int) -> Iterator[tuple[str, int, int, str | None]]:
    """Yield each file's path, start and size in a plain tar, and for a link its target."""
    for name, _, start, size, target in tar_entries(file):
        path = _relative(os.fsdecode(name))
        if start + size > length:
            raise CorruptError(f"it ends within {path}")
        yield path, start, size, target


def tar_entries(file: Forwards) -> Iterator[TarEntry]:
    """Yield the files and links of a plain tar, each before its contents are skipped."""
    at = begin = 0
    extended: dict[bytes, bytes] = {}
    name = b""
    while True:
        whole = file.seek(at) == at
        header = file.read(tar.RECORD)
        if not _is_header(header):
            last = os.fsdecode(name) or "its start"
            if not whole:
                raise CorruptError(f"it ends within {last}")
            if len(header) < tar.RECORD:
                raise CorruptError(f"it ends without tar's end marker, after {last}")
            if any(header):
                raise CorruptError(f"there is no tar header at byte {at:,}, after {last}")
            if extended or any(file.read(tar.RECORD)):
                raise CorruptError(f"the tar header at byte {at:,}, after {last}, is blank")
            return
        if header[156:157] == b"V":  # The label of `tar --label`, which states no size.
            at = begin = at + tar.RECORD
            continue
        raw, size, kind = tar.parse_header(header, extended)
        start = at + tar.RECORD
        at = start + tar.padded(size)
        if kind in b"xLK":
            if size > _EXTENSION_BYTES:
                raise CorruptError(f"an extended header at byte {start:,} has {size:,} bytes")
            body = file.read(size)
            link = {b"linkpath": body.rstrip(b"\0")}
            extended |= link if kind == b"K" else tar.parse_extension(kind, body)
            continue
        name = raw
        if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
            raise CorruptError(f"{os.fsdecode(name)} was packed with --sparse, and cannot be read")
        if kind in b"12":
            target = os.fsdecode(extended.get(b"linkpath", header[157:257].partition(b"\0")[0]))
            folder = posixpath.dirname(_relative(os.fsdecode(name))) if kind == b"2" else ""
            yield TarEntry(name, begin, start, 0, names.cleaned(posixpath.join(folder, target)))
        elif kind in b"0\x007" and (size or not name.endswith(b"/")):
            yield TarEntry(name, begin, start, size, None)
        extended, begin = {}, at


def _is_header(record: bytes) -> bool:
    """Whether a record holds its own checksum, which counts itself as eight spaces."""
    total = sum(record[:148]) + 8 * ord(" ") + sum(record[156:].rstrip(b"\0"))
    return len(record) == tar.RECORD and record[148:156].strip(b"\0 ").lstrip(b"0") == b"%o" % total
