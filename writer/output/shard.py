"""One shard file, written block by block."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from pyarrow import types

from shards import native
from shards.checks import byte_size, choice
from shards.errors import OptionError, SampleError
from shards.format import blocks, index, limits, manifest, tar
from shards.format.keys import escaped
from shards.format.recordings import framing
from shards.format.recordings.excerpt import Excerpt, among

from .encoding import Encoded

SHARD_SIZE = "64MiB"
BLOCK_SIZE = "1MiB"

_COMPRESSING_BYTES = 8 << 20  # How far the writing may run ahead of the threads that compress.
_COMPRESSING_THREADS = 2  # One can work while the other waits for the GIL.


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How samples are cut into shards and blocks. Sizes count uncompressed tar bytes."""

    compression: str
    shard_bytes: int
    block_bytes: int

    @classmethod
    def of(cls, compression: str, shard_size: int | str, block_size: int | str) -> "Packing":
        if byte_size("block_size", block_size) > limits.BLOCK_SIZE_BYTES:
            raise OptionError(f"block_size must be at most 1GiB, got {block_size!r}.")
        return cls(
            compression=choice("compression", compression, blocks.SUFFIXES),
            shard_bytes=byte_size("shard_size", shard_size),
            block_bytes=byte_size("block_size", block_size),
        )

    def shard_name(self, number: int, within: Sequence[int] = (), attempt: int = 0) -> str:
        """`within` tells apart the shards of one number. An attempt avoids a name that is taken."""
        places = list(within)
        while places and not places[-1]:
            places.pop()
        suffixes = "".join(f"_{place:05d}" for place in places) + f"-{attempt}" * bool(attempt)
        return f"shard-{number:06d}{suffixes}{blocks.SUFFIXES[self.compression]}"


class Written(NamedTuple):
    """A finished shard, and its share of the index."""

    shard: manifest.Shard
    blocks: np.ndarray  # Of index.BLOCK_ROW, with "shard" still to be filled in.
    samples: pa.Table
    fields: dict[str, int]


class OpenBlock(NamedTuple):
    """The samples of a block that is still filling. The core appends to these lists too."""

    keys: list[str]
    labels: list[int | None]
    columns: list[dict[str, Any] | None]
    fields: list[tuple[str, ...]]
    contents: list[bytes]  # Of all samples' members, one after another.


class PlainRules(NamedTuple):
    """All that the core needs to check and encode samples of one shape that have no columns."""

    fields: tuple[str, ...]
    plain_types: tuple[type | None, ...]
    key_name: str
    label_name: str
    key_bytes: int  # The most that a key may have.
    recent_keys: set[str]  # This and the next two are those of `KeySet.lookups`.
    sieve: bytes
    is_older: Callable[[str], bool]


class BlockWriter:
    """Adds finished blocks to an open file, and notes where each lies."""

    def __init__(self, file: IO[bytes], path: str, compression: str) -> None:
        self._file, self._path, self._compression = file, path, compression
        self._size = 0
        self._blocks: list[blocks.Block] = []
        self._digests: list[str] = []
        self.recordings = framing.RecordingWriter(self._append, compression)

    def add(self, stored: bytes, raw_size: int, samples: int, digest: str) -> None:
        """Write a block as it is stored. `digest` is that of its tar bytes."""
        offset, checksum = self._append(stored), blocks.checksum(stored)
        self._blocks.append(blocks.Block(0, offset, len(stored), raw_size, samples, checksum))
        self._digests.append(digest)

    def finish(self) -> tuple[manifest.Shard, np.ndarray]:
        """End the tar, and give the shard with its block table. The caller closes the file."""
        recordings = self.recordings.finish()
        self._append(blocks.compress(tar.END_MARKER, self._compression))
        raw_size = sum(block.raw_size for block in self._blocks) + self.recordings.raw_size
        shard = manifest.Shard(
            path=self._path,
            compression="zstd" if self._compression == "zstd" else "none",
            size=self._size,
            raw_size=raw_size + len(tar.END_MARKER),
            samples=sum(block.samples for block in self._blocks),
            digest=manifest.combine(self._digests),
            recordings=recordings,
        )
        return shard, np.array(self._blocks, index.BLOCK_ROW)

    def _append(self, stored: bytes) -> int:
        self._file.write(stored)
        self._size += len(stored)
        return self._size - len(stored)


