"""The `mds` format: the shards of Mosaic's StreamingDataset, as the rows of a table."""

import hashlib
import io
import json
import re
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct

from shards.errors import SourceError
from shards.storage import Entry, Storage

from ..files import compression, pickles, record_files
from ..files.record_files import Forwards
from ..tables import record_shards
from ..tables.record_columns import Column, image_of_pixels, listed_files, split_by_sizes
from ..tables.record_shards import Shard
from . import Format

_is_shard = re.compile(r"\.mds(\.(br|bz2|gz|snappy|zstd))?\Z").search
_NUMBERS = {
    **{8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32"},
    **{33: "int32", 34: "float32", 64: "uint64", 65: "int64", 66: "float64"},
}
_HASHES = {name: getattr(hashlib, name) for name in ("sha1", "md5", "sha256", "sha512", "blake2b")}
_HASHES |= {name: getattr(xxhash, name) for name in xxhash.algorithms_available}
_SNAPPY_EXPANSION = 32  # No data shrinks by more.


class _File(Struct):
    basename: str
    bytes: int
    hashes: dict[str, str] = {}


class _Listed(Struct):
    format: Literal["mds"]
    version: Literal[2]
    column_names: tuple[str, ...]
    column_encodings: tuple[str, ...]
    column_sizes: tuple[int | None, ...]
    samples: int
    raw_data: _File
    zip_data: _File | None = None
    compression: str | None = None


class _Index(Struct):
    shards: list[_Listed]


def _shards_in(index: _Index, find: Callable[..., Entry]) -> Iterator[Shard]:
    for listed in index.shards:
        stored = [file for file in (listed.raw_data, listed.zip_data) if file]
        entry = find(*(file.basename for file in stored))
        is_raw = entry.name.endswith(listed.raw_data.basename.rpartition("/")[2])
        file = stored[0 if is_raw else -1]
        if entry.size != file.bytes:
            raise SourceError(
                f"{entry.name} has {entry.size:,} bytes, but its index.json says {file.bytes:,}. "
                "Copy both again."
            )
        if not len(listed.column_sizes) == len(listed.column_names) == len({*listed.column_names}):
            raise ValueError("its columns' names and sizes do not match")
        digest = next(((n, value) for n, value in file.hashes.items() if n in _HASHES), None)
        packing = None if is_raw else (listed.compression or "").partition(":")[0]
        read = partial(_read, listed.samples, listed.column_sizes, packing, digest)
        columns = _columns(listed.column_names, listed.column_encodings)
        yield Shard(
            entry, listed.samples, listed.raw_data.bytes, columns, read, is_raw and not digest
        )


def _read(
    count: int,
    sizes: tuple[int | None, ...],
    packing: str | None,
    digest: tuple[str, str] | None,
    storage: Storage,
    name: str,
    wanted: range,
) -> Iterator[tuple[int, Any]]:
    """Yield a shard's records: the sizes of their variable-length columns, then the values."""
    head = struct.Struct(f"<{sum(not size for size in sizes)}I")
    whole = storage.read(name) if digest and wanted.stop == count else None
    if digest and whole is not None and _HASHES[digest[0]](whole).hexdigest() != digest[1]:
        raise ValueError(f"its {digest[0]} is not that in the index")
    with storage.open(name) if whole is None else io.BytesIO(whole) as file:
        plain = Forwards(_decompress(file, packing), can_seek=packing is None)
        for data in record_files.records(plain, count, wanted):
            try:
                stored_sizes = iter(head.unpack_from(data.ljust(head.size)))
                yield (
                    len(data),
                    split_by_sizes(data, [size or next(stored_sizes) for size in sizes], head.size),
                )
            except ValueError as error:
                yield len(data), error


def _decompress(file: IO[bytes], packing: str | None) -> IO[bytes]:
    if packing == "snappy":  # It starts with its plain size, seven bits to a byte.
        data = file.read()
        length = next(n for n, byte in enumerate(data[:5] + b"\0", 1) if byte < 128)
        size = sum((byte & 127) << 7 * n for n, byte in enumerate(data[:length]))
        return io.BytesIO(pa.decompress(data, min(size, _SNAPPY_EXPANSION * len(data)), "snappy"))
    if packing == "br":
        return pa.input_stream(file, compression="brotli")
    return file if packing is None else compression.decompressed(file)


def _number(kind: str, data: bytes) -> Any:
    return np.frombuffer(data, kind).item()


def _array(kind: str | None, shape: list[int] | None, data: bytes) -> np.ndarray:
    """Decode an array. A type or a shape that the encoding leaves open precedes the values."""
    at = 0
    if kind is None:
        kind, at = _NUMBERS[data[0]], 1
    if shape is None:
        axes, width = data[at] >> 2, 1 << data[at] % 4
        shape = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
        at += 1 + axes * width
    return np.frombuffer(data, kind, offset=at).reshape(shape)


def _files(data: bytes) -> list[bytes]:
    return listed_files(data[4:])


def _images_of_pixels(data: bytes) -> list[bytes]:
    return list(map(image_of_pixels, _files(data)))


# The kind of column that each encoding gives, and what decodes its bytes.
_ENCODINGS: dict[str, tuple[str, Callable[[bytes], Any]]] = {
    **{kind: (kind, partial(_number, kind)) for kind in _NUMBERS.values()},
    "int": ("int64", partial(_number, "int64")),
    "bytes": ("bytes", bytes),
    **dict.fromkeys(("str", "str_decimal"), ("text", bytes.decode)),
    "str_int": ("json", int),  # It is for numbers of any length.
    "str_float": ("float64", float),
    "json": ("json", json.loads),
    "pkl": ("json", pickles.loads_as_json),
    "pil": ("image", image_of_pixels),
    **dict.fromkeys(("jpeg", "png"), ("image", bytes)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), ("images", listed_files)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), ("images", _files)),
    "list[pil]": ("images", _images_of_pixels),
}


@cache
def _columns(names: tuple[str, ...], encodings: tuple[str, ...]) -> tuple[Column, ...]:
    columns = []
    for place, (name, encoding) in enumerate(zip(names, encodings, strict=True)):
        family, kind, shape = (*encoding.split(":"), None, None)[:3]
        if family == "ndarray" and kind in (None, *_NUMBERS.values()):
            sides = list(map(int, shape.split(","))) if shape else None
            holds, decode = "array", partial(_array, kind, sides)
        elif encoding in _ENCODINGS:
            holds, decode = _ENCODINGS[encoding]  # type: ignore[assignment]
        else:
            raise SourceError(
                f"Column {name!r:.80} has the encoding {encoding!r:.80}, which only its writer's "
                "code can read. Read the dataset with Mosaic, and give it to shards.Writer."
            )
        columns.append(Column(name, holds, partial(_value, place, decode)))
    return tuple(columns)


def _value(place: int, decode: Callable[[bytes], Any], record: list[bytes]) -> Any:
    return decode(record[place])


FORMAT = Format(
    name="mds",
    priority=21,
    evidence="an index.json lists Mosaic's shards",
    recognise=lambda files, _: any('"column_sizes"' in head for head in record_shards.heads(files)),
    read=lambda files, _: record_shards.read("mds", files, _Index, _shards_in, _is_shard),
    options=record_shards.OPTIONS,
    claimed=lambda files, _: record_shards.claimed(files, _is_shard),
)
