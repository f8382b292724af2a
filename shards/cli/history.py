"""`shards history`."""

import json
from contextlib import suppress
from datetime import UTC, datetime

from shards.cli.common import DatasetArgument, JsonFlag, StorageOptions, printable, storage_options


def history(
    dataset: DatasetArgument, storage_option: StorageOptions = None, as_json: JsonFlag = False
) -> None:
    """List the versions of a dataset that still open, oldest first."""
    from shards.errors import NotFoundError
    from shards.format import manifest, versions
    from shards.storage import open_storage

    storage = open_storage(dataset, storage_options(storage_option))
    kept, entries = versions.kept(storage), []
    for version, found in kept.items():
        # No manifest holds a time, since the same input must give the same bytes.
        name = manifest.NAME if version == max(kept) else versions.name_of(version)
        if version < max(kept) and (version == 1 or found.revision is None) and found.parts:
            name = found.parts[-1].blocks.path  # Its manifest was only kept by the next version.
        time = None
        with suppress(NotFoundError):
            time = storage.modified(name)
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
