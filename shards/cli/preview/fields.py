"""A short view of a field that is no image, sound or video."""

import io
import json
import zipfile
from itertools import islice
from typing import Any

import numpy as np

from shards.cli.common import amount
from shards.cli.preview.annotations import Table
from shards.cli.preview.markup import Content, Html, clip, definitions, note, tag
from shards.errors import OptionError, SampleError
from shards.format import codecs

_DECODED_BYTES = 32 << 20
_TEXT = 400
_ARRAYS = 6
_STROKES = 100
_GRID_ROWS, _GRID_COLUMNS = 40, 20


def decode(field: str, data: bytes) -> Any:
    """A field's value, or else a note on why it stays closed. Raises SampleError."""
    try:
        size = len(data)
        if field.lower().endswith(("npy", "npz")) and data.startswith(b"PK"):
            size = sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if size > _DECODED_BYTES:
            return note(f"{amount(size)}, too large to show")
        return codecs.decode(field, data, allow_pickle=False)
    except OptionError:
        return note(f"A pickle of {amount(len(data))}, not opened")
    except Exception as error:  # Each format's library has its own.
        raise SampleError(str(error)) from None


def show(value: Any) -> Content:
    """Any decoded value, in little space."""
    if isinstance(value, str):
        return value if isinstance(value, Html) else clip(value, _TEXT)
    if isinstance(value, bytes):
        return _bytes(value)
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, list | dict) and value:
        pairs = list(
            islice(value.items() if isinstance(value, dict) else enumerate(value), _ARRAYS)
        )
        if all(isinstance(each, np.ndarray) for _, each in pairs):
            return definitions((str(name), _array(each)) for name, each in pairs)
    return tag("code", source(value, _TEXT))


def source(value: Any, length: int) -> str:
    """The start of a value as JSON."""
    encoder = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=repr)
    return clip("".join(islice(encoder.iterencode(value), length + 1)), length)


def grid(table: Table) -> Html:
    """A table-structure annotation as the table that it describes."""
    layout = [row[:_GRID_COLUMNS] for row in table.layout[:_GRID_ROWS]]
    rows, seen = [], set()
    for top, row in enumerate(layout):
        shown = []
        for left, number in enumerate(row):
            if number not in seen and 0 <= number < len(table.cells):
                seen.add(number)
                tokens = table.cells[number].transcript
                # PubTabNet's tokens are letters and tags, and SciTSR's are words.
                words = any(len(each) > 1 and not each.startswith("<") for each in tokens)
                shown += [
                    tag(
                        "th" if top in table.head_rows else "td",
                        clip((" " * words).join(tokens)),
                        colspan=row.count(number),
                        rowspan=sum(below[left : left + 1] == [number] for below in layout),
                    )
                ]
        rows.append(tag("tr", shown))
    cut = note("The rest is not shown.") if layout != table.layout else None
    return tag("div", tag("table", rows), cut, class_="scroll")


def _bytes(data: bytes) -> Content:
    text = data[: 4 * _TEXT + 4].decode(errors="replace")[: _TEXT + 1]
    if text and "\ufffd" not in text and "".join(text.split()).isprintable():
        return clip(text, _TEXT)
    start = data[:8].hex(" ") + " …" * (len(data) > 8)
    return tag("code", start), note(amount(len(data)))


def _array(array: np.ndarray) -> Content:
    about = f"{clip(str(array.dtype))} {list(array.shape)}"
    if array.dtype.kind not in "biufU" or not array.nbytes:
        return note(about)
    first = ", ".join(
        f"{v:.4g}" if isinstance(v, float) else str(v) for v in array.flat[:4].tolist()
    )
    start = tag("code", clip(first, _TEXT) + ", …" * (array.size > 4))
    if array.dtype.kind not in "iuf" or not (finite := array[np.isfinite(array)]).size:
        return start, note(about)
    about += f", {finite.min():.6g} to {finite.max():.6g}"
    about += f", {array.size - finite.size:,} not finite" * (finite.size < array.size)
    return trace(finite) if array.ndim == 1 else None, start, note(about)


def trace(series: np.ndarray) -> Html | None:
    """A long series as a line through the lowest and highest value of each stretch."""
    if len(series) < _STROKES:
        return None
    ends = [(each.min(), each.max()) for each in np.array_split(series, _STROKES)]
    halves = np.array(ends, float).ravel() / 2  # Whose differences cannot overflow.
    heights = 29 - (halves - halves.min()) / (np.ptp(halves) or 1) * 28
    line = tag("polyline", points=" ".join(f"{x},{y:.0f}" for x, y in enumerate(heights)))
    view = f"0 0 {len(heights)} 30"
    return tag("svg", line, viewBox=view, preserveAspectRatio="none", class_="trace")
