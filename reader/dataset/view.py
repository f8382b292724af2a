"""Which rows of which stores a Dataset shows."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from shards.checks import nearest
from shards.errors import OptionError
from shards.format import index, label_maps, manifest
from shards.lazy import cached_property
from shards.threads import in_threads

from .store import Store

WHOLE_SHARE = 1 << 24
# A segment's key, its times within its stored sample, and how much of that it is. A sample that
# stays whole has no times.
_SEGMENTS = pa.schema(
    {"key": pa.string(), "start": pa.float64(), "end": pa.float64(), "share": pa.int64()}
)


@dataclass(frozen=True, eq=False)
class View:
    """Rows and blocks are numbered straight through the stores. A position is a place in `rows`."""

    stores: tuple[Store, ...]
    rows: np.ndarray | None = None  # None stands for every row in order.
    # Columns that are not read from the stores, with a value for each position.
    joined: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    # The next three let `split` divide the samples as it did before any edit.
    deleted: np.ndarray | None = None  # Which deleted samples were among `rows`, if that is known.
    unsettled: str = ""  # A column that a filter has used, although edits have changed it.
    splits: int = 0  # How many splits of edited or appended datasets have led to this view.
    segments: pa.Table | None = None  # With a row for each position, if those are parts of samples.

    def __len__(self) -> int:
        return self.stored_rows if self.rows is None else len(self.rows)

    @property
    def stored_rows(self) -> int:
        return sum(store.manifest.samples for store in self.stores)

    @property
    def field_names(self) -> list[str]:
        return sorted({name for store in self.stores for name in store.manifest.fields})

    @property
    def mask_names(self) -> set[str]:
        """The fields that any store's metadata lists as masks."""
        return {n for store in self.stores for n in label_maps.fields_in(store.manifest.metadata)}

    @property
    def column_names(self) -> list[str]:
        stored = [name for store in self.stores for name in store.manifest.columns]
        return list(dict.fromkeys([*stored, *self.joined]))

    @property
    def readable_columns(self) -> list[str]:
        """The index's columns, and then those that only a columnar dataset's blocks hold."""
        tabled = [
            name for store in self.stores for name in (*store.names.tabled, *store.unmeasured)
        ]
        return list(dict.fromkeys([*self.column_names, *tabled]))

    @property
    def key_digits(self) -> int | None:
        """The least digits of a key, if all stores hold keys as numbers and pad them alike."""
        digits = {store.layout.stored.key_digits if store.layout else None for store in self.stores}
        return digits.pop() if len(digits) == 1 and self.segments is None else None

    def stored_keys(self) -> pa.ChunkedArray:
        """The keys: as whole numbers if there are `key_digits`, and else as text."""
        if self.segments is not None:
            return self.segments["key"]
        return self._read_stored_columns(["key"], self.key_digits is not None)["key"]

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.rows is None else self.rows[positions]

    def key_at(self, position: int) -> str:
        """One sample's key, for a message."""
        return self.take(np.array([position])).columns(["key"])["key"][0].as_py()

    def take(self, positions: np.ndarray) -> "View":
        joined = {name: column.take(positions) for name, column in self.joined.items()}
        segments = None if self.segments is None else self.segments.take(positions)
        rows = self.rows_at(positions)
        return replace(self, rows=rows, joined=joined, deleted=None, segments=segments)

    def segments_or_wholes(self) -> pa.Table:
        """Return `segments`, or if there are none, such a table in which each sample is whole."""
        if self.segments is not None:
            return self.segments
        keys, times = self.columns(["key"])["key"], pa.nulls(len(self), pa.float64())
        return pa.table([keys, times, times, np.full(len(self), WHOLE_SHARE)], schema=_SEGMENTS)

    @property
    def shows_segments(self) -> bool:
        """Whether any sample may be only a part of a recording, by this view or as it is stored."""
        stored = any(manifest.has_segments(store.manifest) for store in self.stores)
        return stored or self.segments is not None

    @property
    def has_excerpts(self) -> bool:
        """Whether any value may be an Excerpt when it is read."""
        return self.segments is not None or any(store.has_recordings for store in self.stores)

    def deleted_samples(self) -> np.ndarray | None:
        """Return the deleted samples that this view would show, or None if that is unknown.

        They are numbered straight through the stores.
        """
        count = sum(len(store.deleted_keys) for store in self.stores)
        return np.arange(count) if self.rows is None or not count else self.deleted

    def in_stored_order(self) -> "View":
        if self.rows is None or (self.rows[1:] >= self.rows[:-1]).all():
            return self
        return self.take(self.rows.argsort(kind="stable"))

    def reading(self, fields: Collection[str] | None, columns: Collection[str] = ()) -> "View":
        """Return the same rows, for a reader that needs only these fields and columns."""
        return replace(self, stores=tuple(store.reading(fields, columns) for store in self.stores))

    def with_columns(self, columns: dict[str, pa.ChunkedArray]) -> "View":
        return replace(self, joined=self.joined | columns)

    def columns(self, names: Sequence[str]) -> pa.Table:
        """Read index columns, with a row for each position."""
        known = dict.fromkeys(self.readable_columns)
        for name in names:
            if name not in known:
                raise OptionError(f"The index has no column {name!r}. {nearest(name, list(known))}")
        in_memory = self.joined | ({} if self.segments is None else {"key": self.segments["key"]})
        stored = [name for name in dict.fromkeys(names) if name not in in_memory]
        found = (
            dict(zip(stored, self._read_stored_columns(stored).columns, strict=True))
            if stored
            else {}
        )
        found |= in_memory
        return pa.table({name: found[name] for name in names})

    def _read_stored_columns(self, names: list[str], as_stored: bool = False) -> pa.Table:
        if self.rows is None:
            return index.stack([store.columns(names, None, as_stored) for store in self.stores])
        if (self.rows[1:] < self.rows[:-1]).any():
            rows, places = np.unique(self.rows, return_inverse=True)
            return View(self.stores, rows)._read_stored_columns(names, as_stored).take(places)
        tables = []
        start = 0
        for store in self.stores:
            low, high = self.rows.searchsorted([start, start + store.manifest.samples])
            tables.append(store.columns(names, self.rows[low:high] - start, as_stored))
            start += store.manifest.samples
        return index.stack(tables)

    @cached_property
    def block_starts(self) -> np.ndarray:
        """The first row of each block, and then the number of rows."""
        in_threads(lambda store: store.blocks, list(dict.fromkeys(self.stores)))
        return np.cumsum(np.concatenate([[0], *(s.blocks["samples"] for s in self.stores)]))

    def home_of(self, block: int) -> tuple[Store, int]:
        """Return the store that holds a block, and its number there."""
        number = bisect_right(self._first_blocks, block) - 1
        return self.stores[number], block - self._first_blocks[number]

    @cached_property
    def _first_blocks(self) -> list[int]:
        return list(accumulate((len(store.blocks) for store in self.stores[:-1]), initial=0))

    def fingerprint(self) -> str:
        """Return a digest of the stores' contents and of the rows that are shown."""
        everything = self.rows is None or (
            len(self.rows) == self.stored_rows and (self.rows == np.arange(len(self.rows))).all()
        )
        rows = b"" if everything or self.rows is None else self.rows.astype("<i8").tobytes()
        ids = [store.content_id for store in self.stores]
        if self.segments is not None:
            times = (self.segments[name].fill_null(-1).to_numpy() for name in ("start", "end"))
            ids += [manifest.digest(each.astype("<f8").tobytes()) for each in times]
        return manifest.combine([*ids, str(len(self)), manifest.digest(rows)])

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


