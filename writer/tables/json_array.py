"""The elements of a JSON array, one at a time, so that the file need not fit in memory."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from shards.errors import SourceError

_MOST_CHARACTERS = 1 << 28  # Of one element.
_BETWEEN = re.compile(r"\s*([\[,\]]?)\s*")
_NOTHING, _BARE = re.compile(r"\s*"), re.compile(r"\s*(?=\[\s*\{)")
# A member that holds no records, such as "version": "1.1".
_REMARK = r'\s*"[^"\\]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[-+.\w]+)\s*'
_WRAPPED = re.compile(rf'\s*\{{(?P<before>(?:{_REMARK},)*)\s*"(?P<key>[^"\\]*)"\s*:\s*(?=\[\s*\{{)')
_CLOSING = re.compile(rf"\s*(?:,{_REMARK})*\}}\s*")
_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "samples", "results")
_OF_ONE_RECORD = ("messages", "conversations")


def start_of(head: str, may_be_wrapped: bool) -> int | None:
    """Find where a file's array of objects starts, also if one object wraps it."""
    if bare := _BARE.match(head):
        return bare.end()
    wrapped = _WRAPPED.match(head) if may_be_wrapped else None
    if not wrapped or wrapped["key"] in _OF_ONE_RECORD:
        return None
    return wrapped.end() if wrapped["key"].lower() in _USUAL_KEYS or not wrapped["before"] else None


def elements(chunks: Iterator[str], start: int, url: str) -> Iterator[tuple[int, str]]:
    """Yield each element's first line and its text. The array begins at `start`."""
    text, at, expected = next(chunks), start, "["
    line, is_wrapped = 1 + text.count("\n", 0, at), "{" in text[:at]
    decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
    while True:
        between = _BETWEEN.match(text, at)
        assert between is not None  # It matches the empty text.
        start, fault = between.end(), "a comma or a bracket is missing"
        begins = line + text.count("\n", at, start)
        if between[1] and between[1] in expected and "]" in (between[1], text[start : start + 1]):
            rest = "".join([text[start + (between[1] != "]") :], *islice(chunks, 2)])
            if not (_CLOSING if is_wrapped else _NOTHING).fullmatch(rest) or any(
                map(str.strip, chunks)
            ):
                raise SourceError(
                    f"{url}, line {begins}: more follows the array of records, or the file is cut. "
                    "Save the records alone, as one array or as JSON Lines."
                )
            return
        try:
            if between[1] and between[1] in expected:
                _, end = decode(text, start)
                if end < len(text):  # Otherwise a number might go on in the next chunk.
                    yield begins, text[start:end]
                    at, line, expected = end, begins + text.count("\n", start, end), ",]"
                    continue
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "msg", "it is nested too deeply")
        # Twice as much each time, so that a long element is not parsed again and again.
        text, at, added = text[at:], 0, 0
        pieces: list[str] = []
        while added <= len(text) < _MOST_CHARACTERS and (chunk := next(chunks, "")):
            pieces.append(chunk)
            added += len(chunk)
        if not pieces:
            raise SourceError(
                f"{url}, line {begins}: the record here is cut, too long or not JSON ({fault}). "
                "Mend it, or copy the file again."
            )
        text += "".join(pieces)
