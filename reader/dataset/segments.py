"""Views whose samples are parts of other samples' recordings."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import choice, positive
from shards.errors import OptionError
from shards.format import media
from shards.format.recordings.excerpt import OVERRUN_SECONDS, Span

from ..order.arrays import Ints, counting
from .join import comparable, table_of
from .view import View

_MOST_WINDOWS = 1 << 28
_DIGITS = 9  # Times are rounded to nanoseconds, so that three hops of 0.1 s make 0.3 s.


def windows(view: View, seconds: float, hop: float | None, drop_last: bool) -> View:
    """Cut each sample of a view into windows. See `Dataset.windows`."""
    seconds = float(positive("seconds", seconds))
    hop = seconds if hop is None else float(positive("hop", hop))
    durations = _read_durations(view, "windows")
    if len(unknown := np.flatnonzero(np.isnan(durations))):
        raise OptionError(
            f"{len(unknown):,} samples have no duration, such as {view.key_at(unknown[0])!r}. "
            "Leave them out with filter(pyarrow.compute.field('duration').is_valid())."
        )
    hops = np.round((durations - seconds) / hop, _DIGITS)
    if choice("drop_last", drop_last, (True, False)):
        counts = np.maximum(np.floor(hops) + 1, 0)
    else:
        counts = np.minimum(np.ceil(hops).clip(0) + 1, np.ceil(np.round(durations / hop, _DIGITS)))
    if counts.sum() > _MOST_WINDOWS:
        raise OptionError(
            f"A hop of {hop:g} s gives {counts.sum():,.0f} windows, which is over the limit of "
            f"{_MOST_WINDOWS:,}. Take a longer one, or fewer recordings."
        )
    positions = np.repeat(np.arange(len(view)), counts := counts.astype(np.int64))
    starts = np.round(counting(counts) * hop, _DIGITS)
    pasts = filter(None, (store.manifest.origins for store in view.stores))
    if any("duration" in past.changed for past in pasts):
        view = replace(view, unsettled="duration")  # An earlier version had other windows.
    return _parts(view, positions, starts, starts + seconds, durations)


def segments(view: View, table: Any) -> View:
    """Return a view of the segments that a table lists. See `Dataset.segments`."""
    table, durations = table_of(table, "key"), _read_durations(view, "segments")
    starts, ends = (_read_seconds(table, name) for name in ("start", "end"))
    ours, theirs = comparable(view.columns(["key"])["key"], table["key"], "key")
    if len(ours.unique()) < len(ours):
        raise OptionError("The dataset has a key twice, so a row could mean either sample.")
    matches = pc.index_in(theirs, ours, skip_nulls=True)
    if matches.null_count:
        row = pc.index(matches.is_null(), True).as_py()
        raise _row_error(table, row, "the dataset has no sample with that key")
    positions = matches.to_numpy().astype(np.int64)
    lengths = durations[positions]
    starts_inside = (starts >= 0) & (starts < np.minimum(ends, lengths))
    if len(wrong := np.flatnonzero(~(starts_inside & (ends <= lengths + OVERRUN_SECONDS)))):
        row = int(wrong[0])
        fault = Span(starts[row], ends[row]).fault(lengths[row])
        raise _row_error(table, row, fault or "its sample has no duration")
    extra_columns = {}
    for name in (name for name in table.column_names if name not in ("key", "start", "end")):
        if name in (*view.field_names, *media.aliases(tuple(view.field_names))) or name[:2] == "__":
            raise OptionError(f"The dataset already uses the name {name!r}. Rename that column.")
        extra_columns[f"table_{name}" if name in ("duration", "recording") else name] = table[name]
    return _parts(view, positions, starts, ends, durations).with_columns(extra_columns)


def _row_error(table: pa.Table, row: int, fault: str) -> OptionError:
    return OptionError(
        f"Row {row:,} of the table, with the key {table['key'][row].as_py()!r}: {fault}."
    )


def _read_seconds(table: pa.Table, name: str) -> np.ndarray:
    if name not in table.column_names:
        raise OptionError(
            f"The table has no column {name!r}. It needs key, start and end, and has "
            f"{', '.join(table.column_names)}."
        )
    column = table[name]
    if pa.types.is_duration(column.type):
        return _as_floats(column.cast(pa.duration("ns")).cast(pa.int64())) / 1e9
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    if not any(is_kind(column.type) for is_kind in kinds):
        raise OptionError(f"Column {name!r} must hold numbers of seconds, but is {column.type}.")
    return _as_floats(column)


def _as_floats(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a column to float64, with NaN for a null."""
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(), np.float64)


