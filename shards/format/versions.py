"""A dataset's versions. Each publication is one, and leaves a numbered copy of its manifest."""

import re
from collections.abc import Iterable
from contextlib import suppress

from shards.checks import whole
from shards.errors import ConflictError, CorruptError, NotFoundError, StorageError
from shards.format import manifest
from shards.format.manifest import Manifest
from shards.storage import Storage

_PREFIX = "version-"
_NAME = re.compile(r"version-(\d{6,18})\.json")


def name_of(version: int) -> str:
    """The file that keeps a version's manifest."""
    return f"{_PREFIX}{version:06d}.json"


def among(names: Iterable[str]) -> list[int]:
    """The versions whose manifests have these file names, in ascending order."""
    return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)


def number_of(storage: Storage, current: Manifest) -> int:
    """The version that `manifest.json` holds."""
    if current.revision is not None:
        return current.revision
    # A manifest without a number follows the versions that are kept beside it.
    last = max(_listed(storage) or (), default=0)
    return last if last and manifest.read(storage, name_of(last)) == current else last + 1


def read(storage: Storage, version: int | None) -> Manifest:
    """The manifest of a version, or with None that of the latest."""
    version = version if version is None else whole("version", version)
    try:
        current = manifest.read(storage)
    except NotFoundError:
        if not (numbers := _listed(storage)):
            raise
        if version is not None and version in numbers:
            return read_copy(storage, version)
        raise lost(storage, numbers[-1]) from None
    if version is None or version == (latest := number_of(storage, current)):
        return current
    if version < latest:
        with suppress(NotFoundError):
            return read_copy(storage, version)
    why = "`shards clean` has removed it" if version < latest else f"the latest is {latest}"
    raise NotFoundError(
        f"{storage.url()} has no version {version}: {why}. `shards history` lists those it has."
    )


def read_copy(storage: Storage, version: int) -> Manifest:
    """The manifest in a version's own file."""
    found = manifest.read(storage, name_of(version))
    if found.revision not in (None, version):
        raise CorruptError(
            f"{storage.url(name_of(version))} holds version {found.revision}, so it has been "
            "renamed or replaced. Copy it again, or remove it."
        )
    return found


def lost(storage: Storage, last: int) -> NotFoundError:
    """The error for a folder that has versions up to `last`, but no manifest."""
    return NotFoundError(
        f"There is no dataset at {storage.url()}: it has lost its {manifest.NAME}. Get it back "
        f"with `shards restore DATASET {last}`, or remove the whole folder to start afresh."
    )


def keep(storage: Storage, version: int, data: bytes) -> None:
    """Store a published manifest under its number, in the place of any other bytes."""
    name = name_of(version)
    for _ in range(3):
        with suppress(ConflictError):
            with storage.create(name) as file:
                file.write(data)
            return
        with suppress(NotFoundError):
            if storage.holds(name, data):
                return
            storage.delete(name)
    raise storage.conflict(name)


def is_kept(storage: Storage, version: int, data: bytes) -> bool:
    """Whether a version's file holds this manifest."""
    try:
        return storage.holds(name_of(version), data)
    except NotFoundError:
        return False


def kept(storage: Storage) -> dict[int, Manifest]:
    """All the versions that open, also if the manifest is lost."""
    numbers = _listed(storage)
    try:
        current = manifest.read(storage)
        found = {(latest := number_of(storage, current)): current}
    except NotFoundError:
        if not numbers:
            raise
        found, latest = {}, numbers[-1] + 1
    for version in reversed(range(1, latest) if numbers is None else numbers):
        if version < latest:
            try:
                found[version] = read_copy(storage, version)
            except NotFoundError:  # Cleaning removes the oldest.
                break
    return dict(sorted(found.items()))


def _listed(storage: Storage) -> list[int] | None:
    """The versions that have a file, or None where none can be listed, as on a web server."""
    try:
        return among(storage.names(_PREFIX))
    except StorageError:
        return None
