"""`Table`, the common form that every kind of table file is read into."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from shards.lazy import cached_property

from ..files.division import Division, Span
from ..jobs.tasks import Problem

BATCH_ROWS = 4096
MOST_ROWS = 1 << 14  # In a columnar block. More would save little, and shuffle worse.
BATCH_BYTES = 4 << 20


class Batch(NamedTuple):
    """Consecutive rows of one file."""

    rows: pa.RecordBatch
    unit: str  # "line" or "row".
    places: Sequence[int]  # Each row's line or row number in its file, from 1.


class RowCount(NamedTuple):
    """The number of rows in a span of a file."""

    rows: int
    bad_rows: int = 0  # These take a number too, so that mending one moves no key.


# Reads some columns of a span, with a Problem in place of each bad row.
Read = Callable[[Span, Sequence[str]], Iterator[Batch | Problem]]


@dataclass(frozen=True, kw_only=True)
class Table:
    """Files of one kind, after a first pass has found the schema that they share.

    For a part of a job, that pass may have covered only some of the spans.
    """

    schema: pa.Schema
    division: Division
    row_counts: Mapping[Span, RowCount]
    columns: Mapping[str, Sequence[str]]  # Those that each file has. The others are null in it.
    read_span: Read
    notes: list[str]
    readings: Mapping[str, str] = field(default_factory=dict)  # How a column's text is typed.
    typed: bool = False  # Whether the files state their types. Then an empty table is still valid.
    in_memory: bool = False  # Then its "files" are only names for messages.
    in_workers: bool = False  # Whether `read_span` can be pickled, and can start within a file.

    @cached_property
    def sampled(self) -> dict[str, list[Span]]:
        """The spans, by file, from which the columns' contents are inferred."""
        found: dict[str, list[Span]] = {}
        for span in self.division.sampled:
            found.setdefault(span.name, []).append(span)
        return found

    def read(self, name: str, columns: Sequence[str]) -> Iterator[Batch | Problem]:
        """Read some columns of one of the sampled files."""
        for span in self.sampled[name]:
            yield from self.read_span(span, columns)

    def first_rows(self, name: str, columns: Sequence[str]) -> pa.RecordBatch | None:
        """Read the first batch of some columns of a file, if it has any rows."""
        batches = (each.rows for each in self.read(name, columns) if isinstance(each, Batch))
        return next(filter(len, batches), None)


def format_names(names: Sequence[str], most: int = 12) -> str:
    """Quote the first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.60}" for name in names[:most]) + more


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Find the column that an option names: exactly, or else uniquely in another letter case."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.strip().casefold()]
    return alike[0] if len(alike) == 1 else None
