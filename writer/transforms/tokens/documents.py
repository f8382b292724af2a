"""What tokenised documents have in common, wherever they come from."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import SampleError
from shards.format import index, tokens

EMPTY = "it is an empty document"


class Document(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None = None  # Which tokens are in the loss, or None for all.


def schema_with(columns: dict[str, pa.DataType]) -> pa.Schema:
    """Return the index of a tokenised dataset."""
    return pa.schema([*index.SAMPLE_SCHEMA, (tokens.COLUMN, pa.int64()), *columns.items()])


def fields_and_columns(*sides: Document) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the fields and index columns of a document, or of the two sides of a pair."""
    fields, columns = {}, {tokens.COLUMN: max(len(side.ids) for side in sides)}
    for prefix, (ids, mask) in zip(tokens.SIDES if sides[1:] else [""], sides, strict=True):
        fields[prefix + tokens.FIELD] = ids
        if mask is not None:
            if (first := tokens.first_label(mask)) == len(ids):
                raise SampleError("none of its tokens is in the loss, so there is nothing to learn")
            fields[prefix + tokens.MASK] = mask
            columns[tokens.FIRST_LABEL] = min(first, columns.get(tokens.FIRST_LABEL, first))
    return fields, columns


def validate_ids(ids: np.ndarray, size: int | None) -> np.ndarray:
    """Check existing token ids, and return them in the narrowest type for the vocabulary.

    `size` is the vocabulary's size, if it is known.
    """
    if not len(ids):
        raise SampleError(EMPTY)
    most = size or 2**32
    if ids.min() < 0 or ids.max() >= most:
        raise SampleError(
            f"it has the token {ids[(ids < 0) | (ids >= most)][0]}, "
            f"but {'the tokenizer has' if size else 'tokens are'} only 0 to {most - 1}"
        )
    return ids.astype(np.min_scalar_type(size - 1) if size else f"u{min(ids.itemsize, 4)}")
