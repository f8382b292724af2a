"""What an epoch will be like, worked out from its plan without reading a sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shards.errors import NoSuchKeyError
from shards.format import index

from ..dataset.view import View
from ..order.arrays import Ints, edges_of, is_among, narrow
from ..order.bucket_packing import volume
from ..order.position import Layout, Portion, Position, Seat
from ..stream.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Figures for one epoch. None where the index lacks the columns."""

    steps: int
    samples: int
    repeated: int  # Batches that only repeat a sample, to keep a rank in step.
    batch_size: dict[str, float]
    padding: float | None  # The share of the padded batches that holds no data.
    balance: float  # A step's mean cost over its largest, averaged over the steps.
    window: int
    lanes: int | None  # None with buckets.
    bytes_by_rank: list[int]
    stored_bytes: int  # Of the blocks that hold the samples, once for each pass over them.
    classes_per_batch: float | None
    classes_per_shuffled_batch: float | None  # The same batch sizes, after a full shuffle.
    # How far the labels' shares in a batch stray from those in the epoch, where a full shuffle has
    # 1. `step_stray` is the same for all ranks' batches together, which decide the gradient.
    batch_stray: float | None
    step_stray: float | None


@dataclass(frozen=True, kw_only=True)
class PackingForecast:
    """Figures for one source of a packed stream."""

    documents: int
    tokens: int  # In one pass, without those that are lost.
    sequences: int
    fill: float  # The share of those sequences that is no padding.
    empty: int  # Documents.
    oversize: int  # Documents that are truncated or dropped.
    lost_tokens: int
    share: float  # Of an epoch's tokens.
    steps: float  # Its share of an epoch's steps.
    passes: float  # Over it in an epoch.


class Occurrence(NamedTuple):
    """Where a sample comes."""

    step: int
    rank: int
    place: int  # In that rank's batch.


def forecast(schedule: Schedule, layout: Layout, epoch: int, padded_by: Sequence[str]) -> Forecast:
    """Run every rank's plan for an epoch. Batches count as padded along the columns `padded_by`."""
    planner, catalog = schedule.planner, schedule.gatherer.catalog
    start = planner.settled(schedule.start_of(layout, epoch), layout)
    steps, view = planner.remaining(start, layout), schedule.gatherer.rows.view
    packed = schedule.gatherer.pack is not None
    extents = [] if packed else _complete_columns(view, padded_by)
    classes = [] if packed else _complete_columns(view, ["cls"])
    classes = [narrow(np.unique(each, return_inverse=True)[1]) for each in classes]
    sizes, costs = np.zeros((layout.ranks, steps), np.int64), np.zeros((layout.ranks, steps))
    labels, reads, data = [], [], 0.0
    for rank in range(layout.ranks):
        in_memory: np.ndarray = np.zeros(0, np.int64)
        fetched = [in_memory]
        for first, portion in _portions(schedule, start, layout, rank):
            rows, span = portion.ids % catalog.rows, slice(first, first + len(portion.sizes))
            sizes[rank, span] = costs[rank, span] = portion.sizes
            if extents and len(rows):
                with_samples = np.flatnonzero(portion.sizes)
                starts = edges_of(portion.sizes)[with_samples]
                costs[rank, with_samples + first] *= volume(
                    [np.maximum.reduceat(e[rows], starts) for e in extents]
                )
                data += volume([extent[rows] for extent in extents]).sum()
            labels += [each[rows] for each in classes]
            needed = np.unique(catalog.first_ids(portion.ids))
            fetched.append(np.setdiff1d(needed, in_memory))
            in_memory = np.intersect1d(np.union1d(in_memory, needed), portion.kept)
        reads.append(np.concatenate(fetched))
    filled, loads = (
        sizes[sizes > 0] if sizes.any() else sizes.sum(keepdims=True),
        costs[:, costs.any(axis=0)],
    )
    stored = _block_bytes(schedule)
    mixing = (
        _mixing_figures(np.concatenate(labels), sizes) if labels and sizes.any() else [None] * 4
    )
    return Forecast(
        steps=steps,
        samples=int(sizes.sum()),
        repeated=int((sizes == 0).sum()),
        batch_size={"least": int(filled.min()), "mean": filled.mean(), "most": int(filled.max())},
        padding=1 - data / costs.sum() if data else None,
        balance=float((loads.mean(axis=0) / loads.max(axis=0)).mean()) if loads.size else 1.0,
        window=layout.window,
        lanes=sum(start.lanes) or None,
        bytes_by_rank=[int(stored.read[catalog.blocks_of(fetched)].sum()) for fetched in reads],
        stored_bytes=int(stored.share[catalog.blocks_of(np.unique(np.concatenate(reads)))].sum()),
        classes_per_batch=mixing[0],
        classes_per_shuffled_batch=mixing[1],
        batch_stray=mixing[2],
        step_stray=mixing[3],
    )


def packing_forecast(schedule: Schedule, steps: int) -> list[PackingForecast]:
    """Work out what each source gives in a packed stream's epoch of some steps."""
    sequences, pack = schedule.selection.sequences, schedule.gatherer.pack
    assert sequences is not None and pack is not None
    shares = schedule.planner.schedule[0].shares
    counts = np.array([source.sequences.edges[-1] for source in sequences.packed])
    tokens = np.array([source.sequences.tokens for source in sequences.packed])
    passes = np.array(shares) * counts.sum() / np.maximum(counts, 1)
    return [
        PackingForecast(
            documents=len(source.lengths),
            tokens=int(tokens[n]),
            sequences=int(counts[n]),
            fill=float(tokens[n] / max(counts[n] * pack.length, 1)),
            empty=source.empty,
            oversize=source.oversize,
            lost_tokens=source.lost_tokens,
            share=float(passes[n] * tokens[n] / max(passes @ tokens, 1)),
            steps=shares[n] * steps,
            passes=float(passes[n]),
        )
        for n, source in enumerate(sequences.packed)
    ]


