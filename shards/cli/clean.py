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
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """List the files of overwritten versions and unfinished jobs."""
    from shards.writer import leftovers

    found = leftovers.clean(dataset, remove=remove, storage_options=storage_options(storage_option))
    names, size = [entry.name for entry in found], sum(entry.size for entry in found)
    if as_json:
        print(json.dumps({"files": names, "size": size, "removed": remove}, indent=2))
    elif names:
        print("\n".join(names))
    if remove or not names:
        say(f"Removed {len(names):,} files, {amount(size)}." if names else "Nothing is left over.")
        return
    say(f"{len(names):,} files, {amount(size)}, are no part of the dataset. Use --remove.")
    if any(name.startswith(leftovers.JOB) for name in names):
        say("Some belong to a job that is running, or that a rerun would finish.")
