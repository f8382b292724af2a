"""How a CSV file is laid out: its delimiter, and which line is its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shards.errors import OptionError, SourceError
from shards.lazy import cached_property
from shards.storage import Storage

from ..files import names, text_lines
from ..options import Options
from . import long_csv

_DELIMITERS = ",;\t|"
_SPELLED = {"tab": "\t", "\\t": "\t"}
_SAMPLE_LINES = 200
_NUMERIC = re.compile(r"[-+$]?\d[\d\s.,:/%eE+-]*")


@dataclass(frozen=True, kw_only=True)
class Layout:
    dialect: dict[str, Any]  # Keywords of csv.reader.
    line: int  # The line on which the header ends, or 0 if there is none.
    header: list[str]  # "" for a column without a name.
    notes: list[str]

    @cached_property
    def names(self) -> list[str]:
        """A name for each column. One that comes again is numbered: a, a_2, a_3."""
        given = [name or f"column_{n}" for n, name in enumerate(self.header, 1)]
        taken, counts, found = set(given), Counter[str](), []
        for name in given:
            counts[name] += 1
            while counts[name] > 1 and f"{name}_{counts[name]}" in taken:
                counts[name] += 1
            found.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
        return found


def find(storage: Storage, name: str, options: Options) -> Layout:
    """Infer a file's layout from its first lines."""
    url = storage.url(name)
    skipped = max((options.header or 1) - 1, 0)
    sample = list(islice(text_lines.read(storage, name, options), skipped, skipped + _SAMPLE_LINES))
    delimiter = _parse_delimiter_option(options.delimiter)
    if sample and sample[0][:4].lower() == "sep=" and len(sample[0].rstrip("\r\n")) == 5:
        delimiter, sample[0] = delimiter or sample[0][4], "\n"  # Excel's hint.
    if sample and "\0" in sample[0]:
        raise SourceError(
            f"{url}, line {skipped + 1}: this is not text. If it is UTF-16, say so with "
            "--encoding utf-16-le or utf-16-be."
        )
    tabbed = names.extension(names.uncompressed(name)) == "tsv"
    dialect: dict[str, Any] = {"delimiter": delimiter or _infer_delimiter(sample, tabbed, url)}
    notes = []
    if dialect["delimiter"] == "\t" and any(
        shows(text_lines.read(storage, name, options))
        for shows in (_is_unquoted_speech_table, _has_bare_quotes)
    ):
        dialect["quoting"] = csv.QUOTE_NONE
        notes.append(f"{url} does not quote its cells, so its quotation marks are kept as text.")
    rows = list(_rows(sample, dialect))
    if not rows:
        raise SourceError(f"{url} is empty: it has no header and no rows. Check the file.")
    if options.header == 0:
        return Layout(dialect=dialect, line=0, header=[""] * len(rows[0][1]), notes=notes)
    at = 0 if options.header else _find_header(rows)
    line, cells = rows[at]
    if at:
        notes.append(
            f"{url}: took line {line} as the header, and passed over the title above it. "
            "--header names another line."
        )
    if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect["skipinitialspace"] = True
        cells = dict(_rows(sample, dialect)).get(line, cells)
    header = [cell.strip() for cell in cells]
    layout = Layout(dialect=dialect, line=skipped + line, header=header, notes=notes)
    if not options.header and (
        alike := _header_cell_like_data(header, [c for _, c in rows[at + 1 :]])
    ):
        raise SourceError(
            f"{url}, line {layout.line}: {alike!r:.80} looks like the cells below it, so this "
            f"could be the header or a row. Give --header {layout.line} if it is the header, or "
            "--header 0 if there is none."
        )
    pairs = zip(header, layout.names, strict=True)
    if numbered := [new for old, new in pairs if old and old != new]:
        notes.append(f"{url} repeats the names of columns, so some are now {names.some(numbered)}.")
    return layout


def _header_cell_like_data(header: list[str], below: list[list[str]]) -> str | None:
    """Find a header cell that looks like a file name or a code, as all the cells below it do.

    Headers that look like numbers are checked later, once the types are known.
    """

    def pattern(cell: str) -> str | None:
        if names.is_image(cell) or names.extension(cell) in ("wav", "flac", "mp3", "mp4", "npy"):
            return "file"
        coded = re.search(r"\d\d", cell) and not re.fullmatch(r"-?[\d.,]+", cell)
        return re.sub(r"\d+", "0", cell) if coded else None

    for n, name in enumerate(header):
        header_pattern = pattern(name)
        if (
            header_pattern
            and below
            and all(pattern("".join(row[n : n + 1]).strip()) == header_pattern for row in below)
        ):
            return name
    return None


