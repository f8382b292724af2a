"""One stored dataset: its manifest, its block table and its blocks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from shards.errors import CorruptError, OptionError
from shards.format import blocks, index, manifest
from shards.format.blocks import Block, Sample
from shards.storage import Storage


class Store:
    """A published version of a dataset. Only the manifest is read until more is needed."""

    def __init__(self, storage: Storage, data: Storage | None = None) -> None:
        self.storage = storage
        self.manifest = manifest.read(storage)
        self._data = data

    @cached_property
    def blocks(self) -> np.ndarray:
        """The block table."""
        return index.read_blocks(self.storage, self.manifest)

    def columns(self, names: Sequence[str], rows: np.ndarray | None) -> pa.Table:
        """Columns of all rows, or of some in ascending order. Other parts are not read."""
        tables = []
        start = 0
        for part in self.manifest.parts:
            if rows is None:
                tables.append(index.read_part(self.storage, part, names))
            elif len(inside := rows[slice(*rows.searchsorted([start, start + part.samples]))]):
                tables.append(index.read_part(self.storage, part, names).take(inside - start))
            start += part.samples
        return index.stack(tables) if tables else self._no_rows(names)

    def _no_rows(self, names: Sequence[str]) -> pa.Table:
        if self.manifest.parts:
            return index.read_part(self.storage, self.manifest.parts[0], names).take(np.arange(0))
        known = dict(zip(index.SAMPLE_SCHEMA.names, index.SAMPLE_SCHEMA.types, strict=True))
        return pa.schema({name: known.get(name, pa.null()) for name in names}).empty_table()

    def read(self, number: int) -> list[Sample]:
        """Fetch a block, check it, and return its samples."""
        block = Block(*self.blocks[number].item())
        shard = self.manifest.shards[block.shard]
        data = self.shard_storage
        stored = data.read(shard.path, block.offset, block.size)
        try:
            raw = blocks.expand(stored, block, shard.compression)
            foreign = manifest.FOREIGN in self.manifest.requires
            return blocks.samples(raw, block.samples, foreign=foreign)
        except CorruptError as error:
            raise CorruptError(
                f"{data.url(shard.path)}: block {number}, at byte {block.offset}, is damaged: "
                f"{error}. Copy this shard again."
            ) from None

    @property
    def shard_storage(self) -> Storage:
        if self._data is None and manifest.ELSEWHERE in self.manifest.requires:
            raise OptionError(
                f"{self.storage.url()} holds only an index. Say where its tars are with data=..."
            )
        return self._data or self.storage
