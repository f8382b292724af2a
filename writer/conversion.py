"""`convert`: from data as it lies to one dataset for each split."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shards.checks import choice
from shards.storage import Location
from shards.writer import jobs, parts, sources, tasks
from shards.writer.shard import BLOCK_SIZE, SHARD_SIZE, Packing
from shards.writer.sources.base import Options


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
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> jobs.Result:
    """Convert a path, URL, glob, list of them, or Dataset. Nothing is published unless all is well.

    It takes the options of `shards convert`. `progress=None` shows a bar on a terminal. After a
    failure, the same call keeps the finished shards and does the rest.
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
        choice("An option of convert", name, [f.name for f in dataclasses.fields(Options)])
    wanted = Options(storage_options=storage_options, **options)
    with sources.read(src, wanted, settings.check_destination().url()) as source:
        identity = repr(dataclasses.replace(wanted, storage_options=None))
        run = jobs.run_whole if part is None else parts.run_part
        cut = partial(tasks.cut, shard_bytes=settings.packing.shard_bytes)
        return run(source, jobs.open_targets(source, identity, settings), cut, True, settings)
