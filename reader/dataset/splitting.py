"""Dividing samples by their keys, and counting their classes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import whole
from shards.errors import OptionError
from shards.format import origins

from ..order.arrays import Ints, Purpose, edges_of, generator, narrow, order_by, run_edges, scramble
from .past import Past
from .view import View

Classes = tuple[np.ndarray, np.ndarray]  # A number for each sample, and a hash for each number.

_log = logging.getLogger("shards")


def split(
    view: View, shares: Sequence[float], stratify: str | None, group: str | None, seed: int
) -> list[View]:
    """Divide a view into parts. See `Dataset.split`.

    1. Samples form *units* that stay together: a group, or else the samples with one key.
    2. The units are sorted by class, and within a class by a seeded hash of their group or key.
    3. Each part in turn takes its share from the front of what is left of every class.

    That is done with the samples and values that the dataset had at first. A unit that has been
    appended since goes by its hash alone.
    """
    shares = _check_shares(shares)
    salt = int(
        generator(whole("seed", seed, 0), Purpose.SPLITTING).randint(1 << 62, dtype=np.int64)
    )
    past = Past(view) if any(store.manifest.origins for store in view.stores) else None
    units = scramble(_unit_hashes(view, group, past), salt)
    classes = None if stratify is None else _original_classes(view, stratify, past)
    if not len(view):
        return [view] * len(shares)
    if past is None:
        parts = _assign_by_quota(units, classes, shares)
    else:
        original = past.is_original
        # The part of a split has only some hashes, so splitting it again needs others.
        parts = _assign_by_hash(scramble(units, view.splits + 1), shares)
        parts[original] = _assign_by_quota(
            units[original], classes and (classes[0][original], classes[1]), shares
        )
        _keep_units_together(parts, units, original)
        if group is not None and past.has_changed(group):
            _check_groups_are_whole(view, group, parts[: len(view)])
    del units, classes
    present, deleted = parts[: len(view)], parts[len(view) :]
    views = [view.take(np.flatnonzero(present == number)) for number in range(len(shares))]
    if past is not None:
        views = [
            replace(part, deleted=past.deleted[deleted == n], splits=view.splits + 1)
            for n, part in enumerate(views)
        ]
    if empty := [n for n, part in enumerate(views) if shares[n] and not len(part)]:
        _log.warning(
            "Part %s of the split is empty: there are too few samples or groups.", empty[0]
        )
    return views


def _assign_by_quota(units: np.ndarray, classes: Classes | None, shares: list[float]) -> np.ndarray:
    """Give each sample a part, so that every class is divided as exactly as its units allow."""
    parts = np.empty(len(units), np.min_scalar_type(len(shares)))
    if not len(units):
        return parts
    order = units.argsort()  # Samples that tie are one unit, so their order does not matter.
    edges = run_edges(units[order])
    sizes = np.diff(edges)
    # A group with several classes counts for the rarest, which most needs an even spread.
    strata = np.zeros(len(sizes), np.uint8)
    if classes is not None:
        strata = np.minimum.reduceat(_number_by_rarity(*classes)[order], edges[:-1])
    del edges
    by_stratum = order_by(strata)
    of_units = np.empty(len(sizes), parts.dtype)
    of_units[by_stratum] = _cut_strata(sizes[by_stratum], run_edges(strata[by_stratum]), shares)
    del by_stratum
    parts[order] = np.repeat(of_units, sizes)
    return parts


def _assign_by_hash(units: np.ndarray, shares: list[float]) -> np.ndarray:
    """Give each sample a part that does not depend on the other samples."""
    ends = np.cumsum(shares)
    return (ends / ends[-1]).searchsorted((units >> np.uint64(11)) / 2**53, "right")


def _keep_units_together(parts: np.ndarray, units: np.ndarray, original: np.ndarray) -> None:
    """Put each appended sample in the part of any original one with the same group or key."""
    known, firsts = np.unique(units[original], return_index=True)
    appended = parts[~original]
    origins.FirstValues(known, parts[original][firsts]).put_into(units[~original], appended)
    parts[~original] = appended


def _check_groups_are_whole(view: View, group: str, parts: np.ndarray) -> None:
    codes, values = _encode_column(view, group)
    some_part = np.empty(len(values), parts.dtype)
    some_part[codes] = parts
    is_apart = (some_part[codes] != parts) & values.is_valid().to_numpy(zero_copy_only=False)[codes]
    if is_apart.any():
        value = values[int(codes[is_apart][0])].as_py()
        raise OptionError(
            f"An edit has put samples of several parts into the group {value!r} of {group!r}, so "
            "some would have to change sides. To split afresh, and train afresh, store the groups "
            "under another name."
        )


def class_weights(view: View, column: str, power: float) -> np.ndarray:
    """Return a weight for each sample that balances the classes. See `Dataset.class_weights`."""
    if isinstance(power, bool) or not isinstance(power, Real) or not math.isfinite(power):
        raise OptionError(f"power must be a number, such as 1.0 or 0.5; got {power!r}.")
    codes, values = _encode_column(view, column)
    sizes = np.bincount(codes, minlength=len(values))
    if values.null_count:
        lacking = codes == pc.index(values.is_null(), True).as_py()
        raise OptionError(
            f"{lacking.sum():,} samples have no {column!r}, such as "
            f"{view.key_at(int(lacking.argmax()))!r}. Leave them out with "
            f"filter(pyarrow.compute.field({column!r}).is_valid())."
        )
    return (1 / sizes.astype(np.float64) ** float(power))[codes]


def _check_shares(shares: Sequence[float]) -> list[float]:
    try:
        numbers = [] if isinstance(shares, str) else [float(share) for share in shares]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or min(numbers) < 0 or not 0 < sum(numbers) < math.inf:
        raise OptionError(
            f"split takes a share for each part, such as [0.9, 0.1] or [1] * 5; got {shares!r}."
        )
    return numbers


def _cut_strata(sizes: Ints, strata: Ints, shares: list[float]) -> np.ndarray:
    """Return the part of each unit, given the units' sizes and the edges of their strata."""
    before = edges_of(sizes)
    middles = before[:-1] + before[1:]  # Twice the middle of each unit, counted in samples.
    starts, stops = strata[:-1], strata[1:]
    counts = []
    for number, share in enumerate(shares):
        rest = math.fsum(shares[number:])
        left = edges_of(before[stops] - before[starts])
        # Rounding is carried from one stratum to the next, so that the total is exact too.
        quotas = np.diff(np.floor(left * (share / rest if rest else 1) + 0.5).astype(np.int64))
        cuts = middles.searchsorted(2 * (before[starts] + quotas), "right")
        counts.append(cuts - starts)
        starts = cuts
    numbers = np.tile(narrow(np.arange(len(shares))), len(stops))
    return np.repeat(numbers, np.stack(counts, axis=1).ravel())


