"""The columns of Mosaic's and litdata's samples, and the fields that they fill in ours."""

import base64
import json
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from shards.errors import SampleError
from shards.format import arrays, codecs, images, label_maps, limits, media, rows, tokens
from shards.format.features import text_column

from ..options import Options

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_LABELS = ("cls", "label", "class", "fine_label")
_TARGETS = ("target", "y", "1")  # Labels only beside an image or an array. "1" is a pair's second.
_WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_MASKS = ("mask", "segmentation")
_RECORDING_STARTS = (b"RIFF", b"fLaC", b"OggS", b"ID3", b"\x1a\x45\xdf\xa3")


class Column(NamedTuple):
    """One value of each record."""

    name: str
    kind: str  # A key of KINDS, or else NumPy's name for a type of number.
    # Takes a record, and gives this column's value. It can be pickled.
    decode: Callable[[Any], Any]


def as_python(value: Any) -> Any:
    """Convert a NumPy number, or an array without axes, to a Python number."""
    return value.item() if getattr(value, "shape", None) == () else value


def _json_fallback(value: Any) -> Any:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value.tolist()


def _json(value: Any) -> str:
    text = json.dumps(value, default=_json_fallback)
    limits.check_nesting(text.encode())
    return text


def _file(data: bytes) -> dict[str, Any]:
    return {"bytes": data, "path": None}


# The type of each kind of column, and what makes a cell of a value.
KINDS: dict[str, tuple[pa.DataType, Callable[[Any], Any]]] = {
    "float16": (pa.float32(), as_python),
    "text": (pa.string(), as_python),
    "json": (pa.string(), _json),
    "bytes": (pa.binary(), as_python),
    "array": (pa.binary(), arrays.encode_npy),
    "image": (pa.binary(), as_python),
    "images": (pa.list_(_FILE), lambda files: list(map(_file, files))),
    "recording": (_FILE, _file),
}


def field_of(column: Column) -> pa.Field:
    """Return a column's name and type in the table."""
    kind = KINDS[column.kind][0] if column.kind in KINDS else pa.from_numpy_dtype(column.kind)
    return pa.field(column.name, kind, metadata=rows.ANY_JSON if column.kind == "json" else None)


def cell_of(column: Column, record: Any) -> Any:
    """Return a column's value in one record, as Arrow takes it."""
    value = column.decode(record)
    return None if value is None else KINDS.get(column.kind, (None, as_python))[1](value)


def split_by_sizes(data: bytes, sizes: Sequence[int], start: int) -> list[bytes]:
    """Cut `data`, from `start` to its end, into values of these sizes."""
    if start + sum(sizes) != len(data):
        raise ValueError(f"its values take {start + sum(sizes):,} bytes, not {len(data):,}")
    return [data[start : (start := start + size)] for size in sizes]


def listed_files(data: bytes) -> list[bytes]:
    """Read a list of files that is stored as their count, their sizes, and their bytes."""
    (count,) = struct.unpack_from("<I", data)
    return split_by_sizes(data, struct.unpack_from(f"<{count}I", data, 4), 4 + 4 * count)


def image_of_pixels(data: bytes) -> bytes:
    """Encode raw Pillow pixels, stored after their size and mode, as a lossless image file."""
    width, height, length = struct.unpack_from("<3I", data)
    mode, pixels = data[12 : 12 + length].decode(), data[12 + length :]
    if width * height > min(8 * len(pixels), limits.IMAGE_PIXELS):
        raise ValueError(f"{len(pixels):,} bytes are no image of {width} x {height}")
    # Neither library stores a palette, so only the indices are left.
    return images.lossless(Image.frombytes("L" if mode == "P" else mode, (width, height), pixels))


