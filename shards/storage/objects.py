"""What S3, Google Cloud Storage and Azure share: conditional writes, and error handling."""

import io
import re
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from shards.errors import ConflictError, ForbiddenError, NotFoundError, StorageError
from shards.storage.base import Entry, Storage
from shards.storage.retry import RetryPolicy, TransientError, asked_pause_seconds, is_transient

ABSENT = "absent"  # The condition that there is no such file. Any other condition is a version.

_MEMORY_BYTES = 128 << 20
_MARKS = "writer"  # The metadata key under which a file lists the ids of its last writes.
_KEPT_MARKS = 16
_PROBES = 3


class PastTheEndError(StorageError):
    """A range starts after the end of the file."""


class UnsupportedError(StorageError):
    """The server does not have something that a request asked for, such as a condition."""


class Stored(NamedTuple):
    """A file's metadata on the server."""

    size: int
    version: str  # An ETag or a generation.
    modified: float
    metadata: Mapping[str, str]

    @property
    def marks(self) -> list[str]:
        """The random ids of the write that made the file, and of the writes before it."""
        values = [value for key, value in self.metadata.items() if key.lower() == _MARKS]
        return re.findall("[0-9a-f]{32}", " ".join(values))


class ObjectStorage(Storage):
    """A prefix in a bucket. Subclasses make the requests, and this class has the logic."""

    _unused_version: str  # A well-formed version that no file has.
    _advice: str  # What to check after a refusal.

    def __init__(self, origin: str, prefix: str, options: Mapping[str, Any]) -> None:
        self._origin, self._prefix = origin, prefix
        self._retry_policy = RetryPolicy(options)
        self._accepts_conditions = True  # Until the server says that it does not.
        self._enforces_conditions: bool | None = None  # Some servers accept them and ignore them.

    @abstractmethod
    def _get(self, name: str, start: int, size: int | None) -> bytes:
        """Read as `read` does, or raise PastTheEndError."""

    @abstractmethod
    def _head(self, name: str) -> Stored:
        """Describe a file as it is now."""

    @abstractmethod
    def _put(
        self, name: str, file: IO[bytes], metadata: dict[str, str], condition: str | None
    ) -> None:
        """Store all of `file` at one moment, or raise ConflictError if the condition fails then."""

    @abstractmethod
    def _remove(self, name: str) -> None:
        """Remove a file. An absent one may raise NotFoundError."""

    @abstractmethod
    def _list_objects(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        """List the objects whose keys start with `prefix`, under their whole keys."""

    def url(self, name: str = "") -> str:
        return f"{self._origin}/{self._key(name)}"

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        try:
            return b"" if size == 0 else self._get(self._require_file(name), start, size)
        except PastTheEndError:
            return b""

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        stored = self._head(self._require_file(name))
        return Entry(name, stored.size, stored.version)

    def modified(self, name: str) -> float:
        return self._head(self._require_file(name)).modified

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        return self._entries("", recursive)

    def names(self, prefix: str = "") -> Sequence[str]:
        found = (entry.name for entry in self._entries(prefix, recursive=False))
        return sorted(name for name in found if name.startswith(prefix) and "/" not in name)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
                yield file
                self._upload_new(name, file)
        except OSError as error:
            raise StorageError(
                f"{self.url(name)} cannot be held for upload: {error.strerror}. "
                "Set TMPDIR to a folder with room for a shard."
            ) from error

    def excludes_rivals(self) -> bool:
        if self._enforces_conditions is None:
            # A cleaner may take a probe for a leftover, which can turn a yes into a no.
            self._enforces_conditions = any(self._probe_conditions() for _ in range(_PROBES))
        return self._enforces_conditions

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        if old is None:
            self._upload_new(name, io.BytesIO(new))
        else:
            self._replace(name, old, io.BytesIO(new))

    def delete(self, name: str) -> None:
        with suppress(NotFoundError):
            self._remove(name)

    def _key(self, name: str) -> str:
        return "/".join(filter(None, (self._prefix, name)))

    def _require_file(self, name: str) -> str:
        """Return the name, or raise if it means the bucket itself, which is no file."""
        if not self._key(name):
            raise self._not_found(name)
        return name

    def _entries(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        folder = f"{self._prefix}/" if self._prefix else ""
        for key, size, stamp in self._list_objects(folder + prefix, recursive):
            if not key.endswith("/"):
                yield Entry(key[len(folder) :], size, stamp)

    def _probe_conditions(self) -> bool:
        if not self._accepts_conditions:
            return False
        probe, enforced = f".{uuid.uuid4().hex}.tmp", False
        try:
            self._upload(probe, io.BytesIO(), ABSENT)
            with suppress(ConflictError, NotFoundError):  # The probe is gone.
                enforced = self._conditions_work(probe)
        except UnsupportedError:
            self._accepts_conditions = False
        with suppress(StorageError):
            self.delete(probe)
        return enforced

    def _conditions_work(self, probe: str) -> bool:
        """Test conditional writes on an empty file of ours."""
        return all(self._refuses(probe, unmet) for unmet in (ABSENT, self._unused_version))

    def _refuses(self, name: str, condition: str) -> bool:
        try:
            self._put(name, io.BytesIO(), {}, condition)
        except ConflictError:
            return True
        return False

    def _snapshot(self, name: str) -> tuple[Stored, bytes]:
        """Return a file's version, and bytes that are no older than that version.

        If the bytes are newer, a write that is conditional on the version fails.
        """
        return self._head(name), self.read(name)

    def _require_contents(self, name: str, expected: bytes) -> Stored:
        with suppress(NotFoundError):
            stored, present = self._snapshot(name)
            if present == expected:
                return stored
        raise self.conflict(name)

    def _replace(self, name: str, old: bytes, file: IO[bytes]) -> None:
        stored = self._require_contents(name, old)
        try:
            self._upload(name, file, stored.version if self._accepts_conditions else None, stored)
        except NotFoundError:
            raise self.conflict(name) from None

    def _upload_new(self, name: str, file: IO[bytes]) -> None:
        if self._enforces_conditions is not False:
            try:
                return self._upload(name, file, ABSENT)
            except UnsupportedError:
                self._accepts_conditions = self._enforces_conditions = False
        with suppress(NotFoundError):
            self._head(name)
            raise self.conflict(name)
        return self._upload(name, file, None)

    def _upload(
        self, name: str, file: IO[bytes], condition: str | None, replaced: Stored | None = None
    ) -> None:
        # After a lost reply, our own write fails the condition just as a rival's would. So each
        # write leaves a mark, and passes on those of the file that it replaces.
        marks = [uuid.uuid4().hex, *(replaced.marks if replaced else ())][:_KEPT_MARKS]
        try:
            self._put(name, file, {_MARKS: "-".join(marks)}, condition)
        except (ConflictError, NotFoundError) as error:
            with suppress(NotFoundError):
                if marks[0] in self._head(name).marks:
                    return
            raise error

    def _error_for_status(
        self,
        name: str,
        status: int,
        code: str,
        explanation: str,
        headers: Mapping[str, str],
        *,
        transient: bool = False,
    ) -> Exception:
        """Return the error for an HTTP status. Subclasses recognise a failed condition."""
        answer = f"HTTP {status}" if code == str(status) else f"HTTP {status} {code}".strip()
        if status == 404:
            return self._not_found(name, answer)
        if status == 416:
            return PastTheEndError(self.url(name))
        if explanation := " ".join(explanation.split()).rstrip("."):
            answer += f" ({explanation[:300]!r})"
        if transient or is_transient(status):
            error = TransientError(f"the server answered {answer}")
            error.pause_seconds = asked_pause_seconds({k.lower(): v for k, v in headers.items()})
            return error
        message = f"{self.url(name)}: the server answered {answer}."
        if status == 501 or code == "NotImplemented":
            return UnsupportedError(
                f"{message} It lacks something that this request needs. "
                "Check the storage options against what this kind of bucket supports."
            )
        return (ForbiddenError if status in (401, 403) else StorageError)(
            f"{message} {self._advice}"
        )


def range_header(start: int, size: int | None) -> dict[str, str]:
    """Return the header that asks for these bytes, or none for a whole file."""
    last = "" if size is None else start + size - 1
    return {"Range": f"bytes={start}-{last}"} if start or size is not None else {}
