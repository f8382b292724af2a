"""Reading the samples of shards that have long recordings, through the cache if there is one."""

import pickle
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shards.format import blocks, columns, media
from shards.format.blocks import Block
from shards.format.columns import MISSING, Columns, SampleList, ScannedBlock
from shards.format.manifest import Shard
from shards.format.recordings import excerpt, framing
from shards.format.recordings.excerpt import Excerpt, excerpt_of
from shards.lazy import cached_property
from shards.storage import Storage

from . import field_sources
from .block_reader import BlockReader
from .cache import Cache
from .usage import UsageMeter


@dataclass(frozen=True, eq=False)
class FrameReader:
    """Fetches a recording's frames as blocks are fetched. It goes to a worker with each batch."""

    storage: Storage
    cache: Cache | None
    whole_shards: Cache | None

    def __call__(
        self, shard: Shard, table: np.ndarray, run: slice, meter: UsageMeter | None
    ) -> bytes:
        reader = BlockReader(self.storage, [shard], table, False, self.cache, self.whole_shards)
        return reader.fetch(list(map(Block._make, table[run].tolist())), meter)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_once, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.storage, self.cache, self.whole_shards))


@lru_cache(maxsize=1024)
def _unpickle_once(data: bytes) -> FrameReader:
    """Unpickle once in each process, so that connections last from one batch to the next."""
    return FrameReader(*pickle.loads(data))


def samples_with_excerpts(
    reader: BlockReader, frames: FrameReader, request: field_sources.Request
) -> ScannedBlock:
    """A FieldSource like `tar_samples`. No recording is fetched: an Excerpt stands for each."""
    shard = reader.shards[reader.table["shard"][request.blocks.start]]
    if shard.recordings is None:
        return field_sources.tar_samples(reader, request)
    _, samples = reader.read(request.blocks.start, blocks.samples, request.meter)
    shelf = framing.Shelf(shard, reader.storage.url(shard.path), frames)
    resolved = (shelf.resolved(samples[row], request.meter) for row in request.rows.tolist())
    return SampleList(columns.selected(sample, request.selector) for sample in resolved)


def ready_to_decode(
    scanned: ScannedBlock, count: int, segments: pa.Table | None, meter: UsageMeter | None
) -> ScannedBlock:
    """Cut a stream's scanned rows to their segments, and fetch the bytes of the short sounds."""
    found, has_gaps = columns.gather([scanned] * count, np.arange(count), release=False)
    found = found if segments is None else as_segments(found, segments)
    for values in found.values():
        excerpt.fetch_together(excerpt.among(values), meter)
    return SampleList(columns.samples_of(found, has_gaps))


def as_segments(found: Columns, segments: pa.Table) -> Columns:
    """Give some samples' columns the keys and the times that rows of `View.segments` name."""
    keys, starts, ends = (segments[name].to_pylist() for name in ("key", "start", "end"))
    for field, values in found.items():
        if (medium := media.of_field(field)) in media.RECORDED:
            found[field] = [
                value
                if start is None or value is MISSING
                else _cut_excerpt(medium, value, key, start, end)
                for value, key, start, end in zip(
                    values, found["__key__"], starts, ends, strict=True
                )
            ]
    return found | {"__key__": keys}


def _cut_excerpt(
    medium: Any, value: bytes | Excerpt, key: str, start: float, end: float
) -> Excerpt:
    part = excerpt_of(medium, value).part(start, end)
    part.name = part.name or key
    return part


def metered(found: Columns) -> list[Excerpt]:
    """Replace a batch's excerpts by copies that share a new meter, and return the copies."""
    meter, copies = UsageMeter(), []

    def with_meter(value: Any) -> Any:
        if isinstance(value, Excerpt):
            copies.append(value := replace(value, meter=meter))
        return list(map(with_meter, value)) if isinstance(value, list) else value

    for field, values in found.items():
        if (media.of_field(field) or media.BY_PLURAL.get(field)) in media.RECORDED:
            found[field] = with_meter(values)
    return copies
