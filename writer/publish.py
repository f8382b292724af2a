"""Gathering finished shards into an index, and making them the dataset in one step."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import choice, counted
from shards.errors import ConflictError, OptionError, SampleError, ShardsError
from shards.format import codecs, index, limits, manifest
from shards.format.columnar import NUMBER_DIGITS, layout_of
from shards.storage import Storage

from .keyset import KeySet
from .shard import Written
from .transaction import Transaction

_VERBS = {"create": "Created with", "append": "Appended", "overwrite": "Overwritten with"}
MODES = tuple(_VERBS)


class Publication(Transaction):
    """A transaction that adds shards to a dataset, or replaces all that it has."""

    def __init__(
        self,
        storage: Storage,
        mode: str,
        identity: str | None = None,
        columnar: manifest.Columnar | None = None,
    ) -> None:
        self._mode = choice("mode", mode, MODES)
        super().__init__(storage, identity)
        self.keys = KeySet()
        self.schema = index.SAMPLE_SCHEMA
        self.metadata: dict[str, Any] = {}
        self.columnar, self._key_digits = columnar, columnar.key_digits if columnar else None
        self.first_number = 0  # The key of the first new row, if the keys number the rows.
        self.requires = [] if columnar is None else [manifest.COLUMNAR]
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
        self._computed: set[str] = set()  # The fields that have shards of their own.
        self._lineage: str | None = None
        if self._replaces is not None and mode == "create":
            raise existing(storage)
        if self.old is not None and mode == "append":
            self._continue(self.old)

    def describe(self, metadata: Mapping[str, Any] | None) -> None:
        """Set entries of the user's metadata."""
        plain = checked_metadata(metadata)
        self.metadata |= plain
        self._own_metadata |= plain

    def add_keys(self, keys: pa.ChunkedArray) -> None:
        """Refuse keys, as they are stored, that have come before. Row numbers cannot have."""
        if self._key_digits != NUMBER_DIGITS:
            self.keys.add_all(index.key_texts(keys, self._key_digits).to_pylist())

    def check_fields(self, names: Iterable[str]) -> None:
        """Refuse new samples with a field that the dataset stores apart from its samples."""
        if self._computed and (clash := self._computed.intersection(names)):
            raise SampleError(
                f"{min(clash)!r} is a computed field of {self.storage.url()}. Append the samples "
                "without it, and then give it to them with shards.compute or Editor.update."
            )

    def add(self, written: Written) -> None:
        """Put a shard after those added so far. The caller has checked its keys."""
        if manifest.FOREIGN not in self.requires:
            self.unpublished[written.shard.path] = written.shard.size
        self.check_fields(written.fields)
        self.schema = index.unify([self.schema, _without_key(written.samples)])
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
                blocks=self.write_index("blocks", index.block_table(blocks), self._indexed),
                index=[self.write_index("index", samples, self._indexed)],
                key_digits=self._key_digits,
            )
        )
        self._own_parts.append((self._parts[-1], blocks))
        self._indexed += len(self._unindexed)
        self._unindexed, self._unindexed_samples = [], 0

    def commit(self) -> manifest.Manifest:
        """Publish, unless somebody else replaced the manifest meanwhile."""
        self.prepare()
        own = self.samples - (self.old.samples if self.old and self._mode == "append" else 0)
        new = manifest.Manifest(
            format="shardstream",
            version=manifest.VERSION,
            requires=self.requires,
            content_id=manifest.content_id(self._shards, self._parts),
            samples=self.samples,
            fields=dict(sorted(self._fields.items())),
            columns={field.name: str(field.type) for field in self.schema},
            metadata=self.metadata,
            next_shard=0,
            parts=self._parts,
            shards=self._shards,
            change=f"{_VERBS[self._mode if self.old else 'create']} {counted(own, 'sample')}.",
            lineage=self._lineage,
            columnar=self.columnar,
        )
        return self.publish(new)

    def rebased(self) -> "Publication":
        """After a lost race: the same new samples, to follow the version that is published now."""
        later = Publication(self.storage, self._mode, self.identity)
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
        self.remove(self._index_files() - later.unpublished.keys())
        return later

    def give_way(self) -> None:
        """After a lost race, keep the job's shards for its next run, unless a twin of it won."""
        with suppress(ShardsError):
            if self.storage.read_if_present(self.job) is None:
                self.abandon()
            else:
                self.remove(self._index_files())

    def _index_files(self) -> set[str]:
        return {file.path for part, _ in self._own_parts for file in (part.blocks, *part.index)}

    def _continue(self, old: manifest.Manifest) -> None:
        if manifest.FOREIGN in old.requires:
            raise OptionError(
                f"{self.storage.url()} indexes another writer's tars and cannot be appended to. "
                "Convert it first."
            )
        if old.columnar != self.columnar:
            raise OptionError(_unlike(self.storage.url(), old.columnar, self.columnar))
        self.metadata, self.samples = dict(old.metadata), old.samples
        self._shards, self._parts = list(old.shards), list(old.parts)
        self._fields.update(old.fields)
        self.requires, self._lineage = list(old.requires), old.lineage
        self._computed = set(manifest.computed_fields(old))
        self.schema = index.unify([self.schema, pa.schema(dict.fromkeys(old.columns, pa.null()))])
        for part in old.parts:
            table = index.read_part(self.storage, part, list(old.columns), as_stored=True)
            self.schema = index.unify([self.schema, _without_key(table)])
            self.add_keys(table["key"])
            if part.key_digits == NUMBER_DIGITS:
                self.first_number = max(self.first_number, pc.max(table["key"]).as_py() + 1)


def _without_key(samples: pa.Table) -> pa.Schema:
    """The keys are text to every reader, however they are stored."""
    return samples.drop_columns("key").schema


def _unlike(url: str, old: manifest.Columnar | None, new: manifest.Columnar | None) -> str:
    """Why some samples cannot be appended to a dataset, where at least one side is columnar."""
    if old is None:
        return f"{url} is not columnar, unlike the new rows. Leave out --columnar."
    if new is None:
        return f"{url} is columnar, unlike the new samples. Append a table with convert --columnar."
    ours, theirs = ({f.name: f.type for f in layout_of(each).schema} for each in (old, new))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return (
                f"Column {name!r} is {ours.get(name, 'absent')} in {url}, but "
                f"{theirs.get(name, 'absent')} in the source. Give both the same columns and types."
            )
    return (
        f"{url} has its columns in another order, or another key, label or text column than the "
        "source. Convert with the same options as before."
    )


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's metadata as it will be read back."""
    try:
        text = codecs.encode("json", dict(metadata or {}))
        limits.check_nesting(text)
        plain = json.loads(text)
        json.dumps(plain, allow_nan=False)
    except (ShardsError, TypeError, ValueError) as error:
        reason = error.__cause__ or error
        raise OptionError(f"metadata must be a dict that JSON can hold: {reason}.") from None
    return plain


def existing(storage: Storage) -> ConflictError:
    return ConflictError(
        f"{storage.url()} already holds a dataset. Choose another destination, "
        "or the mode 'overwrite' or 'append'."
    )
