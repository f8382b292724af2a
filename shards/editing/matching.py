"""Finding the rows that an edit names by key or by another column."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import counted
from shards.errors import NoSuchKeyError, OptionError
from shards.format import index, rows
from shards.reader.dataset.dataset import Dataset
from shards.reader.dataset.join import comparable

_SCANS = 32  # After this many look-ups by scanning, all keys are sorted and searched.
_MOST_THREADS = 16
_ROWS_IN_A_SEARCH = 2000  # Scanning this many rows takes about as long as one binary search.


class RowFinder:
    """Finds rows by key. It scans at first, and sorts the keys once there are many calls."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._calls = dataset, 0
        (self._store,) = dataset._view.stores
        self._parts = self._store.manifest.parts
        self._keys: dict[int, pa.ChunkedArray] = {}  # By part.
        self._bounds: dict[int, tuple[str, str] | None] = {}  # The lowest and highest key by part.

    def rows_of(self, keys: pa.ChunkedArray) -> np.ndarray:
        """Return the keys' rows in ascending order. An unknown or repeated key is an error."""
        self._calls += 1
        if rows.is_text(keys.type) and len(keys) and not keys.null_count:
            if self._calls > _SCANS and len(keys) <= 1 + len(self._dataset) // _ROWS_IN_A_SEARCH:
                searched = set(map(self._dataset._search, keys.to_pylist()))
                found = np.array(sorted(row for row in searched if row is not None), np.int64)
            else:
                found = self._scan(keys)
            # Another writer's tars may repeat a key, but only one at a time is looked for there.
            if len(found) == len(keys):
                return found
        ours = self._store.columns(["key"], None)["key"]
        return np.flatnonzero(match_rows(ours, keys, "key", self._store.storage.url()).is_valid())

    def _scan(self, keys: pa.ChunkedArray) -> np.ndarray:
        wanted = keys.cast(pa.string()).combine_chunks()
        low, high = (each.as_py() for each in pc.min_max(wanted).values())
        starts = np.cumsum([0, *(part.samples for part in self._parts)])

        def scan(number: int) -> np.ndarray:
            bounds = self._key_bounds(number)
            if bounds and (high < bounds[0] or bounds[1] < low):
                return starts[:0]
            if number not in self._keys:
                self._keys[number] = index.read_part(
                    self._store.storage, self._parts[number], ["key"]
                )[0]
            places = pc.indices_nonzero(pc.is_in(self._keys[number].combine_chunks(), wanted))
            return np.from_dlpack(places).astype(np.int64) + starts[number]

        threads = min(max(self._store.storage.concurrency, os.cpu_count() or 1), _MOST_THREADS)
        with ThreadPoolExecutor(threads, "shards-keys") as pool:
            return np.concatenate([starts[:0], *pool.map(scan, range(len(self._parts)))])

    def _key_bounds(self, number: int) -> tuple[str, str] | None:
        """Return a part's lowest and highest key from Parquet's statistics, to skip it unread."""
        part = self._parts[number]
        if number not in self._bounds and part.key_digits is None:
            file = next(each for each in part.index if "key" in (each.columns or ["key"]))
            with index.opened(self._store.storage, file) as parquet:
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
                found = [chunk.statistics for chunk in chunks if chunk.path_in_schema == "key"]
            known = found and all(each is not None and each.has_min_max for each in found)
            bounds = (min(s.min for s in found), max(s.max for s in found)) if known else None
            self._bounds[number] = bounds
        return self._bounds.get(number)


def keys_of(given: Any) -> pa.ChunkedArray:
    """Turn one key, or any collection of them, into a column."""
    try:
        if not isinstance(given, pa.Array | pa.ChunkedArray):
            given = pa.array([given] if isinstance(given, str) else list(given), pa.large_string())
        return given if isinstance(given, pa.ChunkedArray) else pa.chunked_array([given])
    except (TypeError, ValueError, pa.ArrowException):
        raise OptionError(
            "Give keys as text, or a condition such as pyarrow.compute.field('score') < 0.2; "
            f"got {given!r:.100}."
        ) from None


def match_rows(
    ours: pa.ChunkedArray, theirs: pa.ChunkedArray, on: str, url: str
) -> pa.ChunkedArray:
    """For each sample, find the position of its value in `theirs`, or null.

    No value may be repeated, and every key must be known. For another column, such as a class, it
    is enough that some sample has one of the values.
    """
    ours, theirs = comparable(ours, theirs, on)
    places = pc.index_in(ours, theirs, skip_nulls=True)
    used = np.zeros(len(theirs), bool)
    used[places.drop_null().to_numpy()] = True
    if used.all():
        return places
    unused = theirs.filter(~used)
    known = pc.is_in(unused, theirs.filter(used), skip_nulls=True)
    if len(twice := unused.filter(known)):
        raise OptionError(
            f"The {on} {twice[0].as_py()!r} is repeated ({counted(len(twice), 'repeat')} in all), "
            "so nothing was changed. Give each once."
        )
    if on == "key" or not used.any():
        raise _unknown_values_error(ours, unused, len(theirs), on, url)
    return places


def _unknown_values_error(
    ours: pa.ChunkedArray, values: pa.ChunkedArray, given: int, on: str, url: str
) -> NoSuchKeyError:
    """Make the error for the `values` that no sample has, out of `given` in all."""
    others = f" ({len(values):,} of {given:,} are unknown)" if given > 1 else ""
    return NoSuchKeyError(
        f"{url} has no sample with the {on} {values[0].as_py()!r}{others}, so nothing was "
        f"changed.{_suggest_key(ours, values[0].as_py())}"
    )


def _suggest_key(ours: pa.ChunkedArray, unknown: Any) -> str:
    """Suggest a similar key. People often give a file's name, with its extension."""
    if isinstance(unknown, str):
        for near in (unknown.strip(), unknown.rpartition(".")[0]):
            if pc.index(ours, near).as_py() >= 0:
                return f" It does have {near!r}."
    return f" Its own look like {ours[0].as_py()!r}." if len(ours) else ""
