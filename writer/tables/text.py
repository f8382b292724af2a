"""The records of a text file, gathered into batches."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..jobs.tasks import Problem
from .base import BATCH_BYTES, BATCH_ROWS


class Record(NamedTuple):
    line: int  # Where it starts.
    size: int
    values: Any


def in_batches(records: Iterable[Record | Problem]) -> Iterator[list[Record] | Problem]:
    """Gather the records between problems into batches of bounded size."""
    group: list[Record] = []
    size = 0
    for record in records:
        bad = isinstance(record, Problem)
        if group and (bad or len(group) == BATCH_ROWS or size >= BATCH_BYTES):
            yield group
            group, size = [], 0
        if isinstance(record, Problem):
            yield record
        else:
            group.append(record)
            size += record.size
    if group:
        yield group
