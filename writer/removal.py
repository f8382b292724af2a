"""Removing shards, index files and versions safely while other writers are at work.

All removals go through here. A remover first names its files in a note, and then looks for what is
published or about to be. A writer first notes its intent, and then looks for removals. So at least
one of them sees the other.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from shards.errors import NotFoundError, ShardsError, StorageError
from shards.format import manifest, versions
from shards.format.manifest import Manifest
from shards.storage import Storage

from . import file_names, notes


class InUse(NamedTuple):
    """The versions and files that must not be removed."""

    versions: list[Manifest]
    files: set[str]  # The versions' files and manifests, and live intents with the files they name.


def in_use(storage: Storage, removing: Collection[str], lowest: int = 0) -> InUse:
    """Find what must stay when the versions among `removing` are removed.

    Files with numbers below `lowest` may be missing from the result.
    """
    names = storage.names()
    # The intents are read first, since each is removed only after its manifest has landed.
    intents = notes.read_all(storage, names, notes.INTENT, notes.Intent)
    data = manifest.stored_if_present(storage)
    intents = {
        name: intent
        for name, intent in intents.items()
        if intent.base == manifest.digest(data or b"") or notes.is_publishing(storage, name, intent)
    }
    files = {*intents, *(name for intent in intents.values() for name in intent.files)}
    numbers, found, latest, since = set(versions.among(names)), [], 0, 0
    if data is not None:
        found.append(manifest.decode(data, storage.url(manifest.NAME)))
        latest = versions.number_of(storage, found[0])
        since = min([latest, *(intent.since for intent in intents.values())])
        files.add(versions.name_of(latest))
        # Others may have been published since the listing.
        numbers |= {*range(max(numbers, default=max(latest - 2, 0)) + 1, latest)}
    for number in sorted(numbers - {latest}, reverse=True):
        if number >= since or versions.name_of(number) not in removing:
            with suppress(NotFoundError):
                found.append(versions.read_copy(storage, number))
                files.add(versions.name_of(number))
                if found[-1].next_shard <= lowest and not versions.among(removing):
                    break
    return InUse(found, files.union(*map(manifest.sizes_of_files, found)))


def remove(
    storage: Storage, names: Collection[str], confirm: Callable[[], set[str]] | None = None
) -> set[str]:
    """Remove those of some files that nothing needs, and return them.

    `confirm` is called after the removal note is posted. Only the files that it names are removed.
    """
    if not names:
        return set()
    begun = time.time()
    note = notes.post(storage, notes.REMOVAL, notes.Removal(files=sorted(names)))
    removable = set(names) if confirm is None else confirm().intersection(names)
    numbers = file_names.numbers_of(removable)
    try:
        removable -= in_use(storage, removable, min(numbers, default=2**62)).files
    except ShardsError:
        storage.delete(note)
        raise
    for name in sorted(removable, key=_removal_order):
        if time.time() - begun > notes.DAY_SECONDS:  # Long before the note counts as abandoned.
            raise StorageError(f"Cleaning {storage.url()} has taken a day. Run it again.")
        storage.delete(name)
    storage.delete(note)
    return removable


def _removal_order(name: str) -> tuple[int, str]:
    """Sort a file before those that it names, so that nothing opens or resumes without them."""
    if name.startswith(notes.REMOVAL):
        return 2, name
    return int(file_names.number_of(name) >= 0), name
