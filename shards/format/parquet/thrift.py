"""As much of Thrift's compact protocol as Parquet's footers need.

pyarrow parses footers too. But it does not say where a page index lies, cannot make a footer that
describes only some pages, and aborts the process when it is asked about some damaged chunks.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
_TRUE, _FALSE, _BYTE, _DOUBLE, _SET = 1, 2, 3, 7, 10
FAULTS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)  # What damage causes.
_DEEPEST = 16
# The bytes that announce a PageLocation's three numbers, and the one that ends it.
_PAGE_MARKS = [0x16, 0x15, 0x16, 0]


class Reader:
    """Gives a struct as a dict by field number. For damage it raises one of FAULTS."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def struct(self, depth: int = 0) -> dict[int, Any]:
        if depth > _DEEPEST:
            raise ValueError("it nests too deeply")
        return {number: self.field(kind, depth) for number, kind in self.fields()}

    def fields(self) -> Iterator[tuple[int, int]]:
        """The number and the kind of each field of a struct. The caller reads each one's value."""
        number = 0
        while head := self.data[self.at]:
            self.at += 1
            number = number + (head >> 4) if head >> 4 else self.value(I32)
            yield number, head & 15
        self.at += 1

    def field(self, kind: int, depth: int = 0) -> Any:
        """A field's value. A boolean lies in its kind."""
        return kind == _TRUE if kind in (_TRUE, _FALSE) else self.value(kind, depth)

    def value(self, kind: int, depth: int = 0) -> Any:
        if _BYTE < kind <= I64:
            number = self._varint()
            return (number >> 1) ^ -(number & 1)
        if kind == STRUCT:
            return self.struct(depth + 1)
        if kind in (LIST, _SET) and depth <= _DEEPEST:
            count, kind = self.list_head()
            return [self.value(kind, depth + 1) for _ in range(count)]
        if not _TRUE <= kind <= BINARY:
            raise ValueError(f"it has a value of the unknown kind {kind}")
        size = self._varint() if kind == BINARY else 8 if kind == _DOUBLE else 1
        self.at += size
        return self.data[self.at - size : self.at]

    def list_head(self) -> tuple[int, int]:
        """The length of the list that starts here, and the kind of its elements."""
        head = self.data[self.at]
        self.at += 1
        count = self._varint() if head >> 4 == 15 else head >> 4
        if count > len(self.data) - self.at:
            raise ValueError("a list is longer than its bytes")
        return count, head & 15

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a number has no end")


def page_locations(offset_index: bytes) -> np.ndarray:
    """Return the offset, the size and the first row of each page in an OffsetIndex."""
    reader = Reader(offset_index)
    if next(reader.fields(), None) != (1, LIST):
        raise ValueError("it is no page index")
    count, _ = reader.list_head()
    # Each mark and each number ends with its only byte below 128, so all are decoded at once.
    data = np.frombuffer(offset_index, np.uint8, offset=reader.at).astype(np.int64)
    ends = np.flatnonzero(data < 128)[: 7 * count] + 1
    starts = np.append(0, ends[:-1])
    shifts = 7 * (np.arange(ends[-1]) - np.repeat(starts, ends - starts))
    tokens = np.add.reduceat((data[: ends[-1]] & 127) << shifts, starts).reshape(count, 7)
    if (tokens[:, ::2] != _PAGE_MARKS).any() or (tokens[:, 1::2] & 1).any():
        raise ValueError("it is no list of pages")
    return tokens[:, 1::2] >> 1


def number(value: int) -> bytes:
    """Encode a whole number that is not negative."""
    return _varint(value << 1)


def binary(value: bytes) -> bytes:
    return _varint(len(value)) + value


def list_of(kind: int, elements: Sequence[bytes]) -> bytes:
    count = len(elements)
    head = bytes([count << 4 | kind]) if count < 15 else bytes([0xF0 | kind]) + _varint(count)
    return head + b"".join(elements)


def struct_of(*fields: tuple[int, int, bytes]) -> bytes:
    """Encode a struct from the number, the kind and the encoded value of each field, in order."""
    encoded, last = bytearray(), 0
    for field, kind, value in fields:
        encoded.append((field - last) << 4 | kind)
        encoded += value
        last = field
    return bytes(encoded) + b"\0"


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