def _encode_column(view: View, name: str) -> tuple[np.ndarray, pa.Array]:
    """Number a column's values, with null among them.

    Return each sample's number, and the values.
    """
    if not isinstance(name, str):
        raise OptionError(f"Give the name of one index column, got {name!r:.80}.")
    column = view.columns([name])[name]
    try:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        values = column.unique()
        return pc.index_in(column, values).to_numpy(), values
    except pa.ArrowException:
        raise OptionError(
            f"Column {name!r} is {column.type}, but classes and groups need one plain value for "
            "each sample. Add such a column with join or Editor.add_columns."
        ) from None


def _number_by_rarity(codes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Renumber the classes from the rarest, in a way that no stored order affects."""
    order = np.lexsort((hashes, np.bincount(codes, minlength=len(hashes))))
    return narrow(order.argsort())[codes]


def _original_classes(view: View, name: str, past: Past | None) -> Classes:
    codes, values = _encode_column(view, name)
    hashes = origins.hashes(values)
    if past is not None:
        first = past.first_values(name, hashes[codes], origins.is_recorded(values.type))
        hashes, codes = np.unique(first, return_inverse=True)
    return codes, hashes


def _unit_hashes(view: View, group: str | None, past: Past | None) -> np.ndarray:
    if group is None:
        return origins.hashes(view.columns(["key"])["key"]) if past is None else past.keys
    codes, hashes = _original_classes(view, group, past)
    units = hashes[codes]
    if len(alone := np.flatnonzero(units == origins.NULL)):  # A sample without a group.
        units[alone] = ~(past.keys[alone] if past else _unit_hashes(view.take(alone), None, None))
    return units
