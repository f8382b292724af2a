"""`shards clean`."""

import json
from typing import Annotated

from shards.cli.common import (
    DatasetArgument,
    JsonFlag,
    StorageOptions,
    amount,
    option,
    say,
    storage_options,
)


def clean(
    dataset: DatasetArgument,
    remove: Annotated[bool, option("Remove them. Let no job use them.", "--remove")] = False,
    keep: Annotated[int, option("How many of the latest versions to spare.", min=1)] = 1,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """List the files of earlier versions and unfinished jobs."""
    from shards.writer import leftovers

    options = storage_options(storage_option)
    found = leftovers.clean(dataset, remove=remove, keep=keep, storage_options=options)
    names, size = [entry.name for entry in found], sum(entry.size for entry in found)
    if as_json:
        print(json.dumps({"files": names, "size": size, "removed": remove}, indent=2))
    elif names:
        print("\n".join(names))
    if remove or not names:
        say(f"Removed {len(names):,} files, {amount(size)}." if names else "Nothing is left over.")
        return
    say(f"{len(names):,} files, {amount(size)}, belong to no version that is kept. Use --remove.")
    if any(name.startswith(leftovers.JOB) for name in names):
        say("Some belong to a job that is running, or that a rerun would finish.")
