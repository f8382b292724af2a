"""`shards history`."""

import json
from contextlib import suppress
from datetime import UTC, datetime

from shards.cli.common import (
    JsonFlag,
    StorageOptions,
    WrittenDatasetArgument,
    printable,
    storage_options,
)


def history(
    dataset: WrittenDatasetArgument,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """List the versions of a dataset that still open, oldest first."""
    from shards.errors import NotFoundError
    from shards.format import manifest, versions
    from shards.storage import open_storage
    from shards.writer.file_names import number_of

    storage = open_storage(dataset, storage_options(storage_option))
    kept, entries = versions.kept(storage), []
    for version, found in kept.items():
        # No manifest holds a time, since the same input must give the same bytes. A first
        # version's copy may have been stored later, so its newest index file counts too.
        names = [versions.name_of(version), *[manifest.NAME] * (version == max(kept))]
        if version == 1:
            names += sorted((file.path for file in manifest.index_files(found)), key=number_of)[-1:]
        times = []
        for name in names:
            with suppress(NotFoundError):
                times.append(storage.modified(name))
        time = min(filter(None, times), default=None)
        entries.append(
            {
                "version": version,
                "time": time and datetime.fromtimestamp(int(time), UTC).isoformat(),
                "samples": found.samples,
                "content_id": found.content_id,
                "change": found.change,
            }
        )
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    print(f"{'version':>7}  {'stored (UTC)':16}  {'samples':>13}  change")
    for entry in entries:
        shown = str(entry["time"] or "")[:16].replace("T", " ")
        change = " ".join(str(entry["change"] or "").split())
        print(printable(f"{entry['version']:>7}  {shown:16}  {entry['samples']:>13,}  {change}"))
