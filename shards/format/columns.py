"""A block's samples as columns over its bytes, from which any rows are gathered into a batch.

The compiled core scans the blocks of our own writer, and makes no Python object for a small value
until it is gathered. Any other block is read by `blocks.samples` and waits as a list of dicts.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from shards import native
from shards.format import blocks, columnar, media
from shards.format.blocks import Sample
from shards.format.columnar import TableRows

Columns: TypeAlias = dict[str, Any]  # For each name, a list or a tensor with a value for each row.
# The core's own object, a list of samples, or a columnar block's TableRows. With computed fields, a
# tuple of these, side by side.
ScannedBlock: TypeAlias = Any
# From the fields that a sample has, to the names to deliver and the place of each among them.
Selector = Callable[[tuple[str, ...]], tuple[tuple[str, ...], tuple[int, ...]]]


class _Missing(Enum):
    MISSING = "missing"


MISSING = _Missing.MISSING  # Where a sample lacks a field. None would be a value, as in JSON.


@lru_cache(maxsize=1024)
def select(
    wanted: tuple[str, ...] | None, fields: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """A Selector, once `wanted` is bound. None wants all fields, and "image" the main image."""
    places = {field: place for place, field in enumerate(fields)}
    if wanted is not None:
        places = {name: places[main] for name, main in media.aliases(fields).items()} | places
        places = {name: places[name] for name in wanted if name in places}
    return tuple(places), tuple(places.values())


def scan(
    raw: blocks.Bytes, count: int, rows: np.ndarray, selector: Selector, *, foreign: bool = False
) -> ScannedBlock:
    """Copy some rows out of a block of `count` samples. They become its rows 0, 1, 2 and so on."""
    scans = native.core and not foreign
    if scans and (scanned := native.core.scan_block(raw, count, rows, selector)) is not None:
        return scanned
    samples = blocks.samples(bytes(raw), count, foreign=foreign)
    return [selected(samples[row], selector) for row in rows.tolist()]


def scan_start(raw: blocks.Bytes, rows: np.ndarray, selector: Selector) -> ScannedBlock | None:
    """`scan` for the start of one of our own blocks. None means that the whole block is needed."""
    return native.core.scan_block(raw, -1, rows, selector) if native.core else None


def gather(scanned: list[ScannedBlock], rows: np.ndarray, *, release: bool) -> tuple[Columns, bool]:
    """The columns of row `rows[n]` of `scanned[n]` for each n, and whether any holds MISSING.

    With `release`, the blocks let go of these samples, so that each can be gathered only once.
    """
    kinds = set(map(type, scanned))
    if tuple in kinds:
        return _gather_side_by_side(scanned, rows, release)
    if TableRows in kinds:
        places = [place for place, block in enumerate(scanned) if type(block) is TableRows]
        made = columnar.as_samples([scanned[place] for place in places], rows[places])
        scanned, rows = list(scanned), rows.copy()
        for row, place in enumerate(places):
            scanned[place], rows[place] = made, row
    if native.core:
        return native.core.gather(scanned, rows, MISSING, release)
    samples = []
    for block, row in zip(scanned, rows.tolist(), strict=True):
        samples.append(block[row])
        if release:
            block[row] = None
    columns = columns_of(samples, MISSING)
    return columns, sum(map(len, samples)) < len(samples) * len(columns)


def _gather_side_by_side(
    scanned: list[ScannedBlock], rows: np.ndarray, release: bool
) -> tuple[Columns, bool]:
    """`gather` where samples have fields in several blocks, of which the first gives the keys."""
    beside = [each if type(each) is tuple else (each,) for each in scanned]
    found, has_gaps = gather([each[0] for each in beside], rows, release=release)
    for layer in range(1, max(map(len, beside))):
        places = [place for place, each in enumerate(beside) if len(each) > layer]
        more, gaps = gather([beside[n][layer] for n in places], rows[places], release=release)
        has_gaps |= gaps or len(places) < len(rows)
        del more["__key__"]
        for name, values in more.items():
            if name not in found and len(places) == len(rows):
                found[name] = values
                continue
            column = found.setdefault(name, [MISSING] * len(rows))
            for place, value in zip(places, values, strict=True):
                if value is not MISSING:
                    column[place] = value
    return found, has_gaps


def with_lists(found: Columns, lists: Mapping[str, Sequence[str]], count: int) -> Columns:
    """The columns with a list for each row under each plural, made of its numbered fields."""
    for plural, fields in lists.items():
        own = [found[field] for field in fields if field in found]
        rows = zip(*own, strict=True) if own else [()] * count
        found[plural] = [[value for value in row if value is not MISSING] for row in rows]
    return found


def columns_of(samples: Sequence[Any], missing: Any) -> Columns:
    """A list for each field that any of the samples has, in the order of first appearance."""
    names = list(samples[0])
    if len(set().union(*samples)) > len(names):
        names = list(dict.fromkeys(name for sample in samples for name in sample))
    return {name: [sample.get(name, missing) for sample in samples] for name in names}


def samples_of(columns: Columns, has_gaps: bool) -> list[Sample]:
    """The inverse of `columns_of`: a dict for each row."""
    (first, keys), *rest = columns.items()
    samples = [{first: key} for key in keys]
    for name, values in rest:
        for sample, value in zip(samples, values, strict=True):
            sample[name] = value
    if has_gaps:
        return [{n: v for n, v in sample.items() if v is not MISSING} for sample in samples]
    return samples


def selected(sample: Sample, selector: Selector) -> Sample:
    """A sample with only the fields that a selector chooses."""
    _, *fields = sample
    names, places = selector(tuple(fields))
    selected = {"__key__": sample["__key__"]}
    for name, place in zip(names, places, strict=True):
        selected[name] = sample[fields[place]]
    return selected
