"""The records in a TFRecord file, plain, gzip or zlib, each checked against its CRC32C."""

import struct
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

import google_crc32c
import pyarrow as pa

from shards.errors import SourceError
from shards.storage import Storage

from ...files import compression
from ...jobs.tasks import Problem

_HEADER = struct.Struct("<QI")
_MOST_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 24  # Read in these, so that a false length takes no more than the file has.
_LOST = "so nothing after it can be read"


def looks_right(storage: Storage, name: str) -> bool:
    """Whether a file starts with a record's length and the checksum of that."""
    head = storage.read(name, 0, 4096)
    try:
        return _is_header(head) or _is_header(zlib.decompressobj(47).decompress(head, _HEADER.size))
    except zlib.error:
        return False


def records(storage: Storage, name: str) -> Iterator[tuple[int, bytes] | Problem]:
    """Yield each payload with its number from 1, or a Problem in its place."""
    url = storage.url(name)
    with storage.open(name) as file:
        head = file.read(_HEADER.size)
        file.seek(0)
        stream: Any = file if _is_header(head) else compression.decompressed(file)
        if stream is file and not _is_header(head) and looks_right(storage, name):
            stream = pa.input_stream(file, compression="gzip")  # This reads zlib too.
        for number in count(1):
            try:
                if not (header := stream.read(_HEADER.size)):
                    return
                payload, checksum = _read_payload(stream, header)
            except (SourceError, *compression.DAMAGE) as error:
                ours = isinstance(error, SourceError)
                reason = str(error) if ours else f"the compressed data is cut or damaged, {_LOST}"
                yield Problem(f"{url}, record {number}", reason)
                return
            if checksum == _masked_crc(payload):
                yield number, payload
            else:
                yield Problem(f"{url}, record {number}", "its data fails its checksum")


def _read_payload(stream: Any, header: bytes) -> tuple[bytes, int]:
    header += _read_exactly(stream, _HEADER.size - len(header))
    if not _is_header(header):
        raise SourceError(f"its length fails its checksum (damaged, or no TFRecord), {_LOST}")
    length = _HEADER.unpack(header)[0]
    if length > _MOST_BYTES:
        raise SourceError(f"its {length:,} bytes are over the limit of 1 GiB, {_LOST}")
    return _read_exactly(stream, length), int.from_bytes(_read_exactly(stream, 4), "little")


def _read_exactly(stream: Any, size: int) -> bytes:
    chunks = []
    while size:
        if not (chunk := stream.read(min(size, _CHUNK_BYTES))):
            raise SourceError("the file is cut short inside it")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def _is_header(data: bytes) -> bool:
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == _masked_crc(data[:8])


def _masked_crc(data: bytes) -> int:
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
