"""The protocol buffer `tf.Example`: named lists of bytes, floats or integers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shards.errors import SourceError
from shards.storage import Storage
from shards.writer.sources import tfrecord_file
from shards.writer.tasks import Problem

BYTES, FLOATS, INTEGERS = "bytes", "floats", "integers"

_KINDS = {1: BYTES, 2: FLOATS, 3: INTEGERS}
_VARINT, _SIZED, _FIXED32 = 0, 2, 5  # Wire types.
_VARINT_BYTES = 10


class Feature(NamedTuple):
    kind: str | None  # None if the writer set no list at all.
    values: list[Any]


Example = dict[str, Feature]


class Parsed(NamedTuple):
    number: int  # In its file, from 1.
    size: int
    example: Example


def examples(storage: Storage, name: str) -> Iterator[Parsed | Problem]:
    """The examples in a file, with a Problem in place of each bad record."""
    for record in tfrecord_file.records(storage, name):
        if isinstance(record, Problem):
            yield record
            continue
        number, payload = record
        try:
            yield Parsed(number, len(payload), parse(payload))
        except SourceError as error:
            yield Problem(f"{storage.url(name)}, record {number}", str(error))


def parse(payload: bytes) -> Example:
    """The features of a record. A field that `tf.Example` lacks is refused, not passed over."""
    example = {}
    try:
        for _, features in _messages(memoryview(payload), 1):
            for _, entry in _messages(features, 1):
                parts = list(_messages(entry, 2))
                name = [b"", *(bytes(part) for field, part in parts if field == 1)][-1]
                example[name.decode()] = _feature([p for field, p in parts if field == 2])
    except (IndexError, ValueError) as error:
        reason = "it ends inside a number" if isinstance(error, IndexError) else error
        raise SourceError(f"it is not a tf.Example ({reason})") from None
    return example


def _feature(messages: list[memoryview]) -> Feature:
    feature = Feature(None, [])
    for field, listed in (each for message in messages for each in _messages(message, 3)):
        if feature.kind != _KINDS[field]:
            feature = Feature(_KINDS[field], [])
        single = {FLOATS: _FIXED32, INTEGERS: _VARINT}.get(_KINDS[field])
        for _, data in _messages(listed, 1, single):
            if feature.kind == BYTES:
                feature.values.append(bytes(data))
            elif feature.kind == FLOATS:
                feature.values.extend(np.frombuffer(data, "<f4").tolist())
            else:
                feature.values.extend(_integers(data))
    return feature


def _messages(
    data: memoryview, last_field: int, single: int | None = None
) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. A list of numbers may also hold them one by one."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire = tag >> 3, tag & 7
        if not 1 <= field <= last_field or wire not in (_SIZED, single):
            raise ValueError(f"it has an unknown field {field}, as a tf.SequenceExample would")
        if wire == _SIZED:
            size, at = _varint(data, at)
        else:
            size = 4 if wire == _FIXED32 else _varint(data, at)[1] - at
        if at + size > len(data):
            raise ValueError("a field is longer than what holds it")
        yield field, data[at : at + size]
        at += size


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for place in range(_VARINT_BYTES):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("a number is too long")


def _integers(data: memoryview) -> list[int]:
    if len(data) <= 64:  # NumPy pays only for long lists, such as tokens.
        values, at = [], 0
        while at < len(data):
            value, at = _varint(data, at)
            values.append((value + 2**63) % 2**64 - 2**63)
        return values
    codes = np.frombuffer(data, np.uint8)
    lengths = np.diff(np.flatnonzero(codes < 0x80), prepend=-1)
    if codes[-1] >= 0x80 or lengths.max() > _VARINT_BYTES:
        raise ValueError("a number is cut or too long")
    starts = np.cumsum(lengths) - lengths
    shifts = 7 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    bits = (codes & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return list(np.bitwise_or.reduceat(bits, starts).view(np.int64).tolist())
