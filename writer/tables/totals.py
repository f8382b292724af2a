"""A CSV file's last row of totals, which a spreadsheet adds and which is no sample."""

import re
from collections.abc import Iterable, Iterator

from shards.errors import SourceError

from ..jobs.tasks import Problem
from .text import Record

_LABEL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum) ?:?", re.IGNORECASE)
# A number with any unit or currency, such as "$1,200", "EUR 12" or "3 items", or a filler.
_FIGURE = re.compile(r"\W*(?:[A-Z]{3}\W*)?\d.*|\W*(?:N/?A)?")

_Group = list[Record] | Problem


def check_last_row(
    groups: Iterable[_Group], url: str, answer: str | None, notes: list[str]
) -> Iterator[_Group]:
    """Pass on a file's rows, and apply `answer`, the value of --totals, to a last row of totals."""
    if answer == "keep":
        yield from groups
        return
    last: list[Record] = []
    problems: list[Problem] = []  # Those below `last`, such as a footnote.
    for group in groups:
        if isinstance(group, Problem):
            problems.append(group)
        else:
            yield from filter(None, [last, *problems])
            last, problems = group, []
    if last and _is_dropped(last[-1], url, answer, notes):
        last = last[:-1]
    yield from filter(None, [last, *problems])


def _is_dropped(row: Record, url: str, answer: str | None, notes: list[str]) -> bool:
    """Decide on the last row. Without an answer, stop if it has only a label and figures.

    Such a row is not dropped unasked, since a table of word counts may end with the same one.
    """
    label, *others = filter(None, map(str.strip, row.values))
    if len(row.values) == 1 or not _LABEL.fullmatch(label):
        return False
    if answer == "drop":
        return True
    found = f"{url}, line {row.line} looks like a row of totals"
    if not all(map(_FIGURE.fullmatch, others)) or not (others or row.values[0].strip()):
        notes.append(f"{found}, but is read like any other. --totals drop leaves it out.")
        return False
    raise SourceError(
        f"{found}: it has only {label!r} and figures. Give --totals drop to leave it out, or "
        "--totals keep if it is a sample."
    )
