"""Writing a source in random order.

Files that can be read one by one are sorted by `shuffle_rank` beforehand. Any other source is
sorted outside memory, by a random rank for each sample:

1. Each task stages its samples in a run, whose pieces are *buckets* by the ranks' first byte.
2. A bucket that is too large for a shard is staged again, by the next byte.
3. A task gathers some neighbouring buckets from all runs, sorts them, and writes a shard.

So a process holds about a shard, and reads each piece once. One round serves 256 shards, and two
serve 65,536.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from shards.format import index

from ..jobs import tasks
from ..jobs.tasks import Item, Job, Problem, Record
from ..output.columnar_shard import RowBlock
from . import staging
from .staged_recordings import SEGMENT_OF
from .staging import RANK, Piece, Run

_BUCKET_BITS = 8


class _ShardPieces(NamedTuple):
    """The pieces that make a shard."""

    pieces: list[Piece]
    first: int  # The position of their first sample in the split.
    block_rows: int


def shuffle_rank(key: str, seed: int) -> bytes:
    """Return a key's rank in the random order. It is a hash, since NumPy's shuffles may change."""
    return xxh3_128_digest(f"{seed}/{key}".encode(errors="surrogateescape"))


def rank_and_bucket(
    seed: int, place: tuple[int | None, ...], tables: Sequence[pa.Table]
) -> Iterator[tuple[int, pa.Table]]:
    """Give each row a random rank, and yield the rows by bucket.

    The ranks come from RandomState, whose streams NumPy has frozen.
    """
    table = index.stack(tables).replace_schema_metadata()
    state = np.random.RandomState(np.frombuffer(shuffle_rank(str(place), seed), "<u4"))
    ranks = np.frombuffer(state.bytes(8 * len(table)), "<u8")
    if SEGMENT_OF in table.column_names:  # The segments of a recording share a rank, and a shard.
        ranks = ranks.copy()
        for row, recording in enumerate(table[SEGMENT_OF].to_pylist()):
            if recording is not None:
                ranks[row] = int.from_bytes(shuffle_rank(recording, seed)[:8])
    return _rows_by_bucket(table.append_column(RANK, pa.array(ranks)), 0)


def plan_shards(
    job: Job, runs: Sequence[Run], map_in_order: Callable[..., Iterable[list[Piece]]]
) -> Iterator[list[Item]]:
    """Yield the items of each task that writes a shard, after splitting oversize buckets.

    `map_in_order` maps a function over items on the job's workers.
    """
    buckets = _pieces_by_bucket(piece for run in runs for piece in run.pieces)
    max_bytes = job.packing.shard_bytes
    for depth in range(1, 64 // _BUCKET_BITS):
        large = [
            n
            for n, group in enumerate(buckets)
            if _total_bytes(group) > max_bytes and _total_samples(group) > 1
        ]
        if not large:
            break
        work = [
            (n, group)
            for n in large
            for group in _join_groups([[piece] for piece in buckets[n]], max_bytes)
        ]
        finer: dict[int, list[Piece]] = {}
        staged = map_in_order(partial(_split_bucket, job, depth), [pieces for _, pieces in work])
        for (number, _), pieces in zip(work, staged, strict=True):
            finer.setdefault(number, []).extend(pieces)
        divided = (
            _pieces_by_bucket(finer[n]) if n in finer else [group]
            for n, group in enumerate(buckets)
        )
        buckets = [bucket for parts in divided for bucket in parts]
    problems = [item for run in runs for item in run.problems()]
    block_rows, first = max((run.block_rows for run in runs), default=0), 0
    for pieces in _join_groups(buckets, max_bytes):
        gathering, count = _ShardPieces(pieces, first, block_rows), _total_samples(pieces)
        yield [*problems, Item(pieces[0].file, _total_bytes(pieces), gathering, count)]
        problems, first = [], first + count
    if problems:
        yield problems


def read_shuffled(
    job: Job, gathering: _ShardPieces | Problem
) -> Iterator[Record | RowBlock | Problem]:
    """Yield the samples of one item of `plan_shards`, sorted by rank."""
    if isinstance(gathering, Problem):
        yield gathering
        return
    table = index.stack(staging.read(job.storage, job.layout, gathering.pieces)).combine_chunks()
    order = np.argsort(table[RANK].to_numpy(), kind="stable")
    count = -(-len(order) // gathering.block_rows)
    for start, stop in pairwise(len(order) * n // count for n in range(count + 1)):
        rows = table.take(order[start:stop])
        yield from staging.samples_of(job.storage, rows, job.layout, gathering.first + start)


def _split_bucket(job: Job, depth: int, pieces: list[Piece]) -> list[Piece]:
    table = index.stack(staging.read(job.storage, job.layout, pieces))
    return staging.store(job, _rows_by_bucket(table, depth))


def _rows_by_bucket(table: pa.Table, depth: int) -> Iterator[tuple[int, pa.Table]]:
    table, bits = table.combine_chunks(), np.uint64(_BUCKET_BITS)
    buckets = table[RANK].to_numpy() << bits * np.uint64(depth) >> np.uint64(64) - bits
    order = np.argsort(buckets.astype(np.uint8), kind="stable")
    numbers, starts = np.unique(buckets[order], return_index=True)
    for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=True):
        yield number, table.take(rows)


def _pieces_by_bucket(pieces: Iterable[Piece]) -> list[list[Piece]]:
    bucket = attrgetter("bucket")
    return [list(group) for _, group in groupby(sorted(pieces, key=bucket), bucket)]


def _join_groups(groups: Iterable[list[Piece]], max_bytes: int) -> Iterator[list[Piece]]:
    """Join consecutive groups of pieces, up to `max_bytes` each."""
    for items in tasks.cut((Item("", _total_bytes(group), group) for group in groups), max_bytes):
        yield [piece for item in items for piece in item.value]


def _total_bytes(pieces: list[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _total_samples(pieces: list[Piece]) -> int:
    return sum(piece.samples for piece in pieces)
