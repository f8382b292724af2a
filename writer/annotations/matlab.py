"""Arrays of numbers in a MAT-file of version 5 to 7, as streams, and small arrays of structs.

SciPy would load one whole, and SVHN's largest takes 1.6 GB.
"""

import io
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from shards.errors import SourceError
from shards.storage import Storage

from . import classic

_HEADER_BYTES = 128
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # The header's end: a version and a mark.
_MATRIX, _COMPRESSED = 14, 15
_TYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}
_NUMBER_CLASSES = range(6, 16)
_STRUCT, _TEXT = 2, 4  # Classes too.
_WIDE_TEXT = (4, 17)  # The types with two bytes for a character.
_LONGEST_FIELD = 4096  # Of an array's flags, shape or name, or of a struct's member.
_MOST_MEMBERS = 1 << 16

T = TypeVar("T")


class Array(NamedTuple):
    """An array whose values follow in `file`, the first index changing fastest."""

    shape: tuple[int, ...]
    dtype: np.dtype  # As stored: MATLAB keeps small whole doubles as bytes.
    file: IO[bytes]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Element(io.RawIOBase):
    """The contents of one of a file's elements, inflated if need be."""

    def __init__(self, file: IO[bytes], stored_bytes: int, compressed: bool) -> None:
        self._file, self._stored = file, stored_bytes
        self._inflater = zlib.decompressobj() if compressed else None
        self.left: float = math.inf  # How many more bytes it may give.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self.left:
            self._take(8)  # Past the padding lies the checksum.
            if self._take(1):
                raise EOFError("more follows the array")
            return 0
        data = self._take(int(min(len(buffer), self.left)))
        self.left -= len(data)
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        if self._inflater is None:
            return self._stored_bytes(size)
        data = b""
        while len(data) < size and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._stored_bytes(1 << 16)
            more = self._inflater.decompress(packed, size - len(data))
            if not (packed or more):
                if data:
                    break
                raise EOFError("it ends early")
            data += more
        return data

    def _stored_bytes(self, size: int) -> bytes:
        data = self._file.read(min(size, self._stored))
        self._stored -= len(data)
        return data


@contextmanager
def array(storage: Storage, name: str, variable: str) -> Iterator[Array]:
    """Open the array of numbers that has this name."""
    with storage.open(name) as file:
        yield _find_variable(storage, name, file, variable, _read_array)


def structs(storage: Storage, name: str, variable: str) -> list[dict[str, str | int | None]]:
    """Read a small array of structs. A member that is neither text nor an integer is None."""
    with storage.open(name) as file:
        return _find_variable(storage, name, file, variable, _read_structs)


def _find_variable(
    storage: Storage,
    name: str,
    file: IO[bytes],
    variable: str,
    read: Callable[[_Element, str, int, str], T | None],
) -> T:
    url, length = storage.url(name), storage.size(name)
    order = _BYTE_ORDERS.get(file.read(_HEADER_BYTES)[_HEADER_BYTES - 4 :])
    if order is None:
        raise SourceError(
            f"{url} is not a MAT-file of version 5 to 7. Download it again, or save with -v7."
        )
    at = _HEADER_BYTES
    while at + 8 <= length:
        file.seek(at)
        kind, size = struct.unpack(f"{order}II", file.read(8))
        at += 8 + size
        if kind in (_MATRIX, _COMPRESSED):
            try:
                found = read(_Element(file, size, kind == _COMPRESSED), order, kind, variable)
            except (EOFError, KeyError, ValueError, struct.error, zlib.error):
                raise classic.damaged(url, f"it is cut or damaged before {variable}") from None
            if found:
                return found
    cut = f"it is cut short: it has {length:,} bytes of at least {at:,}"
    what = "array of numbers" if read is _read_array else "structs"
    raise classic.damaged(url, cut if at > length else f"it has no {what} named {variable}")


def _read_tag(file: Any, order: str) -> tuple[int, int, int]:
    """Read the type, size and padding of the next field. A small one has a tag of 4 bytes."""
    (first,) = struct.unpack(f"{order}I", file.read(4))
    if first >> 16:
        return first & 0xFFFF, first >> 16, -(first >> 16) % 4
    (size,) = struct.unpack(f"{order}I", file.read(4))
    return first, size, -size % 8


def _read_field(file: Any, order: str) -> tuple[int, bytes]:
    code, size, padding = _read_tag(file, order)
    if size > _LONGEST_FIELD:
        raise ValueError(size)
    return code, file.read(size + padding)[:size]


def _read_array_header(file: Any, order: str) -> tuple[int, tuple[int, ...], bytes]:
    """Read an array's class, shape and name."""
    (flags,) = struct.unpack_from(f"{order}I", _read_field(file, order)[1])
    if flags & 0xFF not in (*_NUMBER_CLASSES, _STRUCT, _TEXT):
        return 0, (), b""
    shape = tuple(np.frombuffer(_read_field(file, order)[1], f"{order}u4").tolist())
    return flags & 0xFF, shape, _read_field(file, order)[1]


def _read_array(element: _Element, order: str, kind: int, variable: str) -> Array | None:
    if kind == _COMPRESSED and _read_tag(element, order)[0] != _MATRIX:
        return None
    holds, shape, name = _read_array_header(element, order)
    if holds not in _NUMBER_CLASSES or name != variable.encode():
        return None
    code, element.left, _ = _read_tag(element, order)
    found = Array(shape, np.dtype(order + _TYPES[code]), io.BufferedReader(element))
    if found.size * found.dtype.itemsize != element.left:
        raise ValueError(shape)
    return found


def _read_structs(
    element: _Element, order: str, kind: int, variable: str
) -> list[dict[str, str | int | None]] | None:
    if kind == _COMPRESSED and _read_tag(element, order)[0] != _MATRIX:
        return None
    holds, shape, name = _read_array_header(element, order)
    if holds != _STRUCT or name != variable.encode():
        return None
    (width,) = struct.unpack(f"{order}I", _read_field(element, order)[1])
    text = _read_field(element, order)[1]
    members = [text[at : at + width].strip(b"\0").decode() for at in range(0, len(text), width)]
    if not 0 < math.prod(shape) * len(members) <= _MOST_MEMBERS:
        raise ValueError(shape)
    return [
        {member: _member_value(_read_field(element, order)[1], order) for member in members}
        for _ in range(math.prod(shape))
    ]


def _member_value(data: bytes, order: str) -> str | int | None:
    if not data:
        return None
    holds, shape, _ = _read_array_header(file := io.BytesIO(data), order)
    if holds == _TEXT and all(shape):
        code, text = _read_field(file, order)
        wide = "utf-16-le" if order == "<" else "utf-16-be"
        return text.decode(wide if code in _WIDE_TEXT else "utf-8", "replace")
    if holds in _NUMBER_CLASSES and set(shape) == {1}:
        code, value = _read_field(file, order)
        (number,) = np.frombuffer(value, order + _TYPES[code]).tolist()
        return int(number) if float(number).is_integer() else None
    return None
