"""The columns of a table that say which part of a recording a row means."""

import datetime
import math
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from shards.errors import SampleError
from shards.format.recordings.excerpt import OVERRUN_SECONDS, Span

_STARTS, _ENDS = ("start", "begin", "onset", "offset"), ("end", "stop")
# Every table with times has a column that matches this.
START = re.compile("|".join(_STARTS), re.IGNORECASE)
_UNITS = {"ms": 1e-3, "msec": 1e-3, "millis": 1e-3, "milliseconds": 1e-3}
_FILLERS = {"time", "timestamp", "s", "sec", "secs", "second", "seconds", "segment", "seg", "clip"}
_CLOCK = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):(\d\d?(?:[.,]\d+)?)")
_NEMO_PATH = "audio_filepath"
_SLACK_SECONDS = 0.25  # Within this, a stated length is that of the whole file.
_ROUNDING_SECONDS = 0.001


class Column(NamedTuple):
    name: str
    unit: float  # In seconds.


class Times(NamedTuple):
    """The columns of a row's start, end and duration. At least one of them is set."""

    start: Column | None
    end: Column | None
    duration: Column | None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self if column]

    def span(self, cells: Mapping[str, Any], file_seconds: float, is_shared: bool) -> Span | None:
        """Return a row's segment of a file, or None if the row means the whole file.

        `is_shared` says that other rows name the file too.
        """
        start, end, seconds = (column and _seconds(column, cells[column.name]) for column in self)
        if self.end and (start is None) != (end is None):
            raise SampleError(f"it has only one of {' and '.join(self.names)}")
        if end is None:
            end = file_seconds if seconds is None else round((start or 0) + seconds, 9)
        if start is None and not 0 < end < file_seconds - _SLACK_SECONDS:
            return None
        span = Span(start or 0.0, end)
        # Files that were cut out of longer ones often keep the times that they had there.
        was_cut = (
            end > file_seconds + OVERRUN_SECONDS
            and abs(end - span.start - file_seconds) < _SLACK_SECONDS
        )
        if not is_shared and span.start >= 0 and (was_cut or covers(span, file_seconds)):
            return None
        return span


def covers(span: Span, file_seconds: float) -> bool:
    """Whether a span is the whole of a recording."""
    return span.start == 0 and -_ROUNDING_SECONDS <= span.end - file_seconds <= OVERRUN_SECONDS


def find_columns(columns: Collection[str]) -> Times | None:
    """Find the columns of times by their names. Only in NeMo's manifests is a duration enough."""
    found: dict[str, Column] = {}
    for name in sorted(columns, key=len):
        words = re.findall("[a-z]+|[^a-z_ ()-]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
        rest = [word for word in words if word not in _FILLERS and word not in _UNITS]
        if len(rest) == 1:
            unit = next((_UNITS[word] for word in words if word in _UNITS), 1.0)
            found.setdefault(rest[0], Column(name, unit))
    first = next((word for word in _STARTS if word in found), "")
    start, duration = found.get(first), found.get("duration")
    ends = (*_ENDS, "offset") if first == "onset" else _ENDS  # As in lists of sound events.
    end = next((found[word] for word in ends if word in found), None)
    if start and end:
        return Times(start, end, None)
    if (start and duration) or (_NEMO_PATH in columns and (start or duration)):
        return Times(start, None, duration)
    return None


def clock_seconds(text: str) -> float | None:
    """Parse a time such as 1:02:03.5, 02:03,500 or 123.5 as seconds, or return None."""
    if clock := _CLOCK.fullmatch(text := text.strip()):
        hours, minutes, seconds = clock.groups("0")
        return round(3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", ".")), 9)
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def _seconds(column: Column, cell: Any) -> float | None:
    """Read a cell as seconds, or return None if it is empty."""
    if isinstance(cell, datetime.time):
        cell = cell.replace(tzinfo=None).isoformat()
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        return None
    number: Any = clock_seconds(cell) if isinstance(cell, str) else cell
    if type(number) not in (int, float, Decimal):
        raise SampleError(f"its {column.name} is {cell!r:.80}, which is no number of seconds")
    return round(float(number) * (1 if ":" in str(cell) else column.unit), 9)
