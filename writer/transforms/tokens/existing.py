"""Rows that have been tokenised already, in the columns that transformers and TRL use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shards.errors import SampleError
from shards.format import tokens

from .documents import Document, validate_ids
from .messages import from_json

IDS = "input_ids"

_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
COLUMNS = (IDS, "attention_mask", "labels", "seq_lengths", *_LOSS_MASKS)


def document_of(record: Mapping[str, Any], column: str, size: int | None) -> Document:
    """Read a record's tokens, without padding. `size` is the vocabulary's size, if it is known."""
    ids = _int_array(record.get(column, []), column)
    extras = {
        name: _int_array(record[name], name) for name in COLUMNS[1:] if _is_list(record, name)
    }
    if len(extras.pop("seq_lengths", ())) > 1:
        raise SampleError("it holds several documents. Convert the dataset before it is packed")
    for name, values in extras.items():
        if len(values) != len(ids):
            raise SampleError(f"it has {len(ids)} {column}, but {len(values)} values in {name}")
    labels = extras.get("labels", ids)
    if not ((labels == ids) | (labels == tokens.IGNORED)).all():
        raise SampleError(
            f"its labels are not its {column} or -100, as a language model's are. To keep the rows "
            "as they are, give --format table and neither --tokenizer nor --end-token"
        )
    masks = [labels != tokens.IGNORED, *(extras[n] != 0 for n in _LOSS_MASKS if n in extras)]
    kept = extras["attention_mask"] != 0 if "attention_mask" in extras else slice(None)
    mask = np.all(masks, axis=0)[kept]
    return Document(validate_ids(ids[kept], size), None if mask[1:].all() else mask)


def _is_list(record: Mapping[str, Any], name: str) -> bool:
    return isinstance(from_json(record.get(name)), list)


def _int_array(value: Any, name: str) -> np.ndarray:
    value = from_json(value)
    if not isinstance(value, list) or not set(map(type, value)) <= {int, bool}:
        raise SampleError(f"its {name} are no list of whole numbers: {value!r:.60}")
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise SampleError(f"its {name} hold a number that is too large for a token") from None
