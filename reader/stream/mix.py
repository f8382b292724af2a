"""`mix`: several datasets drawn from in set shares."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shards.errors import OptionError
from shards.storage import Location

from ..dataset.dataset import Dataset, views_of
from ..dataset.view import View


@dataclass(frozen=True, eq=False)
class Mix:
    """What `mix` returns, for a Stream to read."""

    views: tuple[View, ...]
    weights: tuple[float, ...]
    by_size: bool = False  # Whether no weights were given.

    def __repr__(self) -> str:
        pairs = zip(self.views, self.weights, strict=True)
        return f"<Mix of {', '.join(f'{w:.0%} from {len(v):,} samples' for v, w in pairs)}>"


def mix(datasets: Iterable[Dataset | Location], weights: Sequence[float] | None = None) -> Mix:
    """Draw samples from several datasets in set shares.

    An epoch has as many samples as all of them together. Each dataset runs through all its samples
    before it repeats one, and a sample's "__source__" is the number of its dataset.

    Args:
        datasets: Datasets, paths or URLs.
        weights: A number for each. By default the shares are those of the datasets' sizes. In a
            packed stream, shares and sizes count tokens.

    Returns:
        A source for a Stream.

    Example:
        >>> mixed = shards.mix(["data/photos", "data/drawings"], weights=[3, 1])
        >>> stream = shards.Stream(mixed, batch_size=16, shuffle=True)
    """
    views = views_of(datasets)
    shares = shares_of(map(len, views) if weights is None else weights, len(views))
    return Mix(tuple(views), shares, weights is None)


def shares_of(weights: Iterable[float], count: int) -> tuple[float, ...]:
    """The weights of `count` sources, checked and scaled to add up to 1."""
    try:
        shares = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        shares = []
    if len(shares) != count or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise OptionError(
            f"mix needs {count} weights, none negative and not all zero; got {shares or weights!r}."
        )
    return tuple(share / math.fsum(shares) for share in shares)
