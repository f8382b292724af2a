"""The samples that a worker holds, to be handed on in any order.

Small samples wait as Arrow columns. A Python object that has waited through a window is out of
the processor's cache, which costs more than all the reading.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shards.format.blocks import Sample

from ..plan.arrays import Ints

Samples: TypeAlias = pa.RecordBatch | list[Sample]

_QUICK = (pa.large_binary(), pa.large_string(), pa.string(), pa.int64(), pa.uint64(), pa.float64())


class ShuffleBuffer:
    def __init__(self) -> None:
        self._ids = np.empty(0, np.int64)
        self._held: pa.RecordBatch | np.ndarray = np.empty(0, object)

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Ints, pieces: Sequence[Samples]) -> None:
        every: list[Any] = [piece for piece in (self._held, *pieces) if len(piece)]
        self._ids = np.concatenate([self._ids, ids])
        if all(isinstance(p, pa.RecordBatch) and p.schema == every[0].schema for p in every):
            (self._held,) = pa.Table.from_batches(every).combine_chunks().to_batches()
        else:
            self._held = np.concatenate([np.fromiter(as_list(piece), object) for piece in every])

    def places_of(self, ids: Ints) -> Ints:
        order = self._ids.argsort(kind="stable")
        places = np.empty_like(ids)
        rising = ids.argsort()  # A search for ids in their own order would miss the cache.
        places[rising] = order[self._ids[order].searchsorted(ids[rising])]
        return places

    def take(self, places: Ints) -> list[Sample]:
        """Some samples, each of which can be taken once."""
        if isinstance(self._held, pa.RecordBatch):
            return as_list(self._held.take(places))
        samples, self._held[places] = self._held[places].tolist(), None
        return samples

    def forget(self, places: Ints) -> None:
        """Close the gaps that these samples have left."""
        kept = np.delete(np.arange(len(self)), places)
        self._ids, self._held = self._ids[kept], self._held.take(kept)


def as_list(samples: Samples | np.ndarray) -> list[Sample]:
    if not isinstance(samples, pa.RecordBatch):
        return list(samples)
    found: list[Sample] = [{"__key__": key} for key in _values(samples["__key__"])]
    for name in samples.schema.names[1:]:
        for sample, value in zip(found, _values(samples[name]), strict=True):
            sample[name] = value
    return found


def _values(column: pa.Array) -> list[object]:
    if column.type in _QUICK and not column.null_count:
        return column.to_numpy(zero_copy_only=False).tolist()
    return column.to_pylist()