def chain(views: Sequence[View]) -> View:
    """Join views, one after another."""
    rows = None
    if any(view.rows is not None for view in views):
        starts = np.cumsum([0] + [view.stored_rows for view in views[:-1]])
        pairs = zip(views, starts, strict=True)
        rows = np.concatenate([view.rows_at(np.arange(len(view))) + start for view, start in pairs])
    joined = {}
    for name in dict.fromkeys(name for view in views for name in view.joined):
        joined[name] = index.stack([_column_or_nulls(view, name) for view in views])[name]
    stores = [store for view in views for store in view.stores]
    unlabelled = [store for store in dict.fromkeys(stores) if "cls" not in store.manifest.fields]
    if len(unlabelled) < len(set(stores)):
        labelled = {store: replace(store, labels_as_field=True) for store in unlabelled}
        stores = [labelled.get(store, store) for store in stores]
    unsettled = next((view.unsettled for view in views if view.unsettled), "")
    splits = max(view.splits for view in views)
    segments = None
    if any(view.segments is not None for view in views):
        segments = pa.concat_tables([view.segments_or_wholes() for view in views])
    return View(tuple(stores), rows, joined, _deleted_among(views), unsettled, splits, segments)


def _column_or_nulls(view: View, name: str) -> pa.Table:
    """Read a column from the index or from a table's blocks. It is null if neither has it."""
    if name in view.column_names or any(name in store.names.tabled for store in view.stores):
        return view.columns([name])
    return pa.table({name: pa.nulls(len(view))})


def _deleted_among(views: Sequence[View]) -> np.ndarray | None:
    """Join the views' `deleted`. Only the parts of a split have any, so others read nothing."""
    if all(view.deleted is None for view in views):
        return None
    found, start = [], 0
    for view in views:
        if (deleted := view.deleted_samples()) is None:
            return None
        found.append(deleted + start)
        start += sum(len(store.deleted_keys) for store in view.stores)
    return np.concatenate(found)
