"""Reading one file's footer, and the page indexes that lie before it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import CorruptError, SourceError
from shards.format import limits, manifest
from shards.format.parquet import chunks, extents, file_schemas, thrift
from shards.format.parquet.extents import PageIndex
from shards.format.parquet.file_schemas import MAGIC, FileSchema
from shards.storage import Entry, Storage

_LEAST_TAIL_BYTES, _MOST_TAIL_BYTES = 8 << 10, 64 << 10  # Fetched in the hope of a whole footer.
_SCHEMA, _ROW_GROUPS, _METADATA, _CREATED_BY = 2, 4, 5, 6  # The fields of a footer.


class Footer(NamedTuple):
    """All that is kept of a file. Its tables have a row for each row group that is not empty."""

    schema: manifest.ParquetSchema
    features: bytes | None  # What Hugging Face says of its columns.
    digest: str
    extents: np.ndarray  # One for each leaf.
    memory: np.ndarray  # About how many bytes the rows take.
    page_indexes: dict[int, list[PageIndex | None]]  # By leaf, for the groups worth cutting.

    @property
    def rows(self) -> np.ndarray:
        return self.extents["stop"][:, :1].ravel().astype(np.int64)


def read(storage: Storage, entry: Entry, block_bytes: int) -> Footer:
    """Read a file's end. Row groups of at least twice `block_bytes` are worth cutting."""
    url, tail = storage.url(entry.name), _Tail(storage, entry)
    ending = tail.last(8)
    if ending[4:] == b"PARE":
        raise SourceError(f"{url} is encrypted. Decrypt it first.")
    size = int.from_bytes(ending[:4], "little") + 8
    if ending[4:] != MAGIC or size + 4 > entry.size:
        raise CorruptError(
            f"{url} does not end as a Parquet file does, so it is cut, still being written, or "
            "something else, such as a pointer of Git LFS. Copy it again, or leave it out."
        )
    if size > limits.FOOTER_BYTES:
        raise SourceError(f"{url} has a footer of over {limits.FOOTER_BYTES >> 20} MiB.")
    footer = tail.last(size)
    try:
        schema, features, described = _parse(footer)
        described = described[described["rows"][:, :1].any(axis=1)]
        parsed, whole = file_schemas.parsed(schema), _extents_of(described, entry.size - size)
    except (pa.ArrowException, OSError, *thrift.FAULTS) as error:
        raise CorruptError(
            f"{url} has a footer that cannot be read ({str(error).strip().rstrip('.'):.200}). "
            "If it is damaged, copy it again."
        ) from None
    if whole["stop"].max(initial=0) > limits.BLOCK_ROWS:
        raise SourceError(f"{url} has a row group of over {limits.BLOCK_ROWS:,} rows. Convert it.")
    # Repeated values are stored once, but take their room in memory.
    memory = np.maximum(described["raw_size"], described["values"] * parsed.widths).sum(axis=1)
    least = 2 * extents.least_bytes(block_bytes, len(parsed.paths))
    large = np.flatnonzero(whole["size"].sum(axis=1) >= least).tolist()
    indexes = _page_indexes({n: described[n] for n in large}, parsed, tail)
    digest = manifest.digest(b"%d " % entry.size + tail.last(max(size, _LEAST_TAIL_BYTES)))
    return Footer(schema, features, digest, whole, memory, indexes)


def bytes_of_groups(footer: bytes) -> list[range]:
    """Find where each row group lies. pyarrow would end the process at some damaged footers."""
    described = _parse(footer)[2]
    starts = _chunk_offsets(described)
    ends = starts.min(axis=1, initial=2**62), (starts + described["size"]).max(axis=1, initial=0)
    return list(map(range, *(each.tolist() for each in ends)))


