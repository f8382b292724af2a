"""Receipts: what a finished task stores beside its shards, so that a rerun can skip it."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shards.errors import ConflictError, NotFoundError
from shards.format import index, manifest
from shards.storage import Storage

from ..output.shard import Written

_DIGEST_BYTES = 32


class Receipt(NamedTuple):
    written: list[Written]
    skipped: list[tuple[str, str]]


_Stored = tuple[
    list[tuple[manifest.Shard, bytes, bytes, dict[str, int]]], list[tuple[bytes, bytes]]
]


def put(storage: Storage, name: str, value: Any) -> None:
    """Store a value as MessagePack with a checksum, replacing any file of that name."""
    data = msgspec.msgpack.encode(value)
    for _ in range(2):
        with suppress(ConflictError):
            with storage.create(name) as file:
                file.write(manifest.digest(data).encode() + data)
            return
        storage.delete(name)


def get(storage: Storage, name: str, kind: Any) -> Any:
    """Load what `put` stored, or return None if it is absent or damaged."""
    stored = storage.read_if_present(name) or b""
    data = stored[_DIGEST_BYTES:]
    if manifest.digest(data).encode() == stored[:_DIGEST_BYTES]:
        with suppress(msgspec.MsgspecError):
            return msgspec.msgpack.decode(data, type=kind)
    return None


def save(storage: Storage, name: str, receipt: Receipt) -> None:
    shards = [
        (w.shard, w.blocks.tobytes(), table_to_ipc(w.samples), w.fields) for w in receipt.written
    ]
    put(storage, name, (shards, encode_skipped(receipt.skipped)))


def encode_skipped(skipped: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """Encode the places and reasons of skipped input. A file's name may not be valid Unicode."""
    as_bytes = partial(str.encode, errors="backslashreplace")
    return [(as_bytes(where), as_bytes(why)) for where, why in skipped]


def load(storage: Storage, name: str) -> Receipt | None:
    """Load a receipt, or return None if it is damaged or any of its shards is gone."""
    if (found := get(storage, name, _Stored)) is None:
        return None
    written = [
        Written(shard, np.frombuffer(blocks, index.BLOCK_ROW), table_from_ipc(samples), fields)
        for shard, blocks, samples, fields in found[0]
    ]
    with suppress(NotFoundError):
        if all(storage.size(each.shard.path) == each.shard.size for each in written):
            return Receipt(written, [(where.decode(), why.decode()) for where, why in found[1]])
    return None


def table_to_ipc(table: pa.Table, options: pa.ipc.IpcWriteOptions | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def table_from_ipc(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
