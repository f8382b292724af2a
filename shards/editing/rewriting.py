"""Rewriting the samples of one index part, in their own shards or in a computed field's.

Only the blocks that hold a changed sample are written, as a patch of their shard. The whole shard
is written again, with its other blocks copied, if it is small, if less than half would stay in use,
or if it holds long recordings. A recording is copied only if some sample still refers to it.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from shards.format import blocks, computed, index, tar
from shards.format.blocks import Block, Sample
from shards.format.columnar import Layout
from shards.format.computed import Layer
from shards.format.manifest import Patch, Shard
from shards.format.recordings import framing
from shards.reader.order.arrays import Ints, edges_of, run_edges, slices
from shards.writer.output.new_files import NewBlock, write_shard
from shards.writer.transaction import Transaction

from . import columnar_blocks
from .changes import Fields, rows_within

_THREADS = 4
_LEAST_PATCHED_RAW_BYTES = 4 << 20
_MOST_PATCHED_BYTES = 256 << 20  # Cleaning holds such a file in memory to erase its old blocks.
_MOST_PATCHES = 8


@dataclass(kw_only=True)
class Rewrite:
    """The change to one layer. Rows and blocks are counted from the part's first."""

    transaction: Transaction
    samples: Layer  # The samples' own shards, which say what the blocks are.
    old: Layer
    is_computed: bool
    layout: Layout | None = None  # If the layer is columnar.
    kept: np.ndarray  # For each row, whether it stays in the dataset.
    updates: dict[int, Fields]  # The updates to this layer's fields, by row.
    outdated: np.ndarray | None = None  # For each row, whether `incoming` takes its place.
    incoming: Layer | None = None  # Shards that are written already.
    # For each changed block, how many samples have gained each field, or lost it.
    _gains: list[Counter[str]] = field(default_factory=list)

    @property
    def gains(self) -> Counter[str]:
        """After `run`: by how much each field's count of samples has grown."""
        total: Counter[str] = Counter()
        for gains in self._gains:
            total.update(gains)
        return total

    def run(self) -> Layer:
        """Write the changed blocks, and return the layer as it is afterwards."""
        old, incoming, sizes = self.old, self.incoming, self.samples.blocks["samples"]
        self._starts, self._updated = edges_of(sizes), np.array(sorted(self.updates), np.int64)
        self._surviving = old.present & self.kept
        if self.outdated is not None:
            self._surviving &= ~self.outdated
        surviving = computed.counts_by_block(self._surviving, sizes)
        shards, table, present = list(old.shards), old.blocks.copy(), self._surviving.copy()
        changed = (surviving != table["samples"]) & (surviving > 0)
        table[surviving == 0] = 0
        if incoming is not None:
            arriving = incoming.blocks["samples"] > 0
            changed |= arriving & (surviving > 0)
            table[arriving] = incoming.blocks[arriving]
            table["shard"][arriving] += len(shards)
            shards += incoming.shards
            present |= incoming.present
        for row, fields in self.updates.items():
            changed[self._starts.searchsorted(row, "right") - 1] = True
            present[row] = not self.is_computed or None not in fields.values()
        counts = computed.counts_by_block(present, sizes)
        if not self.is_computed:
            # Read emptied blocks too, to subtract their fields from the counts.
            changed |= surviving == 0
        stale = changed | _blocks_of_broken_shards(table, shards)
        owners = self._shards_to_patch()
        marks = np.diff(owners, prepend=-2) | np.diff(self.samples.blocks["shard"], prepend=-1)
        spans = slices(np.append(np.flatnonzero(marks), len(owners)))
        spans = [span for span in spans if stale[span].any()]

        def write(span: slice) -> tuple[Shard, np.ndarray] | None:
            sample_shard = self.samples.shards[self.samples.blocks["shard"][span.start]]
            base = old.shards[owners[span.start]] if owners[span.start] >= 0 else None
            rows, used = table[span].copy(), counts[span] > 0
            staying = used & ~changed[span]
            if base is None or not _can_patch(base, rows[staying]):
                base, staying = None, np.zeros_like(staying)
            elif len(base.patches or ()) >= _MOST_PATCHES:
                staying &= rows["offset"] < base.size
            compression, fresh = (base or sample_shard).compression, used & ~staying
            numbers = np.flatnonzero(~staying) + span.start
            contents, shard = self._new_blocks(numbers, changed, table, shards, compression), None
            if sample_shard.recordings and not self.is_computed:
                shelf = framing.plain_shelf(self.transaction.storage, sample_shard)
                contents = (block._replace(shelf=shelf) for block in contents)
            if fresh.any():
                kind = "field" if self.is_computed else "shard"
                shard, rows[fresh] = write_shard(self.transaction, kind, compression, contents)
                self.transaction.unpublished.add(shard.path)
            else:
                list(contents)  # There is nothing to write, but there are fields to count.
            if base is not None:
                return _add_patch(base, rows[used], fresh[used], shard)
            row_bytes = None if self.is_computed else sample_shard.row_bytes
            return None if shard is None else (replace(shard, row_bytes=row_bytes), rows[used])

        with ThreadPoolExecutor(_THREADS, "shards-rewrite") as threads:
            results = list(threads.map(write, spans))
        for span, written in zip(spans, results, strict=True):
            table[span] = 0
            if written is not None:
                written[1]["shard"] = len(shards)
                shards.append(written[0])
                table[span][counts[span] > 0] = written[1]
        table = table[computed.counts_by_block(self.kept, sizes) > 0]
        return _renumber_shards(Layer(shards, table, present[self.kept]))

    def _shards_to_patch(self) -> Ints:
        """For each block, return the old shard that it would patch, or -1.

        A block that a computed field did not have joins a neighbour's shard. Where new shards are
        incoming, all those that cover one shard of samples become one.
        """
        owners = np.full(len(self.old.blocks), -1)
        for span in slices(run_edges(self.samples.blocks["shard"])):
            used = np.flatnonzero(self.old.blocks["samples"][span])
            if len(used) and not (self.incoming and self.incoming.blocks["samples"][span].any()):
                nearest = used.searchsorted(np.arange(span.stop - span.start), "right") - 1
                owners[span] = self.old.blocks["shard"][span][used[nearest.clip(0)]]
        return owners

    def _new_blocks(
        self,
        numbers: Ints,
        changed: np.ndarray,
        table: np.ndarray,
        shards: list[Shard],
        compression: str,
    ) -> Iterator[NewBlock]:
        for number in numbers.tolist():
            if changed[number] and self.layout is not None:
                yield from self._rewrite_columnar_block(number, self.layout, compression)
            elif changed[number]:
                if samples := self._rewrite_samples(number):
                    yield NewBlock.of(samples)
            elif (block := Block(*table[number].item())).samples:
                shard = shards[block.shard]
                stored, raw = blocks.read(self.transaction.storage, shard, block)
                yield NewBlock(
                    raw, block.samples, stored if shard.compression == compression else None
                )

    def _rewrite_columnar_block(
        self, number: int, layout: Layout, compression: str
    ) -> Iterator[NewBlock]:
        block, storage = Block(*self.old.blocks[number].item()), self.transaction.storage
        shard, rows = self.old.shards[block.shard], range(*self._starts[number : number + 2])
        _, raw = blocks.read(storage, shard, block)
        with blocks.naming(storage, shard, block):
            before = layout.decode(raw, block.samples)
        updated = rows_within(self._updated, rows).tolist()
        updates = {place: self.updates[rows.start + place] for place in updated}
        after = columnar_blocks.apply_updates(
            before, updates, self.kept[rows.start : rows.stop], layout
        )
        self._gains.append(gains := Counter(layout.field_counts(after)))
        gains.subtract(layout.field_counts(before))
        if len(after):
            stem = tar.members(raw, 0).names[0].decode(errors="replace").partition(".")[0]
            raw = layout.encode(after, stem, compression, layout.mostly_unique(after))
            yield NewBlock(raw, len(after))

    def _rewrite_samples(self, number: int) -> list[Sample]:
        before = self._read_block(self.old, number)
        after = {row: sample for row, sample in before.items() if self._surviving[row]}
        if self.incoming is not None:
            after |= self._read_block(self.incoming, number)
        for row in filter(self.updates.__contains__, range(*self._starts[number : number + 2])):
            references = {framing.MARK + name: None for name in self.updates[row]}
            fields = after.get(row, {}) | references | self.updates[row]
            after[row] = {name: data for name, data in fields.items() if data is not None}
        gains = Counter(framing.field_of(name) for sample in after.values() for name in sample)
        gains.subtract(framing.field_of(name) for sample in before.values() for name in sample)
        del gains["__key__"]
        self._gains.append(gains)
        return [after[row] for row in sorted(after) if len(after[row]) > 1]

    def _read_block(self, layer: Layer, number: int) -> dict[int, Sample]:
        """Read the samples that a layer has in a block, by row."""
        block, storage = Block(*layer.blocks[number].item()), self.transaction.storage
        if not block.samples:
            return {}
        shard, rows = layer.shards[block.shard], np.arange(*self._starts[number : number + 2])
        _, raw = blocks.read(storage, shard, block)
        with blocks.naming(storage, shard, block):
            samples = blocks.samples(raw, block.samples)
        return dict(zip(rows[layer.present[rows]].tolist(), samples, strict=True))


