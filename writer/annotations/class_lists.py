"""A text file that lists classes, in the ways in which people type one."""

import csv
import re

_HEADER = re.compile(r"(?:(?:class|label|category)[ _]?names?|classes|labels|names):?", re.I)
_BRACKETED = re.compile(r"\s*(?:\w+\s*[=:]\s*)?\[([^\[\]]*)\]\s*")
_NUMBERED = re.compile(r"(\d{1,6})(?:\s*[,;:|=)]|\.|\s+-)?\s*(?<=\D)(\D.*)")


def lines(text: str) -> list[str]:
    """Return a line for each class, without a header. A list on one line is split up."""
    bracketed = _BRACKETED.fullmatch(text)
    found = [" ".join(bracketed[1].split())] if bracketed else text.strip().splitlines()
    found = [line.strip().rstrip(",;|\t ") for line in found]
    if found and _HEADER.fullmatch(_unquoted(found[0])):
        del found[0]
    if len(found) == 1 and (mark := next((m for m in "\t|;," if m in found[0]), None)):
        cells = next(csv.reader(found, delimiter=mark, skipinitialspace=True))
        # One class with its label or its colour is no list.
        if bracketed or not any(cell.strip().isdecimal() for cell in cells[:2]) or len(cells) > 5:
            found = cells
    return [_unquoted(line.strip()) for line in found]


def names(text: str) -> list[str]:
    """Return the names in label order. Numbers before them are dropped if they count from 0."""
    found = lines(text)
    matches = list(filter(None, map(_NUMBERED.fullmatch, found)))
    numbered = {int(match[1]): _unquoted(match[2]) for match in matches}
    if sorted(numbered) == list(range(len(found))):
        return [name for _, name in sorted(numbered.items())]
    return found


def _unquoted(text: str) -> str:
    return match[2] if (match := re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text)) else text
