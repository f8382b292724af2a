"""JSON Lines, or a JSON array of objects, with types taken from all the records."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shards.errors import SourceError
from shards.format import rows
from shards.storage import Storage

from ..files import names, text_lines
from ..files.division import Division, Span
from ..jobs.tasks import Problem
from ..options import Options
from ..transforms.tokens import chats
from . import json_array, text
from .base import Batch, RowCount, Table

# A shape is None (only nulls so far), one of these names, [shape] or {member: shape}.
_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),  # An int column with a value that a float would round.
    "float": pa.float64(),
    "str": pa.string(),
}
_ANY = "any"
_WIDER = {frozenset(("int", "float")): "float", frozenset(("int", "long")): "long"}
_MOST_MEMBERS = 256  # An object with more members uses its keys as data.
_MOST_COLUMNS = 10_000
_MOST_DEPTH = 16
_ADVICE = "Save the table as an array of objects, or as JSON Lines: one whole object on each line."
_PIECE_CHARACTERS = 1 << 18
_TWO_LINES = re.compile(r"\s*\{.*\}\s*\n\{")
_HEAD_BYTES = 256
_LINES = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{ *"(?:[^\r]|\r\n)*\r?\Z')

_TEXT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class _Findings(NamedTuple):
    """What a span of a file holds."""

    shapes: dict[str, Any]
    row_counts: RowCount
    lines: int
    fault: Problem | None  # The first bad line.


def survey(division: Division, options: Options) -> Table:
    """Read the files once to learn their columns. A member that a line lacks is null."""
    division.cut(partial(_cut_into_spans, division, options))
    storage, before = division.storage, _LinesBefore()
    findings = division.gather_findings(
        "records", partial(_inspect, storage, options, before), _Findings
    )
    shapes: dict[str, Any] = {}
    for span, found in findings.items():
        before.add(span, found.lines)
        if found.fault and not found.row_counts.rows and span.at is None:
            raise SourceError(
                f"{found.fault.where}: {found.fault.reason}, and no other line is a row either. "
                + _ADVICE
            )
        shapes |= {
            name: _merge_shapes(shapes.get(name), file_shape)
            for name, file_shape in found.shapes.items()
        }
        _check_width(shapes, storage.url(span.name))
    if options.chat:  # One type for all records would reorder members, and add nulls for some.
        shapes |= {column: _ANY for column, shape in shapes.items() if type(shape) in (list, dict)}
        answers = (column for column in shapes if column.strip().lower() in chats.TEXT_COLUMNS)
        shapes |= {column: _ANY for column in answers if shapes[column] == "float"}  # 3 is not 3.0.
    schema = pa.schema(_field(column, shape) for column, shape in shapes.items())

    def read(span: Span, columns: Sequence[str]) -> Iterator[Batch | Problem]:
        wanted, unit = pa.schema(map(schema.field, columns)), before.unit(span)
        for group in text.in_batches(_records(storage, span, options, before, [])):
            if isinstance(group, Problem):
                yield group
            else:
                arrays = [_array([r.values.get(f.name) for r in group], f) for f in wanted]
                yield Batch(pa.record_batch(arrays, wanted), unit, [r.line for r in group])

    return Table(
        schema=schema,
        division=division,
        row_counts={span: found.row_counts for span, found in findings.items()},
        columns=dict.fromkeys(division.names, schema.names),
        read_span=read,
        notes=[],
    )


class _LinesBefore:
    """How many lines of a file come before each of its spans, as far as that is known."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, int], int] = {}

    def of(self, span: Span) -> int | None:
        return self._counts.get((span.name, span.at.start)) if span.at and span.at.start else 0

    def add(self, span: Span, lines: int) -> None:
        if span.at is not None and (before := self.of(span)) is not None:
            self._counts[span.name, span.at.stop] = before + lines

    def unit(self, span: Span) -> str:
        """Return the words that precede a line's number in a message."""
        known = span.at is None or self.of(span) is not None
        return "line" if known else f"from byte {span.at and span.at.start:,} on, line"


def _cut_into_spans(division: Division, options: Options, name: str) -> list[Span]:
    """Cut a large file of plain UTF-8 lines by bytes. Any other file is one span."""
    plain = names.extension(name) in ("jsonl", "ndjson") and options.encoding is None
    large = plain and division.sizes[name] > division.shard_bytes
    if large and _LINES.match(division.storage.read(name, 0, _HEAD_BYTES)):
        return division.byte_spans(name)
    return [Span(name)]


def _inspect(storage: Storage, options: Options, before: _LinesBefore, span: Span) -> _Findings:
    shapes: dict[str, Any] = {}
    good, bad, first, lines = 0, 0, None, list[int]()
    for record in _records(storage, span, options, before, lines):
        if isinstance(record, Problem):
            first, bad = first or record, bad + 1
            continue
        good += 1
        for column, value in record.values.items():
            shapes[column] = _widen_shape(shapes.get(column), value, 0)
        if len(shapes) > _MOST_COLUMNS:
            _check_width(shapes, f"{storage.url(span.name)}, {before.unit(span)} {record.line}")
    before.add(span, lines[0])
    return _Findings(shapes, RowCount(good, bad), lines[0], first)