def _can_patch(shard: Shard, staying: np.ndarray) -> bool:
    """Whether a shard is worth patching, given the blocks that would stay in use."""
    in_use = staying["size"][staying["offset"] < shard.size].sum()
    large = shard.raw_size >= _LEAST_PATCHED_RAW_BYTES and not shard.recordings
    return bool(large and shard.size <= min(_MOST_PATCHED_BYTES, 2 * in_use))


def _add_patch(
    shard: Shard, table: np.ndarray, fresh: np.ndarray, patch: Shard | None
) -> tuple[Shard, np.ndarray]:
    """Return a shard and its block table after the `fresh` blocks have moved to a new patch."""
    starts = edges_of(np.array([file.size for file in shard.files]))
    file_numbers = np.where(fresh, -1, starts.searchsorted(table["offset"], "right") - 1)
    patches, end = [], shard.size
    for number, earlier in enumerate(shard.patches or (), 1):
        if (in_patch := file_numbers == number).any():
            table["offset"][in_patch] += end - starts[number]
            patches.append(earlier)
            end += earlier.size
    if patch is not None:
        table["offset"][fresh] += end
        patches.append(Patch(patch.path, patch.size))
    sizes = {"samples": int(table["samples"].sum())}
    sizes["raw_size"] = int(table["raw_size"].sum()) + len(tar.END_MARKER)
    return replace(
        shard, patches=tuple(patches), digest=blocks.patched_digest(table), **sizes
    ), table