def filled_width(cells: list[str]) -> int:
    """Count the cells up to the last that is not blank."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _parse_delimiter_option(delimiter: str | None) -> str | None:
    if delimiter is None:
        return None
    mark = _SPELLED.get(delimiter, delimiter)
    if len(mark) != 1 or mark in '"\r\n':
        raise OptionError(f"--delimiter must be one character or 'tab', got {delimiter!r}.")
    return mark


def _rows(sample: list[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with its last line."""
    reader = long_csv.reader(sample, **dialect)
    return ((reader.line_num, cells) for cells in reader if filled_width(cells))


def _infer_delimiter(sample: list[str], tabbed: bool, url: str) -> str:
    """Choose the delimiter that cuts the most rows into the same number of cells."""
    usual = "\t" if tabbed else ","
    scores = {}
    for mark in _DELIMITERS:
        rows = [cells for _, cells in _rows(sample, {"delimiter": mark})]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        agreeing = max(widths.values(), default=0)
        if rows and (len(rows[0]) > 1 or agreeing * 2 > len(rows)):
            # A quote that is left inside a cell shows that the cell was cut in the wrong place.
            stray = sum(any(cell.count('"') % 2 or '"' in cell[-1:] for cell in r) for r in rows)
            scores[mark] = (agreeing, -stray)
    if tabbed and usual in scores:
        return usual
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise SourceError(
            f"{url}, line 1: {sample[0].strip()!r:.80} and the lines below it could be separated "
            f"by {' or '.join(map(repr, best))}. Say which with --delimiter."
        )
    return best[0] if best else usual


def _is_unquoted_speech_table(lines: Iterator[str]) -> bool:
    """Whether this is a table of Common Voice or fairseq whose quotation marks are plain text.

    These know no quoting. A program that saved one again with quoting would have doubled the marks.
    """
    if {"client_id", "n_frames"}.isdisjoint(next(lines, "").split()):
        return False
    doubled = {'""' in line for line in lines if '"' in line}
    return doubled == {False}


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Whether quotation marks are only text, as in the many TSV files that know no quoting.

    They are if a cell goes on after its closing one, or if they would join lines that are rows.
    """
    tabs: list[int] = []  # In each line of the present record.

    def counted() -> Iterator[str]:
        for line in lines:
            tabs.append(line.count("\t"))
            yield line

    usual = 0
    try:
        for _ in long_csv.reader(counted(), delimiter="\t", strict=True):
            if len(tabs) > 1 and usual and set(tabs) == {usual}:
                return True
            usual = tabs[0] if len(tabs) == 1 and tabs[0] else usual
            tabs.clear()
    except long_csv.Error as error:
        return "expected after" in str(error) or (len(tabs) > 1 and set(tabs) == {usual})
    return False


def _find_header(rows: list[tuple[int, list[str]]]) -> int:
    """Return the index of the first row that is no title, comment or row of merged cells."""
    usual = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    width = max(filled_width(cells) for _, cells in rows if len(cells) == usual)
    for at, (line, cells) in enumerate(rows[:-1]):
        used = filled_width(cells)
        set_apart = rows[at + 1][0] > line + 1 or cells[0].startswith("#")
        title = used < width and (used == 1 or set_apart)
        if not (title or _is_merged_heading([cells[:width] for _, cells in rows[at:]])):
            return at
    return len(rows) - 1 if len(rows) > 2 else 0


def _is_merged_heading(rows: list[list[str]]) -> bool:
    """Whether the first row is merged cells, above a row of words that is above numbers."""
    if len(rows) < 3:
        return False
    merged, header, *below = ([cell.strip() for cell in cells] for cells in rows)
    words = all(cell[:1].isalpha() for cell in header)
    if "" not in merged[1:] or not words:
        return False
    columns = ([row[n] for row in below if row[n : n + 1] > [""]] for n in range(len(header)))
    return any(
        2 * sum(bool(_NUMERIC.fullmatch(c)) for c in column) > len(column) for column in columns
    )
