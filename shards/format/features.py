"""What Hugging Face's `datasets` says of a table's columns, and what their names say."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import types

from shards.format import rows

HUGGING_FACE = b"huggingface"
IMAGE_NAME = re.compile(r"(image|img|jpe?g|png|webp)(_?(bytes|data))?", re.IGNORECASE)
USUAL_NAMES = ("image", "img", "label", "fine_label")  # Chosen before other columns of their kind.

# The usual names of a recording's text, the likeliest first.
TEXT_NAMES = ("text", "sentence", "transcription", "transcript", "caption")


def features_of(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return what Hugging Face's `datasets` wrote about each column, if it wrote the file."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[HUGGING_FACE])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def text_column(columns: Collection[str]) -> str | None:
    """Find the column that holds a recording's transcript, by its name."""
    folded = {column.strip().lower(): column for column in columns}
    return next((folded[name] for name in TEXT_NAMES if name in folded), None)


def is_file(kind: pa.DataType) -> bool:
    """Whether a type is Hugging Face's struct of bytes and a path."""
    if not types.is_struct(kind) or sorted(field.name for field in kind) != ["bytes", "path"]:
        return False
    data, path = kind.field("bytes").type, kind.field("path").type
    return (rows.is_bytes(data) or types.is_null(data)) and (
        rows.is_text(path) or types.is_null(path)
    )
