"""A sample, checked and turned into tar members and an index row."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import pyarrow as pa

from shards.errors import SampleError
from shards.format import fields, images, index, keys, tar

_FIELD_NAME = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]{0,99}")
_KEY_BYTES = 4096


class Picture(NamedTuple):
    """A main image whose header has been read. It is stored under its real format's extension."""

    data: bytes
    header: images.Header


class Encoded(NamedTuple):
    key: str
    fields: tuple[str, ...]
    names: list[bytes]
    contents: list[bytes]
    columns: dict[str, Any]
    size: int  # In a tar, not counting a PAX header.


class _Shape(NamedTuple):
    """What follows from the names of a sample's fields."""

    fields: tuple[str, ...]
    endings: list[tuple[str, bytes]]
    main: int | None
    cls: int | None


class Encoder:
    """Encodes samples, and refuses one whose columns do not fit those before it."""

    def __init__(self, schema: pa.Schema = index.SAMPLE_SCHEMA) -> None:
        self._schema = schema
        self._shapes: dict[tuple[str, ...], _Shape] = {}
        self._fitting: set[tuple[str, type]] = set()

    def encode(self, sample: Mapping[str, Any], columns: Mapping[str, Any] | None) -> Encoded:
        try:
            key = sample["__key__"]
        except (KeyError, TypeError, IndexError):
            raise SampleError('A sample must be a dict with a "__key__" and its fields.') from None
        try:
            return self._encode(key, sample, columns)
        except SampleError as error:
            raise SampleError(f"Sample {key!r:.200}: {error}.") from error.__cause__

    def _encode(
        self, key: Any, sample: Mapping[str, Any], given: Mapping[str, Any] | None
    ) -> Encoded:
        stem = _stem(key)
        header = None
        if type(picture := sample.get(images.MAIN)) is Picture:
            header = picture.header
            if header.extension in sample:
                raise SampleError(f"it has a main image and a field {header.extension!r} too")
            sample = {name: value for name, value in sample.items() if name != images.MAIN}
            sample[header.extension] = picture.data
        shape = self._shapes.get(tuple(sample)) or self._learn(tuple(sample))
        names, contents, size = [], [], 0
        for field, ending in shape.endings:
            data = sample[field]
            if type(data) is not bytes:
                data = fields.encode(field, data)
            names.append(stem + ending)
            contents.append(data)
            size += tar.RECORD + tar.padded(len(data))
        columns: dict[str, Any] = {}
        if shape.cls is not None:
            columns["cls"] = _class(contents[shape.cls])
        if shape.main is not None:
            # Stored images may be broken or of another kind: those have no size in the index.
            if header is None or shape.fields[shape.main] != header.extension:
                header = _header(contents[shape.main])
            if header is not None:
                columns["width"], columns["height"] = header.width, header.height
        if given:
            self._add_columns(columns, given)
        return Encoded(key, shape.fields, names, contents, columns, size)

    def _learn(self, names: tuple[str, ...]) -> _Shape:
        for name in names:
            if not isinstance(name, str) or not _FIELD_NAME.fullmatch(name):
                raise SampleError(
                    f"{name!r:.200} cannot name a field. Use up to 100 characters, "
                    "without slashes, control characters or a leading dot"
                )
        stored = tuple(sorted(name for name in names if not name.startswith("__")))
        if not stored:
            raise SampleError("it has no field")
        if len({name.lower() for name in stored}) < len(stored):
            raise SampleError("two of its fields differ only in letter case")
        main = images.main_field(stored)
        shape = _Shape(
            stored,
            [(name, f".{name}".encode()) for name in stored],
            None if main is None else stored.index(main),
            stored.index("cls") if "cls" in stored else None,
        )
        if len(self._shapes) < 1024:
            self._shapes[names] = shape
        return shape

    def _add_columns(self, columns: dict[str, Any], given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if hasattr(value, "tolist"):
                value = value.tolist()
            if (name, type(value)) not in self._fitting:
                self._check_column(name, value)
            if type(value) is int and not -(2**63) <= value < 2**63 and not self._unsigned(name):
                raise SampleError(f"column {name!r} holds {value}, which needs more than 64 bits")
            if name not in columns:
                columns[name] = value
            elif value is not None and value != columns[name]:
                raise SampleError(f"its {name} is {columns[name]}, but the column says {value}")

    def _unsigned(self, name: str) -> bool:
        return self._schema.field(name).type == pa.uint64()

    def _check_column(self, name: Any, value: Any) -> None:
        if not isinstance(name, str) or name in ("", "key") or name.startswith("__"):
            raise SampleError(f"{name!r} cannot name a column: 'key' and '__...' are reserved")
        if name in index.SAMPLE_SCHEMA.names and not (value is None or type(value) is int):
            raise SampleError(f"column {name!r} must be a whole number, got {value!r:.80}")
        try:
            kind = pa.int64() if type(value) is int else pa.scalar(value).type
            self._schema = index.unify([self._schema, pa.schema({name: kind})])
        except (pa.ArrowException, SampleError, OverflowError) as error:
            raise SampleError(f"column {name!r} cannot hold {value!r:.80} ({error})") from None
        if not isinstance(value, list | tuple | dict):  # Their type depends on what they hold.
            self._fitting.add((name, type(value)))


def _stem(key: Any) -> bytes:
    if not isinstance(key, str) or not key:
        hint = f", such as {str(key)!r}" if isinstance(key, Integral) else ""
        raise SampleError(f"a key must be text that is not empty{hint}")
    try:
        stem = keys.escape(key).encode()
    except UnicodeEncodeError:
        raise SampleError("its key is not valid Unicode. Rename its file") from None
    if len(stem) > _KEY_BYTES and len(key.encode()) > _KEY_BYTES:
        raise SampleError(f"its key is longer than the limit of {_KEY_BYTES} bytes")
    return stem


def _class(data: bytes) -> int:
    try:
        if -(2**63) <= (number := int(data)) < 2**63:
            return number
    except ValueError:
        pass
    raise SampleError(f"field 'cls' must be a whole number, got {data[:40]!r}")


def _header(data: bytes) -> images.Header | None:
    try:
        return images.read_header(data)
    except SampleError:
        return None
