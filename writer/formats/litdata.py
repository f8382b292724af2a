"""The `litdata` format: the chunks of Lightning's StreamingDataset, as the rows of a table.

A sample is stored as the leaves of a tree, whose shape and serializers are in the index. A chunk of
plain rows holds an Arrow table instead.
"""

import io
import json
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from shards.errors import SourceError
from shards.storage import Entry, Storage

from ..files import compression, pickles, record_files
from ..files.record_files import Forwards
from ..tables import record_shards
from ..tables.record_columns import Column, as_python, image_of_pixels, listed_files, split_by_sizes
from ..tables.record_shards import Shard
from . import Format

_is_shard = re.compile(r"(\A|/)chunk-[^/]*\.bin\Z").search
_LISTS_CHUNKS = re.compile(r'"filename"\s*:\s*"[^"]*\.bin"')
_FRAMED, _ARROW, _ZSTD = b"LDFZ01\0\0", b"LDARW01\0", b"\x28\xb5\x2f\xfd"
_MOST_AXES = 64
_EXPANSION = 2  # About, for a chunk whose plain size is not stated.
# The types of arrays, by litdata's numbers for them. NumPy has no bfloat16.
_NUMPY = dict(enumerate(np.dtype(code).name for code in "bhiqBHIQefdFD?"))
_TORCH = {n: np.dtype(code).name for n, code in enumerate("ffddFFDDee-Bbhhiiqq?H") if code != "-"}
_SCALARS = {"str": "text", "int": "int64", "float": "float64", "bool": "bool", "bytes": "bytes"}


class _Chunk(Struct):
    filename: str
    chunk_size: int  # Its number of samples.
    chunk_bytes: int


class _Config(Struct):
    data_format: list[str]
    data_spec: str | None = None
    types: Any = None
    compression_level: str | None = None
    encryption: Any = None
    item_loader: str | None = None


class _Index(Struct):
    chunks: list[_Chunk]
    config: _Config | None


class _Leaf(NamedTuple):
    place: int  # Its position among a record's values.
    kind: str
    decode: Callable[[bytes], Any]


_Tree = _Leaf | dict[str, "_Tree"] | list["_Tree"]


def _shards_in(index: _Index, find: Callable[..., Entry]) -> Iterator[Shard]:
    if (config := index.config) is None:
        return
    if config.encryption or config.item_loader not in (None, "PyTreeLoader", "TokensLoader"):
        what = "encrypted" if config.encryption else f"for the loader {config.item_loader!r:.80}"
        raise _unsupported_error(f"The chunks are {what}")
    is_tokens = config.item_loader == "TokensLoader"
    columns = tuple(_columns_of(config, is_tokens))
    for chunk in index.chunks:
        # litdata's cache may hold a chunk decompressed, under its name without the compression.
        entry = find(chunk.filename, re.sub(r"\.zstd(:\d+)?(?=\.bin\Z)", "", chunk.filename))
        is_whole = ".zstd" in entry.name.rpartition("/")[2]
        leaves = None if is_tokens else len(config.data_format)
        read = partial(_read, chunk.chunk_size, leaves, config.compression_level == "sample")
        size = chunk.chunk_bytes if is_whole else entry.size
        size = min(size * (_EXPANSION if config.compression_level else 1), record_shards.MOST_BYTES)
        yield Shard(entry, chunk.chunk_size, size, columns, read, not is_whole)


def _unsupported_error(why: str) -> SourceError:
    return SourceError(
        f"{why}, which only litdata can read. Read the dataset with it, and give the samples to "
        "shards.Writer."
    )


# Reading records


def _read(
    total: int, leaves: int | None, each_packed: bool, storage: Storage, name: str, wanted: range
) -> Iterator[tuple[int, Any]]:
    """Yield a chunk's records: the sizes of their leaves and then the values, or only tokens."""
    ending = storage.read(name, max((size := storage.size(name)) - 12, 0))
    if ending.endswith(_ARROW):
        length = int.from_bytes(ending[:4], "little")
        yield from _arrow_rows(storage, name, range(size - 12 - length, size - 12), total, wanted)
        return
    with storage.open(name) as file:
        start = file.read(len(_FRAMED))
        file.seek(0)
        if start == _FRAMED:
            records = _framed_records(Forwards(file), total, wanted)
        else:
            is_packed = start.startswith(_ZSTD)
            source = Forwards(compression.decompressed(file) if is_packed else file, not is_packed)
            records = record_files.records(source, total, wanted)
        for data in records:
            try:
                if leaves is None:
                    yield len(data), [data]
                    continue
                source = _decompress(data) if each_packed else Forwards(io.BytesIO(data))
                sizes = struct.unpack(f"<{leaves}I", source.read(4 * leaves))
                body = source.read(sum(sizes)) + source.file.read(1)
                yield len(body), split_by_sizes(body, sizes, 0)
            except ValueError as error:
                yield len(data), error


