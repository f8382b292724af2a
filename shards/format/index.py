"""The Parquet index: a row per block, and a row per sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shards.errors import CorruptError, SampleError
from shards.format import limits
from shards.format.manifest import File, Manifest, Part, digest
from shards.storage import Storage
from shards.threads import in_threads

T = TypeVar("T")
R = TypeVar("R")

PART_SAMPLES = 1_000_000
_LEAST_PART_SAMPLES = 1 << 16
_PARTS_AT_ONCE = 16
MARK = {b"writer": b"shardstream"}  # By this, `shards clean` knows an index file of ours.
_PARQUET = {"compression": "zstd", "use_dictionary": False}  # Keys would only swell a dictionary.
BLOCK_ROW = np.dtype(
    [
        ("shard", np.int32),
        ("offset", np.int64),
        ("size", np.int64),
        ("raw_size", np.int64),
        ("samples", np.int32),
        ("checksum", np.uint64),
    ]
)
SAMPLE_SCHEMA = pa.schema(
    {"key": pa.string(), "cls": pa.int64(), "width": pa.int64(), "height": pa.int64()}
)


def part_samples(before: int) -> int:
    """Return how many samples a part takes, when `before` samples precede it.

    Writing a part again after a deletion then takes about as long as finding a key among them all.
    """
    return min(max(before // 8, _LEAST_PART_SAMPLES), PART_SAMPLES)


def encode(table: pa.Table) -> bytes:
    """Encode a table as an index file, and make sure that it reads back."""
    nested = [field.name for field in table.schema if pa.types.is_nested(field.type)]
    for name in nested:
        if _is_too_deep(table[name].type):
            raise SampleError(f"Column {name!r} cannot be stored: {limits.TOO_DEEP}.")
    sink = pa.BufferOutputStream()
    numbered = "key" in table.column_names and pa.types.is_integer(table["key"].type)
    options = _PARQUET | ({"column_encoding": {"key": "DELTA_BINARY_PACKED"}} if numbered else {})
    try:
        pq.write_table(table.combine_chunks().replace_schema_metadata(MARK), sink, **options)
        data = sink.getvalue()
        if nested:
            pq.ParquetFile(pa.BufferReader(data)).read(nested, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise SampleError(f"The index cannot hold these columns: {error}") from None
    return data.to_pybytes()


def _is_too_deep(kind: pa.DataType) -> bool:
    level = [kind]
    for _ in range(limits.COLUMN_DEPTH + 1):
        level = [each.field(n).type for each in level for n in range(each.num_fields)]
    return bool(level)


def of_parts(storage: Storage, read: Callable[[T], R], parts: Sequence[T]) -> Iterator[R]:
    """Yield `read(part)` for each part. A server is asked for several at once."""
    step = min(storage.concurrency // 2, _PARTS_AT_ONCE)
    for start in range(0, len(parts), step):
        yield from in_threads(read, parts[start : start + step])


def block_table(blocks: np.ndarray) -> pa.Table:
    """Convert rows of BLOCK_ROW, or of another record of numbers, to the table that is stored."""
    return pa.table({name: blocks[name] for name in blocks.dtype.names or ()})


def read_blocks(storage: Storage, manifest: Manifest) -> np.ndarray:
    """Read the whole block table, as rows of BLOCK_ROW."""
    # Grown in place: for the largest datasets, a second copy would take hundreds of megabytes.
    blocks = np.empty(0, BLOCK_ROW)
    shards, columnar = len(manifest.shards), manifest.columnar is not None

    def read(part: Part) -> np.ndarray:
        return read_block_file(storage, part.blocks, part.samples, shards, columnar)

    for rows in of_parts(storage, read, manifest.parts):
        blocks.resize(len(blocks) + len(rows), refcheck=False)
        blocks[len(blocks) - len(rows) :] = rows
    return blocks


def read_block_file(
    storage: Storage, file: File, samples: int, shards: int, columnar: bool = False
) -> np.ndarray:
    """Read one block table, which must hold that many samples within that many shards."""
    rows = read_records(storage, file, BLOCK_ROW)
    if not _is_plausible(rows, samples, shards, columnar):
        raise damaged(storage, file, "does not agree with the manifest")
    return rows


def read_records(storage: Storage, file: File, kind: np.dtype) -> np.ndarray:
    """Read a file that `block_table` has made, as records of the type `kind`."""
    schema = pa.schema({name: pa.from_numpy_dtype(kind[name]) for name in kind.names or ()})
    table = read_file(storage, file, schema.names)
    if not table.schema.equals(schema) or any(each.null_count for each in table.columns):
        raise damaged(storage, file, "is not a block table")
    rows = np.empty(len(table), kind)
    for name in schema.names:
        # `to_numpy` would import pandas, which takes longer than the first batch does.
        chunks = [np.from_dlpack(chunk) for chunk in table[name].chunks if len(chunk)]
        np.concatenate(chunks or [rows[name]], out=rows[name])
    return rows


def _is_plausible(rows: np.ndarray, samples: int, shards: int, columnar: bool) -> bool:
    return bool(
        rows["samples"].sum() == samples
        and all((rows[name] > 0).all() for name in ("size", "raw_size", "samples"))
        and all((rows[name] >= 0).all() for name in ("shard", "offset"))
        and (rows["samples"] <= (limits.BLOCK_ROWS if columnar else rows["raw_size"] // 512)).all()
        and all((rows[name] <= 2 * limits.SAMPLE_BYTES).all() for name in ("size", "raw_size"))
        and (rows["shard"] < shards).all()
    )


def blocks_by_part(parts: Sequence[Part], sizes: np.ndarray) -> list[slice]:
    """Which blocks each part has, given the number of samples in every block."""
    ends = sizes.cumsum().searchsorted(np.cumsum([part.samples for part in parts]), "right")
    return [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]


def read_part(
    storage: Storage, part: Part, columns: Sequence[str], *, as_stored: bool = False
) -> pa.Table:
    """Read some columns of one part's samples. Those that the part lacks are null.

    Keys that are stored as whole numbers come as text, unless they are wanted `as_stored`.
    """
    found: dict[str, pa.ChunkedArray] = {}
    for file in part.index:
        missing = [name for name in columns if name not in found]
        if missing and (file.columns is None or not set(file.columns).isdisjoint(missing)):
            table = read_file(storage, file, missing)
            if table.num_columns and len(table) != part.samples:
                raise damaged(storage, file, "does not agree with the manifest")
            found.update(zip(table.column_names, table.columns, strict=True))
    if "key" in found and not as_stored:
        found["key"] = key_texts(found["key"], part.key_digits)
    for name in columns:
        if name not in found:
            kind = SAMPLE_SCHEMA.field(name).type if name in SAMPLE_SCHEMA.names else pa.null()
            found[name] = pa.nulls(part.samples, kind)
    return pa.table({name: found[name] for name in columns})


def key_texts(keys: Any, digits: int | None) -> Any:
    """An Arrow array of stored keys as text. Unless `digits` is None, they are whole numbers."""
    if digits is None:
        return keys
    return pc.utf8_lpad(keys.cast(pa.string()), digits, "0")


def array_of(values: Any) -> pa.Array:
    """Copy a tensor, an array or a list into a column. An array's further axes become lists."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if "float16" in str(values.dtype) else values).numpy()
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        limits.check_depth(values)
        if any(isinstance(value, np.ndarray) or hasattr(value, "detach") for value in values):
            values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        return pa.array(values)
    kind = np.float32 if values.dtype == np.float16 else values.dtype  # Arrow lacks its kernels.
    array = pa.array(values.astype(kind, order="C").ravel())
    for size in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The narrowest schema that holds the columns of them all."""
    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except pa.ArrowException as error:
        raise SampleError(f"A column has values of different types: {error}.") from None


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables. An absent column is null, and narrower types are widened."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise SampleError(f"A column has values of different types: {error}.") from None


def read_file(storage: Storage, file: File, columns: Sequence[str]) -> pa.Table:
    """Read those of some columns that an index file has."""
    with opened(storage, file) as parquet:
        stored = set(parquet.schema_arrow.names)
        present = [name for name in columns if name in stored]
        # Without threads: Arrow's pool does not outlive a fork.
        return parquet.read(present, use_threads=False).select(present)


@contextmanager
def opened(storage: Storage, file: File) -> Iterator[pq.ParquetFile]:
    """Fetch an index file, check it, and open it."""
    data = storage.read(file.path, 0, file.size + 1)
    # Parquet has no check of its own: most flipped bits would silently give other values.
    if len(data) != file.size or digest(data) != file.checksum:
        raise damaged(storage, file, "fails its checksum")
    try:
        yield pq.ParquetFile(pa.BufferReader(data))
    except (pa.ArrowException, OSError) as error:
        raise damaged(storage, file, f"is not valid Parquet ({error})") from None


def damaged(storage: Storage, file: File, fault: str) -> CorruptError:
    """The error for an index file that is not what the manifest says."""
    return CorruptError(f"{storage.url(file.path)} {fault}. Copy this index file again.")
