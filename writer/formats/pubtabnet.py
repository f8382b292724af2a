"""The `pubtabnet` format: JSON Lines with a table's HTML tokens and cells on each line."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from shards.errors import SourceError
from shards.format import splits
from shards.format.bands import Span

from ..annotations import classic, companions, grids, structure
from ..files import names, text_lines
from ..files.gallery import Gallery
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from . import Format

_FILES = r".*\.jsonl(\.(gz|bz2|xz|zstd?))?"
_SNIFFED_FILES, _SNIFFED_LINES = 8, 8
_MARK = re.compile(r'"structure"\s*:\s*\{\s*"tokens"\s*:')
_SPLIT = re.compile(r"\w([\w.-]{0,98}\w)?")  # It will name a folder.
_TAG = re.compile(r"<(/?(?:thead|tbody|tfoot|tr|td|th))\b([^<>]*)>", re.IGNORECASE)
_EXTENT = re.compile(r"""\b(row|col)span\s*=\s*["']?([^"'\s]*)""", re.IGNORECASE)


class _Named(msgspec.Struct):
    filename: str
    split: str | None = None


class _Tokens(msgspec.Struct):
    tokens: list[str]


class _Html(msgspec.Struct):
    structure: _Tokens
    cells: list[dict[str, Any]]


class _Line(msgspec.Struct):
    html: _Html | None = None


def recognise(files: Files, options: Options) -> bool:
    """Whether a JSON Lines file starts with structure tokens."""
    likely = names.one_of_each_series(classic.matching(files, _FILES))[:_SNIFFED_FILES]
    return any(_looks_right(files, name) for name in likely)


def claimed(files: Files, options: Options) -> set[str]:
    """The JSON Lines files and the images."""
    return {*classic.matching(files, _FILES), *companions.with_descriptions(files)}


def _looks_right(files: Files, name: str) -> bool:
    with suppress(SourceError):  # Whichever format reads the file reports that.
        lines = islice(
            text_lines.read(files.storage, name, files.options, sniffing=True), _SNIFFED_LINES
        )
        return any(
            '"html"' in line and '"filename"' in line and _MARK.search(line) for line in lines
        )
    return False


def read(files: Files, options: Options) -> Source:
    """Make a sample for each line. A first pass finds the lines' splits and images."""
    every = classic.matching(files, _FILES)
    if not every:
        raise SourceError(f"{files.storage.url()} holds no .jsonl file. Check the path.")
    paths: dict[tuple[str, str], list[str]] = defaultdict(list)
    faults: dict[str, Problem] = {}
    unreadable: Counter[str] = Counter()
    for name in every:
        for record, split, path in _lines(files, name):
            if isinstance(record, Problem):
                faults.setdefault(name, record)
                unreadable[name] += 1
            else:
                paths[split, name].append(path)
    if not paths:
        where, reason = next(iter(faults.values()), (files.storage.url(every[0]), "it is empty"))
        raise SourceError(f"{where}: {reason}, and no line describes a table. Check the file.")
    found = dict.fromkeys(split for split, _ in paths)
    if "" in found and len(found) > 1:
        name = next(name for split, name in paths if not split)
        where = next(r.where for r, split, path in _lines(files, name) if path and not split)
        raise SourceError(f'{where} has no "split", though other lines do. Give it one.')
    # This split reports the lines that cannot be read.
    first = splits.select(sorted(found), options.split)[0]
    sources = {name for _, name in paths} | {name for name in faults if _looks_right(files, name)}
    for name in sorted(sources & faults.keys()):
        paths.setdefault((first, name), [])
    parts = defaultdict(list)
    for (split, name), listed in paths.items():
        records = _records(files, name, split, problems=split == first)
        bad = unreadable[name] if split == first else 0
        parts[split].append(structure.Part(name, listed, records, unreadable=bad))
    source = structure.source("pubtabnet", files, Gallery(files), parts, _parse)
    files.account.use("annotations", files.storage, sorted(sources))
    files.account.leave_out("of other JSON Lines", files.storage, every)
    return source


def _lines(files: Files, name: str) -> Iterator[tuple[structure.RawRecord | Problem, str, str]]:
    """Yield each record, with its split and its image."""
    url, default = files.storage.url(name), splits.of_path(name) or ""
    decoder = msgspec.json.Decoder(_Named)
    for number, line in enumerate(text_lines.read(files.storage, name, files.options), 1):
        if line.isspace():
            continue
        where = f"{url}, line {number}"
        try:
            named = decoder.decode(line)
            split = unicodedata.normalize("NFKC", named.split or default).strip().lower()
            if split and not _SPLIT.fullmatch(split):
                raise ValueError(f"{named.split!r:.80} cannot name a split")
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            yield Problem(where, str(error)), "", ""
        else:
            yield structure.RawRecord(where, len(line), line), split, named.filename


def _records(
    files: Files, name: str, split: str, *, problems: bool
) -> Iterator[structure.RawRecord | Problem]:
    for record, its_split, _ in _lines(files, name):
        if problems if isinstance(record, Problem) else its_split == split:
            yield record


def _parse(line: str) -> grids.Table:
    html = msgspec.json.decode(line, type=_Line).html
    if html is None:
        return grids.unlabelled()
    spans, head_rows = _place_cells("".join(html.structure.tokens))
    if len(spans) != len(html.cells):
        raise SourceError(f"its structure has {len(spans)} cells, but it lists {len(html.cells)}")
    cells = [{"transcript": cell.pop("tokens", None), **cell} for cell in html.cells]
    return grids.table(spans, cells, head_rows)


def _place_cells(markup: str) -> tuple[list[Span], list[int]]:
    """Return each cell's span, as a browser would place it, and the rows of the head."""
    spans: list[Span] = []
    head_rows: list[int] = []
    for in_head, rows, top in _sections(markup):
        covered: dict[int, int] = {}  # The last row that each column is taken until.
        for y, row in enumerate(rows, top):
            x = 0
            for height, width in row:
                while covered.get(x, -1) >= y:
                    x += 1
                last = top + len(rows) - 1  # No cell reaches beyond its section.
                bottom = min(y + height - 1, last) if height else last
                grids.check_size(bottom + 1, x + width)
                spans.append([x, y, x + width - 1, bottom])
                covered.update(dict.fromkeys(range(x, x + width), bottom))
                x += width
        head_rows += range(top, top + len(rows)) if in_head else ()
    last = max((span[3] for span in spans), default=-1)
    return spans, [row for row in head_rows if row <= last]


def _sections(markup: str) -> Iterator[tuple[bool, list[list[tuple[int, int]]], int]]:
    """Yield each section: whether it is the head, its cells' spans by row, and its first row."""
    rows: list[list[tuple[int, int]]] = []
    in_head, top = False, 0
    for found in _TAG.finditer(markup):
        tag = found[1].lower()
        if tag == "tr":
            rows.append([])
        elif tag in ("td", "th"):
            extents = {axis.lower(): value for axis, value in _EXTENT.findall(found[2])}
            height, width = extents.get("row", "1"), extents.get("col", "1")
            if not (rows and height.isdecimal() and width.isdecimal()):
                raise SourceError(f"{found[0]:.80} lies outside a row, or its span is no number")
            rows[-1].append((int(height), max(1, int(width))))
        elif tag.lstrip("/") in ("thead", "tbody", "tfoot"):
            yield in_head, rows, top
            rows, in_head, top = [], tag == "thead", top + len(rows)
    yield in_head, rows, top


FORMAT = Format(
    name="pubtabnet",
    priority=30,
    evidence="a JSON Lines file has the tokens of tables",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
