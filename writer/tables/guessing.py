"""Inferring each CSV column's type from all its cells. An ambiguous column stays text."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from .readings import READINGS, RIVALS, tidy

_MARKS = {".", ","}
_WIDEST = (pa.float64(), pa.timestamp("us"))


class Guess(Struct):
    """The readings that fit every cell of a column so far."""

    schema: bytes  # The type that each of them gives, as an Arrow schema.
    values: int = 0
    blank: bool = True
    first: str | None = None  # The first cell with a value.
    doubt: str | None = None  # The first cell on which two rival readings differ.
    misfit: str | None = None  # The cell that ended the last reading, after others fit.

    @classmethod
    def new(cls, decimal: str | None) -> "Guess":
        refused = _MARKS - {decimal} if decimal else set()
        return cls(_serialise_types({name: pa.null() for name in READINGS if name not in refused}))

    @property
    def types(self) -> dict[str, pa.DataType]:
        return _deserialise_types(self.schema)

    def merge(self, later: "Guess") -> "Guess":
        """Combine this guess with that for a later file."""
        ours, theirs = self.types, later.types
        types = {
            name: kind if kind in _WIDEST or theirs[name] == pa.null() else theirs[name]
            for name, kind in ours.items()
            if name in theirs
        }
        misfit = self.misfit
        if ours and not types:
            misfit = later.misfit or (later.first if self.values else None)
        blank, values = self.blank and later.blank, self.values + later.values
        first, doubt = self.first or later.first, self.doubt or later.doubt
        return Guess(_serialise_types(types), values, blank, first, doubt, misfit)

    def update(self, raw: pa.Array, where: Callable[[int], str]) -> None:
        """Narrow the guess by more cells. `where` gives a cell's file and line."""
        if not self.types:
            return
        self.blank = (
            self.blank and not pc.any(pc.not_equal(pc.utf8_trim_whitespace(raw), "")).as_py()
        )
        cells = tidy(raw)
        if cells.null_count == len(cells):
            return
        if self.first is None:
            at = pc.index(cells.is_valid(), True).as_py()
            self.first = f"{where(at)} has {raw[at].as_py()!r:.60}"
        read = {}
        for name in self.types:
            with suppress(ValueError):
                read[name] = READINGS[name](cells)
        if not read:
            at = max(_count_fitting(name, cells) for name in self.types)
            after = cells[at + 1 :].drop_null()[:2]
            others_fit = self.values or cells[:at].null_count < at
            if others_fit or any(_count_fitting(name, after) for name in self.types):
                self.misfit = f"{where(at)} has {raw[at].as_py()!r:.60}"
        for one, other in RIVALS.items():
            if not self.doubt and one in read and other in read:
                differ = pc.not_equal(read[one], read[other])
                differ = pc.and_(differ, pc.equal(read[one], read[one]))  # NaN is no difference.
                if (at := pc.index(differ, True).as_py()) >= 0:
                    self.doubt = f"{where(at)} has {raw[at].as_py()!r:.60}"
        earlier = self.types
        self.schema = _serialise_types(
            {n: earlier[n] if earlier[n] in _WIDEST else array.type for n, array in read.items()}
        )
        self.values += len(cells) - cells.null_count


def _serialise_types(types: dict[str, pa.DataType]) -> bytes:
    return bytes(pa.schema(types).serialize())


@lru_cache(maxsize=256)
def _deserialise_types(schema: bytes) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(schema))}


def _count_fitting(reading: str, cells: pa.Array) -> int:
    """Count the cells that a reading fits, up to the first that it does not."""
    good, bad = 0, len(cells)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            READINGS[reading](cells[good:middle])
            good = middle
        except ValueError:
            bad = middle
    return good


def evident_decimal_mark(guesses: Collection[Guess]) -> str | None:
    """Return the decimal mark on which all unambiguous columns agree, if any."""
    marks = [_MARKS & set(guess.types) for guess in guesses]
    shown = {mark for fitting in marks if len(fitting) == 1 for mark in fitting}
    return shown.pop() if len(shown) == 1 else None


def decide(
    column: str, guess: Guess, mark: str | None, commas: bool
) -> tuple[str | None, str | None]:
    """Choose a column's reading, or None for text, with a note if the user should know why.

    `mark` is the decimal mark that other columns show, and `commas` whether they separate cells.
    """
    if not guess.types or not guess.values:
        why = f"Column {column!r} is kept as text, because {guess.misfit}."
        return None, why if guess.misfit else None
    reading = next(iter(guess.types))
    if not guess.doubt or RIVALS.get(reading) not in guess.types:
        return reading, None
    if reading not in _MARKS:
        return None, (
            f"Column {column!r} is kept as text: {guess.doubt}, in which the day or the month "
            "could come first. Write dates as 2024-01-31 to have them read as dates."
        )
    if mark is None and commas and guess.types[","] == pa.int64():
        mark = "."  # 1.234 between commas is plain CSV.
    if mark is None:
        return None, (
            f"Column {column!r} is kept as text: {guess.doubt}, whose mark could set off "
            "decimals or thousands. Name the decimal mark with --decimal to have numbers."
        )
    return mark, (
        f"Column {column!r} is read with the decimal mark {mark!r}, though {guess.doubt}, "
        "which could be read with the other. --decimal decides."
    )
