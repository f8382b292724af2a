"""A table cut into items for the workers, each with an estimate of its size in a tar."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.format import rows, tar
from shards.format.rows import plain

from ..files.division import Span
from ..jobs.tasks import Item, Problem
from .base import BATCH_ROWS, Batch, Read, Table
from .linked import Linked
from .media_columns import paths_in
from .roles import FieldSource, Roles

ITEM_BYTES = 128 << 10  # A shard misses its size by at most this, or by one row.
_PROBES = 8  # How many of a batch's linked files are measured, since all would be slow.


class Piece(NamedTuple):
    """Some rows, on their way to a worker."""

    data: bytes  # An Arrow stream. A pickled slice would carry the whole batch.
    file: str
    first: int  # The number of its first row in the split.
    unit: str
    places: Sequence[int]
    # One for each linked file, so that a rerun sees it change.
    stamps: list[tuple[int, int] | None]


_Links = list[list[str]]  # For each row, the files that its cell names without holding their bytes.


@dataclass(frozen=True, kw_only=True)
class RowItems:
    """Cuts a table's rows into items. It can be sent to another process."""

    read: Read
    columns: list[str]
    roles: Roles
    linked: Linked
    tokenising: bool

    def __call__(self, spans: Sequence[Span], number: int) -> Iterator[Item]:
        """Yield the rows of some spans, numbered from `number`. A bad row takes a number too."""
        roles, linked = self.roles, self.linked
        for span in spans:
            name, url = span.name, linked.where(span.name)
            for batch in batches(self.read, span, self.columns):
                if isinstance(batch, Problem):
                    yield Item(batch.where, 0, batch, 0)
                    number += 1
                    continue
                links = {
                    f.column: _paths_by_row(batch.rows[f.column], f, roles)
                    for f in roles.file_columns
                }
                sizes = _estimate_tar_bytes(batch.rows, links, name, roles, linked, self.tokenising)
                ends = np.cumsum(sizes, dtype=np.int64)
                start = before = 0
                while start < len(ends):
                    stop = max(int(ends.searchsorted(before + ITEM_BYTES, "right")), start + 1)
                    places, part = batch.places[start:stop], batch.rows[start:stop]
                    named = [
                        path for each in links.values() for row in each[start:stop] for path in row
                    ]
                    stamps = [linked.stamp(name, path) for path in named]
                    piece = Piece(batch_to_ipc(part), name, number, batch.unit, places, stamps)
                    where = f"{url}, {batch.unit}s {places[0]} to {places[-1]}"
                    yield Item(where, int(ends[stop - 1]) - before, piece, stop - start)
                    number += stop - start
                    start, before = stop, int(ends[stop - 1])


def named_files(read: Read, roles: Roles, linked: Linked, span: Span) -> list[str]:
    """Return the URLs of the files that a span's rows name."""
    found: set[str] = set()
    for batch in batches(read, span, list(dict.fromkeys(f.column for f in roles.file_columns))):
        if isinstance(batch, Problem):
            continue
        for filled in roles.file_columns:
            links = _paths_by_row(batch.rows[filled.column], filled, roles)
            found.update(linked.urls(span.name, chain.from_iterable(links)))
    return sorted(found)


def first_paths(table: Table, roles: Roles) -> dict[str, Sequence[str]]:
    """Return, for each of a table's files, the paths that its first rows name."""
    found: dict[str, Sequence[str]] = {}
    for filled in roles.file_columns:
        for name in (name for name in table.sampled if not found.get(name)):
            if (first := table.first_rows(name, [filled.column])) is not None:
                links = _paths_by_row(plain(first[filled.column]), filled, roles)
                found[name] = list(chain.from_iterable(links))
    return found


def batches(read: Read, span: Span, columns: list[str]) -> Iterator[Batch | Problem]:
    for batch in read(span, columns):
        if isinstance(batch, Problem):
            yield batch
            continue
        for at in range(0, len(batch.rows), BATCH_ROWS):
            part = batch.rows[at : at + BATCH_ROWS]
            part = pa.record_batch(list(map(plain, part.columns)), part.schema.names)
            yield Batch(part, batch.unit, batch.places[at : at + BATCH_ROWS])


