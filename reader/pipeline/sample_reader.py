"""From the planner's ids to samples."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shards.errors import OptionError
from shards.format import images
from shards.format.blocks import Sample

from ..dataset.view import View, chain
from ..plan.arrays import Ints, Purpose, edges_of, generator, run_edges, scramble
from ..plan.packing import AspectPacker
from ..plan.passes import Catalog
from .shuffle_buffer import Samples, as_list
from .stats import UsageMeter

SEED = "__seed__"  # Carries a sample's seed as far as the stages.


class SampleReader:
    """The sources of a stream as one view in stored order, and the fields that it delivers."""

    def __init__(self, sources: Sequence[View], fields: Sequence[str] | None, mixed: bool) -> None:
        self.view = view = chain([source.in_stored_order() for source in sources])
        self.aspects: AspectPacker | None = None
        self._mixed = mixed
        self._blocks: Ints | None = None  # The stored block behind each of the catalog's.
        starts = self._first_rows = view.block_starts
        tables = [store.blocks for store in view.stores]
        sizes = np.concatenate([(t["raw_size"] / t["samples"]).astype(np.float32) for t in tables])
        if view.rows is not None:
            holding = view.block_starts.searchsorted(view.rows, "right") - 1
            starts = run_edges(holding)
            self._blocks = holding[starts[:-1]]
            self._first_rows, sizes = view.block_starts[self._blocks], sizes[self._blocks]
        firsts = starts.searchsorted(edges_of(np.array([len(s) for s in sources]))).tolist()
        self.catalog = Catalog(starts, sizes, list(map(range, firsts, firsts[1:])))
        self._fields, names = _resolve(view, fields)
        self.columns = view.columns(names)

    @property
    def field_names(self) -> list[str]:
        """The stored fields that samples may have."""
        return self.view.field_names if self._fields is None else self._fields

    def prepare(self) -> int:
        """Learn what all workers must agree on. Return how many reads each should have going."""
        _ = [store.whole_shards for store in self.view.stores]
        return max(store.shard_storage.concurrency for store in self.view.stores)

    def stored_blocks(self, blocks: Ints) -> Ints:
        """The view's number of each of the catalog's blocks."""
        return blocks if self._blocks is None else self._blocks[blocks]

    def load(self, block: int, ids: Ints, seed: int | None, meter: UsageMeter | None) -> Samples:
        """Read the samples `ids`, which ascend and lie in one block and one pass."""
        number = int(ids[0]) // self.catalog.positions
        positions = ids - number * self.catalog.positions
        rows = self.view.rows_at(positions)
        samples = self._stored(block, rows - self._first_rows[block], meter)
        extras: dict[str, Any] = {}
        if self.columns.num_columns:
            span = self.columns.slice(positions[0], positions[-1] - positions[0] + 1)
            span = span.take(positions - positions[0])
            extras = {name: span[name].combine_chunks() for name in span.column_names}
        if self._mixed:
            source = next(n for n, own in enumerate(self.catalog.sources) if block in own)
            extras["__source__"] = np.full(len(ids), source)
        if self.aspects is not None:
            samples = as_list(samples)
            for sample, bucket in zip(samples, self.aspects.buckets[positions], strict=True):
                sample["__shape__"] = self.aspects.shapes[bucket]
        if seed is not None:
            extras[SEED] = scramble(rows, _transform_key(seed, number))
        for name, values in extras.items():
            if isinstance(samples, list):
                for sample, value in zip(samples, values.tolist(), strict=True):
                    sample[name] = value
            else:
                samples = samples.append_column(name, pa.array(values))
        return samples

    def _stored(self, block: int, places: Ints, meter: UsageMeter | None) -> Samples:
        """The wanted fields of some of a block's samples."""
        store, number = self.view.home_of(block if self._blocks is None else self._blocks[block])
        raw = store.expanded(number, meter)
        every = np.array_equal(places, np.arange(store.block(number).samples))
        if (small := store.parse_small(number, raw)) is not None:
            if self._fields is not None:
                stored = dict(zip(small.schema.names, small.columns, strict=True))
                small = pa.record_batch(_selected(stored, self._fields))
            return small if every else small.take(places)
        samples = store.parse(number, raw)
        if not every:
            samples = [dict(samples[place]) for place in places.tolist()]  # A row may come twice.
        return samples if self._fields is None else [_selected(s, self._fields) for s in samples]


@lru_cache(maxsize=16)
def _transform_key(seed: int, number: int) -> int:
    return int(generator(seed, Purpose.TRANSFORM, number).randint(1 << 62, dtype=np.int64))


def _resolve(view: View, fields: Sequence[str] | None) -> tuple[list[str] | None, list[str]]:
    """Tell the stored fields from the index columns. A name that is both means the field."""
    if fields is None:
        return None, []
    stored = view.field_names
    if images.main_field(stored) and images.MAIN not in stored:
        stored.append(images.MAIN)
    names = [fields] if isinstance(fields, str) else dict.fromkeys(fields)
    names = [name for name in names if name not in ("__key__", "__source__", "__shape__")]
    for name in names:
        if name not in stored and name not in view.column_names and view.stored_rows:
            raise OptionError(
                f"There is no field or column {name!r}. The fields are {', '.join(stored)}, "
                f"and the columns are {', '.join(view.column_names)}."
            )
    columns = [name for name in names if name not in stored and name in view.column_names]
    return [name for name in names if name in stored], columns


def _selected(sample: Sample, fields: list[str]) -> Sample:
    selected = {"__key__": sample["__key__"]}
    for name in fields:
        if name in sample:
            selected[name] = sample[name]
        elif name == images.MAIN and (main := images.main_field(sample)):
            selected[name] = sample[main]
    return selected
