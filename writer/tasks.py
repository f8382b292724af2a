"""Work for many processes: items are cut into tasks, and each task becomes one shard.

The cut depends on the items alone, so the bytes do not depend on who runs which task.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from shards.errors import NotFoundError, SampleError, SourceError
from shards.format import index
from shards.storage import Storage
from shards.writer.encoding import Encoded, Encoder
from shards.writer.shard import Packing, ShardWriter, Written


class Item(NamedTuple):
    """A piece of the input, from which any number of samples are made."""

    where: str  # For messages: a file, and a line or record in it.
    size: int  # About how many tar bytes its samples take: 1 KiB a field more than the contents.
    value: Any  # What `make` gets, in another process.
    samples: int = 1  # About how many it gives, for the progress bar.


class Problem(NamedTuple):
    """Something in the input that cannot become a sample."""

    where: str
    reason: str


Record = tuple[Mapping[str, Any], Mapping[str, Any] | None]  # A sample and its columns.
Make = Callable[[Any], Iterable[Record | Problem]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all the tasks of a dataset share."""

    storage: Storage
    packing: Packing
    make: Make
    skip: bool
    schema: pa.Schema = index.SAMPLE_SCHEMA


class Task(NamedTuple):
    number: int  # Of its shard.
    items: list[Item]


class Outcome(NamedTuple):
    written: Written
    skipped: list[Problem]
    done: int  # The sum of its items' `samples`.


def cut(items: Iterable[Item], shard_bytes: int) -> Iterator[list[Item]]:
    """Group consecutive items into about a shard's worth each."""
    group: list[Item] = []
    size = 0
    for item in items:
        if group and size + item.size > shard_bytes:
            yield group
            group, size = [], 0
        group.append(item)
        size += item.size
    if group:
        yield group


def run(job: Job, task: Task) -> Outcome:
    """Write one task's shard."""
    path = job.packing.shard_name(task.number)
    encoder = Encoder(job.schema)
    skipped = []
    with job.storage.create(path) as file:
        shard = ShardWriter(file, path, job.packing, job.schema)
        for item in task.items:
            for made in _made(job.make, encoder, item):
                if isinstance(made, Encoded):
                    shard.add(made)
                elif job.skip:
                    skipped.append(made)
                else:
                    raise SourceError(
                        f"{made.where}: {made.reason.rstrip('.')}. "
                        "Mend it, or leave it out with --on-error skip."
                    )
        written = shard.finish()
    return Outcome(written, skipped, sum(item.samples for item in task.items))


def _made(make: Make, encoder: Encoder, item: Item) -> Iterator[Encoded | Problem]:
    try:
        for made in make(item.value):
            try:
                yield made if isinstance(made, Problem) else encoder.encode(*made)
            except SampleError as error:
                yield Problem(item.where, str(error))
    except (SampleError, SourceError, NotFoundError) as error:
        yield Problem(item.where, str(error))
