"""Parquet and Arrow IPC: files that state their own types."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shards.errors import SourceError
from shards.format import rows
from shards.format.features import HUGGING_FACE
from shards.format.parquet import SUFFIXES as _PARQUET
from shards.format.parquet import footers, thrift
from shards.format.parquet.int96 import NANOSECOND_RANGE_MS, has_far_times, int96_values
from shards.format.schemas import conformed, joined
from shards.storage import Storage

from ..files.division import Division, Span
from ..jobs import tasks
from ..options import Options
from .base import BATCH_BYTES, BATCH_ROWS, MOST_ROWS, Batch, RowCount, Table

SUFFIXES = (*_PARQUET, ".arrow", ".arrows", ".feather", ".ipc")
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


class _ParquetFindings(NamedTuple):
    schema: pa.Schema
    spans: dict[Span, RowCount]
    has_far_times: bool
    footer: range  # The footer's bytes in the file.


class _ArrowFindings(NamedTuple):
    schema: bytes
    length: int


def survey(division: Division, options: Options) -> Table:
    """Find the schema that holds the rows of all the files."""
    storage, names = division.storage, list(filter(_is_parquet, division.names))
    findings, unit = {name: _inspect_parquet(division, name, "ns") for name in names}, "ns"
    if any(inspected.has_far_times for inspected in findings.values()):
        findings, unit = {name: _inspect_parquet(division, name, "us") for name in names}, "us"
        for name in names:
            _check_microseconds(storage, name)
    division.cut(
        lambda name: findings[name].spans if name in findings else [Span(name)],
        lambda name: findings[name].footer if name in findings else range(0),
    )
    row_counts = {
        span: count for inspected in findings.values() for span, count in inspected.spans.items()
    }
    found = {name: inspected.schema for name, inspected in findings.items()}
    if len(findings) < len(division.names):
        # An Arrow file's length is known only after reading all of it.
        arrows = division.gather_findings(
            "arrow", partial(_inspect_arrow, division.storage), _ArrowFindings | None
        )
        for span, (stored, count) in (
            (s, inspected) for s, inspected in arrows.items() if inspected
        ):
            found[span.name] = pa.ipc.read_schema(pa.py_buffer(stored))
            row_counts[span] = RowCount(count)
    schemas = {name: found[name] for name in division.names if name in found}
    schema = shared_schema(
        {storage.url(name): file_schema for name, file_schema in schemas.items()}, options
    )
    most = MOST_ROWS if options.columnar else BATCH_ROWS
    notes = [
        f"Column {field.name!r} keeps its values, but not the order of its categories."
        for field in schema
        if pa.types.is_dictionary(field.type) and field.type.ordered
    ]
    return Table(
        schema=schema,
        division=division,
        row_counts=row_counts,
        columns={name: file_schema.names for name, file_schema in schemas.items()},
        read_span=partial(_batches, division.storage, schema, most, unit),
        notes=notes,
        typed=True,
        in_workers=len(findings) == len(division.names),
    )


def _batches(
    storage: Storage,
    schema: pa.Schema,
    max_rows: int,
    unit: str,
    span: Span,
    columns: Sequence[str],
) -> Iterator[Batch]:
    """Read some columns of a file, or of some row groups. INT96 times are read in `unit`."""
    name, wanted, done = span.name, pa.schema(map(schema.field, columns)), 0
    with storage.open(name) as file:
        if span.groups is None:
            batches = _arrow_batches(file)
        else:
            with _reading(storage.url(name)):
                footer, _ = _read_footer(storage, name, file.seek(0, 2))
                done = sum(footer.row_group(n).num_rows for n in range(span.groups.start))
            batches = _parquet_batches(file, footer, wanted.names, max_rows, unit, span.groups)
        while True:
            with _reading(f"{storage.url(name)}, from row {done + 1} on,"):
                if (batch := next(batches, None)) is None:
                    return
                batch = conformed(batch, wanted)
            yield Batch(batch, "row", range(done + 1, done + len(batch) + 1))
            done += len(batch)


def shared_schema(schemas: Mapping[str, pa.Schema], options: Options) -> pa.Schema:
    """Find a schema that holds the rows of several tables, which are keyed by name."""
    schema = next(iter(schemas.values()))
    for where, other in schemas.items():
        if not other.equals(schema):
            if options.columnar:
                _check_same_types(schema, other, where)
            schema = joined(schema, other, where)
    # Other metadata, such as pandas', describes one file, and would keep a second from appending.
    features = (schema.metadata or {}).get(HUGGING_FACE)
    return pa.schema(list(schema), {HUGGING_FACE: features} if features else None)


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(_PARQUET)


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise SourceError(
            f"{where} cannot be read ({str(error).strip().rstrip('.'):.300}). "
            "If it is cut or damaged, copy it again."
        ) from None


def _read_footer(storage: Storage, name: str, size: int) -> tuple[pq.FileMetaData, bytes]:
    """Read a Parquet footer, and return it with its bytes. Arrow would always fetch 64 KiB."""
    end = storage.read(name, max(size - 8, 0), 8)
    length = int.from_bytes(end[:4], "little") if end.endswith(b"PAR1") else 0
    start = max(size - 8 - length, 0)
    data = storage.read(name, start, size - start - len(end)) + end if length else end
    return pq.read_metadata(pa.BufferReader(data)), data


def _group_spans(
    name: str, parquet: pq.ParquetFile, places: list[range], max_bytes: float
) -> dict[Span, RowCount]:
    """Cut a file into runs of row groups that take at most `max_bytes` in memory."""
    # Repeated values are stored once, but take their room in memory.
    width = sum(
        field.type.bit_width // 8
        for field in parquet.schema_arrow
        if pa.types.is_primitive(field.type) and field.type != pa.null()
    )
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    sizes = [max(group.total_byte_size, group.num_rows * width) for group in groups]
    spans = {} if groups else {Span(name, range(0), range(0)): RowCount(0)}
    for run in tasks.cut((tasks.Item(name, size, n) for n, size in enumerate(sizes)), max_bytes):
        numbers = range(run[0].value, run[-1].value + 1)
        first, last = places[numbers[0]], places[numbers[-1]]
        span = Span(name, range(first.start, last.stop), numbers, sum(item.size for item in run))
        spans[span] = RowCount(sum(groups[number].num_rows for number in numbers))
    return spans


def _inspect_parquet(division: Division, name: str, unit: str) -> _ParquetFindings:
    storage, url = division.storage, division.storage.url(name)
    with storage.open(name) as file, _reading(url):
        footer, data = _read_footer(storage, name, size := division.sizes[name])
        parquet = pq.ParquetFile(file, metadata=footer, coerce_int96_timestamp_unit=unit)
        _check_schema(parquet.schema_arrow, url)
        try:
            places = footers.bytes_of_groups(data)
        except thrift.FAULTS as error:
            raise OSError(error) from None
        spans = _group_spans(name, parquet, places, division.shard_bytes)
        at = range(size - len(data), size)
        return _ParquetFindings(
            parquet.schema_arrow, spans, unit == "ns" and has_far_times(file, parquet), at
        )


def _inspect_arrow(storage: Storage, span: Span) -> _ArrowFindings | None:
    if span.groups is not None:
        return None
    url = storage.url(span.name)
    with storage.open(span.name) as file, _reading(url):
        reader = _open_arrow(file)
        schema, count = reader.schema, sum(map(len, _arrow_batches(file)))
        file.seek(-len(_STREAM_END), 2)
        if isinstance(reader, pa.ipc.RecordBatchStreamReader) and file.read() != _STREAM_END:
            raise SourceError(
                f"{url} ends after row {count:,} without the marker that closes an Arrow "
                "stream, so it is cut or still being written. Copy it again."
            )
    _check_schema(schema, url)
    return _ArrowFindings(bytes(schema.serialize()), count)


def _check_schema(schema: pa.Schema, url: str) -> None:
    rows.check(schema, url)
    if not schema.names:
        raise SourceError(f"{url} has no columns. Leave it out.")


def _check_microseconds(storage: Storage, name: str) -> None:
    """Refuse old timestamps that microseconds cannot hold."""
    with storage.open(name) as file, _reading(storage.url(name)):
        parquet = pq.ParquetFile(file)
        units = (int96_values(file, parquet, unit) for unit in ("ns", "us", "ms"))
        for (path, fine), (_, coarse), (_, rough) in zip(*units, strict=True):
            if (pc.max(pc.abs(rough)).as_py() or 0) > NANOSECOND_RANGE_MS * 1000:
                raise SourceError(
                    f"{storage.url(name)}: column {path!r} has a time that no 64 bits of "
                    "microseconds hold, as when its writer overflowed. Mend or drop it."
                )
            near = pc.less(pc.abs(coarse), NANOSECOND_RANGE_MS * 1000)
            if pc.any(pc.and_(near, pc.not_equal(fine, pc.multiply(coarse, 1000)))).as_py():
                raise SourceError(
                    f"{storage.url(name)}: column {path!r} has nanoseconds, but the table also has "
                    "times outside the years 1677 to 2262, and no one type holds both. Save it "
                    "with TIMESTAMP_MICROS."
                )


def _check_same_types(first: pa.Schema, second: pa.Schema, url: str) -> None:
    """Refuse differing types, which a columnar dataset does not widen. Encodings may differ."""
    for name in set(first.names) & set(second.names):
        kinds = [rows.plain_type(each.field(name).type) for each in (first, second)]
        alike = any(all(map(test, kinds)) for test in (rows.is_text, rows.is_bytes))
        if kinds[0] != kinds[1] and not alike and pa.null() not in kinds:
            raise SourceError(
                f"{url}: column {name!r} is {kinds[1]}, but {kinds[0]} in the files before it. "
                "Give it one type in all files."
            )


def _parquet_batches(
    file: IO[bytes],
    footer: pq.FileMetaData,
    columns: list[str],
    max_rows: int,
    unit: str,
    groups: range,
) -> Iterator[pa.RecordBatch]:
    # Without threads, since workers are forked meanwhile; in pieces, since a group can be huge.
    parquet = pq.ParquetFile(
        file,
        metadata=footer,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=unit,
    )
    present = set(parquet.schema_arrow.names)
    columns = [column for column in columns if column in present]
    wanted = None if len(columns) == len(parquet.schema_arrow) else columns
    for number in groups:
        group = parquet.metadata.row_group(number)
        fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        size = min(max(fitting, 1), max_rows)
        yield from parquet.iter_batches(size, [number], wanted, use_threads=False)


def _open_arrow(file: IO[bytes]) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    file.seek(0)
    opener = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
    file.seek(0)
    return opener(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def _arrow_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    reader = _open_arrow(file)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader
