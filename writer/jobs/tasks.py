"""Work for many processes: items are cut into tasks, and each task writes its own shards.

The cut depends on the items alone, so the bytes do not depend on who runs which task. A task
never replaces a file, so it may run twice, even at the same time.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa

from shards.errors import ConflictError, NotFoundError, SampleError, SourceError
from shards.format import blocks
from shards.format.columnar import NUMBER_DIGITS, Layout
from shards.format.labels import Renumbering
from shards.storage import Storage

from .. import file_names
from ..output.columnar_shard import ColumnarShardWriter, RowBlock
from ..output.encoding import Encoded, Encoder
from ..output.shard import Packing, ShardWriter, Written
from . import fingerprints, receipts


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
Make = Callable[[Any], Iterable[Record | RowBlock | Problem]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all the tasks of a dataset share."""

    storage: Storage
    name: str  # Starts the names of its receipts.
    first: int  # The number of task 0's shard.
    token: str  # From the job's note. It changes after a clean, which invalidates old receipts.
    # The file names that a cleaner may yet remove, which must not be used.
    condemned: frozenset[str]
    excludes_rivals: bool
    packing: Packing
    make: Make
    skip: bool
    schema: pa.Schema
    omitted: set[str]  # Columns that are not filled from the samples' files.
    # Maps the source's labels to those of the dataset that is appended to.
    renumbering: Renumbering
    basis: str  # A digest of what `make` knows about the whole source, such as column types.
    sized: bool  # Whether the items' sizes were known, so that a task fits one shard.
    keeps_earlier_work: bool
    layout: Layout | None  # Set only for a columnar dataset.
    first_number: int  # The key of its first new row, if the keys number the rows.

    def shard_writer(self, file: IO[bytes], path: str) -> Any:
        if self.layout is None:
            return ShardWriter(file, path, self.packing, self.schema)
        return ColumnarShardWriter(file, path, self.packing, self.layout, self.first_number)


class Label(NamedTuple):
    """The place of a task in its split."""

    section: int | None  # None if the split has only one.
    number: int  # Within the section.


class Task(NamedTuple):
    label: Label
    items: list[Item]


class Outcome(NamedTuple):
    label: Label
    name: str  # The name of its receipt.
    receipt: receipts.Receipt
    done: int  # The sum of its items' `encode_samples`.
    kept: bool  # Whether an earlier run had finished it.


def cut(items: Iterable[Item], shard_bytes: float) -> Iterator[list[Item]]:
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


def receipt_name(job: Job, task: Task) -> str:
    """Name a task's receipt after a digest of everything that its samples depend on."""
    values = [item.value for item in task.items]
    files = None if job.sized else [fingerprints.of_file(value) for value in values]
    shared = job.first_number, job.token, job.renumbering, job.basis
    digest = fingerprints.of_values((values, files, shared))
    return f"{job.name}-task-{task.label.section or 0}-{task.label.number}-{digest}"


def run(job: Job, task: Task) -> Outcome:
    """Write a task's shards, unless a receipt shows that the same items have been written."""
    name = receipt_name(job, task)
    done = sum(item.samples for item in task.items)
    receipt = receipts.load(job.storage, name) if job.keeps_earlier_work else None
    usable = receipt is not None and job.condemned.isdisjoint(w.shard.path for w in receipt.written)
    if receipt is not None and usable and (job.skip or not receipt.skipped):
        return Outcome(task.label, name, receipt, done, True)
    for attempt in file_names.attempts(job.excludes_rivals):
        with suppress(ConflictError):  # Another file has that name, and may yet be published.
            receipt = _write_shards(job, task, attempt)
            break
    assert receipt is not None
    receipts.save(job.storage, name, receipt)
    return Outcome(task.label, name, receipt, done, False)


def _write_shards(job: Job, task: Task, attempt: int) -> receipts.Receipt:
    written, skipped = receipt = receipts.Receipt([], [])
    max_bytes = float("inf") if job.sized and job.layout is None else job.packing.shard_bytes
    number, *within = (place for place in task.label if place is not None)
    with closing(encode_samples(job, task, skipped)) as encoded:
        sample = next(encoded, None)
        while sample is not None:
            path = job.packing.shard_name(job.first + number, [*within, len(written)], attempt)
            if path in job.condemned:
                raise job.storage.conflict(path)
            try:
                with job.storage.create(path) as file:
                    shard = job.shard_writer(file, path)
                    while sample and (
                        shard.raw_size + sample.size <= max_bytes or not shard.raw_size
                    ):
                        shard.add(sample)
                        sample = next(encoded, None)
                    written.append(shard.finish())
            except ConflictError:
                if not _is_already_stored(job.storage, written[-1]):
                    raise
    return receipt


def _is_already_stored(storage: Storage, written: Written) -> bool:
    """Whether the same shard is already stored, by a run that stopped before its receipt."""
    path, spans = written.shard.path, written.blocks[["offset", "size", "checksum"]].tolist()
    try:
        return storage.size(path) == written.shard.size and all(
            blocks.checksum(storage.read(path, start, size)) == checksum
            for start, size, checksum in spans
        )
    except NotFoundError:
        return False


def encode_samples(
    job: Job, task: Task, skipped: list[tuple[str, str]]
) -> Generator[Encoded | RowBlock, None, None]:
    """Yield a task's samples, encoded. With `job.skip`, bad input is added to `skipped`."""

    def leave_out(where: str, reason: str, cause: BaseException | None = None) -> None:
        if not job.skip:
            way = "--on-error skip" if job.sized else "on_error='skip'"
            message = f"{where}: {reason.rstrip('.')}. Mend it, or leave it out with {way}."
            raise _LocatedError(message) from cause
        skipped.append((where, reason))

    encode = Encoder(job.schema, job.omitted, job.renumbering).encode
    for item in task.items:
        try:
            for made in job.make(item.value):
                try:
                    if isinstance(made, Problem):
                        leave_out(*made)
                    elif isinstance(made, RowBlock):
                        yield made.renumbered(job.layout, job.renumbering)
                    else:
                        yield _offset_numeric_key(encode(*made), job.first_number)
                except SampleError as error:
                    leave_out(item.where, str(error))
        except _LocatedError:
            raise
        except (SampleError, SourceError, NotFoundError) as error:
            leave_out(item.where, str(error), error.__cause__)


def _offset_numeric_key(sample: Encoded, first: int) -> Encoded:
    """Continue the dataset's numbering for a row whose key is its number in the source."""
    if first and len(sample.key) >= NUMBER_DIGITS and sample.key.isdecimal():
        sample.key = f"{int(sample.key) + first:0{NUMBER_DIGITS}d}"
    return sample


class _LocatedError(SourceError):
    """An error whose message already says where the bad input is."""
