"""The index columns that buckets need, read and checked."""

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import OptionError
from shards.format import manifest

from ..dataset.view import View
from ..order.arrays import narrow
from ..order.bucket_packing import AspectPacker, BudgetPacker, Packer, volume
from ..order.options import AspectBuckets, Buckets, edges_by_column

_log = logging.getLogger("shards")


class BucketInputs(NamedTuple):
    """The buckets' settings and columns, which must not change between a state and its resume."""

    settings: str
    columns: list[np.ndarray]

    def digest(self) -> str:
        """Return a digest of the settings and all values."""
        digests = [manifest.digest(column.tobytes()) for column in self.columns]
        return manifest.combine([self.settings, *digests])

    def digest_of_values(self, span: range) -> str:
        """Return a digest of one source's values, cast so that other sources cannot change it."""
        columns = (column[span.start : span.stop].astype("<f8") for column in self.columns)
        return manifest.combine(manifest.digest(values.tobytes()) for values in columns)


def attach_sizes(view: View, buckets: Buckets | AspectBuckets | None) -> View:
    """Read the columns that the buckets need into the view, so that each is read only once."""
    if buckets is None:
        return view
    names = ["height", "width"]
    if isinstance(buckets, Buckets):
        names = [*buckets.by, *edges_by_column(buckets)]
    table = view.columns([name for name in dict.fromkeys(names) if name in view.readable_columns])
    return view.with_columns(dict(zip(table.column_names, table.columns, strict=True)))


def handle_oversize(view: View, buckets: Buckets | AspectBuckets | None) -> View:
    """Keep, drop or refuse the samples that exceed the budget alone, as the buckets ask."""
    if not isinstance(buckets, Buckets) or buckets.oversize == "alone":
        return view
    over = volume([_read_sizes(view, name) for name in buckets.by]) > buckets.budget
    if not over.any():
        return view
    message = (
        f"{over.sum():,} samples are over the budget of {buckets.budget:,} by themselves, "
        f"such as {view.key_at(int(over.argmax()))!r}."
    )
    if buckets.oversize == "raise":
        raise OptionError(f"{message} Raise the budget, or set oversize to 'alone' or 'drop'.")
    _log.warning("%s They are left out.", message)
    return view.take(np.flatnonzero(~over))


def packer_for(view: View, buckets: Buckets | AspectBuckets) -> tuple[Packer, BucketInputs]:
    """Return a packer, and all that its batches depend on apart from the layout."""
    if isinstance(buckets, AspectBuckets):
        aspects = AspectPacker(buckets, _read_sizes(view, "height"), _read_sizes(view, "width"))
        return aspects, BucketInputs(repr(aspects.shapes), [aspects.buckets])
    edges = edges_by_column(buckets)
    columns = {name: _read_sizes(view, name) for name in dict.fromkeys([*buckets.by, *edges])}
    inputs = BucketInputs(repr((buckets.by, edges)), [*columns.values()])
    return BudgetPacker(buckets, columns), inputs


def _read_sizes(view: View, name: str) -> np.ndarray:
    """Read a column, and refuse it unless every value is a finite number that is not negative."""
    column = view.columns([name])[name]
    if not len(column):
        return np.zeros(0, np.uint8)
    if column.null_count:
        raise OptionError(
            f"Buckets need {name!r}, which {column.null_count:,} samples lack, such as "
            f"{view.key_at(pc.index(column.is_null(), True).as_py())!r}. "
            f"Leave them out with filter(pyarrow.compute.field({name!r}).is_valid())."
        )
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        raise OptionError(f"Buckets need numbers, but column {name!r} is {column.type}.")
    values = column.to_numpy()
    if (wrong := ~np.isfinite(values) | (values < 0)).any():
        raise OptionError(
            f"Buckets need sizes, but {name!r} is {values[wrong][0]} for "
            f"{view.key_at(int(wrong.argmax()))!r}. Leave such samples out with filter()."
        )
    return narrow(values)
