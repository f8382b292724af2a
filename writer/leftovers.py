"""What earlier versions and stopped jobs have left, and `clean`, which removes it."""

import logging
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import Any, NamedTuple

from shards.checks import counted, whole
from shards.format import manifest, versions
from shards.storage import Entry, Location, Storage, open_storage

from . import erasing, file_names, notes, removal

_log = logging.getLogger("shards")


class Jobs(NamedTuple):
    """The unfinished jobs in a folder. Those that may be running are spared."""

    spared: int
    end: float  # The lowest number that a spared job's file may have.
    first: float  # The lowest number that a stopped job's file may have.
    notes: set[str]  # The notes of stopped jobs, and of dead writers and cleaners.


def among(names: Iterable[str], first: float, end: float) -> set[str]:
    """Return the shards and index files whose numbers are from `first` to before `end`."""
    return {name for name in names if first <= file_names.number_of(name) < end}


def clean(
    location: Location,
    *,
    remove: bool,
    keep: int = 1,
    unfinished: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Entry]:
    """List, or with `remove` delete, our files that no kept version or running job needs.

    The latest `keep` versions are kept. With `unfinished`, no job counts as running.
    """
    keep, storage = whole("keep", keep), open_storage(location, storage_options)
    entries = sorted(storage.list(recursive=False))
    names = [entry.name for entry in entries]
    published, numbers = manifest.NAME in names, versions.among(names)
    # Without a manifest or a note, the shards may be all that is left of a dataset.
    if published or numbers or not any(map(_is_note, names)):
        latest, published = versions.number_of(storage, versions.read(storage, None)), True
        numbers = [number for number in numbers if number < latest]
    old = set(map(versions.name_of, numbers[: max(len(numbers) - keep + 1, 0)]))

    def unused(jobs: Jobs) -> set[str]:
        files = among(names, 0 if published else jobs.first, jobs.end)
        return old | jobs.notes | files

    jobs = _find_jobs(storage, names, unfinished)
    removable = unused(jobs)
    removable -= removal.in_use(storage, removable).files
    removable = _without_foreign_files(storage, removable)
    if jobs.spared:
        _log.warning(
            "%s has %s that may be running, whose files and all later ones stay. If none is, "
            "clean with --unfinished.",
            storage.url(),
            counted(jobs.spared, "job"),
        )
    if remove:
        removable = removal.remove(
            storage, removable, lambda: unused(_recheck_jobs(storage, unfinished, jobs))
        )
        erasing.erase(storage, removal.in_use(storage, ()).versions, jobs.end)
    return [entry for entry in entries if entry.name in removable]


def sweep(storage: Storage, own_job: str, first: int) -> bool:
    """After a job has published, remove what its earlier runs and failed jobs have left.

    If another job may still be running, the files could be its own. Then nothing is removed, and
    the result is False.
    """

    def unused() -> set[str] | None:
        names, lowest = storage.names(), first
        found = {name for name in names if notes.is_draft(name)}
        for job, files in notes.by_job(names).items():
            if job != own_job and (note := notes.read(storage, job, notes.Job)):
                if note.state != "failed":
                    return None
                lowest = min(lowest, note.first)
            found.update(files)
        return found | among(names, lowest, inf)

    if (removable := unused()) is None:
        return False
    removable -= removal.in_use(
        storage, removable, min(file_names.numbers_of(removable), default=first)
    ).files
    removable = _without_foreign_files(storage, removable)
    if all(name.startswith(own_job) for name in removable):
        for name in sorted(removable, reverse=True):
            storage.delete(name)
    else:
        removal.remove(storage, removable, lambda: unused() or set())
    return True


def _without_foreign_files(storage: Storage, names: set[str]) -> set[str]:
    """Leave out the files that another program has named like our shards or index files."""
    return {n for n in names if file_names.number_of(n) < 0 or file_names.is_ours(storage, n)}


def _is_note(name: str) -> bool:
    return name.startswith((notes.JOB, notes.INTENT, notes.REMOVAL)) or notes.is_draft(name)


def _recheck_jobs(storage: Storage, unfinished: bool, earlier: Jobs) -> Jobs:
    """List the jobs again, and spare any that has begun since, so that it loses no file."""
    names = storage.names()
    now = _find_jobs(storage, names, unfinished)
    begun = notes.by_job(names).keys() - earlier.notes
    firsts = [note.first for job in begun if (note := notes.read(storage, job, notes.Job))]
    return now._replace(end=min([now.end, *firsts]))


def _find_jobs(storage: Storage, names: Collection[str], unfinished: bool) -> Jobs:
    spared, end, first = 0, inf, inf
    found = {name for name in names if name.startswith(notes.INTENT)}
    for job, files in notes.by_job(names).items():
        note = notes.read(storage, job, notes.Job)
        written = [*files, *(n for n in names if note and file_names.number_of(n) >= note.first)]
        # A job without its main note has been cleaned, unless these are the reports of its parts.
        known = job in files or any("-part-" in name for name in files)
        if known and not unfinished and notes.may_be_running(storage, note, written):
            spared += job in files
            end = min(end, note.first if note else 0 if job in files else inf)
        else:
            found.update(files)
            first = min(first, note.first if note else inf)
    for name, removal_note in notes.read_all(storage, names, notes.REMOVAL, notes.Removal).items():
        alive = removal_note.is_alive()
        if not (
            notes.is_recent(storage, name, notes.ABANDONED_SECONDS) if alive is None else alive
        ):
            found.add(name)
            first = min([first, *file_names.numbers_of(removal_note.files)])
    return Jobs(
        spared, end, first, found | set(filter(notes.is_draft, names) if not spared else ())
    )
