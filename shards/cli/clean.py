"""`shards clean`."""

import json
from typing import Annotated

from shards.cli.common import (
    JsonFlag,
    StorageOptions,
    WrittenDatasetArgument,
    amount,
    option,
    say,
    storage_options,
)


def clean(
    dataset: WrittenDatasetArgument,
    remove: Annotated[bool, option("Remove them.", "--remove")] = False,
    keep: Annotated[int, option("How many of the latest versions to spare.", min=1)] = 1,
    unfinished: Annotated[
        bool, option("Also take the work of jobs that may still be running.", "--unfinished")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """List the files of earlier versions, and of jobs that have stopped."""
    from shards.writer import leftovers, notes

    options = storage_options(storage_option)
    found = leftovers.clean(
        dataset, remove=remove, keep=keep, unfinished=unfinished, storage_options=options
    )
    names, size = [entry.name for entry in found], sum(entry.size for entry in found)
    if as_json:
        print(json.dumps({"files": names, "size": size, "removed": remove}, indent=2))
    elif names:
        print("\n".join(names))
    if remove or not names:
        say(f"Removed {len(names):,} files, {amount(size)}." if names else "Nothing is left over.")
        return
    say(f"{len(names):,} files, {amount(size)}, belong to no version that is kept. Use --remove.")
    if any(name.startswith(notes.JOB) for name in names):
        say("Some belong to a job that a rerun would finish.")
