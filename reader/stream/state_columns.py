"""Digests of the index columns that a stream delivers, by which a state notices an edit of them."""

from collections.abc import Mapping, Sequence

from shards.errors import StateError
from shards.format import labels, manifest
from shards.format.column_digests import digest_of
from shards.lazy import cached_property

from ..order.position import Source
from .selection import Selection

_DIGITS = 8
_UNKNOWN = "-" * _DIGITS  # For a source that lacks the column, or has left the mix.
_NO_MIX: Sequence[Source | None] = [None]
_LABELS = "__labels__"  # Stands for the numbers that a source's classes and categories get.
_OTHER_LABELS = (
    "a mix whose classes or categories had other numbers. List its datasets in the same order, "
    "and keep one that leaves with a weight of 0"
)


class ColumnDigests:
    """Writes and checks the digests. `sources` are a mix's as it lists them, or else empty."""

    def __init__(self, selection: Selection, sources: Sequence[Source]) -> None:
        self._selection, self._sources = selection, sources

    def for_state(self, sources: Sequence[Source]) -> dict[str, str]:
        """Return a text for each column, made of the digest of its values in each source."""
        return {
            name: "".join(digests.get(source, _UNKNOWN) for source in sources or _NO_MIX)
            for name, digests in self._digests.items()
        }

    def check(self, stored: Mapping[str, str], sources: Sequence[Source], advice: str) -> None:
        """Refuse a state whose run read other values in any column."""
        for name, now in self.for_state(sources).items() if stored else ():
            for at in range(0, len(stored.get(name, "")), _DIGITS):
                if len({text[at : at + _DIGITS] for text in (stored[name], now)} - {_UNKNOWN}) > 1:
                    cause = f"other values in the column {name!r}. Resume with the same ones"
                    cause = _OTHER_LABELS if name == _LABELS else cause
                    raise StateError(f"The state comes from {cause}.{advice}")

    @cached_property
    def _digests(self) -> dict[str, dict[Source | None, str]]:
        """A digest by column and source.

        Joined columns are left out, since the user may change them.
        """
        in_memory = self._selection.entries.from_index
        digests: dict[str, dict[Source | None, str]] = {}
        for source, view in zip(self._sources or _NO_MIX, self._selection.views, strict=False):
            if source and any(labels.joined([store.metadata]) for store in view.stores):
                numbers = repr([tuple(store.renumbering) for store in view.stores])
                digests.setdefault(_LABELS, {})[source] = manifest.combine([numbers])[:_DIGITS]
            labelled = "cls" in self._selection.entries.fields
            names = [*in_memory, *["cls"] * (labelled and any(s.fills_labels for s in view.stores))]
            for name in set(names).intersection(view.column_names).difference(view.joined):
                # In a mix, other sources may have widened the type of the column in memory.
                is_at_hand = source is None and name in in_memory
                column = in_memory[name] if is_at_hand else view.columns([name])[name]
                digests.setdefault(name, {})[source] = digest_of(column)[:_DIGITS]
        return dict(sorted(digests.items()))