def _check_width(shapes: dict[str, Any], where: str) -> None:
    if len(shapes) > _MOST_COLUMNS:
        raise SourceError(
            f"{where}: the lines so far have more than {_MOST_COLUMNS:,} different members. "
            "Put those that vary in one object."
        )


def looks_right(storage: Storage, name: str, options: Options) -> bool:
    """Whether a file starts as an array of objects does, or with two lines of one object each."""
    with suppress(SourceError):
        head = _read_head(storage, name, options)
        return bool(_TWO_LINES.match(head)) or _array_start(name, head) is not None
    return False


def _array_start(name: str, head: str) -> int | None:
    is_document = names.extension(names.uncompressed(name)) == "json" and not _TWO_LINES.match(head)
    return json_array.start_of(head, is_document)


def _read_head(storage: Storage, name: str, options: Options) -> str:
    return next(text_lines.read(storage, name, options, _PIECE_CHARACTERS), "")


def _records(
    storage: Storage, span: Span, options: Options, before: _LinesBefore, lines: list[int]
) -> Iterator[text.Record | Problem]:
    """Yield the records of a span, and then append its number of lines to `lines`."""
    name, url, first = span.name, storage.url(span.name), before.of(span) or 0
    typed = text_lines.read(storage, name, options, at=span.at, count=first)
    numbered: Iterator[tuple[int, str]] = enumerate(typed, first + 1)
    start = _array_start(name, _read_head(storage, name, options)) if span.at is None else None
    if start is not None:
        pieces = text_lines.read(storage, name, options, _PIECE_CHARACTERS)
        numbered = json_array.elements(pieces, start, url)
    number = first
    for number, line in numbered:
        if not line.isspace():
            try:
                yield text.Record(number, len(line), _parse_object(line))
            except ValueError as error:
                # Some lines of a JSON document would pass for rows, and the rest be skipped.
                document = line.lstrip().startswith("[") or line.strip() == "{"
                if number == 1 and document and start is None and span.at is None:
                    raise SourceError(
                        f"{url}, line 1: this is one JSON document. {_ADVICE}"
                    ) from None
                yield Problem(f"{url}, {before.unit(span)} {number}", str(error))
    lines.append(number - first)


def _parse_object(line: str) -> dict[str, Any]:
    try:
        try:
            value = msgspec.json.decode(line)
        except msgspec.DecodeError:
            value = json.loads(line)  # Python writes NaN and Infinity, which JSON forbids.
            _TEXT(value).encode()
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise ValueError(f"it is cut or is not JSON ({fault})") from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is not Unicode") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"it holds {line.strip()!r:.40}, not a JSON object")
    return value


def _widen_shape(shape: Any, value: Any, depth: int) -> Any:
    """Widen a shape to hold `value` too. One mismatch at any depth makes all of it _ANY."""
    if value is None or shape is _ANY:
        return shape
    if isinstance(value, list):
        if depth > _MOST_DEPTH or not isinstance(shape, list | None):
            return _ANY
        inner = shape[0] if shape else None
        for element in value:
            inner = _widen_shape(inner, element, depth + 1)
        return _ANY if inner is _ANY else [inner]
    if isinstance(value, dict):
        if depth > _MOST_DEPTH or not isinstance(shape, dict | None):
            return _ANY
        members = shape or {}
        for name, member in value.items():
            members[name] = _widen_shape(members.get(name), member, depth + 1)
        return _ANY if len(members) > _MOST_MEMBERS or _ANY in members.values() else members
    kind = type(value).__name__
    if kind == "int" and abs(value) > 2**53:
        kind = "long" if -(2**63) <= value < 2**63 else _ANY
    if shape is None or shape == kind:
        return kind
    return _WIDER.get(frozenset((shape, kind)), _ANY) if isinstance(shape, str) else _ANY


def _merge_shapes(one: Any, other: Any) -> Any:
    """Return the shape that holds the values of two others."""
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        inner = _merge_shapes(one[0], other[0])
        return _ANY if inner == _ANY else [inner]
    if isinstance(one, dict) and isinstance(other, dict):
        members = one | {name: _merge_shapes(one.get(name), shape) for name, shape in other.items()}
        return _ANY if len(members) > _MOST_MEMBERS or _ANY in members.values() else members
    if isinstance(one, str) and isinstance(other, str):
        return one if one == other else _WIDER.get(frozenset((one, other)), _ANY)
    return _ANY


def _field(name: str, shape: Any) -> pa.Field:
    try:
        return pa.field(name, _arrow_type(shape))
    except KeyError:
        return pa.field(name, pa.string(), metadata=rows.ANY_JSON)


def _arrow_type(shape: Any) -> pa.DataType:
    """Return a shape's Arrow type. KeyError if it has none, as for an empty object in Parquet."""
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict) and shape:
        return pa.struct({name: _arrow_type(member) for name, member in shape.items()})
    return pa.null() if shape is None else _TYPES[shape or _ANY]


def _array(values: list[Any], field: pa.Field) -> pa.Array:
    if field.metadata == rows.ANY_JSON:
        values = [None if value is None else _TEXT(value) for value in values]
    return pa.array(values, field.type)
