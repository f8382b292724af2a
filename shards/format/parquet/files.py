"""A dataset's Parquet files: their blocks, and reading some columns of those."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shards.errors import CorruptError, SourceError
from shards.format import blocks, columnar, index, schemas
from shards.format.manifest import Manifest, Parquet
from shards.format.parquet import decoding, fetching, file_schemas
from shards.format.parquet.extents import EXTENT
from shards.format.parquet.fetching import Budget, Fetch, Range
from shards.format.parquet.fields import Projection
from shards.format.parquet.surveyed import Surveyed
from shards.lazy import cached_property
from shards.storage import Storage
from shards.storage.base import PerProcess
from shards.threads import one_ahead

_BATCH_BYTES = 8 << 20  # Decoded at once.
_JOINED_BYTES = 1 << 20  # Small row groups are read together, up to about this much.
_LEAST_JOINED_BLOCKS = 1024  # In a small dataset fewer are joined, so that ranks can share them.
_WASTE_DIVISOR = 14  # Blocks of pages may add this part to the wanted columns' bytes.


@dataclass(frozen=True, eq=False)
class ParquetFiles:
    """The files in `storage`. A change shows in their listed entries, or in the index in `home`."""

    storage: Storage
    manifest: Manifest
    home: Storage
    surveyed: Surveyed | None = None
    budget: PerProcess[Budget] = field(default_factory=lambda: PerProcess(Budget))

    @property
    def stored(self) -> Parquet:
        assert self.manifest.parquet is not None
        return self.manifest.parquet

    @property
    def layout(self) -> columnar.Layout:
        assert self.manifest.columnar is not None
        return columnar.layout_of(self.manifest.columnar)

    @cached_property
    def blocks(self) -> np.ndarray:
        """The block table. Its offsets are the first extent of each block's row group."""
        return (
            self.surveyed.tables[0]
            if self.surveyed
            else index.read_blocks(self.home, self.manifest)
        )

    @cached_property
    def extents(self) -> np.ndarray:
        if self.surveyed:
            return self.surveyed.tables[1]
        file = self.stored.extents
        assert file is not None
        found = index.read_records(self.home, file, EXTENT)
        if (np.diff(self.blocks["offset"], append=len(found) - 1) < 0).any():
            raise index.damaged(self.home, file, "does not agree with the manifest")
        return found

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The first row of each block, and then the number of rows."""
        return np.append(0, self.blocks["samples"].cumsum(dtype=np.int64))

    @cached_property
    def _first_blocks(self) -> np.ndarray:
        """The first block of each row group, and then the number of blocks."""
        return np.flatnonzero(np.diff(self.blocks["offset"], prepend=-1, append=-1))

    @cached_property
    def _first_extents(self) -> np.ndarray:
        """The first extent of each row group, and then their number."""
        return np.append(self.blocks["offset"][self._first_blocks[:-1]], len(self.extents))

    @property
    def has_cuts(self) -> bool:
        """Whether any block is only a part of its row group."""
        return len(self._first_blocks) <= len(self.blocks)

    def edges(self, whole_groups: bool) -> np.ndarray:
        """The first block of each run that is read at once, and then the number of blocks."""
        if not len(self.blocks):
            return np.zeros(1, np.int64)
        firsts = self._first_blocks[:-1]
        sizes = np.add.reduceat(self.blocks["raw_size"], firsts)
        joined = max(min(_JOINED_BYTES, sizes.sum() // _LEAST_JOINED_BLOCKS), 1)
        starts = np.diff((sizes.cumsum() - sizes) // joined, prepend=-1) > 0
        starts |= (sizes >= joined) | (np.diff(self.blocks["shard"][firsts], prepend=-1) > 0)
        marks = np.full(len(self.blocks) + 1, not whole_groups)
        marks[firsts], marks[-1] = starts, True
        return np.flatnonzero(marks)

    def suits_pages(self, projection: Projection) -> bool:
        """Whether reading these columns in blocks of pages fetches little of them twice."""
        if not self.has_cuts:
            return True
        extents, counts = self.extents, np.diff(self._first_extents)
        kinds = np.array(self.stored.schema_of_files)[self.blocks["shard"][self._first_blocks[:-1]]]
        kinds, wanted = kinds.repeat(counts), np.zeros(len(extents), bool)
        for kind, stored in enumerate(self.stored.schemas):
            leaves = _leaves(file_schemas.parsed(stored), projection)
            wanted |= (kinds == kind) & np.isin(extents["leaf"], leaves)
        bases = self.first_rows[self._first_blocks[:-1]].repeat(counts)[wanted]
        firsts = self.first_rows.searchsorted(bases + extents["start"][wanted], "right")
        again = self.first_rows.searchsorted(bases + extents["stop"][wanted]) - firsts
        sizes = extents["size"][wanted]
        return bool(sizes @ again <= sizes.sum() // _WASTE_DIVISOR)

    def fetch(self, request: Range) -> bytes:
        """Fetch a range, and check it as far as that is possible."""
        shard = self.manifest.shards[request.shard]
        if self.surveyed:
            entry = self.surveyed.entries[request.shard]
            data = self.storage.read_unchanged(entry, request.offset, request.size)
        else:
            data = self.storage.read(shard.path, request.offset, request.size)
        is_intact = len(data) == request.size
        if is_intact and not self.surveyed:
            found = map(blocks.checksum, fetching.pieces(self.extents, request, data))
            is_intact = list(found) == self.extents["checksum"][request.extents].tolist()
        if not is_intact:
            fault = "fail their checksum" if len(data) == request.size else "are cut short"
            raise CorruptError(
                f"{self.storage.url(shard.path)}: the pages from byte {request.offset} on {fault}, "
                "so the file is damaged or has changed. Copy it again, or index the files anew."
            )
        return data

    def tables(self, run: slice, projection: Projection, fetch: Fetch) -> Iterator[pa.Table]:
        """Yield the rows of a run of blocks, a few megabytes at a time.

        The projection may name the layout's columns for the key and the label. Members that it
        leaves out are null. Close the iterator after an error, since it holds some of the budget.
        """
        number, stored = int(self.blocks["shard"][run.start]), self.layout.stored
        schema = file_schemas.parsed(self.stored.schemas[self.stored.schema_of_files[number]])
        sources = {n: self.stored.fields["cls"] if n == stored.label else n for n in projection}
        read = dict.fromkeys(sources.values()) | {n: projection[n] for n in projection}
        kinds = self.layout.block_schema
        in_file = pa.schema(kinds.field(name) for name in read if name in schema.leaves)
        in_path = dict(schemas.partition_values(self.manifest.shards[number].path))
        wanted, first = pa.schema(map(kinds.field, projection)), self.first_rows.item(run.start)
        batches = partial(self._batches, run, schema, _leaves(schema, read), in_file, fetch)
        is_large = self.blocks["raw_size"][run].sum() > 8 * _BATCH_BYTES
        for count, batch in one_ahead(batches()) if is_large else batches():
            arrays = []
            for column in wanted:
                if column.name == stored.key:
                    keys = pa.py_buffer(np.arange(first, first + count))
                    array = pa.Array.from_buffers(pa.int64(), count, [None, keys])
                elif (source := sources[column.name]) in schema.leaves:
                    array = batch[source]
                else:
                    array = pa.repeat(pa.scalar(in_path.get(source), pa.string()), count)
                arrays.append(array if array.type == column.type else array.cast(column.type))
            yield pa.Table.from_arrays(arrays, schema=wanted)
            first += count

    def _batches(
        self,
        run: slice,
        schema: file_schemas.FileSchema,
        leaves: list[int],
        in_file: pa.Schema,
        fetch: Fetch,
    ) -> Generator[tuple[int, pa.RecordBatch], None, None]:
        """Fetch and decode the extents that a run needs of some leaves.

        Yield batches with their rows.
        """
        low, high = self._first_blocks.searchsorted([run.start, run.stop - 1], "right").tolist()
        base = self.first_rows.item(self._first_blocks[low - 1])
        rows = range(self.first_rows[run.start] - base, self.first_rows[run.stop] - base)
        if not leaves:
            yield len(rows), None
            return
        edges = self._first_extents[low - 1 : high + 1]
        extents, is_wanted = self.extents[edges[0] : edges[-1]], np.zeros(len(schema.paths), bool)
        is_wanted[leaves] = True
        with self.naming(run):
            # Only a single row group is ever read in part, so these rows hold for each.
            needed = (
                is_wanted[extents["leaf"]]
                & (extents["start"] < rows.stop)
                & (extents["stop"] > rows.start)
            )
        numbers = np.flatnonzero(needed) + edges[0]
        groups = [self.extents[numbers[a:b]] for a, b in pairwise(numbers.searchsorted(edges))]
        requests = fetching.ranges(int(self.blocks["shard"][run.start]), self.extents, numbers)
        batch_rows = max(_BATCH_BYTES * len(rows) // int(self.blocks["raw_size"][run].sum()), 1)
        batch_rows = min(batch_rows, max(int(extents["stop"].max()), len(rows)) + 1)
        with self.budget().holding(requests):
            source = fetching.fetch_to_file(self.extents, requests, fetch, self.storage.concurrency)
            with self.naming(run):
                for batch in decoding.batches(source, schema, groups, rows, batch_rows):
                    yield len(batch), schemas.conformed(batch, in_file)

    @contextmanager
    def naming(self, run: slice) -> Iterator[None]:
        """Add the file and the rows to any error that is raised within the `with` block."""
        try:
            yield
        except (SourceError, pa.ArrowException, OSError, ValueError, LookupError) as error:
            number = self.blocks["shard"][run.start]
            base = self.first_rows[self.blocks["shard"].searchsorted(number)]
            start, stop = self.first_rows[run.start] - base, self.first_rows[run.stop] - base
            url = self.storage.url(self.manifest.shards[number].path)
            where, reason = f"{url}, rows {start + 1:,} to {stop:,}", str(error).strip().rstrip(".")
            if isinstance(error, SourceError):
                raise SourceError(f"{where}: {reason}.") from None
            raise CorruptError(
                f"{where} cannot be read ({reason:.300}). If it is damaged, copy it again."
            ) from None


def _leaves(schema: file_schemas.FileSchema, projection: Projection) -> list[int]:
    """Return the leaves to read. A member is left out only if null can take its place."""
    found = []
    for column, member in projection.items():
        leaves = schema.leaves.get(column, [])
        if member is not None and leaves and schema.is_separable(leaves[0]):
            kind = schema.arrow.field(column).type
            if all(field.nullable for field in getattr(kind, "value_type", kind)):
                leaves = [leaf for leaf in leaves if schema.paths[leaf][-1] == member] or leaves
        found += leaves
    return sorted(found)
