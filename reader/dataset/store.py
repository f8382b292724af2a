"""One stored dataset: its manifest, its block table and its blocks."""

import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import pyarrow as pa

from shards import native
from shards.errors import OptionError, StorageError
from shards.format import blocks, columns, index, manifest, tar
from shards.format.blocks import Block, Sample
from shards.format.columns import ScannedBlock, Selector
from shards.lazy import cached_property
from shards.storage import Storage, retry

from ..pipeline.stats import UsageMeter
from .cache import Cache


class Store:
    """A published version of a dataset. Only the manifest is read until more is needed."""

    def __init__(
        self, storage: Storage, data: Storage | None = None, cache: Cache | None = None
    ) -> None:
        self.storage = storage
        self.manifest = manifest.read(storage)
        self._data, self._cache = data, cache
        self._foreign = manifest.FOREIGN in self.manifest.requires

    @cached_property
    def blocks(self) -> np.ndarray:
        """The block table."""
        return index.read_blocks(self.storage, self.manifest)

    @cached_property
    def whole_shards(self) -> Cache | None:
        """Where shards are kept if their server ignores Range. Ask before workers start."""
        if not self.manifest.parts:
            return None
        probe = self.manifest.shards[0] if self._data else self.manifest.parts[0].blocks
        return (
            None
            if self.shard_storage.reads_ranges(probe.path)
            else self._cache or Cache.temporary()
        )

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

    @property
    def scans_starts(self) -> bool:
        """Whether `scan` can stop decompressing a block after the last row that it wants."""
        return native.core is not None and not self._foreign

    def scan(
        self, number: int, rows: np.ndarray, selector: Selector, meter: UsageMeter | None = None
    ) -> ScannedBlock:
        """Fetch and check a block, and keep the selected fields of some of its rows."""
        block = self.block(number)
        before = retry.in_this_thread.retries
        stored, fetched = self._stored(block)
        if meter is not None:
            meter.count_block(fetched, retry.in_this_thread.retries - before)
        compression = self.manifest.shards[block.shard].compression
        with self._naming(block):
            # If the samples are of about one size, the rows lie within this much of the block.
            limit = tar.padded(int(block.raw_size * ((int(rows[-1]) + 2) / block.samples + 0.02)))
            if self.scans_starts and limit < block.raw_size:
                start = blocks.expand_briefly(stored, block, compression, limit)
                if (scanned := columns.scan_start(start, rows, selector)) is not None:
                    return scanned
            raw = blocks.expand_briefly(stored, block, compression)
            return columns.scan(raw, block.samples, rows, selector, foreign=self._foreign)

    def read(self, number: int) -> tuple[bytes, list[Sample]]:
        """A block's checked tar bytes, and all its samples by the general reader."""
        block = self.block(number)
        stored, _ = self._stored(block)
        with self._naming(block):
            raw = blocks.expand(stored, block, self.manifest.shards[block.shard].compression)
            return raw, blocks.samples(raw, block.samples, foreign=self._foreign)

    def block(self, number: int) -> Block:
        return Block(*self.blocks[number].item())

    @property
    def shard_storage(self) -> Storage:
        if self._data is None and manifest.ELSEWHERE in self.manifest.requires:
            raise OptionError(
                f"{self.storage.url()} holds only an index. Say where its tars are with --data, "
                "or data=... in Python."
            )
        return self._data or self.storage

    def _stored(self, block: Block) -> tuple[bytes, int]:
        """A block as it is stored, and how many bytes had to be fetched for it."""
        shard = self.manifest.shards[block.shard]
        cache = self.whole_shards or self._cache
        if cache and (data := cache.get(block)) is not None:
            return data, 0
        if self.whole_shards:
            with self.whole_shards.alone_with(shard.digest):
                if (data := self.whole_shards.get(block)) is not None:
                    return data, 0
                return self._from_whole_shard(block, self.whole_shards), shard.size
        data = self.shard_storage.read(shard.path, block.offset, block.size)
        if cache:
            cache.put(block, data)
        return data, len(data)

    def _from_whole_shard(self, block: Block, cache: Cache) -> bytes:
        path = self.manifest.shards[block.shard].path
        try:
            with tempfile.TemporaryFile() as file:
                self.shard_storage.download(path, file)
                for row in self.blocks[self.blocks["shard"] == block.shard].tolist():
                    file.seek((each := Block(*row)).offset)
                    cache.put(each, file.read(each.size))
                file.seek(block.offset)
                return file.read(block.size)
        except OSError as error:
            raise StorageError(
                f"{self.shard_storage.url(path)} comes only whole, and cannot be held: "
                f"{error.strerror}. Set TMPDIR to a folder with room for a shard."
            ) from None

    def _naming(self, block: Block) -> AbstractContextManager[None]:
        url = self.shard_storage.url(self.manifest.shards[block.shard].path)
        return blocks.naming(url, block, self._foreign)
