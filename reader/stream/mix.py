"""`mix`: several datasets drawn from in set shares."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shards.checks import choice, whole
from shards.errors import OptionError
from shards.storage import Location

from ..dataset.dataset import Dataset, views_of
from ..dataset.view import View
from ..order.position import Entry

Weights = Sequence[float]


@dataclass(frozen=True, eq=False)
class Mix:
    """What `mix` returns, for a Stream to read."""

    views: tuple[View, ...]
    schedule: tuple[Entry, ...]
    ramp: bool = False
    by_size: bool = False  # Whether no weights were given.

    def __repr__(self) -> str:
        pairs = zip(self.views, self.schedule[0].shares, strict=True)
        shares = ", ".join(f"{w:.0%} from {len(v):,} samples" for v, w in pairs)
        return f"<Mix of {shares}{', at first' * (len(self.schedule) > 1)}>"


def mix(
    datasets: Iterable[Dataset | Location],
    weights: Weights | Mapping[int, Weights] | None = None,
    *,
    ramp: bool = False,
) -> Mix:
    """Draw samples from several datasets in set shares.

    An epoch has as many samples as all of them together. Each dataset runs through all its samples
    before it repeats one, and a sample's "__source__" is the number of its dataset.

    Args:
        datasets: Datasets, paths or URLs.
        weights: A number for each, or a schedule: a dict of such lists by the position from which
            they hold. A position counts the run's samples over all ranks and epochs, from 0. By
            default the shares are those of the datasets' sizes. In a packed stream, shares and
            sizes count tokens, and positions count sequences.
        ramp: Whether the shares move linearly from each entry of a schedule to the next.

    Returns:
        A source for a Stream.

    Example:
        >>> mixed = shards.mix(["data/photos", "data/drawings"], weights=[3, 1])
        >>> stream = shards.Stream(mixed, batch_size=16, shuffle=True)
        >>> mixed = shards.mix(["data/photos", "data/drawings"], {0: [9, 1], 5000: [1, 1]})
    """
    views = views_of(datasets)
    if not isinstance(weights, Mapping):
        if choice("ramp", ramp, (True, False)):
            raise OptionError("ramp needs a schedule, such as weights={0: [9, 1], 5000: [1, 1]}.")
        shares = shares_of(map(len, views) if weights is None else weights, len(views))
        return Mix(tuple(views), (Entry(0, shares),), by_size=weights is None)
    entries = {whole("A schedule's position", at, 0): listed for at, listed in weights.items()}
    if 0 not in entries or max(entries) >= 2**62:
        raise OptionError("A schedule needs weights for position 0, and positions below 2**62.")
    schedule = tuple(Entry(at, shares_of(entries[at], len(views))) for at in sorted(entries))
    return Mix(tuple(views), schedule, bool(choice("ramp", ramp, (True, False))))


def shares_of(weights: Iterable[float], count: int) -> tuple[float, ...]:
    """Check the weights of `count` sources, and scale them to add up to 1."""
    try:
        shares = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        shares = []
    if len(shares) != count or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise OptionError(
            f"mix needs {count} weights, none negative and not all zero; got {shares or weights!r}."
        )
    return tuple(share / math.fsum(shares) for share in shares)
