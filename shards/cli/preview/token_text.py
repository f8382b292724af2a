"""A tokenised document as text again, with the tokens that count for the loss marked."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from shards.checks import counted
from shards.cli.preview.markup import Content, note, tag
from shards.errors import OptionError
from shards.format import tokens
from shards.writer.transforms.tokens.tokenizer import Tokenizer

_TOKENS = 400  # How many tokens of each document are shown.


def tokenizer_for(metadata: Mapping[str, Any], given: str | None) -> Tokenizer | str | None:
    """Load the dataset's tokenizer, or return why it cannot be loaded. None if there is none."""
    recorded = tokens.tokenizer_of(metadata)
    if given is None and not recorded:
        return None
    try:
        # A manifest must not make us fetch anything, so only a name from the user is downloaded.
        tokenizer = Tokenizer(given or str(recorded.get("name")), download=given is not None)
    except OptionError:
        if given is not None:
            raise
        return f"The tokenizer {recorded.get('name')!r} is not on this machine. Give --tokenizer."
    if recorded.get("digest", tokenizer.digest) != tokenizer.digest:
        return (
            f"{tokenizer.name!r} is not the tokenizer of this dataset. Give that with --tokenizer."
        )
    return tokenizer


def render(tokenizer: Tokenizer, ids: Any, mask: Any) -> Content:
    """Render the start of a document, or return None if `ids` are not tokens."""
    if not isinstance(ids, np.ndarray) or ids.ndim != 1 or ids.dtype.kind not in "iu":
        return None
    if not ((ids >= 0) & (ids < tokenizer.size)).all():
        return None
    masked = isinstance(mask, np.ndarray) and mask.shape == ids.shape
    marks = mask[:_TOKENS].astype(bool).tolist() if masked else [False] * len(ids[:_TOKENS])
    parts: list[Content] = []
    done, before = 0, ""
    for marked, run in groupby(marks):
        done += len(list(run))
        # From the start each time, since a decoder's spaces depend on the token before.
        text = tokenizer.backend.decode(ids[:done].tolist(), skip_special_tokens=False)
        parts.append(tag("mark", text[len(before) :]) if marked else text[len(before) :])
        before = text
    about = counted(len(ids), "token") + (f", {int(mask.sum()):,} in the loss" if masked else "")
    return [parts, "…" if len(ids) > _TOKENS else None, tag("div", note(about))]
