"""One writer's attempt at a dataset's next version: naming its files, publishing, tidying up."""

import logging
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa
from msgspec.structs import replace

from shards.errors import ConflictError, NotFoundError, OptionError, ShardsError, StorageError
from shards.format import index, manifest, pixel_inputs, versions
from shards.lazy import cached_property
from shards.storage import Storage

from . import file_names, leftovers, notes, removal

_FEW_FILES = 8  # Up to this many files are checked one by one, and more through a listing.

_log = logging.getLogger("shards")


class Transaction:
    """The next version of the dataset in `storage`. Readers see none of it until `publish`.

    Writers with one `identity` are the same job, and number their files alike. So a job that has
    lost a race finds its shards when it is run again. A job `in_parts` outlives its processes.
    """

    def __init__(
        self, storage: Storage, identity: str | None = None, in_parts: bool = False
    ) -> None:
        self.storage, self._in_parts = storage, in_parts
        self.identity = identity or uuid.uuid4().hex
        self.unpublished: set[str] = set()  # Our new files.
        self.found = listed(storage)
        self._replaces = manifest.stored_if_present(storage)
        # A digest of the manifest that this one follows.
        self.base = manifest.digest(self._replaces or b"")
        self.job = notes.JOB + manifest.combine([self.identity])[:16]
        self._note: notes.Job | None = None

    @cached_property
    def old(self) -> manifest.Manifest | None:
        """The version that this one follows."""
        if self._replaces is None:
            return None
        return manifest.decode(self._replaces, self.storage.url(manifest.NAME))

    @cached_property
    def old_version(self) -> int:
        """The old version's number, or 0 for a new dataset. Without a manifest, the last kept."""
        if self.old is None:
            return max(versions.among(self.found), default=0)
        return versions.number_of(self.storage, self.old)

    @cached_property
    def _first_free_number(self) -> int:
        """No published file has this number or a higher one."""
        if self.old is None:
            return file_names.next_number(self.found) if self.old_version else 0
        return self.old.next_shard

    @cached_property
    def excludes_rivals(self) -> bool:
        """Whether the storage keeps racing writers apart."""
        return self.storage.excludes_rivals()

    def require_guard(self) -> None:
        """Refuse to edit on a storage where a concurrent change could be lost unnoticed."""
        if not self.excludes_rivals and not self.storage.single_writer:
            raise OptionError(
                f"{self.storage.url()} has no conditional writes or locks, so of two changes at "
                "once, one could be lost without a word. If nobody else writes there meanwhile, "
                "give the storage option single_writer=true."
            )

    @cached_property
    def condemned(self) -> frozenset[str]:
        """The names that a cleaner may yet remove, which no new file may have."""
        return notes.condemned_files(self.storage, self.found)

    def begin(self) -> notes.Job:
        """Post the note that tells others to spare the job's files. Reruns and parts share it."""
        if self._note is None:
            # The storage must probe for conditional writes before it writes.
            _ = self.excludes_rivals
            # Unpublished files may belong to a live writer, so their numbers are taken.
            first = max(
                self._first_free_number, file_names.next_number([*self.found, *self.condemned])
            )
            state: notes.State = "in parts" if self._in_parts else "running"
            self._note = notes.mark_job(
                self.storage, self.job, first, state, exists=self.job in self.found
            )
        return self._note

    @property
    def first(self) -> int:
        """The number of the job's first shard."""
        return self.begin().first

    def is_alone(self) -> bool:
        """Whether no other job can be using the same numbers.

        Of two jobs, at most one gets True.
        """
        first, names = self.first, listed(self.storage)
        others = notes.by_job(names).keys() - {self.job}
        rivals = filter(None, (notes.read(self.storage, job, notes.Job) for job in others))
        taken = file_names.next_number(names) > first or any(r.state != "failed" for r in rivals)
        return self.excludes_rivals and not taken

    def write_index(self, kind: str, table: pa.Table, offset: int | None = None) -> manifest.File:
        """Store a table under a name such as "blocks-000007-40217.parquet", with a random part.

        With an `offset` from the job's first number, every run gives the same name if it can.
        """
        data = index.encode(table)
        for attempt in file_names.attempts(offset is not None and self.excludes_rivals):
            path = f"{kind}-{self.first + (offset or 0):06d}{f'-{attempt}' * bool(attempt)}.parquet"
            if path in self.condemned:
                continue
            try:
                with self.storage.create(path) as file:
                    file.write(data)
                break
            except ConflictError:
                with suppress(NotFoundError):
                    if self.storage.holds(path, data):  # An earlier run has written it.
                        break
        self.unpublished.add(path)
        return manifest.File(path, len(data), manifest.digest(data))

    def publish(
        self, new: manifest.Manifest, *, sweep: bool = True, restored: int | None = None
    ) -> manifest.Manifest:
        """Make `new` the dataset, unless somebody else replaced the manifest meanwhile.

        With `sweep`, what failed runs have left is then removed. `restored` is an earlier version
        whose files `new` has.
        """
        storage, files = self.storage, manifest.sizes_of_files(new)
        new = replace(
            new,
            requires=_requirements(new),
            next_shard=max(self._first_free_number, file_names.next_number(files)),
            revision=self.old_version + 1,
        )
        data = manifest.encode(new, self._replaces)
        manifest.decode(data, storage.url(manifest.NAME))
        earlier = manifest.sizes_of_files(self.old)
        needed: dict[str, int | None] = {n: size for n, size in files.items() if n not in earlier}
        if restored is not None and restored != self.old_version:
            needed[versions.name_of(restored)] = None
        note = notes.Intent(base=self.base, since=restored or self.old_version, files=list(needed))
        intent, may_land = notes.post(storage, notes.INTENT, note), False
        try:
            hidden = storage.names(".")
            self._check_present(needed, hidden)
            if not self.excludes_rivals and not storage.single_writer:
                self._check_no_rival(set(hidden) - {intent})
            self._keep_old_version()
            # After any failure but a conflict, the manifest may yet land and need these files.
            new_files, self.unpublished, may_land = self.unpublished, set(), True
            try:
                storage.swap(manifest.NAME, self._replaces, data)
            except ConflictError:
                self.unpublished, may_land = new_files, False
                raise
            may_land = False
            with suppress(ShardsError):  # If this fails, the next writer stores the copy.
                versions.keep(storage, self.old_version + 1, data)
        finally:
            with suppress(ShardsError):
                if not may_land:
                    storage.delete(intent)
        with suppress(ShardsError):
            self._tidy(set(hidden) - {intent}, sweep)
        return new

    def stop(self, state: notes.State) -> None:
        """Keep the job's files for its next run, but say that it is not running."""
        with suppress(ShardsError):
            if self._note and not self._in_parts and self.has_its_note():
                notes.mark_job(self.storage, self.job, self.first, state, exists=True)

    def has_its_note(self) -> bool:
        """False once a cleaner has removed the job's work, or another run has published it."""
        stored = notes.read(self.storage, self.job, notes.Job)
        return stored is not None and stored.token == self.begin().token

    def abandon(self, sparing: Collection[str] | None = None) -> None:
        """Remove the job's files. If `sparing` is given, those files and the job's notes stay."""
        with suppress(ShardsError):
            if sparing is None:
                self._remove_notes(self.storage.names(self.job))
            removal.remove(self.storage, self.unpublished.difference(sparing or ()))

    def _remove_notes(self, names: Collection[str]) -> None:
        for name in sorted(names, reverse=True):
            if name.startswith(self.job):
                self.storage.delete(name)

    def _check_present(self, needed: dict[str, int | None], hidden: Sequence[str]) -> None:
        """Check that the new files still exist. The intent is posted, so they will then stay."""
        lost = sorted(notes.condemned_files(self.storage, hidden).intersection(needed))
        if len(needed) > _FEW_FILES:
            sizes = {entry.name: entry.size for entry in self.storage.list(recursive=False)}
        else:
            sizes = {}
            for name in needed:
                with suppress(NotFoundError):
                    sizes[name] = self.storage.size(name)
        lost += [n for n, size in needed.items() if n not in sizes or size not in (None, sizes[n])]
        if self._note and not self.has_its_note():  # Others may since have used the same names.
            lost += needed
        if lost:
            self.check_unchanged()
            raise StorageError(
                f"{self.storage.url(lost[0])} was removed before it was published, as by `shards "
                "clean`, so nothing was published. Run the job again."
            )

    def _check_no_rival(self, hidden: set[str]) -> None:
        """Refuse if another writer is publishing. Of two with intents, one sees the other's."""
        for name, intent in notes.read_all(
            self.storage, hidden, notes.INTENT, notes.Intent
        ).items():
            if intent.base == self.base and notes.is_publishing(self.storage, name, intent):
                raise self.storage.conflict(manifest.NAME)

    def check_unchanged(self) -> None:
        """Raise ConflictError if another writer has published since this one began."""
        if manifest.stored_if_present(self.storage) != self._replaces:
            raise self.storage.conflict(manifest.NAME)

    def _keep_old_version(self) -> None:
        """Store the old version's manifest, in case its writer was killed before doing so."""
        if self._replaces and not versions.is_kept(self.storage, self.old_version, self._replaces):
            # Otherwise a cleaner may have removed that version and its files.
            self.check_unchanged()
            versions.keep(self.storage, self.old_version, self._replaces)

    def _tidy(self, hidden: set[str], sweep: bool) -> None:
        if sweep and self.excludes_rivals and (hidden - {self.job} or self.job in self.found):
            if leftovers.sweep(
                self.storage, self.job, self._note.first if self._note else self._first_free_number
            ):
                return
            _log.warning(
                "%s also holds another writer's unfinished work, which is kept. If that writer "
                "is not to run again, remove it with `shards clean --remove`.",
                self.storage.url(),
            )
        self._remove_notes(hidden)


def _requirements(new: manifest.Manifest) -> list[str]:
    used = {
        manifest.COMPUTED: any(part.computed for part in new.parts),
        manifest.PATCHED: any(shard.patches is not None for shard in manifest.all_shards(new)),
        manifest.RECORDINGS: any(shard.recordings for shard in new.shards),
        manifest.IMAGE_TOKENS: bool(pixel_inputs.described_in(new.metadata)),
    }
    return [need for need in new.requires if need not in used] + [n for n in used if used[n]]


def listed(storage: Storage) -> Sequence[str]:
    """List the names of the files in a destination."""
    try:
        return storage.names()
    except NotFoundError as error:
        raise NotFoundError(f"{error} The bucket must exist before it is written to.") from None
