"""One shard file, written block by block."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.checks import byte_size, choice
from shards.errors import SampleError
from shards.format import blocks, index, manifest, tar
from shards.writer.encoding import Encoded

SHARD_SIZE = "64MiB"
BLOCK_SIZE = "1MiB"


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How samples are cut into shards and blocks. Sizes count uncompressed tar bytes."""

    compression: str
    shard_bytes: int
    block_bytes: int

    @classmethod
    def of(cls, compression: str, shard_size: int | str, block_size: int | str) -> "Packing":
        return cls(
            compression=choice("compression", compression, blocks.SUFFIXES),
            shard_bytes=byte_size("shard_size", shard_size),
            block_bytes=byte_size("block_size", block_size),
        )

    def shard_name(self, number: int) -> str:
        return f"shard-{number:06d}{blocks.SUFFIXES[self.compression]}"


class Written(NamedTuple):
    """A finished shard, and its share of the index."""

    shard: manifest.Shard
    blocks: np.ndarray  # Of index.BLOCK_ROW, with "shard" still to be filled in.
    samples: pa.Table
    fields: dict[str, int]


class ShardWriter:
    """Adds samples to an open file. `schema` fixes the types of the columns that it names."""

    def __init__(
        self, file: IO[bytes], path: str, packing: Packing, schema: pa.Schema = index.SAMPLE_SCHEMA
    ) -> None:
        self._file, self._path, self._packing, self._schema = file, path, packing, schema
        self.raw_size = 0
        self._size = 0
        self._pending: list[Encoded] = []
        self._pending_bytes = 0
        self._blocks: list[blocks.Block] = []
        self._digests: list[str] = []
        self._keys: list[str] = []
        self._columns: dict[str, list[Any]] = {name: [] for name in schema.names if name != "key"}
        self._fields: Counter[tuple[str, ...]] = Counter()

    def add(self, sample: Encoded) -> None:
        if self._pending and self._pending_bytes + sample.size > self._packing.block_bytes:
            self._end_block()
        self._pending.append(sample)
        self._pending_bytes += sample.size
        self.raw_size += sample.size

    def finish(self) -> Written:
        """End the tar. The caller closes the file."""
        if self._pending:
            self._end_block()
        self._size += self._file.write(blocks.compress(tar.END_MARKER, self._packing.compression))
        shard = manifest.Shard(
            path=self._path,
            compression="zstd" if self._packing.compression == "zstd" else "none",
            size=self._size,
            raw_size=sum(block.raw_size for block in self._blocks) + len(tar.END_MARKER),
            samples=len(self._keys),
            digest=manifest.combine(self._digests),
        )
        fields: Counter[str] = Counter()
        for names, count in self._fields.items():
            fields.update(dict.fromkeys(names, count))
        return Written(shard, np.array(self._blocks, index.BLOCK_ROW), self._table(), dict(fields))

    def _end_block(self) -> None:
        keys, fields, names, contents, columns, _ = zip(*self._pending, strict=True)
        raw = tar.pack([n for group in names for n in group], [c for g in contents for c in g])
        stored = blocks.compress(raw, self._packing.compression)
        self._file.write(stored)
        self._blocks.append(
            blocks.Block(0, self._size, len(stored), len(raw), len(keys), blocks.checksum(stored))
        )
        self._digests.append(manifest.digest(raw))
        self._size += len(stored)
        self._add_columns(columns)
        self._keys += keys
        self._fields.update(fields)
        self._pending, self._pending_bytes = [], 0

    def _add_columns(self, rows: Sequence[dict[str, Any]]) -> None:
        present = dict.fromkeys(name for row in rows for name in row)
        for name in present:
            if name not in self._columns:
                self._columns[name] = [None] * len(self._keys)
        for name, values in self._columns.items():
            values += [row.get(name) for row in rows] if name in present else [None] * len(rows)

    def _table(self) -> pa.Table:
        arrays = {"key": pa.array(self._keys, pa.string())}
        for name, values in self._columns.items():
            kind = self._schema.field(name).type if name in self._schema.names else None
            try:
                arrays[name] = pa.array(values, kind)
            except (pa.ArrowException, OverflowError) as error:
                raise SampleError(f"Column {name!r} cannot be stored: {error}.") from None
        return pa.table(arrays)
