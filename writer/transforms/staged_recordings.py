"""The long recordings of staged samples, which wait in a hidden shard beside their run."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from shards.errors import ConflictError
from shards.format import manifest
from shards.format.recordings import framing
from shards.format.recordings.excerpt import Excerpt, among
from shards.storage import Storage

from ..output.encoding import Encoded
from ..output.shard import BlockWriter

SHARD = "__shard__"  # A staged row's column for that shard, as a manifest would list it.
SEGMENT_OF = "__segment_of__"  # Its column for the id of its recording, if the row is a segment.

_REFERENCE = 1  # The code of MessagePack's extension that stands for a recording in a staged row.


def bytes_in_memory(sample: Encoded) -> int:
    """Return a sample's size without the recordings, which are not in memory."""
    if not (sample.shape.is_recorded and any(among(sample.contents))):
        return sample.size
    return sum(len(value) for value in sample.contents if not isinstance(value, Excerpt))


def store_recordings(
    storage: Storage, name: str, samples: Sequence[Encoded]
) -> dict[str, pa.Array]:
    """Move the samples' long recordings to a file, and leave references in their place.

    Returns the columns to add to the staged rows.
    """
    if not any(sample.shape.is_recorded and any(among(sample.contents)) for sample in samples):
        return {}
    ids: list[Any] = [None] * len(samples)
    # After a conflict, an earlier run of the task has written the same bytes.
    with suppress(ConflictError), storage.create(name) as file:
        writer = BlockWriter(file, name, "none")
        for row, sample in enumerate(samples):
            for place, value in enumerate(sample.contents):
                if isinstance(value, Excerpt):
                    field = sample.shape.fields[place]
                    reference = writer.recordings.reference(sample.key, field, value)
                    sample.contents[place] = msgspec.msgpack.Ext(_REFERENCE, reference)
                    ids[row] = value.span and msgspec.json.decode(reference)["recording"]
        shard = msgspec.msgpack.encode(writer.finish()[0])
    return {SHARD: pa.array([shard] * len(samples)), SEGMENT_OF: pa.array(ids, pa.string())}


def resolve_references(storage: Storage, shard: bytes, sample: dict[str, Any]) -> dict[str, Any]:
    """Replace each reference in a staged sample with an Excerpt of its recording."""
    shelf = framing.plain_shelf(storage, msgspec.msgpack.decode(shard, type=manifest.Shard))
    for field, value in sample.items():
        if isinstance(value, msgspec.msgpack.Ext):
            sample[field] = shelf.excerpt(field, bytes(value.data))
    return sample