def _blocks_of_broken_shards(table: np.ndarray, shards: list[Shard]) -> np.ndarray:
    """Mark the blocks whose shard has lost other blocks, or is interleaved with another shard."""
    used = table["samples"] > 0
    numbers = table["shard"][used]
    samples = np.bincount(numbers, table["samples"][used], len(shards))
    runs = np.bincount(numbers[run_edges(numbers)[:-1]], minlength=len(shards))
    broken = (samples != [shard.samples for shard in shards]) | (runs > 1)
    marks = np.zeros(len(table), bool)
    marks[used] = broken[numbers]
    return marks


def _renumber_shards(layer: Layer) -> Layer:
    """Drop a layer's unused shards, and number the others in the order of their blocks."""
    used = layer.blocks["samples"] > 0
    numbers = layer.blocks["shard"][used]
    edges = run_edges(numbers)
    layer.blocks["shard"][used] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    return layer._replace(shards=[layer.shards[number] for number in numbers[edges[:-1]]])


def join_layers(runs: dict[int, Layer], span: slice, starts: np.ndarray) -> Layer:
    """Join the `runs` that start in a part's `span` of blocks into one layer.

    `starts` has the first row of each of these blocks within the part, and then its size.
    """
    whole = Layer([], np.zeros(len(starts) - 1, index.BLOCK_ROW), np.zeros(starts[-1], bool))
    for first in sorted(runs.keys() & range(span.start, span.stop)):
        run, first = runs[first], first - span.start
        target = whole.blocks[first : first + len(run.blocks)]
        target[:] = run.blocks
        target["shard"] += len(whole.shards)
        whole.shards.extend(run.shards)
        whole.present[starts[first] :][: len(run.present)] = run.present
    return whole
