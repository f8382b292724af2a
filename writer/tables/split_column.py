"""A column that assigns a table's rows to splits, which must not become one dataset unasked."""

import shlex
from functools import partial

from shards.errors import SourceError
from shards.format import rows, splits

from ..files.division import Span
from .base import Batch, Read, Table, find_column, format_names


def check(table: Table) -> None:
    """Refuse a table without splits whose column `split` names several."""
    column = find_column("split", table.schema.names)
    if column is None or any(table.division.by_split()):
        return
    look = partial(_split_words, table.read_span, column)
    findings = table.division.gather_findings(("splits", column), look, dict[str, str]).values()
    if (
        len(found := {kind: word for span_words in findings for kind, word in span_words.items()})
        > 1
    ):
        raise SourceError(
            f"The column {column!r} has {format_names(list(found.values()))}, which would all "
            "go into one dataset. Save each split as a file of its own, or give --no-splits "
            f"--index {shlex.quote(column)} and filter the dataset by that column."
        )


def _split_words(read: Read, column: str, span: Span) -> dict[str, str]:
    """Find the word for each kind of split in a span. Stop once there are two kinds."""
    found: dict[str, str] = {}
    for batch in read(span, [column]):
        if isinstance(batch, Batch):
            cells = rows.plain(batch.rows[0])
            if not rows.is_text(cells.type):
                break
            words = cells.unique().drop_null().to_pylist()
            found |= {kind: word for word in words if (kind := splits.kind(word.strip(' "')))}
        if len(found) > 1:
            break
    return found
