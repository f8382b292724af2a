"""Finding the rows that an edit names by key or by another column."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import counted
from shards.errors import NoSuchKeyError, OptionError
from shards.reader.dataset.join import comparable


def keys_of(given: Any) -> pa.ChunkedArray:
    """One key, or any collection of them, as a column."""
    try:
        if not isinstance(given, pa.Array | pa.ChunkedArray):
            given = pa.array([given] if isinstance(given, str) else list(given), pa.large_string())
        return given if isinstance(given, pa.ChunkedArray) else pa.chunked_array([given])
    except (TypeError, ValueError, pa.ArrowException):
        raise OptionError(
            "Give keys as text, or a condition such as pyarrow.compute.field('score') < 0.2; "
            f"got {given!r:.100}."
        ) from None


def matches(ours: pa.ChunkedArray, theirs: pa.ChunkedArray, on: str, url: str) -> pa.ChunkedArray:
    """For each sample, the place of its value among `theirs`, or null.

    No value may be repeated, and every key must be known. Of another column, such as a class, it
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
        raise unknown(ours, unused, len(theirs), on, url)
    return places


def unknown(
    ours: pa.ChunkedArray, values: pa.ChunkedArray, given: int, on: str, url: str
) -> NoSuchKeyError:
    """The error for some of `given` values, which no sample has."""
    others = f" ({len(values):,} of {given:,} are unknown)" if given > 1 else ""
    return NoSuchKeyError(
        f"{url} has no sample with the {on} {values[0].as_py()!r}{others}, so nothing was "
        f"changed.{_hint(ours, values[0].as_py())}"
    )


def _hint(ours: pa.ChunkedArray, unknown: Any) -> str:
    """People often give a file's name, of which the key lacks the extension."""
    if isinstance(unknown, str):
        for near in (unknown.strip(), unknown.rpartition(".")[0]):
            if pc.index(ours, near).as_py() >= 0:
                return f" It does have {near!r}."
    return f" Its own look like {ours[0].as_py()!r}." if len(ours) else ""
