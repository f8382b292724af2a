"""Gathering finished shards into an index, and making them the dataset in one step."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shards.checks import choice
from shards.errors import ConflictError, NotFoundError, OptionError, ShardsError
from shards.format import fields, index, manifest
from shards.storage import Storage
from shards.writer.keyset import KeySet
from shards.writer.shard import Written

MODES = ("create", "append", "overwrite")

_NUMBERED = re.compile(r"(?:shard|index|blocks)-(\d{6,18})\.(?:tar|tar\.zst|parquet)")


class Publication:
    """The next version of the dataset in `storage`. Readers see none of it until `commit`."""

    def __init__(self, storage: Storage, mode: str) -> None:
        choice("mode", mode, MODES)
        self.storage = storage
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
        self._unpublished: list[str] = []
        # Files that a crash left behind may belong to a live writer, so their numbers are taken.
        self._next = max(_numbers_in_use(storage), default=-1) + 1
        self._replaces = storage.read_if_present(manifest.NAME)
        if self._replaces is not None:
            if mode == "create":
                raise ConflictError(
                    f"{storage.url()} already holds a dataset. Choose another destination, "
                    "or the mode 'overwrite' or 'append'."
                )
            old = manifest.decode(self._replaces, storage.url(manifest.NAME))
            self._next = max(self._next, old.next_shard)
            if mode == "append":
                self._continue(old)
        self._next_part = self._next

    def claim(self) -> int:
        """The number for one more shard."""
        self._next += 1
        return self._next - 1

    def own(self, path: str) -> None:
        """Note a file that we wrote, for `abandon` to remove."""
        self._unpublished.append(path)

    def describe(self, metadata: Mapping[str, Any] | None) -> None:
        """Set entries of the user's metadata."""
        try:
            plain = json.loads(fields.encode("json", dict(metadata or {})))
            json.dumps(plain, allow_nan=False)
        except (ShardsError, TypeError, ValueError) as error:
            reason = error.__cause__ or error
            raise OptionError(f"metadata must be a dict that JSON can hold: {reason}.") from None
        self.metadata |= plain

    def add(self, written: Written) -> None:
        """Put a shard after those added so far. The caller has checked its keys."""
        self.schema = index.unify([self.schema, written.samples.schema])
        written.blocks["shard"] = len(self._shards)
        self._shards.append(written.shard)
        self._fields.update(written.fields)
        self._unindexed.append(written)
        self._unindexed_samples += written.shard.samples
        self.samples += written.shard.samples
        if self._unindexed_samples >= index.PART_SAMPLES:
            self._end_part()

    def prepare(self) -> manifest.Manifest:
        """Write the rest of the index, and return the manifest that `commit` will publish."""
        if self._unindexed:
            self._end_part()
        return manifest.Manifest(
            format="shardstream",
            version=manifest.VERSION,
            requires=self.requires,
            content_id=manifest.combine(shard.digest for shard in self._shards),
            samples=self.samples,
            fields=dict(sorted(self._fields.items())),
            columns={field.name: str(field.type) for field in self.schema},
            metadata=self.metadata,
            next_shard=max(self._next, self._next_part),
            parts=self._parts,
            shards=self._shards,
        )

    def commit(self) -> manifest.Manifest:
        """Publish, unless somebody else replaced the manifest meanwhile."""
        new = self.prepare()
        # After any failure but a conflict, the manifest may have landed and need these files.
        files, self._unpublished = self._unpublished, []
        try:
            self.storage.swap(manifest.NAME, self._replaces, manifest.encode(new))
        except ConflictError:
            self._unpublished = files
            raise
        return new

    def abandon(self) -> None:
        """Remove what was written and never published."""
        with suppress(ShardsError):
            while self._unpublished:
                self.storage.delete(self._unpublished.pop())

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

    def _end_part(self) -> None:
        blocks = np.concatenate([written.blocks for written in self._unindexed])
        samples = index.stack([written.samples for written in self._unindexed])
        self._parts.append(
            manifest.Part(
                samples=len(samples),
                blocks=self._write_index("blocks", index.block_table(blocks)),
                index=[self._write_index("index", samples)],
            )
        )
        self._next_part += len(self._unindexed)
        self._unindexed, self._unindexed_samples = [], 0

    def _write_index(self, kind: str, table: pa.Table) -> manifest.File:
        # Numbered like the part's first shard, so that the name is never used again.
        file = index.write_file(self.storage, f"{kind}-{self._next_part:06d}.parquet", table)
        self.own(file.path)
        return file


def _numbers_in_use(storage: Storage) -> list[int]:
    try:
        names = [entry.name for entry in storage.list(recursive=False)]
    except NotFoundError as error:
        raise NotFoundError(f"{error} The bucket must exist before it is written to.") from None
    return [int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match]