def refine_kind(column: Column, first: Any) -> Column:
    """Narrow a column's kind by its first value, as from bytes to an image."""
    if column.kind == "bytes" and isinstance(first, bytes):
        if _image_extension(first):
            return column._replace(kind="image")
        if first.startswith(_RECORDING_STARTS) or first[4:8] == b"ftyp":
            return column._replace(kind="recording")
    if column.kind == "array" and getattr(first, "shape", None) == () and first.dtype.kind != "c":
        return column._replace(kind=first.dtype.name)
    if column.kind == "json" and type(first) is int and column.name.lower() in _LABELS + _TARGETS:
        return column._replace(kind="int64")  # Such as a pickled NumPy number.
    if (
        column.kind == "json"
        and isinstance(first, list)
        and first
        and all(map(_image_extension, first))
    ):
        return column._replace(kind="images")
    return column


def _image_extension(data: Any) -> str | None:
    with suppress(SampleError):
        return images.read_header(data).extension if isinstance(data, bytes) else None
    return None


def with_token_count(columns: list[Column], first: Mapping[str, Any]) -> list[Column]:
    """Store an array named `tokens` as a document, with a column of its length for packing."""
    for at, column in enumerate(columns):
        value = first.get(column.name)
        if column.name == tokens.COLUMN and isinstance(value, np.ndarray) and value.ndim == 1:
            count = Column(tokens.COLUMN, "int64", partial(_length, column.decode))
            return [*columns[:at], column._replace(name=tokens.FIELD), count, *columns[at + 1 :]]
    return columns


def _length(decode: Callable[[Any], Any], record: Any) -> int:
    return len(decode(record))


def with_usual_roles(
    options: Options, columns: Sequence[Column], first: Mapping[str, Any], notes: list[str]
) -> Options:
    """Fill in the options for the main image, the label, the caption and the other fields."""
    if options.tokenizer is not None:
        return options
    given = options.field or ()
    pairs = [f"{f}={c}" for f, c in given.items()] if isinstance(given, Mapping) else given
    pairs = [pairs] if isinstance(pairs, str) else list(pairs)
    taken = {options.image_column, options.label_column, *(p.partition("=")[2] for p in pairs)}
    free = [column for column in columns if column.name not in taken]

    def among(*kinds: str) -> list[str]:
        return [column.name for column in free if column.kind in kinds]

    photos = [name for name in among("image") if name.lower() not in _MASKS]
    has_main = any(pair.partition("=")[0].lower() in images.EXTENSIONS for pair in pairs)
    image = options.image_column or (
        None
        if has_main
        else _first_with_usual_name(photos, ("image", "img", "jpg")) or next(iter(photos), None)
    )
    usual = _LABELS + _TARGETS * bool(image or among("array"))
    label = options.label_column or _first_with_usual_name(among(*_WHOLE), usual)
    if options.columnar:
        return replace(options, label_column=label)
    text = options.text_column or (text_column(among("text")) if image else None)
    for role, asked, filling in (
        (images.MAIN, options.image_column, image),
        ("cls", options.label_column, label),
        ("txt", options.text_column, text),
    ):
        notes += [f"Column {filling!r} fills {role}."] * bool(filling and not asked)
    for name in among("images")[:1]:
        pairs.append(f"{media.IMAGE.plural}={name}")
    notes += [
        f"Column {name!r} stays in json: a sample has one list." for name in among("images")[1:]
    ]
    for column in free:
        if column.name != image and (field := _field_for(column, first.get(column.name))):
            pairs.append(f"{field}={column.name}")
    return replace(options, image_column=image, label_column=label, text_column=text, field=pairs)


def _first_with_usual_name(columns: list[str], usual: Sequence[str]) -> str | None:
    return next((column for name in usual for column in columns if column.lower() == name), None)


def _field_for(column: Column, first: Any) -> str | None:
    """Name the field for a column of bytes, which would otherwise be base64 in `json`."""
    name = column.name.lower().strip("._").replace("/", "_").replace("=", "_") or "value"
    if column.kind == "image":
        extension = _image_extension(first) or "png"
        return label_maps.FIELD if name in _MASKS and extension == "png" else f"{name}.{extension}"
    if column.kind == "array":
        return name if name.rpartition(".")[2] == "npy" else f"{name}.npy"
    if column.kind == "bytes":
        is_known = codecs.has_codec(name) and not media.of_field(name)
        return name if is_known and name not in ("json", "cls", "txt", "id") else f"{name}.bin"
    return None
