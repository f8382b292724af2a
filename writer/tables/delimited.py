"""CSV and TSV, read twice: once for the types, which may show only in the last line."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from shards.checks import choice
from shards.errors import SourceError
from shards.storage import Storage

from ..files import text_lines
from ..files.division import Division, Span
from ..jobs.tasks import Problem
from ..options import Options
from ..transforms.tokens import chats
from . import guessing, long_csv, text, totals
from .base import Batch, RowCount, Table, find_column, format_names
from .layout import Layout, filled_width, find
from .readings import READINGS, tidy

_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")


class _Findings(NamedTuple):
    """What a file holds."""

    layout: Layout
    guesses: dict[str, guessing.Guess]
    row_counts: RowCount
    remarks: list[str]


def survey(
    division: Division, options: Options, is_text: Callable[[str], bool] = lambda column: False
) -> Table:
    """Find each file's layout, and column types that fit all files. `is_text` columns stay text."""
    if options.decimal is not None:
        choice("--decimal", options.decimal, (".", ","))
    if options.totals is not None:
        choice("--totals", options.totals, ("drop", "keep"))
    division.cut()
    storage = division.storage
    findings = division.gather_findings("cells", partial(_inspect, storage, options), _Findings)
    layouts = {span.name: found.layout for span, found in findings.items()}
    guesses: dict[str, guessing.Guess] = {}
    remarks = [note for layout in layouts.values() for note in layout.notes]
    for span, found in findings.items():
        guesses |= {c: guesses[c].merge(g) if c in guesses else g for c, g in found.guesses.items()}
        remarks += found.remarks
        if options.header is None:
            _check_header(storage.url(span.name), found.layout, guesses)
    # Spreadsheets leave columns behind that have neither a name nor a value.
    titled = {column for layout in layouts.values() for column in layout.header}
    guesses = {c: guess for c, guess in guesses.items() if c in titled or not guess.blank}
    commas = all(layout.dialect["delimiter"] == "," for layout in layouts.values())
    readings, notes = _choose_readings(
        {c: g for c, g in guesses.items() if not is_text(c)}, commas, options
    )
    schema = pa.schema(
        (column, guess.types[readings[column]] if column in readings else pa.string())
        for column, guess in guesses.items()
    )

    def read(span: Span, columns: Sequence[str]) -> Iterator[Batch | Problem]:
        name, wanted = span.name, pa.schema(map(schema.field, columns))
        for group in _read_groups(storage, name, layouts[name], options, []):
            if isinstance(group, Problem):
                yield group
                continue
            cells = _cells_by_column(group, layouts[name])
            arrays = []
            for field in wanted:
                array = pa.array(cells.get(field.name, [None] * len(group)), pa.string())
                if field.name in readings:
                    array = READINGS[readings[field.name]](tidy(array)).cast(field.type)
                arrays.append(array)
            yield Batch(pa.record_batch(arrays, wanted), "line", [r.line for r in group])

    return Table(
        schema=schema,
        division=division,
        row_counts={span: found.row_counts for span, found in findings.items()},
        columns={n: [c for c in layout.names if c in guesses] for n, layout in layouts.items()},
        read_span=read,
        readings=readings,
        notes=remarks + notes,
    )


def _inspect(storage: Storage, options: Options, span: Span) -> _Findings:
    layout, url = find(storage, span.name, options), storage.url(span.name)
    guesses = {column: guessing.Guess.new(options.decimal) for column in layout.names}
    good = bad = 0
    remarks: list[str] = []
    for group in _read_groups(storage, span.name, layout, options, remarks):
        if isinstance(group, Problem):
            bad += 1
            continue
        good += len(group)
        for column, cells in _cells_by_column(group, layout).items():
            guesses[column].update(pa.array(cells, pa.string()), partial(_where, url, group))
    return _Findings(layout, guesses, RowCount(good, bad), remarks)


def _choose_readings(
    guesses: dict[str, guessing.Guess], commas: bool, options: Options
) -> tuple[dict[str, str], list[str]]:
    """Choose how to parse each column that is not text, and return notes on the choices."""
    columns = list(guesses)
    verbatim = {find_column(c, columns) for c in (options.text_column, options.image_column) if c}
    if options.tokenizer is not None:
        verbatim |= {find_column(c, columns) for c in chats.TEXT_COLUMNS}
    key = find_column(options.key_column, columns) if options.key_column else None
    mark = guessing.evident_decimal_mark(guesses.values())
    readings, notes = {}, []
    for column, guess in guesses.items():
        # The keys 1.1 and 1.10 differ, and texts must stay as they were typed.
        if column in verbatim or (column == key and "whole" not in guess.types):
            continue
        reading, note = guessing.decide(column, guess, mark, commas)
        if reading:
            readings[column] = reading
        if note:
            notes.append(note)
    if not options.decimal and (with_comma := [c for c in readings if readings[c] == ","]):
        notes.append(f"Read {format_names(with_comma)} with a decimal comma. --decimal decides.")
    return readings, notes


def _check_header(url: str, layout: Layout, guesses: dict[str, guessing.Guess]) -> None:
    """Stop if the header looks like one more row, which would be lost."""
    numeric = [
        column
        for column in layout.header
        if column and guesses[column].values and {"whole", ".", ","} & set(guesses[column].types)
    ]
    if numeric and all(map(_NUMBER.fullmatch, numeric)):
        raise SourceError(
            f"{url}, line {layout.line}: {format_names(layout.header, 4)} could be the header or "
            f"a row. Give --header {layout.line} if it is the header, or --header 0 if there is "
            "none."
        )


def _where(url: str, group: list[text.Record], at: int) -> str:
    return f"{url}, line {group[at].line}"


def _cells_by_column(group: list[text.Record], layout: Layout) -> dict[str, tuple[str, ...]]:
    return dict(zip(layout.names, zip(*(r.values for r in group), strict=True), strict=True))


def _read_groups(
    storage: Storage, name: str, layout: Layout, options: Options, notes: list[str]
) -> Iterator[list[text.Record] | Problem]:
    """Read a file's rows in batches."""
    groups = text.in_batches(_records(storage, name, layout, options))
    return totals.check_last_row(groups, storage.url(name), options.totals, notes)


def _records(
    storage: Storage, name: str, layout: Layout, options: Options
) -> Iterator[text.Record | Problem]:
    """Yield the rows below the header, each padded or trimmed to the header's width."""
    lines = islice(text_lines.read(storage, name, options), layout.line, None)
    reader = long_csv.reader(lines, strict=True, **layout.dialect)
    width = len(layout.header)
    least = filled_width(layout.header) or width
    while True:
        line = layout.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except long_csv.Error as error:
            fault = f"a quoted cell is cut or malformed ({error})"
        else:
            used = filled_width(cells)
            # The header comes again where files were joined.
            if not used or (width > 1 and cells == layout.header):
                continue
            if len(cells) >= least and used <= width:
                if len(cells) != width:
                    cells = (cells + [""] * width)[:width]
                yield text.Record(line, sum(map(len, cells)), cells)
                continue
            fault = (
                f"{layout.dialect['delimiter'].join(cells)!r:.80} has {len(cells)} cells, not "
                f"{width} (if the file is sound, see --delimiter and --header)"
            )
        last = layout.line + reader.line_num
        place = f"line {line}" if last <= line else f"lines {line} to {last}"
        yield Problem(f"{storage.url(name)}, {place}", fault)
