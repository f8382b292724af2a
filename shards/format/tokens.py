"""The conventions of a tokenised dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shards.format import arrays

FIELD, MASK, COLUMN = "tokens.npy", "loss_mask.npy", "tokens"
METADATA = "tokenizer"


def tokenizer_of(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a dataset's metadata records of its tokenizer. Users may also use that name."""
    found = metadata.get(METADATA)
    return found if isinstance(found, dict) and "digest" in found else {}


def padding_of(metadata: Mapping[str, Any]) -> int:
    """The token that fills a short sequence: the end token, which every model knows, or else 0."""
    token = tokenizer_of(metadata).get("end_token")
    return token if isinstance(token, int) and 0 <= token < 2**32 else 0


def full_mask(length: int) -> bytes:
    """The stored loss mask of a document all of whose tokens count."""
    return arrays.encode_npy(np.ones(length, bool))