def _decompress(data: bytes) -> Forwards:
    return Forwards(compression.decompressed(io.BytesIO(data)), can_seek=False)


def _framed_records(file: Forwards, total: int, wanted: range) -> Iterator[bytes]:
    """Yield records that are compressed in frames. The offsets are of the plain records."""
    _, version, _, stated, each, frames = struct.unpack("<8sHHIII", file.read(24))
    if (version, stated) != (1, total) or not each or frames != -(-total // each):
        raise ValueError("its header does not fit the index")
    touched = range(wanted.start // each, -(-wanted.stop // each))
    covered = range(touched.start * each, min(touched.stop * each, total))
    offsets = file.offsets(covered)
    file.go_to(24 + 4 * (total + 1) + 24 * touched.start)
    table = struct.iter_unpack("<IIQII", file.read(24 * len(touched)))
    for at, (_, _, start, size, _) in zip(count(0, each), table):
        file.go_to(start)
        frame = _decompress(file.read(size))
        for number, (begin, end) in enumerate(pairwise(offsets[at : at + each + 1]), at):
            data = frame.read(end - begin)
            if covered.start + number in wanted:
                yield data


def _arrow_rows(
    storage: Storage, name: str, span: range, total: int, wanted: range
) -> Iterator[tuple[int, Any]]:
    if span.start < 0:
        raise ValueError("its table is longer than the file")
    data = storage.read(name, span.start, len(span))
    opener = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
    table = opener(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    table.validate(full=True)
    if len(table) != total:
        raise ValueError(f"it holds {len(table):,} samples, but the index says {total:,}")
    for batch in table[wanted.start : wanted.stop].to_batches(1024):
        yield from ((table.nbytes // total, row) for row in batch.to_pylist())


# From the tree to columns


def _columns_of(config: _Config, is_tokens: bool) -> Iterator[Column]:
    leaves = enumerate(config.data_format)
    tree = _build_tree(
        json.loads(config.data_spec)[1] if config.data_spec else {}, leaves, "sample"
    )
    if next(leaves, None):
        raise ValueError("its data_format is longer than its data_spec")
    if is_tokens:
        first = _Leaf(0, *_serializer(config.data_format[0], "tokens"))
        yield Column("tokens", "array", partial(_value, first, ()))
    elif isinstance(tree, _Leaf):
        name = {"text": "text", "image": "image"}.get(tree.kind, "value")
        yield Column(name, tree.kind, partial(_value, tree, ()))
    elif isinstance(tree, list):
        for place, child in enumerate(tree):
            yield from _columns(child, (str(place),))
    else:
        # Rows in Arrow may have members that the first sample lacks, or has as None.
        types = config.types if isinstance(config.types, dict) else {}
        for name in {**types, **tree}:
            branch = tree.get(name)
            stated = types.get(name)
            scalar = _SCALARS.get(str(stated.get("type") if isinstance(stated, dict) else stated))
            if branch is None or (scalar and isinstance(branch, _Leaf) and branch.kind == "json"):
                yield Column(name, scalar or "json", partial(_value, branch, (name,)))
            else:
                yield from _columns(branch, (name,))


def _build_tree(spec: dict[str, Any], leaves: Iterator[tuple[int, str]], name: str) -> _Tree:
    if spec.get("type") is None:
        place, serializer = next(leaves, (-1, ""))
        if place < 0:
            raise ValueError("its data_format is shorter than its data_spec")
        return _Leaf(place, *_serializer(serializer, name))
    children, context = spec["children_spec"], spec["context"]
    if not spec["type"].lower().endswith("dict"):
        return [_build_tree(child, leaves, name) for child in children]
    keys = context["dict_context"] if isinstance(context, dict) else json.loads(context)
    return {
        str(k): _build_tree(child, leaves, str(k)) for k, child in zip(keys, children, strict=True)
    }


def _kinds(tree: _Tree) -> set[str]:
    if isinstance(tree, _Leaf):
        return {tree.kind}
    return set().union(*map(_kinds, tree.values() if isinstance(tree, dict) else tree))


def _columns(tree: _Tree, path: tuple[str, ...]) -> Iterator[Column]:
    """Yield one JSON column for a branch of plain values, or else columns such as `a.b`."""
    kind = None
    if isinstance(tree, _Leaf):
        kind = tree.kind
    elif _kinds(tree) <= {"json", "text", "int64", "float64", "bool"}:
        kind = "json"
    elif isinstance(tree, list) and all(isinstance(each, _Leaf) for each in tree):
        kind = "images" if _kinds(tree) == {"image"} else None
    if kind is not None:
        yield Column(".".join(path), kind, partial(_value, tree, path))
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _columns(child, (*path, str(key)))  # type: ignore[arg-type]


def _value(tree: _Tree | None, path: tuple[str, ...], record: Any) -> Any:
    """Read a branch's value, from the leaves of a record or from a row of Arrow."""
    if isinstance(record, dict):
        for key in path:
            record = record[int(key)] if isinstance(record, list) else (record or {}).get(key)
        return record
    if isinstance(tree, _Leaf):
        return tree.decode(record[tree.place])
    if isinstance(tree, dict):
        return {key: _value(child, path, record) for key, child in tree.items()}
    return None if tree is None else [_value(child, path, record) for child in tree]


# Serializers


def _number(kind: str, data: bytes) -> Any:
    return as_python(np.frombuffer(data, kind).reshape(()))


def _array(types: dict[int, str], data: bytes) -> np.ndarray:
    """Decode an array after its type, rank and shape. Newer tensors have those big-endian."""
    order = "<" if max(struct.unpack_from("<II", data)) <= _MOST_AXES else ">"
    kind, axes = struct.unpack_from(f"{order}II", data)
    shape = struct.unpack_from(f"{order}{axes}I", data, 8)
    return np.frombuffer(data[8 + 4 * axes :], types[kind]).reshape(shape)


def _flat_array(kind: str, data: bytes) -> np.ndarray:
    return np.frombuffer(data, kind)


def _decode_json(data: bytes) -> Any:
    """Decode litdata's `json`: either JSON, or its own packing with a tag byte for each value."""
    return json.loads(data) if data[0] > 32 else _read_tagged(Forwards(io.BytesIO(data)))


def _read_tagged(file: Forwards) -> Any:
    def size() -> int:
        return int.from_bytes(file.read(4), "little")

    def text() -> str:
        return file.read(size()).decode()

    match tag := file.read(1)[0]:
        case 0:
            return json.loads(text())
        case 1:
            return [text() for _ in range(size())]
        case 2 | 3 | 4:
            kind = np.dtype(("i8", "f8", "?")[tag - 2])
            return np.frombuffer(file.read(size() * kind.itemsize), kind).tolist()
        case 5:
            return {text(): _read_tagged(file) for _ in range(size())}
        case 6:
            rows, keys = size(), [text() for _ in range(size())]
            return [{key: _read_tagged(file) for key in keys} for _ in range(rows if keys else 0)]
        case 7 | 17:
            return text()
        case 8 | 18:
            return _number("i8", file.read(8))
        case 9 | 19:
            return _number("f8", file.read(8))
        case 10 | 20:
            return _number("?", file.read(1))
        case 11 | 16:
            return None
    raise ValueError(f"no value has the tag {tag}")


# The kind of column that each serializer gives, and what decodes its bytes.
_SERIALIZERS: dict[str, tuple[str, Callable[[bytes], Any]]] = {
    **dict.fromkeys(("str", "text"), ("text", bytes.decode)),
    **{
        name: (_SCALARS[name], partial(_number, _SCALARS[name]))
        for name in ("int", "float", "bool")
    },
    **dict.fromkeys(("bytes", "file", "pdf", "mesh", "nifti"), ("bytes", bytes)),
    **dict.fromkeys(("jpeg", "image", "tiff", "tifffile"), ("image", bytes)),
    **dict.fromkeys(("audio", "video"), ("recording", bytes)),
    "pil": ("image", image_of_pixels),
    "jpeg_array": ("images", listed_files),
    "numpy": ("array", partial(_array, _NUMPY)),
    "tensor": ("array", partial(_array, _TORCH)),
    "json": ("json", _decode_json),
    "pickle": ("json", pickles.loads_as_json),
}


def _serializer(stated: str, column: str) -> tuple[str, Callable[[bytes], Any]]:
    name, _, detail = stated.partition(":")
    if name in _SERIALIZERS:
        return _SERIALIZERS[name]
    types = {"no_header_numpy": _NUMPY, "no_header_tensor": _TORCH}.get(name, {})
    if detail.isdecimal() and int(detail) in types:
        return "array", partial(_flat_array, types[int(detail)])
    raise _unsupported_error(f"Column {column!r:.80} has the serializer {stated!r:.80}")


FORMAT = Format(
    name="litdata",
    priority=22,
    evidence="an index.json lists litdata's chunks",
    recognise=lambda files, _: any(
        '"chunk_bytes"' in head and _LISTS_CHUNKS.search(head)
        for head in record_shards.heads(files)
    ),
    read=lambda files, _: record_shards.read("litdata", files, _Index, _shards_in, _is_shard),
    options=record_shards.OPTIONS,
    claimed=lambda files, _: record_shards.claimed(files, _is_shard),
)
