"""The ways in which the cells of a CSV column can be read as something other than text."""

import re
from collections.abc import Callable
from datetime import date, datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

_MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"])
_SPACES = " '\u2019\u00a0\u202f"  # Between thousands, whichever the decimal mark.
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {"sept": 9} | {
    name[:length]: n for n, name in enumerate(_MONTHS.split(), 1) for length in (3, None)
}
_CLOCK = (
    r"(?:,?[ t]+(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d)(?:\.(?P<f>\d{1,6}))?)? ?(?P<p>[ap]m)?)?"
)
_PLAIN_DATES = (
    r"(?P<y>\d{4})-(?P<m>\d\d?)-(?P<d>\d\d?)",
    r"(?P<y>\d{4})/(?P<m>\d\d?)/(?P<d>\d\d?)",
    r"(?P<d>\d\d?)\.?[ -](?P<m>[a-z]{3,9})\.?[ -](?P<y>\d{4})",
    r"(?P<m>[a-z]{3,9})\.? (?P<d>\d\d?),? (?P<y>\d{4})",
    r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{4})",
)
_DAY_FIRST = r"(?P<d>\d\d?)[/-](?P<m>\d\d?)[/-](?P<y>\d{4})"
_MONTH_FIRST = r"(?P<m>\d\d?)[/-](?P<d>\d\d?)[/-](?P<y>\d{4})"


def tidy(cells: pa.Array) -> pa.Array:
    """Prepare cells for the readings: trim them, lower their case, and make missing ones null."""
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)


def _require(cells: pa.Array, pattern: str) -> None:
    if not pc.all(pc.match_substring_regex(cells, f"^(?:{pattern})$"), min_count=0).as_py():
        raise ValueError(pattern)


def _boolean(cells: pa.Array) -> pa.Array:
    _require(cells, "true|false")
    return pc.equal(cells, "true")


def _whole(cells: pa.Array) -> pa.Array:
    _require(cells, r"0|-?[1-9]\d*")  # A leading zero or plus marks an id or a telephone number.
    return cells.cast(pa.int64())


def _number(mark: str, cells: pa.Array) -> pa.Array:
    """Parse numbers with this decimal mark, and perhaps separators between their thousands."""
    between = f"[{',' if mark == '.' else '.'}{_SPACES}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{between}\d{{3}}){{1,4}}"
    whole = rf"(?:0|[1-9]\d{{0,14}}|{grouped})"  # A float would round a longer one.
    fraction = rf"(?:(?:0|[1-9]\d*|{grouped})[{mark}]\d*|[{mark}]\d+)"
    cells = pc.replace_substring(cells, "\u2212", "-")
    exponent = r"e[+-]?\d{1,3}"
    _require(
        cells,
        rf"-?{whole}(?:{exponent})?|[+-]?(?:{fraction}(?:{exponent})?|inf|infinity|nan)",
    )
    cells = pc.replace_substring(pc.replace_substring_regex(cells, between, ""), mark, ".")
    if pc.any(pc.match_substring_regex(cells, "[.en]")).as_py():
        return cells.cast(pa.float64())
    return cells.cast(pa.int64())


def _dates(patterns: list[re.Pattern[str]], cells: pa.Array) -> pa.Array:
    values = [None if cell is None else _date(patterns, cell) for cell in cells.to_pylist()]
    if not any(isinstance(value, datetime) for value in values):
        return pa.array(values, pa.date32())
    moments = [datetime(v.year, v.month, v.day) if type(v) is date else v for v in values]
    return pa.array(moments, pa.timestamp("us"))


def _date(patterns: list[re.Pattern[str]], cell: str) -> date:
    match = next(filter(None, (pattern.fullmatch(cell) for pattern in patterns)), None)
    if match is None:
        raise ValueError(cell)
    day = int(match["y"]), _MONTH_NUMBERS.get(match["m"]) or int(match["m"]), int(match["d"])
    if match["H"] is None:
        return date(*day)
    hour = int(match["H"])
    if match["p"]:
        hour = hour % 12 + (12 if match["p"] == "pm" else 0)
    microseconds = int((match["f"] or "").ljust(6, "0"))
    return datetime(*day, hour, int(match["M"]), int(match["S"] or 0), microseconds)


def _date_reading(*more: str) -> Callable[[pa.Array], pa.Array]:
    return partial(_dates, [re.compile(day + _CLOCK, re.ASCII) for day in (*_PLAIN_DATES, *more)])


# Each takes tidy cells and raises ValueError unless it can read them all. The first that can wins.
READINGS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "boolean": _boolean,
    "whole": _whole,
    ".": partial(_number, "."),
    ",": partial(_number, ","),
    "day first": _date_reading(_DAY_FIRST),
    "month first": _date_reading(_MONTH_FIRST),
}
RIVALS = {".": ",", "day first": "month first"}
