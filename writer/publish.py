"""Gathering finished shards into an index, and making them the dataset in one step."""

import json
import logging
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shards.checks import choice
from shards.errors import ConflictError, NotFoundError, OptionError, ShardsError, StorageError
from shards.format import codecs, index, limits, manifest
from shards.lazy import cached_property
from shards.storage import Entry, Storage

from . import leftovers
from .keyset import KeySet
from .shard import Written

_log = logging.getLogger("shards")

MODES = ("create", "append", "overwrite")


class Publication:
    """The next version of the dataset in `storage`. Readers see none of it until `commit`.

    Writers with one `identity` are the same job, and number their files alike. So a job that has
    lost a race finds its shards when it is run again.
    """

    def __init__(self, storage: Storage, mode: str, identity: str | None = None) -> None:
        choice("mode", mode, MODES)
        self.storage, self._mode = storage, mode
        self._identity = identity or uuid.uuid4().hex
        self.keys = KeySet()
        self.schema = index.SAMPLE_SCHEMA
        self.metadata: dict[str, Any] = {}
        self.requires: list[str] = []
        self.samples = 0
        self._shards: list[manifest.Shard] = []
        self._parts: list[manifest.Part] = []
        self._fields: Counter[str] = Counter()
        self._unindexed: list[Written] = []
        self._unindexed_samples = 0
        self._own_parts: list[tuple[manifest.Part, np.ndarray]] = []  # With their blocks.
        self._own_fields: Counter[str] = Counter()
        self._own_metadata: dict[str, Any] = {}
        self._indexed = 0  # New shards that have their index.
        self._unpublished: dict[str, int] = {}  # Our new files, and their sizes.
        self.found = [entry.name for entry in listed(self.storage)]
        self._replaces = manifest.stored_if_present(storage)
        self._floor = 0  # No published file has this number or a higher one.
        if self._replaces is not None:
            if mode == "create":
                raise existing(storage)
            old = manifest.decode(self._replaces, storage.url(manifest.NAME))
            self._floor = old.next_shard
            if mode == "append":
                self._continue(old)
        self.base = manifest.digest(self._replaces or b"")  # Of the version that this one follows.
        self.job = leftovers.JOB + manifest.combine([self._identity])[:16]

    @cached_property
    def excludes_rivals(self) -> bool:
        """Whether the storage keeps racing writers apart. If not, the user is told once."""
        if not (excludes := self.storage.excludes_rivals()):
            _log.warning(
                "%s has no conditional writes or locks. One writer is safe. If two publish at the "
                "same moment, the dataset is one of theirs, whole, but the other may not be told.",
                self.storage.url(),
            )
        return excludes

    @cached_property
    def first(self) -> int:
        """The number of the job's first shard. Whoever starts the job notes it for the others."""
        _ = self.excludes_rivals  # The storage must know its own ways before it writes.
        # Files that a crash left behind may belong to a live writer, so their numbers are taken.
        first = max([self._floor, *(leftovers.number_of(name) + 1 for name in self.found)])
        try:
            with self.storage.create(self.job) as file:
                file.write(b"%d" % first)
        except ConflictError:
            if self.job + leftovers.FAILED in self.found:
                self.storage.delete(self.job + leftovers.FAILED)
            return self._noted_first(self.job, first)
        return first

    def has_rivals(self) -> bool:
        """Whether another job may be running. Of two that ask, at least one learns of the other."""
        _ = self.first  # This leaves the job's own note.
        return bool(self._rivals(listed(self.storage)))

    def describe(self, metadata: Mapping[str, Any] | None) -> None:
        """Set entries of the user's metadata."""
        try:
            text = codecs.encode("json", dict(metadata or {}))
            limits.check_nesting(text)
            plain = json.loads(text)
            json.dumps(plain, allow_nan=False)
        except (ShardsError, TypeError, ValueError) as error:
            reason = error.__cause__ or error
            raise OptionError(f"metadata must be a dict that JSON can hold: {reason}.") from None
        self.metadata |= plain
        self._own_metadata |= plain

    def add(self, written: Written) -> None:
        """Put a shard after those added so far. The caller has checked its keys."""
        if manifest.FOREIGN not in self.requires:
            self._unpublished[written.shard.path] = written.shard.size
        self.schema = index.unify([self.schema, written.samples.schema])
        written = written._replace(blocks=written.blocks.copy())  # Ray's arrays are read-only.
        written.blocks["shard"] = len(self._shards)
        self._shards.append(written.shard)
        self._fields.update(written.fields)
        self._own_fields.update(written.fields)
        self._unindexed.append(written)
        self._unindexed_samples += written.shard.samples
        self.samples += written.shard.samples
        if self._unindexed_samples >= index.PART_SAMPLES:
            self.prepare()

    def prepare(self) -> None:
        """Write the index of the shards that have none yet."""
        if not self._unindexed:
            return
        blocks = np.concatenate([written.blocks for written in self._unindexed])
        samples = index.stack([written.samples for written in self._unindexed])
        self._parts.append(
            manifest.Part(
                samples=len(samples),
                blocks=self._write_index("blocks", index.block_table(blocks)),
                index=[self._write_index("index", samples)],
            )
        )
        self._own_parts.append((self._parts[-1], blocks))
        self._indexed += len(self._unindexed)
        self._unindexed, self._unindexed_samples = [], 0

    def commit(self) -> manifest.Manifest:
        """Publish, unless somebody else replaced the manifest meanwhile."""
        self.prepare()
        entries = listed(self.storage)
        self._check_present(entries)
        new = manifest.Manifest(
            format="shardstream",
            version=manifest.VERSION,
            requires=self.requires,
            content_id=manifest.combine(shard.digest for shard in self._shards),
            samples=self.samples,
            fields=dict(sorted(self._fields.items())),
            columns={field.name: str(field.type) for field in self.schema},
            metadata=self.metadata,
            next_shard=max([self._floor, *(leftovers.number_of(e.name) + 1 for e in entries)]),
            parts=self._parts,
            shards=self._shards,
        )
        data = manifest.encode(new, self._replaces)
        # After any failure but a conflict, the manifest may yet land and need these files.
        files, self._unpublished = self._unpublished, {}
        try:
            self.storage.swap(manifest.NAME, self._replaces, data)
        except ConflictError:
            self._unpublished = files
            raise
        with suppress(ShardsError):
            self._sweep(entries, new)
        return new

    def rebased(self) -> "Publication":
        """After a lost race: the same new samples, to follow the version that is published now."""
        later = Publication(self.storage, self._mode, self._identity)
        later.describe(self._own_metadata)
        fields = dict(self._own_fields)
        for part, blocks in self._own_parts:
            samples = index.read_file(self.storage, part.index[0], self.schema.names)
            later.keys.add_all(samples["key"].to_pylist())
            for number in np.unique(blocks["shard"]).tolist():
                shard, own = self._shards[number], blocks[blocks["shard"] == number]
                later.add(Written(shard, own, samples[: shard.samples], fields))
                samples, fields = samples[shard.samples :], {}
        later.prepare()
        self._remove(self._index_files() - later._unpublished.keys())
        return later

    def give_way(self) -> None:
        """After a lost race, keep the job's shards for its next run, unless a twin of it won."""
        with suppress(ShardsError):
            if self.storage.read_if_present(self.job) is None:
                self.abandon()
            else:
                self._remove(self._index_files())

    def note_failure(self) -> None:
        """Keep the job's files for its next run, but let any writer that publishes remove them."""
        with suppress(ShardsError), self.storage.create(self.job + leftovers.FAILED):
            pass

    def abandon(self) -> None:
        """Remove the job's files."""
        with suppress(ShardsError):
            self._remove(set(self._unpublished))
            self._remove_notes(listed(self.storage))

    def _remove(self, names: set[str]) -> None:
        """Remove new files of ours, but for any that a twin of the job has published."""
        for name in names - leftovers.named_by(manifest.current(self.storage)):
            self.storage.delete(name)

    def _remove_notes(self, entries: list[Entry]) -> None:
        for entry in sorted(entries, reverse=True):
            if entry.name.startswith(self.job):
                self.storage.delete(entry.name)

    def _index_files(self) -> set[str]:
        return {file.path for part, _ in self._own_parts for file in (part.blocks, *part.index)}

    def _rivals(self, entries: list[Entry]) -> set[str]:
        """The other jobs that are running, have lost a race or were killed: they look alike."""
        names = {entry.name for entry in entries}
        others = leftovers.jobs_among(names) - {self.job}
        return {job for job in others if job + leftovers.FAILED not in names}

    def _check_present(self, entries: list[Entry]) -> None:
        sizes = {entry.name: entry.size for entry in entries}
        for name, size in self._unpublished.items():
            if sizes.get(name) != size:
                if self.storage.read_if_present(manifest.NAME) != self._replaces:
                    raise self.storage.conflict(manifest.NAME)
                raise StorageError(
                    f"{self.storage.url(name)} was removed or changed before it was published. "
                    "Run the job again, with no `shards clean` beside it."
                )

    def _sweep(self, entries: list[Entry], new: manifest.Manifest) -> None:
        """Remove what failed runs left, unless some of the files may be a rival's."""
        if rivals := self._rivals(entries):
            _log.warning(
                "%s also holds another writer's unfinished work, which is kept. If that writer "
                "is not to run again, remove it with `shards clean --remove`.",
                self.storage.url(),
            )
        if rivals or not self.excludes_rivals:
            self._remove_notes(entries)
            return
        jobs = leftovers.jobs_among(entry.name for entry in entries)
        firsts = [self._noted_first(job, new.next_shard) for job in jobs]
        first = max(min(firsts, default=new.next_shard), self._floor)
        for entry in reversed(leftovers.among(self.storage, entries, new, first)):
            self.storage.delete(entry.name)

    def _noted_first(self, job: str, default: int) -> int:
        noted = self.storage.read_if_present(job) or b""
        return int(noted[:18]) if noted.isdigit() else default

    def _continue(self, old: manifest.Manifest) -> None:
        if old.requires:
            raise OptionError(
                f"{self.storage.url()} indexes another writer's tars and cannot be appended to. "
                "Convert it first."
            )
        self.metadata, self.samples = dict(old.metadata), old.samples
        self._shards, self._parts = list(old.shards), list(old.parts)
        self._fields.update(old.fields)
        for part in old.parts:
            table = index.read_part(self.storage, part, list(old.columns))
            self.schema = index.unify([self.schema, table.schema])
            self.keys.add_all(table["key"].to_pylist())

    def _write_index(self, kind: str, table: pa.Table) -> manifest.File:
        data = index.encode(table)
        for attempt in leftovers.attempts(self.excludes_rivals):
            path = f"{kind}-{self.first + self._indexed:06d}{f'-{attempt}' * bool(attempt)}.parquet"
            try:
                with self.storage.create(path) as file:
                    file.write(data)
                break
            except ConflictError:
                if self.storage.read_if_present(path) == data:  # An earlier run got this far.
                    break
        self._unpublished[path] = len(data)
        return manifest.File(path, len(data), manifest.digest(data))


def listed(storage: Storage) -> list[Entry]:
    """The files in a destination."""
    try:
        return list(storage.list(recursive=False))
    except NotFoundError as error:
        raise NotFoundError(f"{error} The bucket must exist before it is written to.") from None


def existing(storage: Storage) -> ConflictError:
    return ConflictError(
        f"{storage.url()} already holds a dataset. Choose another destination, "
        "or the mode 'overwrite' or 'append'."
    )