def batch_to_ipc(batch: pa.RecordBatch) -> bytes:
    """Serialise some rows for another process, without the batch that they were sliced from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def batch_from_ipc(data: bytes) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(data, options=options).read_next_batch()


def _estimate_tar_bytes(
    batch: pa.RecordBatch,
    links: dict[str, _Links],
    name: str,
    roles: Roles,
    linked: Linked,
    tokenising: bool,
) -> np.ndarray:
    """Estimate the tar bytes of each row."""
    moved = {
        column for column, holding in roles.fields.values() if holding in ("bytes", "file", "files")
    }
    text = np.zeros(len(batch))
    for column in batch.schema.names:
        array = batch[column]
        if column in moved:
            continue
        if not tokenising:
            text += len(column) + 4 + _json_lengths(array)
        # With tokens, the cut must not depend on other files' columns, which a part may not know.
        elif rows.is_text(array.type):
            text += _byte_lengths(array)
        elif rows.is_list(array.type) and array.null_count < len(array):
            text += _json_lengths(array)
    members = [text]
    for column, holding in roles.fields.values():
        array = batch[column]
        if holding == "file":
            held = _byte_lengths(pc.struct_field(array, "bytes"))
            members.append(held + _linked_file_bytes(links[column], name, linked))
        elif holding == "files":
            held = _byte_lengths(pc.struct_field(array.flatten(), "bytes"))
            owners = np.repeat(np.arange(len(array)), array.value_lengths().fill_null(0))
            held = np.bincount(owners, held, len(array))
            members.append(held + _linked_file_bytes(links[column], name, linked))
        elif holding in ("path", "paths"):
            members.append(_linked_file_bytes(links[column], name, linked))
        else:
            members.append(_json_lengths(array) if holding == "json" else _byte_lengths(array))
    return tar.RECORD * (1 + np.ceil(np.array(members) / tar.RECORD)).sum(axis=0)


def _byte_lengths(array: pa.Array) -> np.ndarray:
    array = plain(array)
    if rows.is_text(array.type) or rows.is_bytes(array.type):
        return np.asarray(pc.binary_length(array).fill_null(0), float)
    return np.full(len(array), array.nbytes / max(len(array), 1))


def _json_lengths(array: pa.Array) -> np.ndarray:
    """Estimate the length of each value in JSON."""
    if rows.is_text(array.type) or rows.is_bytes(array.type):
        return _byte_lengths(array) * (4 / 3 if rows.is_bytes(array.type) else 1) + 2
    probe = pa.record_batch([array[:_PROBES]], ["v"])
    mean = fmean(len(repr(row["v"]).replace(" ", "")) for row in rows.spell(probe))
    if not rows.is_list(array.type):
        return np.full(len(array), mean)
    counts = np.asarray(array.value_lengths().fill_null(0), float) + 1
    return counts * mean / counts[:_PROBES].mean()


def _paths_by_row(array: pa.Array, filled: FieldSource, roles: Roles) -> _Links:
    if filled.holding == "files":
        ends = np.cumsum(array.value_lengths().fill_null(0), dtype=int).tolist()
        flat = _paths_by_row(array.flatten(), filled._replace(holding="file"), roles)
        return [list(chain.from_iterable(flat[a:b])) for a, b in pairwise([0, *ends])]
    if filled.holding == "file":
        lacking = pc.struct_field(array, "bytes").is_null().to_pylist()
        paths = plain(pc.struct_field(array, "path")).to_pylist()
        return [
            [path] if lacks_bytes and path else []
            for path, lacks_bytes in zip(paths, lacking, strict=True)
        ]
    cells = plain(array).to_pylist()
    if filled.holding == "paths" and filled.column in roles.any_json:
        cells = [cell and json.loads(cell) for cell in cells]
    return [[str(path) for path in paths_in(cell) if path] for cell in cells]


def _linked_file_bytes(links: _Links, name: str, linked: Linked) -> np.ndarray:
    named = list(chain.from_iterable(links))
    probes = named[:: max(len(named) // _PROBES, 1)]
    sizes = [size for path in probes if (size := linked.size(name, path)) is not None]
    return np.array(list(map(len, links)), float) * (fmean(sizes) if sizes else 0)
