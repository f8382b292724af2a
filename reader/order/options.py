"""How a user asks for batches of similar samples, or for packed sequences."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

from shards.checks import choice, positive, whole
from shards.errors import OptionError
from shards.format import tokens

Edges = float | Sequence[float]  # A step, or the boundaries themselves.

_LONGEST_SEQUENCE = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """Makes batches of samples with similar sizes, for `Stream(buckets=...)`.

    A batch's count of samples, times the largest value of each `by` column in it, stays within the
    budget. So the budget is the size of the padded batch.

    Args:
        by: One, two or three index columns, such as "duration" or ("height", "width").
        budget: In the unit of their product, such as seconds or pixels.
        max_batch_size: The most samples in a batch.
        edges: Boundaries that no batch crosses. Give a step such as 32, or a step or a list for
            each column of `by`, or a dict of those, which may name other columns too.
        oversize: What becomes of a sample that is over the budget by itself: "alone" gives it a
            batch of its own, "drop" leaves it out, and "raise" refuses it.

    Example:
        >>> buckets = shards.Buckets(by="duration", budget=200)
        >>> stream = shards.Stream("data/speech", buckets=buckets, shuffle=True)
    """

    by: str | Sequence[str] = ("height", "width")
    budget: float
    max_batch_size: int | None = None
    edges: Edges | Sequence[Edges] | Mapping[str, Edges] | None = None
    oversize: str = "alone"

    def __post_init__(self) -> None:
        by = (self.by,) if isinstance(self.by, str) else tuple(self.by)
        if not 1 <= len(by) <= 3 or not all(isinstance(name, str) for name in by):
            raise OptionError(f"by must name one, two or three index columns, got {self.by!r}.")
        object.__setattr__(self, "by", by)
        positive("budget", self.budget)
        if self.max_batch_size is not None:
            whole("max_batch_size", self.max_batch_size)
        choice("oversize", self.oversize, ("alone", "drop", "raise"))
        edges_by_column(self)


@dataclass(frozen=True)
class Pack:
    """Packs a tokenised dataset's documents into sequences, for `Stream(pack=...)`.

    `batch_size` then counts sequences. A batch has int64 `input_ids`, `labels` and `position_ids`
    of the shape [batch, length], and `use_cache=False`, with which a transformers model keeps the
    documents apart. Positions restart with each document, or piece of one. Labels are not shifted,
    and are -100 on its first token, on padding and outside the loss mask. If its chats have images,
    the batch also has the model's pixel inputs.

    Args:
        length: The tokens in a sequence.
        split: Whether documents run on across sequences. If not, each stays whole, and sequences
            are filled by best fit. By default, a dataset with loss masks, as of chats, stays whole,
            and any other runs on.
        oversize: What becomes of a whole document that is longer than a sequence: "raise",
            "truncate" or "drop". A warning counts the last two.
        flatten: Give [1, total] without padding, with `cu_seq_lens_q`, `cu_seq_lens_k`,
            `max_length_q` and `max_length_k`, for variable-length attention.
        field: The `npy` field that holds the tokens.
        by: The index column that holds their number.

    Example:
        >>> pack = shards.Pack(length=2048)
        >>> stream = shards.Stream("data/web", batch_size=8, shuffle=True, pack=pack)
    """

    length: int
    _: KW_ONLY
    split: bool | None = None
    oversize: str = "raise"
    flatten: bool = False
    field: str = tokens.FIELD
    by: str = tokens.COLUMN

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole("length", self.length))
        if self.length > _LONGEST_SEQUENCE:
            raise OptionError(f"length must be at most {_LONGEST_SEQUENCE:,}, got {self.length:,}.")
        if choice("split", self.split, (None, True, False)) is not None:
            object.__setattr__(self, "split", bool(self.split))
        choice("flatten", self.flatten, (True, False))
        choice("oversize", self.oversize, ("truncate", "drop", "raise"))


class EarlierPack(Pack):
    """The Pack that a state was saved with, when the run resumes with another.

    It is only replayed, so it raises no error for documents that do not fit.
    """


@dataclass(frozen=True, kw_only=True)
class AspectBuckets:
    """Makes batches whose images share one shape, for `Stream(buckets=...)` with a `batch_size`.

    Each sample gets the "__shape__" whose aspect ratio is closest to its own, and FitBucket decodes
    its image to that.

    Args:
        area: The most pixels that a shape has.
        step: Both sides of a shape are multiples of this.
        max_ratio: The most that a shape's longer side may be, over its shorter side.

    Example:
        >>> buckets = shards.AspectBuckets(area=512**2, step=64)
        >>> stream = shards.Stream("data/photos", batch_size=4, buckets=buckets, shuffle=True)
    """

    area: int = 1024**2
    step: int = 64
    max_ratio: float = 4.0

    def __post_init__(self) -> None:
        whole("area", self.area, whole("step", self.step) ** 2)
        if positive("max_ratio", self.max_ratio) < 1:
            raise OptionError(f"max_ratio must be at least 1, got {self.max_ratio}.")

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each bucket's (height, width), from the tallest to the widest."""
        cells = self.area // self.step**2
        side = math.isqrt(cells)
        sides = {(short, cells // short) for short in range(1, side + 1)}
        sides = {(a, b) for a, b in sides if b <= a * self.max_ratio} | {(side, side)}
        both = sides | {(b, a) for a, b in sides}
        return sorted(((h * self.step, w * self.step) for h, w in both), key=lambda s: s[1] / s[0])


def edges_by_column(buckets: Buckets) -> dict[str, float | list[float]]:
    """Return the step or the boundaries of each column that has any."""
    edges: Any = buckets.edges
    if edges is None:
        return {}
    if not isinstance(edges, Mapping):
        listed = [edges] * len(buckets.by) if isinstance(edges, Real) else list(edges)
        if len(buckets.by) == 1 and len(listed) > 1:
            listed = [listed]
        if len(listed) != len(buckets.by):
            raise OptionError("edges needs a step or a list of boundaries for each column of by.")
        edges = dict(zip(buckets.by, listed, strict=True))
    return {name: _check_edges(each) for name, each in edges.items() if each is not None}


def _check_edges(edges: Any) -> float | list[float]:
    if isinstance(edges, str) or not hasattr(edges, "__len__"):
        return positive("A step in edges", edges)
    if not all(isinstance(e, Real) for e in edges) or any(a >= b for a, b in pairwise(edges)):
        raise OptionError(f"The boundaries in edges must be rising numbers, got {edges!r}.")
    return [float(edge) for edge in edges]
