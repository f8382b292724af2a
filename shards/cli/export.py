"""`shards export`."""

import json
from typing import Annotated

import typer

from shards.cli.common import (
    DataOption,
    DatasetArgument,
    JsonFlag,
    StorageOptions,
    VersionOption,
    say,
    storage_options,
)


def export(
    dataset: DatasetArgument,
    out: Annotated[str, typer.Argument(help="A .parquet file, or else a folder, on this machine.")],
    version: VersionOption = None,
    data: DataOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that are in OUT.")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a dataset's samples to a Parquet file, or to a folder of files."""
    from shards.reader.tools import export as exporting

    options = storage_options(storage_option)
    done = exporting.export(
        dataset, out, version=version, data=data, overwrite=overwrite, storage_options=options
    )
    for note in done.notes:
        say(note)
    say(f"Exported {done.samples:,} samples to {done.out}.")
    if as_json:
        print(json.dumps(done._asdict(), indent=2))
