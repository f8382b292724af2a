"""From the bytes of some extents to rows, through pyarrow."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shards.errors import SourceError
from shards.format.parquet import int96
from shards.format.parquet.file_schemas import Chunk, FileSchema

_BUFFER_BYTES = 64 << 10  # For each leaf that is read from a file.

_Rows = tuple[int, int]  # The start and the stop of some rows of a row group.


def batches(
    source: pa.NativeFile,
    schema: FileSchema,
    groups: Sequence[np.ndarray],
    rows: range,
    batch_rows: int,
) -> Iterator[pa.RecordBatch]:
    """Decode some `rows`, counted from the first group's start, of the extents' leaves.

    `groups` has the extents of each row group, and `source` their bytes, one after another. Pages
    that do not hold the rows that they should are a ValueError.

    1. Join each leaf's extents in each row group into a chunk, and note which rows it holds.
    2. Read the leaves that hold the same rows together, under a footer made for just their chunks.
    3. Put the batches of those readers side by side.
    """
    chunks: dict[int, list[Chunk]] = {}
    rows_by_leaf: dict[int, list[_Rows]] = {}
    at = 0
    for extents in groups:
        last = None
        for leaf, _, size, start, stop, is_dictionary, codec, values, _ in extents.tolist():
            if leaf != last:
                chunks.setdefault(last := leaf, []).append(Chunk(at, size, codec, values))
                has_rows = False
            else:
                first = chunks[leaf][-1].offset
                chunks[leaf][-1] = Chunk(first, at + size - first, codec, values)
            if not is_dictionary:
                leaf_rows = rows_by_leaf.setdefault(leaf, [])
                leaf_rows.append((leaf_rows.pop()[0] if has_rows else start, stop))
                has_rows = True
            at += size
    leaves_by_rows: dict[tuple[_Rows, ...], list[int]] = {}
    for leaf, leaf_rows in rows_by_leaf.items():
        leaves_by_rows.setdefault(tuple(leaf_rows), []).append(leaf)
    readers = []
    for spans, leaves in leaves_by_rows.items():
        counts = [stop - start for start, stop in spans]
        described = [(n, {leaf: chunks[leaf][g] for leaf in leaves}) for g, n in enumerate(counts)]
        skipped = rows.start - spans[0][0]
        wanted = range(skipped, skipped + len(rows))
        readers.append(_read_leaves(source, schema, described, wanted, batch_rows))
    return readers[0] if len(readers) == 1 else _side_by_side(readers)


def _read_leaves(
    source: pa.NativeFile,
    schema: FileSchema,
    groups: list[tuple[int, dict[int, Chunk]]],
    wanted: range,
    batch_rows: int,
) -> Iterator[pa.RecordBatch]:
    expected, leaves = sum(count for count, _ in groups), list(groups[0][1])
    # One more row is asked for than there should be, so that a wrong count shows either way.
    footer = schema.footer([*groups[:-1], (groups[-1][0] + 1, groups[-1][1])])
    file = pq.ParquetFile(
        source,
        metadata=pq.read_metadata(pa.BufferReader(footer)),
        buffer_size=0 if isinstance(source, pa.BufferReader) else _BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    for leaf in schema.int96.intersection(leaves):
        if int96.has_far_times(source, file, [leaf]):
            raise SourceError(
                f"column {schema.paths[leaf][0]!r} has an INT96 time outside the years 1677 to "
                "2262, which nanoseconds do not hold. Ask for other columns, or convert the file"
            )
    done = 0
    # Without threads: Arrow's pool does not outlive a fork.
    for batch in file.reader.iter_batches(
        batch_rows, range(len(groups)), leaves, use_threads=False
    ):
        start, stop = max(wanted.start - done, 0), min(wanted.stop - done, len(batch))
        done += len(batch)
        if start < stop:
            batch.validate()
            yield batch.slice(start, stop - start)
    if done != expected:
        raise ValueError(f"its pages hold {done:,} rows where there should be {expected:,}")


def _side_by_side(readers: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Join the batches of several readers' leaves, which may end at different rows."""
    waiting = [next(reader) for reader in readers]
    while all(batch is not None for batch in waiting):
        count = min(map(len, waiting))
        parts = [batch[:count].to_struct_array() for batch in waiting]
        yield pa.RecordBatch.from_struct_array(reduce(_merge_members, parts))
        waiting = [
            batch[count:] if len(batch) > count else next(reader, None)
            for batch, reader in zip(waiting, readers, strict=True)
        ]


def _merge_members(first: pa.Array, second: pa.Array) -> pa.Array:
    """Merge two arrays of structs, or of lists of them, into one with the members of both."""
    nulls = first.is_null() if first.null_count else None
    if not pa.types.is_struct(first.type):
        lengths = first.value_lengths().fill_null(0)
        if not lengths.equals(second.value_lengths().fill_null(0)):
            raise ValueError("the members of a list have different lengths")
        offsets = list(accumulate(lengths.to_pylist(), initial=0))
        values = _merge_members(first.flatten(), second.flatten())
        kind = pa.large_list(first.type.value_field.with_type(values.type))
        return pa.LargeListArray.from_arrays(offsets, values, kind, mask=nulls)
    members = {field.name: (field, first.field(n)) for n, field in enumerate(first.type)}
    for n, field in enumerate(second.type):
        array = second.field(n)
        if field.name in members:
            array = _merge_members(members[field.name][1], array)
        members[field.name] = field.with_type(array.type), array
    fields, arrays = zip(*members.values(), strict=True)
    return pa.StructArray.from_arrays(arrays, fields=fields, mask=nulls)
