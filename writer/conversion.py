"""`convert`: from data as it lies to one dataset for each split."""

import dataclasses
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich import progress as bars
from rich.console import Console

from shards.checks import choice, whole
from shards.errors import ConflictError, OptionError, SourceError
from shards.format import index, manifest
from shards.storage import Location, open_storage, within
from shards.writer import engines, sources, tasks
from shards.writer.publishing import MODES, Publication
from shards.writer.shard import BLOCK_SIZE, SHARD_SIZE, Packing
from shards.writer.sources.base import Options, Split


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What a conversion did."""

    format: str
    datasets: dict[str, int]  # The URL of each dataset, and the samples that it now holds.
    skipped: list[tasks.Problem]  # Where and why, for each thing that was left out.
    notes: list[str]  # What was found or assumed.


def convert(
    src: Any,
    dst: Location,
    *,
    mode: str = "create",
    compression: str = "zstd",
    shard_size: int | str = SHARD_SIZE,
    block_size: int | str = BLOCK_SIZE,
    metadata: Mapping[str, Any] | None = None,
    workers: int | None = None,
    on_error: str = "raise",
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Conversion:
    """Convert a path, URL, glob or list of them. Nothing is published unless all goes well.

    It takes the options of `shards convert`. `progress=None` shows a bar on a terminal.
    """
    packing = Packing.of(compression, shard_size, block_size)
    skip = choice("on_error", on_error, ("raise", "skip")) == "skip"
    workers = engines.cores() if workers is None else whole("workers", workers)
    for name in options:
        choice("An option of convert", name, [f.name for f in dataclasses.fields(Options)])
    wanted = Options(storage_options=storage_options, **options)
    root = open_storage(dst, storage_options)
    if choice("mode", mode, MODES) == "create":
        Publication(root, mode)  # Refuses an existing dataset before a long look at the source.
    skipped = []
    with ExitStack() as stack:
        source = stack.enter_context(sources.read(src, wanted))
        if len(source.splits) > 1 and root.read_if_present(manifest.NAME) is not None:
            raise ConflictError(
                f"{root.url()} holds one dataset, but the source has several splits. "
                "Pick one with --split, or choose another destination."
            )
        publications = []
        for split in source.splits:
            location = within(dst, split.name) if len(source.splits) > 1 else dst
            publications.append(Publication(open_storage(location, storage_options), mode))
            stack.callback(publications[-1].abandon)
            _describe(publications[-1], split, metadata)
        bar = stack.enter_context(_progress_bar(progress))
        for split, publication in zip(source.splits, publications, strict=True):
            job = tasks.Job(
                storage=publication.storage,
                packing=packing,
                make=split.make,
                skip=skip,
                schema=split.schema or index.SAMPLE_SCHEMA,
            )
            skipped += _write(split, job, publication, workers, bar)
            publication.prepare()
        datasets = {p.storage.url(): p.commit().samples for p in publications}
    return Conversion(format=source.format, datasets=datasets, skipped=skipped, notes=source.notes)


def _describe(publication: Publication, split: Split, metadata: Mapping[str, Any] | None) -> None:
    before = dict(publication.metadata)
    publication.describe(split.metadata)
    for name, value in before.items():
        if publication.metadata[name] != value:
            raise OptionError(
                f"The source and {publication.storage.url()} differ in {name!r}, so appending "
                "would give their samples different meanings. Convert to a new destination."
            )
    publication.describe(metadata)


def _write(
    split: Split, job: tasks.Job, publication: Publication, workers: int, bar: bars.Progress
) -> list[tasks.Problem]:
    groups = tasks.cut(split.items, job.packing.shard_bytes)
    numbered = (tasks.Task(publication.claim(), items) for items in groups)
    row = bar.add_task(split.name or "samples", total=split.count)
    before = publication.samples
    skipped = []
    with closing(engines.in_order(partial(tasks.run, job), numbered, workers)) as outcomes:
        for outcome in outcomes:
            publication.own(outcome.written.shard.path)
            publication.keys.add_all(outcome.written.samples["key"].to_pylist())
            publication.add(outcome.written)
            skipped += outcome.skipped
            bar.update(row, advance=outcome.done, refresh=True)
    if publication.samples == before and (skipped or not split.may_be_empty):
        first = f" The first to be left out: {': '.join(skipped[0])}" if skipped else ""
        what = f"The split {split.name!r}" if split.name else "The source"
        raise SourceError(f"{what} gave no samples, so nothing was published.{first}")
    return skipped


def _progress_bar(shown: bool | None) -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        auto_refresh=False,  # Its thread could hold a lock just when a worker is forked.
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (sys.stderr.isatty() if shown is None else shown),
    )