class _Tail:
    """The end of a file, which grows as more of it is needed."""

    def __init__(self, storage: Storage, entry: Entry) -> None:
        self._storage, self.entry, self._data = storage, entry, b""
        self.last(min(max(entry.size // 64, _LEAST_TAIL_BYTES), _MOST_TAIL_BYTES))

    def last(self, size: int) -> bytes:
        size = min(size, self.entry.size)
        if size > len(self._data):
            more = size - len(self._data)
            self._data = self.between(self.entry.size - size, more) + self._data
        return self._data[len(self._data) - size :]

    def between(self, start: int, size: int) -> bytes:
        if (at := start - self.entry.size + len(self._data)) >= 0:
            return self._data[at : at + size]
        return self._storage.read_unchanged(self.entry, start, size)


def _parse(footer: bytes) -> tuple[manifest.ParquetSchema, bytes | None, np.ndarray]:
    """Return the schema, Hugging Face's features, and the chunks of each row group."""
    reader, encoded = thrift.Reader(footer), {_METADATA: thrift.list_of(thrift.STRUCT, [])}
    values: dict[int, Any] = {}
    for field, kind in reader.fields():
        start = reader.at
        if field == _ROW_GROUPS and kind == thrift.LIST:
            # An element of the schema is a leaf if it has a type, and no members.
            leaves = sum(1 in element and not element.get(5) for element in values[_SCHEMA][1:])
            values[field] = chunks.read(reader, leaves)
        else:
            values[field], encoded[field] = reader.field(kind), footer[start : reader.at]
    described, created_by = values[_ROW_GROUPS], values.get(_CREATED_BY, b"")
    schema, features = file_schemas.from_footer(encoded[_SCHEMA], encoded[_METADATA], created_by)
    return schema, features, described


def _chunk_offsets(described: np.ndarray) -> np.ndarray:
    offsets, dictionaries = described["data_offset"], described["dictionary_offset"]
    return np.where((dictionaries > 0) & (dictionaries < offsets), dictionaries, offsets)


def _extents_of(described: np.ndarray, end: int) -> np.ndarray:
    """An extent for each chunk. The footer starts at `end`."""
    offsets, rows, sizes = _chunk_offsets(described), described["rows"], described["size"]
    if ((offsets < len(MAGIC)) | (sizes <= 0) | (sizes > end - offsets)).any():
        raise ValueError("a column does not lie within the file")
    if sizes.sum() > end:
        raise ValueError("its columns overlap")
    counts = np.stack([rows, described["values"] - rows, described["raw_size"], described["codec"]])
    if (counts < 0).any() or (counts.T > [2**31 - 1, 1 << 40, 1 << 40, 255]).any():
        raise ValueError("a column's counts are impossible")
    found = np.zeros(described.shape, extents.EXTENT)
    found["leaf"], found["offset"], found["size"] = np.indices(found.shape)[1], offsets, sizes
    found["stop"], found["codec"], found["values"] = rows, described["codec"], described["values"]
    return found


def _page_indexes(
    groups: dict[int, np.ndarray], schema: FileSchema, tail: _Tail
) -> dict[int, list[PageIndex | None]]:
    """Fetch the page indexes of some row groups with one request. Implausible ones are left out."""
    places = {
        (group, leaf): (offset, offset + size, pages)
        for group, by_leaf in groups.items()
        for leaf, (*_, offset, size, pages) in enumerate(by_leaf.tolist())
        if 0 < offset < offset + size <= tail.entry.size and schema.is_separable(leaf)
    }
    start = min((start for start, _, _ in places.values()), default=0)
    stop = max((stop for _, stop, _ in places.values()), default=0)
    if not 0 < stop - start <= limits.FOOTER_BYTES:
        return {}
    data, found = tail.between(start, stop - start), dict[int, list[PageIndex | None]]()
    for (group, leaf), (first, last, pages) in places.items():
        by_leaf = found.setdefault(group, [None] * len(schema.paths))
        by_leaf[leaf] = PageIndex(data[first - start : last - start], pages)
    return found