def occurrences(schedule: Schedule, layout: Layout, epoch: int, key: str) -> list[Occurrence]:
    """Find every place in an epoch at which the sample with a key comes, or a piece of it."""
    view, sequences = schedule.gatherer.rows.view, schedule.selection.sequences
    rows = np.flatnonzero(pc.equal(view.columns(["key"])["key"], key).to_numpy())
    if not len(rows):
        raise NoSuchKeyError(f"The stream has no sample with the key {key!r}.")
    catalog, start, found = schedule.gatherer.catalog, schedule.start_of(layout, epoch), []
    near = sequences.blocks_with(rows) if sequences else None
    for rank in range(layout.ranks):
        for first, portion in _portions(schedule, start, layout, rank):
            if sequences is None or near is None:
                hits = np.flatnonzero(is_among(portion.ids % catalog.rows, rows))
            else:
                hits = np.flatnonzero(is_among(catalog.blocks_of(portion.ids), near))
                documents = sequences.documents_of(portion.ids[hits])
                hits = hits[np.array([is_among(each, rows).any() for each in documents], bool)]
            edges = edges_of(portion.sizes)
            for hit, step in zip(hits.tolist(), edges.searchsorted(hits, "right") - 1, strict=True):
                found.append(Occurrence(first + int(step), rank, hit - edges.item(step)))
    return sorted(found)


def _portions(
    schedule: Schedule, start: Position, layout: Layout, rank: int
) -> Iterator[tuple[int, Portion]]:
    """Yield a rank's portions, each with its first step."""
    first = 0
    for portion in schedule.planner.portions(start, layout, Seat(rank)):
        yield first, portion
        first += len(portion.sizes)


class _BlockBytes(NamedTuple):
    """For each of the catalog's blocks: what reading it fetches, and its part of the data."""

    read: Ints
    share: np.ndarray


def _block_bytes(schedule: Schedule) -> _BlockBytes:
    rows, sequences = schedule.gatherer.rows, schedule.selection.sequences
    blocks = rows.stored_blocks(np.arange(len(rows.catalog.sample_bytes)))
    read = np.concatenate([store.blocks["size"] for store in rows.view.stores])[blocks]
    share = read / np.bincount(blocks)[blocks]  # Weights and scattered views visit a block again.
    if rows.view.segments is not None:  # Of a long recording, only its segments are fetched.
        parts = np.diff(rows.catalog.starts) * rows.catalog.sample_bytes.astype(np.int64)
        read, share = (np.where(rows.has_references(), parts, each) for each in (read, share))
    if sequences is None:
        return _BlockBytes(read, share)
    firsts, stops = sequences.stored_spans()
    before, shares_before = edges_of(read), np.append(0, share.cumsum())
    return _BlockBytes(
        before[stops] - before[firsts], np.diff(shares_before[firsts], append=shares_before[-1])
    )


def _complete_columns(view: View, names: Sequence[str]) -> list[np.ndarray]:
    """Read some columns, or none unless every sample has them all."""
    tabled = [name for store in view.stores for name in store.names.tabled]
    absent = set(index.SAMPLE_SCHEMA.names).difference(view.column_names, tabled)
    if absent.union(*(store.unmeasured for store in view.stores)).intersection(names):
        return []  # Every stored index has these, but Parquet's footers do not.
    columns = view.columns(names).columns
    if not len(view) or any(column.null_count for column in columns):
        return []
    return [narrow(column.to_numpy()) for column in columns]


def _mixing_figures(labels: np.ndarray, sizes: Ints) -> list[float | None]:
    """Return a Forecast's last four figures. The labels come rank after rank, as in `sizes`."""
    batches = np.repeat(np.arange(sizes.size), sizes.ravel())
    shuffled = np.random.default_rng(0).permutation(labels)
    counts = [
        len(_count_pairs(each, batches)[0]) / np.count_nonzero(sizes) for each in (labels, shuffled)
    ]
    return [*counts, _stray(labels, batches), _stray(labels, batches % sizes.shape[1])]


def _count_pairs(labels: np.ndarray, groups: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the group and the label of each pair that occurs, and how often it does."""
    kinds = int(labels.max()) + 1
    cells, counts = np.unique(groups * kinds + labels.astype(np.int64), return_counts=True)
    return cells // kinds, cells % kinds, counts


def _stray(labels: np.ndarray, groups: Ints) -> float | None:
    """Measure how far the labels' shares in some groups stray from those overall.

    This is the root of Pearson's chi-squared, over its mean in a full shuffle.
    """
    (owners, kinds, counts), total = _count_pairs(labels, groups), len(labels)
    sizes, frequencies = np.bincount(groups), np.bincount(labels.astype(np.int64))
    freedom = int(np.count_nonzero(sizes) - 1) * int(np.count_nonzero(frequencies) - 1)
    if not freedom:
        return None
    squared = total * max((counts / sizes[owners] * counts / frequencies[kinds]).sum() - 1, 0)
    return float(np.sqrt(squared / (freedom * total / (total - 1))))
