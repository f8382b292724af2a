"""Telling a mix's sources apart by their content, so that they may join, leave or change places."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from shards.errors import StateError
from shards.format import manifest

from ..dataset.view import View
from ..order.position import Source

_log = logging.getLogger("shards")


def sources_of(
    views: Sequence[View], digests: Sequence[str], sizes: Sequence[int]
) -> tuple[Source, ...]:
    """Name each view by its content, and by a digest of its buckets' values or its packing."""
    copies: Counter[str] = Counter()  # A mix may hold one dataset twice.
    sources = []
    for view, values, size in zip(views, digests, sizes, strict=True):
        content = view.fingerprint() + values
        copies[content] += 1
        name = manifest.combine([content, str(copies[content])])[:16]
        lineage = "".join(manifest.lineage_of(store.manifest) for store in view.stores)
        sources.append(Source(name, lineage[:8], size))
    return tuple(sources)


def add_new_sources(
    stored: Sequence[Source], sources: Sequence[Source], active: Collection[int], quiet: bool
) -> tuple[Source, ...]:
    """Return a state's sources, followed by those of the mix that are new to its run.

    `active` numbers the stored sources that have had a weight. A new source may not share data with
    one of those that has left, since its samples could then come twice.
    """
    saved, present = set(stored), set(sources)
    if saved.isdisjoint(present):
        raise StateError(
            "The state comes from another dataset or view, or from other packing or values in the "
            "buckets' columns. Resume with at least one of its sources."
        )
    joined = {number: source for number, source in enumerate(sources) if source not in saved}
    removed = [stored[number] for number in active if stored[number] not in present]
    lineages = {source.lineage for source in removed}
    for number, source in joined.items():
        if source.lineage in lineages:
            raise StateError(
                f"Source {number} of the mix is another dataset or view than the state's, with "
                "some of the same stored data, so its samples could come twice. Resume with the "
                "same one, or keep that one in the mix with a weight of 0."
            )
    if (joined or removed) and not quiet:
        _log.warning(
            "The mix has changed since its state was stored. New sources, which start from their "
            "beginnings: %s. Sources that have left: %s.",
            _describe_numbers(list(joined)),
            len(removed) or "none",
        )
    return (*stored, *joined.values())


def _describe_numbers(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return ", ".join(f"number {number}" for number in numbers[:5]) + more or "none"