def _read_durations(view: View, method: str) -> np.ndarray:
    """Check that each sample has one recording, and return the durations."""
    fields = view.field_names
    if not any(media.of_field(field) in media.RECORDED for field in fields):
        raise OptionError(
            f"{method} needs sounds or videos, but the fields are {', '.join(fields)}."
        )
    if any(medium.list_fields(fields) for medium in media.RECORDED):
        raise OptionError(
            f"{method} needs one recording in a sample, but these have lists of them."
        )
    if "duration" not in view.column_names:
        raise OptionError(
            f"{method} needs the index column 'duration'. With shardstream[audio,video] installed, "
            "convert the dataset again, or run `shards index` on Parquet files."
        )
    if (kind := (column := view.columns(["duration"])["duration"]).type) != pa.float64():
        raise OptionError(f"{method} needs 'duration' in seconds as float64, but it is {kind}.")
    return _as_floats(column)


def _parts(
    view: View, positions: Ints, starts: np.ndarray, ends: np.ndarray, durations: np.ndarray
) -> View:
    """Return a view of a part of the sample at each position.

    Times count from that sample's start.
    """
    ends = np.round(np.minimum(ends, durations[positions]), _DIGITS)
    lengths = np.round(ends - starts, _DIGITS)
    # The samples may be parts themselves: in this view, and before that as they are stored.
    parents = view.segments_or_wholes().take(positions)
    shares = parents["share"].to_numpy() * (lengths / durations[positions])
    before = np.nan_to_num(_as_floats(parents["start"]))
    keys = _segment_keys(parents["key"], starts, ends)
    table = pa.table(
        [keys, before + starts, before + ends, shares.astype(np.int64)], schema=parents.schema
    )
    recordings, origins = parents["key"], np.zeros(len(positions))
    if view.shows_segments and {"recording", "start"} <= set(view.column_names):
        known = view.columns(["recording", "start"]).take(positions)
        recordings = pc.coalesce(known["recording"].cast(recordings.type), recordings)
        origins = np.nan_to_num(_as_floats(known["start"]))
    times = {"start": origins + starts, "end": origins + ends, "duration": lengths}
    columns = {name: pa.chunked_array([each.round(_DIGITS)]) for name, each in times.items()}
    if {"frames", "fps"} <= set(view.column_names):
        frames = pc.multiply(view.columns(["fps"])["fps"].take(positions), columns["duration"])
        columns["frames"] = pc.ceil(pc.subtract(frames, 0.5)).cast(pa.int64())
    found = replace(view.take(positions), segments=table)
    return found.with_columns({"recording": recordings} | columns)


def _segment_keys(
    parents: pa.ChunkedArray, starts: np.ndarray, ends: np.ndarray
) -> pa.ChunkedArray:
    """Make keys of the sample's key and the times in milliseconds. Repeated ones get a number."""
    first, last = (
        pc.utf8_lpad(pa.array(np.rint(times * 1000).astype(np.int64)).cast(pa.string()), 8, "0")
        for times in (starts, ends)
    )
    keys = _join_texts("/", parents, _join_texts("-", first, last))
    if len(distinct := keys.unique()) == len(keys):
        return keys
    codes = pc.index_in(keys, distinct).to_numpy()
    copies = np.empty(len(keys), np.int64)
    copies[codes.argsort(kind="stable")] = counting(np.bincount(codes))
    return pc.if_else(copies > 0, _join_texts("-", keys, pa.array(copies + 1)), keys)


def _join_texts(separator: str, *columns: Any) -> Any:
    texts = [column.cast(pa.string()) for column in columns]
    return pc.binary_join_element_wise(*texts, separator)
