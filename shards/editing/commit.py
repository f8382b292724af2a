"""`commit`: publishing a job that was done in parts, whichever kind it is."""

from collections.abc import Mapping
from typing import Any

from shards.storage import Location, open_storage
from shards.writer import reports
from shards.writer.run import Result

from .computing import publishing


def commit(dst: Location, *, storage_options: Mapping[str, Any] | None = None) -> Result:
    """Publish what `convert`, `write` or `compute` did with `part=(i, n)`, once all n are done.

    Args:
        dst: The folder or URL that the parts wrote to. If several jobs have left parts there, the
            one that was worked on last is published.
        storage_options: Credentials and settings for the URL's kind of storage.

    Returns:
        What was published and what was left out. An error names any parts that are missing.

    Example:
        >>> for i in range(2):
        ...     shards.convert("photos", "data/halves", part=(i, 2))
        >>> shards.commit("data/halves")
    """
    root = open_storage(dst, storage_options)
    written = reports.load_reports(root, reports.PART, reports.Report)
    computed = reports.load_reports(root, publishing.SHARE, publishing.Report)
    latest = max([*written.values(), *computed.values()], key=lambda r: r.finished, default=None)
    if isinstance(latest, publishing.Report):
        return publishing.commit(root, list(computed.values()))
    return reports.commit(dst, written, storage_options)
