"""`convert`: from data as it lies to one dataset for each split."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from shards.checks import choice
from shards.storage import Location, open_storage

from . import parts, sources
from . import run as jobs
from .dry_run import outline
from .jobs import tasks
from .jobs.team import Team
from .options import Options
from .output.publish import checked_metadata
from .output.shard import BLOCK_SIZE, SHARD_SIZE, Packing
from .source import Source

_log = logging.getLogger("shards.convert")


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
    engine: str = "local",
    part: Sequence[int] | None = None,
    on_error: str = "raise",
    progress: bool | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> jobs.Result:
    """Convert files, or data that is in Python, to a dataset. The format is recognised.

    Nothing is published unless all is well, and data that would be passed over is an error. After
    a failure, the same call keeps the finished shards and does the rest.

    Args:
        src: A path, URL, glob or list of them; a `Dataset`; a Hugging Face dataset or dataset dict;
            a pandas or Polars frame; an Arrow table; or a map-style torch dataset.
        dst: A folder or URL. Of several splits, each goes to `dst/<split>`.
        mode, compression, shard_size, block_size, metadata, storage_options: As for a Writer.
        workers: How many processes to use. By default, one for each core.
        engine: "local", or "ray" for a Ray cluster.
        part: `(i, n)` does the ith of n shares, as in an array job. `shards.commit` then publishes.
        on_error: "raise", or "skip" to leave out what cannot be read.
        progress: Whether to show a bar. By default, only on a terminal.
        dry_run: Write nothing, and only describe what would be written.
        options: The other options of `shards convert`, such as `split="val"`, `max_side=512` or
            `exclude=["drafts", "*.csv"]`.

    Returns:
        A Result, with the datasets and what became of each file. A dry run logs its `warnings`.

    Example:
        >>> done = shards.convert("photos/", "data/small", max_side=512)
        >>> done.datasets, done.files
    """
    settings = jobs.Settings(
        dst=dst,
        mode=mode,
        packing=Packing.of(compression, shard_size, block_size),
        metadata=metadata,
        workers=workers,
        engine=engine,
        part=part,
        on_error=on_error,
        progress=progress,
        storage_options=storage_options,
    )
    for name in options:
        known = [f.name for f in dataclasses.fields(Options) if f.name != "packing"]
        choice("An option of convert", name, known)
    read_options = Options(storage_options=storage_options, packing=settings.packing, **options)
    root = open_storage(dst, storage_options) if dry_run else settings.check_destination()
    if dry_run:
        with sources.read(src, read_options, root.url()) as source:
            return _with_file_account(_dry_run_result(source), source)
    identity = repr(dataclasses.replace(read_options, storage_options=None))
    team = Team(
        on_ray=engine == "ray",
        workers=workers,
        part=None if part is None else (int(part[0]), int(part[1])),
        destination=root,
        options=repr((identity, mode, part and int(part[1]), checked_metadata(metadata))),
    )

    @contextmanager
    def open_source() -> Iterator[tuple[Source, list[jobs.Target]]]:
        with sources.read(src, read_options, root.url(), team) as source:
            source.account.check(source.chosen)
            yield source, jobs.open_targets(source, identity, settings)

    cut = partial(tasks.cut, shard_bytes=settings.packing.shard_bytes)
    if part is not None:
        done, full_source = parts.run_part(open_source, team, cut, True, settings)
        return done if full_source is None else _with_file_account(done, full_source)
    with open_source() as (source, targets):
        return _with_file_account(jobs.run_whole(source, targets, cut, True, settings), source)


def _dry_run_result(source: Source) -> jobs.Result:
    problems: list[tasks.Problem] = []
    outlines = [outline(split, problems) for split in source.splits]
    return jobs.Result(
        format=source.format, datasets={}, skipped=problems, notes=source.notes, outlines=outlines
    )


def _with_file_account(done: jobs.Result, source: Source) -> jobs.Result:
    """Add to a result what became of each of the source's files, and log any warnings."""
    groups = source.account.groups(source.chosen, (problem.where for problem in done.skipped))
    notes = done.notes + [str(group) for group in groups if not group.used]
    done = dataclasses.replace(done, why=source.why, files=groups, notes=notes)
    for warning in done.warnings:
        _log.warning("%s", warning)
    return done
