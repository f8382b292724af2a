"""What is said in sounds: lists in the styles of LJSpeech and LibriSpeech, and TIMIT's files."""

import csv
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial

from shards.format import codecs, media, sounds, splits
from shards.format.features import text_column

from ..files import names
from ..files.source_files import Files, head_of, text_of
from ..tables.layout import filled_width
from .metadata_rows import FILE_NAME, Lines, Row

_HEAD_BYTES = 8192
_HEAD_LINES = 8
_LIST_EXTENSIONS = ("txt", "csv", "tsv", "psv", "list", "lst", "")
_NAMED_AS_TEXTS = re.compile(r"(.*trans.*|text|prompts)(\.txt)?")
_UTTERANCE = re.compile(r"(\d{1,18})-(\d{1,18})-\d+")
_MARKS = "|\t;,"
_BARRED = re.compile(r"[^|,;\t]+\|")
_SPAN = re.compile(r"(\d{1,12})\s+(\d{1,12})\s+(.+)")
_NUMBER = re.compile(r"\d+(\.\d*)?")


def reader_of(
    files: Files, name: str, stems: Collection[str]
) -> Callable[[Files, str], Lines] | None:
    """Return the reader for a list of transcripts of the sounds with these stems, or None."""
    base = names.folded(posixpath.basename(name))
    if base.endswith(".trans.txt"):
        return _read_spaced
    is_own_text = base.partition(".")[0] in stems or names.stem(base) in stems
    if names.extension(base) not in _LIST_EXTENSIONS or (is_own_text and base.endswith(".txt")):
        return None

    def is_sound(cell: str) -> bool:
        own = names.folded(posixpath.basename(names.cleaned(cell)))
        return own in stems or names.stem(own) in stems

    # A list in another encoding is recognised too, so that reading it names the encoding.
    head = head_of(files.storage, name, _HEAD_BYTES, files.options.encoding)
    lines = [line.strip() for line in re.sub("[\0\ufffd]", "", head).splitlines() if line.strip()]
    for mark in _MARKS:
        rows = [row for line in lines[:_HEAD_LINES] if len(row := _split_cells(line, mark)) > 1]
        places = [n for n in (0, 1) for row in rows if is_sound(row[n])]
        if mark != "|":
            # These also separate the cells of tables, and files from their labels.
            is_spoken = 2 * sum(" " in "".join(row[1:]) for row in rows) > len(rows)
            is_free = base == "metadata.csv" or not base.endswith((".csv", ".tsv"))
            if is_spoken and is_free and is_sound(rows[0][0]) and files.options.header is None:
                return partial(_read_delimited, mark, 0)
        elif rows and (places or (base == "metadata.csv" and _BARRED.match(lines[0]))):
            names_files = any(names.medium_of(cell) for row in rows for cell in row)
            is_table = _is_header(rows[0]) and names_files and base.endswith((".csv", ".tsv"))
            return None if is_table else partial(_read_delimited, mark, min(places, default=0))
    words = lines[0].split() if lines and _NAMED_AS_TEXTS.fullmatch(base) else []
    is_spaced = len(words) > 1 and is_sound(words[0]) and not base.endswith((".csv", ".tsv"))
    return _read_spaced if is_spaced else None


def strip_timit_span(text: str, sound: sounds.Header, is_aligned: bool) -> str:
    """Remove the first and last sample numbers that TIMIT puts before a transcript.

    Two leading numbers count as such if a file of phones or words lies beside the sound, or if they
    span the sound.
    """
    if not (span := _SPAN.fullmatch(text)):
        return text
    length = sound.duration * sound.sample_rate
    spans_it = int(span[1]) == 0 and abs(int(span[2]) - length) <= length / 100
    return span[3] if is_aligned or spans_it else text


def _lines(files: Files, name: str) -> Iterator[tuple[str, str]]:
    lines = re.split(r"\r\n|\r|\n", text_of(files.storage, name, files.options.encoding))
    return ((f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())


def _read_spaced(files: Files, name: str) -> Lines:
    """Read a list in which each line has an utterance's id, a space, and its text."""
    for place, line in _lines(files, name):
        utterance, *text = line.split(maxsplit=1)
        numbers = _UTTERANCE.fullmatch(utterance)
        columns = {"speaker": int(numbers[1]), "chapter": int(numbers[2])} if numbers else None
        yield place, [utterance], Row(text="".join(text), columns=columns)


def _read_delimited(mark: str, id_place: int, files: Files, name: str) -> Lines:
    """Read a list of id|text|normalised text, or of a form that speech synthesisers take."""
    lines = [
        (place, own) for place, line in _lines(files, name) if (own := _split_cells(line, mark))
    ]
    for _, cells in lines:
        cells[: id_place + 1] = cells[id_place::-1]
    if lines and _is_header(lines[0][1]):
        members = lines.pop(0)[1]
    else:
        members = _infer_columns([cells for _, cells in lines])
    split = splits.of_path(posixpath.basename(name))
    for place, cells in lines:
        if not 2 <= len(cells) <= len(members):
            yield place, [cells[0]], f"{'|'.join(cells)!r:.80} is not {'|'.join(members)}"
            continue
        own = ["id", "text"] if len(cells) == 2 and "text" in members[2:] else members
        row = dict(zip(own, cells, strict=False))
        text = row.get("normalized_text") or row.get(text_column(row) or "", "")
        yield place, [cells[0]], Row(codecs.encode("json", row), text, split=split)


def _is_header(cells: list[str]) -> bool:
    if any(map(FILE_NAME.fullmatch, cells[:1])):
        return True
    is_name = not re.search(r"\d", cells[0]) and names.medium_of(cells[0]) is not media.AUDIO
    return is_name and text_column(cells[1:]) is not None


def _infer_columns(lines: list[list[str]]) -> list[str]:
    """Guess the names of the cells in a list without a header."""
    if 2 * len(wide := [cells for cells in lines if len(cells) == 4]) > len(lines):
        if all(_NUMBER.fullmatch(cells[3]) for cells in wide):
            return ["id", "text", "normalized_text", "duration"]
        if all(cells[2].isalpha() and len(cells[2]) <= 3 for cells in wide):
            return ["id", "speaker", "language", "text"]
    second, third = ([cells[n] for cells in lines if len(cells) == 3] for n in (1, 2))
    if _are_speakers(third, second):
        return ["id", "text", "speaker"]
    if _are_speakers(second, third):
        return ["id", "speaker", "text"]
    return ["id", "text", "normalized_text"]


def _are_speakers(cells: list[str], others: list[str]) -> bool:
    """Whether `cells` are speakers: they repeat, or are single words beside sentences."""
    if 2 * len(set(others)) <= len(set(cells)):
        return False
    are_words = not any(" " in cell for cell in cells) and all(" " in cell for cell in others)
    are_several = len(cells) > 1 or all(map(str.isdecimal, cells))
    return 2 * len(set(cells)) <= len(set(others)) or (are_words and are_several)


def _split_cells(line: str, mark: str) -> list[str]:
    """Split a line. Between bars or tabs, quotation marks are text unless the id is quoted too."""
    if line[0] == '"' or (mark in ",;" and f'{mark}"' in line):
        cells = next(csv.reader([line], delimiter=mark))
    elif mark in ",;":  # Within a sentence, a space follows it.
        first, _, rest = line.partition(mark)
        cells = [first, *re.split(f"{mark}(?! )", rest)]
    else:
        cells = line.split(mark)
    return [cell.strip() for cell in cells[: filled_width(cells)]]
