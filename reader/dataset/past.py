"""A view's samples as they were at first, with the deleted ones after them, for `split`."""

from collections.abc import Iterator

import numpy as np

from shards.errors import OptionError
from shards.format import origins
from shards.lazy import cached_property

from ..order.arrays import Ints, edges_of
from .store import Store
from .view import View


class Past:
    """A view before its edits. Each array covers the view's positions, then the deleted samples."""

    def __init__(self, view: View) -> None:
        self._view = view
        if view.unsettled:
            raise _cannot_split(
                f"an edit has changed the column {view.unsettled!r} that chose them"
            )
        if (deleted := view.deleted_samples()) is None:
            raise _cannot_split(
                "nothing tells whether the samples that were deleted were among them"
            )
        self.deleted = deleted  # Numbered straight through the stores.

    @cached_property
    def keys(self) -> np.ndarray:
        """The hash of each key."""
        deleted_keys = np.concatenate([store.deleted_keys for store in self._view.stores])
        present_keys = origins.hashes(self._view.columns(["key"])["key"])
        return np.append(present_keys, deleted_keys[self.deleted])

    @cached_property
    def is_original(self) -> np.ndarray:
        """Which samples the stores had before any was appended."""
        found = np.ones(len(self._view) + len(self.deleted), bool)
        for store, places, rows in self._by_store():
            found[places[: len(rows)]] = rows < origins.of(store.manifest).samples
        return found

    def has_changed(self, name: str) -> bool:
        """Whether an edit has given any sample another value in a column."""
        stores = () if name in self._view.joined else self._view.stores
        return any(name in origins.of(store.manifest).changed for store in stores)

    def first_values(self, name: str, now: np.ndarray, is_recorded: bool) -> np.ndarray:
        """Return the hashes of a column's original values, given those of its values `now`."""
        if not len(self.deleted) and not self.has_changed(name):
            return now
        if name in self._view.joined or not is_recorded:
            raise OptionError(
                f"The dataset has been edited, and keeps no earlier values of {name!r}, so samples "
                "could change sides. Store it as a column of whole numbers or text, with "
                "Editor.add_columns."
            )
        found = np.append(now, np.full(len(self.deleted), origins.NULL))
        for store, places, _ in self._by_store():
            if name in store.first_values:
                values = found[places]
                store.first_values[name].put_into(self.keys[places], values)
                found[places] = values
        return found

    def _by_store(self) -> Iterator[tuple[Store, Ints, Ints]]:
        """Yield each store, its places in these arrays, and the rows of its present samples."""
        view, stores = self._view, self._view.stores
        rows = view.rows_at(np.arange(len(view)))
        starts = edges_of(np.array([store.manifest.samples for store in stores]))
        firsts = edges_of(np.array([len(store.deleted_keys) for store in stores]))
        for n, store in enumerate(stores):
            present = np.flatnonzero((starts[n] <= rows) & (rows < starts[n + 1]))
            deleted = np.flatnonzero((firsts[n] <= self.deleted) & (self.deleted < firsts[n + 1]))
            yield store, np.append(present, deleted + len(view)), rows[present] - starts[n]


def _cannot_split(why: str) -> OptionError:
    return OptionError(
        f"These chosen samples cannot be split as they would have been in an earlier version: "
        f"{why}. Some could change sides. Split the whole dataset first, and then choose from each "
        "part."
    )