class ShardWriter:
    """Adds samples to an open file. `schema` fixes the types of the columns that it names."""

    def __init__(
        self, file: IO[bytes], path: str, packing: Packing, schema: pa.Schema = index.SAMPLE_SCHEMA
    ) -> None:
        self._file = BlockWriter(file, path, packing.compression)
        self._packing, self._rows = packing, IndexRows(schema)
        self.raw_size = 0
        self._block = OpenBlock([], [], [], [], [])
        self._block_end = packing.block_bytes  # The `raw_size` at which the block is full.
        self._plain_end = min(self._block_end, packing.shard_bytes)
        self._compressor = ThreadPoolExecutor(_COMPRESSING_THREADS, "shards-compress")
        self._compressing: deque[tuple[Future[bytes], int, int, str]] = deque()
        self._fields: Counter[str] = Counter()

    def add(self, sample: Encoded) -> None:
        if sample.shape.is_recorded and any(among(sample.contents)):
            sample = self._with_references(sample)
        if self.raw_size + sample.size > self._block_end and self._block.keys:
            self._end_block()
        keys, labels, columns, fields, contents = self._block
        keys.append(sample.key)
        labels.append(sample.cls)
        columns.append(sample.columns)
        fields.append(sample.shape.fields)
        contents += sample.contents
        self.raw_size += sample.size

    def add_plain(self, sample: object, rules: PlainRules) -> bool:
        """Let the core add a sample that keeps the rules and fits both the block and the shard."""
        room = self._plain_end - self.raw_size
        size = native.core.add_plain(sample, rules, self._block, room)
        self.raw_size += size
        return size > 0

    def finish(self) -> Written:
        """End the tar. The caller closes the file."""
        self._flush()
        self._compressor.shutdown()
        return Written(*self._file.finish(), self._rows.table(), dict(self._fields))

    def _with_references(self, sample: Encoded) -> Encoded:
        """Write a sample's new recordings, just before its other members, as any tar has them."""
        recordings = self._file.recordings
        members: dict[str, bytes] = {}
        for field, value in zip(sample.shape.fields, sample.contents, strict=True):
            if isinstance(value, Excerpt):
                if not recordings.has(sample.key, field, value):
                    self._flush()
                field, value = framing.MARK + field, recordings.reference(sample.key, field, value)
            members[field] = value
        shape = replace(sample.shape, fields=tuple(members))
        return replace(sample, shape=shape, contents=list(members.values()))

    def _flush(self) -> None:
        if self._block.keys:
            self._end_block()
        self._store(0)

    def _end_block(self) -> None:
        keys, labels, columns, fields, contents = self._block
        self._block = OpenBlock([], [], [], [], [])
        self._block_end = self.raw_size + self._packing.block_bytes
        self._plain_end = min(self._block_end, self._packing.shard_bytes)
        raw = tar.pack_samples(escaped(keys), fields, contents)
        for names, count in Counter(fields).items():
            self._fields.update(dict.fromkeys(map(framing.field_of, names), count))
        # The other thread gets a single call, since it must wait for the GIL after each.
        stored = self._compressor.submit(blocks.compression_of(raw, self._packing.compression))
        self._compressing.append((stored, len(raw), len(keys), manifest.digest(raw)))
        self._rows.add(keys, labels, columns)
        self._store(_COMPRESSING_BYTES // len(raw))

    def _store(self, keep: int) -> None:
        """Write the blocks that are compressed, and wait for all but `keep` of them."""
        while self._compressing and (
            len(self._compressing) > keep or self._compressing[0][0].done()
        ):
            future, raw_size, count, digest = self._compressing.popleft()
            self._file.add(future.result(), raw_size, count, digest)


class IndexRows:
    """The index's rows for some samples. `schema` fixes the types of the columns that it names."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._keys: list[str] = []
        self._columns: dict[str, list[Any]] = {name: [] for name in schema.names if name != "key"}

    def add(
        self, keys: list[str], labels: list[int | None], rows: list[dict[str, Any] | None]
    ) -> None:
        """Add some samples, each with its key, its `cls` and its other columns."""
        added: dict[str, list[Any]] = {"cls": labels}
        for name in dict.fromkeys(chain.from_iterable(filter(None, rows))):
            added[name] = [row.get(name) if row else None for row in rows]
            if name not in self._columns:
                self._columns[name] = [None] * len(self._keys)
        for name, values in self._columns.items():
            values += added.get(name) or [None] * len(keys)
        self._keys += keys

    def table(self) -> pa.Table:
        arrays = {"key": pa.array(self._keys, pa.string())}
        for name, values in self._columns.items():
            kind = self._schema.field(name).type if name in self._schema.names else None
            try:
                arrays[name] = pa.array(values, kind)
            except (pa.ArrowException, OverflowError) as error:
                raise SampleError(f"Column {name!r} cannot be stored: {error}.") from None
        return pa.table(arrays)


def for_writer(array: pa.Array) -> list[Any]:
    """A column's values as the Writer takes them."""
    # Python's own values would lose nanoseconds, far years or the lack of a sign.
    if types.is_temporal(array.type) or types.is_nested(array.type) or array.type == pa.uint64():
        return [value if value.is_valid else None for value in array]
    return array.to_pylist()
