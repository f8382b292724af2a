"""What a table-structure model learns from one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from shards.checks import whole
from shards.errors import OptionError
from shards.format import bands

WORDS = ("</line>", "</none>", "</bold>", "</space>")

_BLANKS = {"": "</none>", "<b> </b>": "</bold>", " ": "</space>"}
_TARGETS = (
    *("cls_labels", "layouts", "divide_labels", "cells_spans"),
    *("rows_fg_spans", "rows_bg_spans", "cols_fg_spans", "cols_bg_spans"),
)


def numbered(vocab: Any) -> dict[str, int]:
    """The label of each word, from a list of words in the order of their labels, or from a dict."""
    if not isinstance(vocab, list | tuple | Mapping) or not all(word in vocab for word in WORDS):
        raise OptionError(
            f"vocab must be a list or dict with the words {', '.join(WORDS)}; got {vocab!r:.200}."
        )
    label_of = vocab.get if isinstance(vocab, Mapping) else vocab.index
    return {word: whole(f"The label of {word} in vocab", label_of(word), 0) for word in WORDS}


def word_of(transcript: Sequence[str]) -> str:
    """Whether a cell has text or, if not, how it is blank."""
    return _BLANKS.get("".join(transcript), "</line>")


def of_table(table: Any, size: tuple[int, int], labels: Mapping[str, int]) -> dict[str, Any]:
    """The targets in an image of this width and height. Those that cannot be had are None."""
    targets: dict[str, Any] = dict.fromkeys(_TARGETS)
    if not (isinstance(table, dict) and table.get("layout")):
        return targets
    targets["cls_labels"] = [labels[word_of(cell["transcript"])] for cell in table["cells"]]
    targets["layouts"] = table["layout"]
    targets["divide_labels"] = len(table["head_rows"])
    targets["cells_spans"] = bands.cell_spans(table["layout"])
    if found := bands.of_table(table, *size):
        for name, own, length in (("rows", found.rows, size[1]), ("cols", found.cols, size[0])):
            targets[f"{name}_bg_spans"] = own
            targets[f"{name}_fg_spans"] = bands.gaps(own, length)
    return targets
