"""A Stream's `weights`, read and checked."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shards.errors import OptionError

from ..dataset.view import View
from ..order import weighting
from ..order.weighting import Weighting

_COLUMN = "__weight__"


def attach(view: View, weights: Any) -> View:
    """Check the weights, and add them to the view as a column, which then follows any sorting."""
    if isinstance(weights, str):
        column = view.columns([weights])[weights]
        if pa.types.is_decimal(column.type) or column.null_count:
            column = column.cast(pa.float64(), safe=False) if _is_number(column.type) else column
        values, what = column.to_numpy(), f"the column {weights!r}"
    else:
        weights = weights.detach().cpu().double() if hasattr(weights, "detach") else weights
        try:
            values, what = np.asarray(weights), "weights"
        except ValueError:  # Lists of different lengths.
            values, what = np.empty(0, object), "weights"
    if values.shape != (len(view),) or values.dtype.kind not in "biuf":
        raise OptionError(
            f"weights must name a column of numbers, or be {len(view):,} numbers, one for each "
            f"sample; {what} has the shape {values.shape} and the type {values.dtype}."
        )
    values = values.astype(np.float64, copy=False)
    if (wrong := ~np.isfinite(values) | (values < 0)).any():
        raise OptionError(
            f"In {what}, {wrong.sum():,} weights are missing, negative or infinite, such as that "
            f"of {view.key_at(int(wrong.argmax()))!r}. Give them a number, or filter them out."
        )
    return view.with_columns({_COLUMN: pa.chunked_array([values])})


def expand_to_copies(view: View, seed: int) -> tuple[View, Weighting]:
    """Repeat each row of a view in stored order for every copy that its weight may call for."""
    joined = dict(view.joined)
    weights = joined.pop(_COLUMN).to_numpy()
    if not weights.any():
        raise OptionError("Every weight is 0, so there is no sample to draw.")
    blocks = view.block_starts.searchsorted(view.rows_at(np.arange(len(view))), "right")
    positions, weighted = weighting.copies(weights, blocks, seed)
    return replace(view, joined=joined).take(positions), weighted


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return pa.types.is_null(kind) or any(test(kind) for test in tests)
