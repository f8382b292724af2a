"""`tf.Example` records as the rows of a table, a column for each feature."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from shards.errors import SampleError, SourceError
from shards.format import images, rows

from ...files.division import Division, Span
from ...files.source_files import Files
from ...jobs.tasks import Problem
from ...options import Options
from ...source import Split
from ...tables import table_splits, text
from ...tables.base import Batch, RowCount, Table
from .tfrecord_example import BYTES, FLOATS, INTEGERS, Example, examples

_TYPES = {None: pa.null(), BYTES: pa.binary(), FLOATS: pa.float32(), INTEGERS: pa.int64()}
_IMAGE_FEATURES = ("image/encoded", "image", "image_raw", "img")
_LABEL_FEATURES = ("image/class/label", "label", "class")
_MOST_COLUMNS = 10_000


@dataclass(slots=True)
class _Column:
    kind: str | None = None
    single: bool = True  # Whether every record that has it has one value.
    text: bool = True
    image: bool | None = None  # Whether its first value is an encoded image.

    @property
    def type(self) -> pa.DataType:
        kind = pa.string() if self.kind == BYTES and self.text else _TYPES[self.kind]
        return kind if self.single else pa.list_(kind)


@dataclass
class Columns:
    """The types of the features, learnt from all the records."""

    found: dict[str, _Column] = field(default_factory=dict)

    def add(self, example: Example) -> None:
        for name, (kind, values) in example.items():
            column = self._column_for(name, kind if values else None)
            column.single &= len(values) == 1 or kind is None
            if kind == BYTES and values:
                column.text = column.text and all(map(_is_text, values))
                if column.image is None:
                    column.image = name in _IMAGE_FEATURES and _is_image(values[0])

    def include(self, later: "Columns") -> None:
        """Take in the records of a later file."""
        for name, other in later.found.items():
            column = self._column_for(name, other.kind)
            column.single, column.text = column.single and other.single, column.text and other.text
            column.image = other.image if column.image is None else column.image

    def _column_for(self, name: str, kind: str | None) -> _Column:
        column = self.found.setdefault(name, _Column())
        if len(self.found) > _MOST_COLUMNS:
            raise SourceError(f"the records have more than {_MOST_COLUMNS:,} different features")
        if kind is not None and column.kind not in (None, kind):
            raise SourceError(f"{name!r:.80} holds {kind}, but {column.kind} in other records")
        column.kind = kind or column.kind
        return column


def splits_of(
    files: Files,
    division: Division,
    row_counts: Mapping[Span, RowCount],
    columns: Columns,
    options: Options,
    notes: list[str],
) -> list[Split]:
    """Make the splits as for a table, with the same options."""
    storage = division.storage
    schema = pa.schema({name: column.type for name, column in sorted(columns.found.items())})

    def read(span: Span, wanted: Sequence[str]) -> Iterator[Batch | Problem]:
        name, part = span.name, pa.schema(map(schema.field, wanted))
        parsed = (e if isinstance(e, Problem) else text.Record(*e) for e in examples(storage, name))
        for group in text.in_batches(parsed):
            if isinstance(group, Problem):
                yield group
            else:
                arrays = [pa.array([_cell(r.values, f) for r in group], f.type) for f in part]
                yield Batch(pa.record_batch(arrays, part), "record", [r.line for r in group])

    everywhere = dict.fromkeys(division.names, schema.names)
    table = Table(
        schema=schema,
        division=division,
        row_counts=row_counts,
        columns=everywhere,
        read_span=read,
        notes=notes,
    )
    return table_splits.splits_of(table, files, _with_usual_roles(options, columns.found, notes))


def _with_usual_roles(options: Options, columns: dict[str, _Column], notes: list[str]) -> Options:
    """Take the image and its label from the features of the usual names, unless options are set."""
    single = {name: column for name, column in columns.items() if column.single}
    pictures = [name for name in _IMAGE_FEATURES if name in single and single[name].image]
    labels = [name for name in _LABEL_FEATURES if name in single and single[name].kind == INTEGERS]
    if options.field:
        return options
    if pictures and options.image_column is None:
        options = replace(options, image_column=pictures[0])
        notes.append(f"Feature {pictures[0]!r} fills image.")
    if options.image_column and labels and options.label_column is None:
        options = replace(options, label_column=labels[0])
        notes.append(f"Feature {labels[0]!r} fills cls, with its numbers as they are.")
    return options


def _cell(example: Example, column: pa.Field) -> Any:
    if column.name not in example:
        return None
    values = example[column.name].values
    return values if rows.is_list(column.type) else next(iter(values), None)


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False


def _is_image(data: bytes) -> bool:
    try:
        return bool(images.read_header(data))
    except SampleError:
        return False
