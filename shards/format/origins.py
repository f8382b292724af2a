"""What `split` must know of a dataset's past, so that no append or edit moves a sample.

A split divides the samples that the dataset had at first, by the values that they had at first.
So an edit records, as hashes, which of those it deletes and which values it changes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_64_intdigest

from shards.format import index, rows
from shards.format.manifest import File, Manifest, Origins
from shards.storage import Storage

DELETED = ""  # In the place of a column's name, it marks a sample that is gone.
NULL = np.uint64(xxh3_64_intdigest(b"\xff"))
SCHEMA = pa.schema({"key": pa.uint64(), "column": pa.string(), "value": pa.uint64()})

_CHUNK = 1 << 16


class FirstValues(NamedTuple):
    """The hash of a column's first value, for some samples."""

    keys: np.ndarray  # Their hashes, in ascending order.
    values: np.ndarray

    def put_into(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Overwrite `values`, in place, for those of `keys` that have a record."""
        if len(self.keys):
            places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
            known = self.keys[places] == keys
            values[known] = self.values[places[known]]


def of(found: Manifest) -> Origins:
    """Return a version's origins. Without a record, all its samples are original."""
    return found.origins or Origins(found.samples)


def is_recorded(kind: pa.DataType) -> bool:
    """Whether edits record a column's first values, since they could be classes or groups."""
    return not types.is_floating(kind := rows.plain_type(kind)) and not types.is_nested(kind)


def hashes(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Hash the text of each value to 64 bits."""
    found = np.empty(len(values), np.uint64)
    for start in range(0, len(values), _CHUNK):
        piece = values.slice(start, _CHUNK)
        if not rows.is_bytes(piece.type):
            piece = piece.cast(pa.large_string())
        texts = piece.cast(pa.large_binary()).fill_null(b"\xff").to_numpy(zero_copy_only=False)
        found[start : start + _CHUNK] = np.fromiter(map(xxh3_64_intdigest, texts), np.uint64)
    return found


def records(keys: np.ndarray, column: str, values: np.ndarray) -> pa.Table:
    """Make rows for a file of records, from hashes."""
    return pa.table([keys, pa.repeat(column, len(keys)), values], schema=SCHEMA)


def read(storage: Storage, files: Sequence[File]) -> pa.Table:
    """Read the records in some files, from the oldest on."""
    tables = [index.read_file(storage, file, SCHEMA.names) for file in files]
    for file, table in zip(files, tables, strict=True):
        if not table.schema.equals(SCHEMA) or any(each.null_count for each in table.columns):
            raise index.damaged(storage, file, "holds no records of edits")
    return pa.concat_tables([SCHEMA.empty_table(), *tables])


def first_values(table: pa.Table) -> Mapping[str, FirstValues]:
    """Return the oldest record of each sample, for each column."""
    found, names = {}, table["column"].combine_chunks().dictionary_encode()
    numbers, all_keys = names.indices.to_numpy(), table["key"].to_numpy()
    for number, name in enumerate(names.dictionary.to_pylist()):
        places = np.flatnonzero(numbers == number)
        keys, firsts = np.unique(all_keys[places], return_index=True)
        found[name] = FirstValues(keys, table["value"].to_numpy()[places[firsts]])
    return found
