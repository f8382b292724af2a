"""Notes: the hidden files by which concurrent writers and cleaners learn of one another.

docs/format.md has the protocol. Published versions stay whole because of the order in which notes
are written and read. Whether a job seems to be running only decides whether its unfinished work is
spared.
"""

import os
import re
import socket
import time
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from shards import processes
from shards.errors import ConflictError, NotFoundError
from shards.format import manifest
from shards.storage import Storage

JOB = ".job-"  # Starts the names of a job's own note, its receipts and its reports.
INTENT, REMOVAL = ".publishing-", ".removing-"
DAY_SECONDS = 24 * 3600
ABANDONED_SECONDS = 7 * DAY_SECONDS  # After this, a note from another machine counts as dead.
_PUBLISHING_SECONDS = 3600

_OF_JOB = re.compile(r"(\.job-[0-9a-f]{16})(?:-[0-9a-z-]+)?")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")

# A job that is "waiting" has lost a race. Like a killed one, it keeps its work for a rerun.
State = Literal["running", "in parts", "waiting", "failed"]


@cache
def _this_machine() -> str:
    """Digest this machine and its PID namespace. Two containers get different digests."""
    identifiers = [socket.gethostname()]
    with suppress(OSError):
        identifiers += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        identifiers += [os.readlink("/proc/self/ns/pid")]
    return manifest.combine(identifiers)


class Note(msgspec.Struct, kw_only=True):
    """The process that wrote a note."""

    machine: str = msgspec.field(default_factory=_this_machine)
    pid: int = msgspec.field(default_factory=os.getpid)

    def is_alive(self) -> bool | None:
        """Whether that process still exists, or None if it ran on another machine."""
        if self.machine != _this_machine() or not 0 < self.pid < 2**31:
            return None
        return processes.exists(self.pid)


class Job(Note):
    """A writer that has not published yet. Its files have numbers from `first`."""

    first: int
    token: str  # Kept through reruns, so a new token shows that the job's work was cleaned away.
    state: State


class Intent(Note):
    """A manifest that is about to replace the one with the digest `base`."""

    base: str
    since: int  # The earliest version whose files it uses.
    files: list[str]  # The files that it has and that the manifest which it replaces lacks.


class Removal(Note):
    """Files that may be removed at any moment, and so must not be published."""

    files: list[str]


N = TypeVar("N", bound=Note)


def is_draft(name: str) -> bool:
    return bool(_DRAFT.fullmatch(name))


def by_job(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the names of job notes and receipts by the name of their job's main note."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_OF_JOB.fullmatch, names)):
        found.setdefault(match[1], []).append(match[0])
    return found


def post(storage: Storage, prefix: str, note: Note) -> str:
    """Store a note under a new name, and return that."""
    while True:
        name = prefix + uuid.uuid4().hex
        with suppress(ConflictError):  # A cleaner took its draft for a dead writer's.
            with storage.create(name) as file:
                file.write(msgspec.json.encode(note))
            return name


def read(storage: Storage, name: str, kind: type[N]) -> N | None:
    """Read a note, or return None if it is gone or cannot be parsed."""
    return _parse(manifest.stored_if_present(storage, name), kind)


def read_all(storage: Storage, names: Iterable[str], prefix: str, kind: type[N]) -> dict[str, N]:
    """Read the notes of one kind among some files, by name."""
    matching = [name for name in names if name.startswith(prefix)]
    return {name: note for name in matching if (note := read(storage, name, kind))}


def condemned_files(storage: Storage, names: Iterable[str]) -> frozenset[str]:
    """Return the files that the removal notes among `names` may yet remove."""
    removals = read_all(storage, names, REMOVAL, Removal).values()
    return frozenset(name for removal in removals for name in removal.files)


def mark_job(storage: Storage, name: str, first: int, state: State, *, exists: bool) -> Job:
    """Record a job's state in its note. If it has begun before, it keeps its numbers and token."""
    stored = manifest.stored_if_present(storage, name) if exists else None
    while True:
        note = Job(first=first, token=uuid.uuid4().hex, state=state)
        if earlier := _parse(stored, Job):
            note = replace(note, first=earlier.first, token=earlier.token)
            if state == earlier.state == "in parts":
                return note
        try:
            if stored is None:
                with storage.create(name) as file:
                    file.write(msgspec.json.encode(note))
            else:
                storage.swap(name, stored, msgspec.json.encode(note))
            return note
        except ConflictError:
            if concurrent := _parse(stored := manifest.stored_if_present(storage, name), Job):
                return concurrent


def may_be_running(storage: Storage, note: Job | None, names: Collection[str]) -> bool:
    """Whether a job with these files may still publish. `note` is None if its note is absent."""
    if note is not None and note.state != "in parts":
        if note.state != "running":
            return False
        if (alive := note.is_alive()) is not None:
            return alive
    return any(is_recent(storage, name, ABANDONED_SECONDS) for name in names)


def is_publishing(storage: Storage, name: str, intent: Intent) -> bool:
    """Whether an intent's writer may yet store a manifest or a version's file."""
    return intent.is_alive() is not False and is_recent(storage, name, _PUBLISHING_SECONDS)


def is_recent(storage: Storage, name: str, seconds: float) -> bool:
    """Whether a file was written in the last `seconds`. True if the storage keeps no times."""
    try:
        return (modified := storage.modified(name)) is None or time.time() - modified < seconds
    except NotFoundError:
        return False


def _parse(data: bytes | None, kind: type[N]) -> N | None:
    try:
        return msgspec.json.decode(data or b"", type=kind)
    except msgspec.MsgspecError:
        return None
