"""A block's samples as columns over its bytes, from which any rows are gathered into a batch.

The compiled core scans the blocks of our own writer, and makes no Python object for a small value
until it is gathered. Any other block is read by `blocks.samples` and waits as a list of dicts.
Rows that wait in another form bring their own `gather`, as `Gatherable` describes.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, Union

import numpy as np

from shards import native
from shards.format import blocks, media
from shards.format.blocks import Sample

Columns: TypeAlias = dict[str, Any]  # For each name, a list or a tensor with a value for each row.
Gathered: TypeAlias = tuple[Columns, bool]  # With whether any column may hold MISSING.
ScannedBlock: TypeAlias = Union["native.core.ScannedBlock", "SampleList", "Gatherable"]
# From the fields that a sample has, to the names to deliver and the place of each among them.
Selector = Callable[[tuple[str, ...]], tuple[tuple[str, ...], tuple[int, ...]]]


class _Missing(Enum):
    MISSING = "missing"


MISSING = _Missing.MISSING  # Where a sample lacks a field. None would be a value, as in JSON.


class Gatherable(Protocol):
    """Scanned rows with a `gather` of their own, which gets only blocks of its class."""

    @classmethod
    def gather(cls, scanned: list[Self], rows: np.ndarray, release: bool) -> Gathered: ...


class SampleList(list[Sample]):
    """Scanned rows that are dicts already. The core gathers them along with its own blocks."""

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, chain(self, *map(dict.values, filter(None, self)))))


class SideBySide(NamedTuple):
    """The same rows from two sources of fields. The first gives the keys."""

    first: ScannedBlock
    second: ScannedBlock

    def __sizeof__(self) -> int:
        return sum(map(sys.getsizeof, self))

    @classmethod
    def gather(cls, scanned: list[Self], rows: np.ndarray, release: bool) -> Gathered:
        (found, has_gaps), (more, more_gaps) = (
            gather(list(side), rows, release=release) for side in zip(*scanned, strict=True)
        )
        del more["__key__"]
        for name in found.keys() & more.keys():  # Datasets in one batch keep it on different sides.
            pairs = zip(found[name], more[name], strict=True)
            more[name] = [first if second is MISSING else second for first, second in pairs]
        return found | more, has_gaps or more_gaps


class BriefSelector(partial[Any]):
    """The Selector of a reader that takes all it needs at once, and then drops the block."""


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
    if not foreign and (scanned := _scanned_by_core(raw, count, rows, selector)) is not None:
        return scanned
    samples = blocks.samples(bytes(raw), count, foreign=foreign)
    return SampleList(selected(samples[row], selector) for row in rows.tolist())


def scan_start(raw: blocks.Bytes, rows: np.ndarray, selector: Selector) -> ScannedBlock | None:
    """`scan` for the start of one of our own blocks. None means that the whole block is needed."""
    return _scanned_by_core(raw, -1, rows, selector)


def _scanned_by_core(
    raw: blocks.Bytes, count: int, rows: np.ndarray, selector: Selector
) -> ScannedBlock | None:
    briefly = isinstance(selector, BriefSelector)
    return native.core.scan_block(raw, count, rows, selector, briefly) if native.core else None


def gather(scanned: list[ScannedBlock], rows: np.ndarray, *, release: bool) -> Gathered:
    """The columns of row `rows[n]` of `scanned[n]` for each n, and whether any may hold MISSING.

    With `release`, the blocks let go of these samples, so that each can be gathered only once.
    """
    if native.core and (gathered := native.core.gather(scanned, rows, MISSING, release)):
        return gathered
    gathers = {kind: getattr(kind, "gather", _gather_samples) for kind in set(map(type, scanned))}
    if len(distinct := set(gathers.values())) == 1:
        return distinct.pop()(scanned, rows, release)
    places: dict[Callable[..., Gathered], list[int]] = {}
    for place, block in enumerate(scanned):
        places.setdefault(gathers[type(block)], []).append(place)
    found: Columns = {}
    has_gaps = False
    for gather_kind, own in places.items():
        more, more_gaps = gather_kind([scanned[place] for place in own], rows[own], release)
        has_gaps |= more_gaps or bool(found and found.keys() != more.keys())
        for name, values in more.items():
            column = found.setdefault(name, [MISSING] * len(rows))
            for place, value in zip(own, values, strict=True):
                column[place] = value
    return found, has_gaps


def _gather_samples(scanned: list[Any], rows: np.ndarray, release: bool) -> Gathered:
    """`gather` for the core's blocks and for SampleLists."""
    if native.core and (gathered := native.core.gather(scanned, rows, MISSING, release)):
        return gathered
    samples = []
    for block, row in zip(scanned, rows.tolist(), strict=True):
        samples.append(block[row])
        if release:
            block[row] = None
    columns = columns_of(samples, MISSING)
    return columns, sum(map(len, samples)) < len(samples) * len(columns)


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
    if native.core and (samples := native.core.samples_of(columns, MISSING)) is not None:
        return samples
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
