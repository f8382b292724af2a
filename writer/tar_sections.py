"""Reading another writer's tars as sections, and making repeated keys unique.

Finding a repeated key needs all the keys before it. A single process sees those as it reads.
Several processes first list the keys of their tars for one another.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any

from shards.errors import OptionError
from shards.format import blocks
from shards.storage import Storage

from .files import archives, foreign, names
from .files.division import Division, SectionSpans, Span
from .files.exclusions import Exclusions
from .files.unique import UniqueKeys
from .jobs import fingerprints
from .jobs.tasks import Item, Record
from .source import Section, Sections, Split
from .tables.items import ITEM_BYTES

# Gives the keys that the next samples of a tar are stored under.
_Rename = Callable[[list[str]], list[str]]
_Read = Callable[[str, _Rename, "_Contents"], Iterator[Item]]  # Gives the items of a tar.


@dataclass
class _Contents:
    """What some tars hold, as far as they have been read."""

    unseen: set[str]  # The members of `json` that --index names and that no sample has had yet.
    left: foreign.Leftovers = field(default_factory=foreign.Leftovers)
    keys: list[str] = field(default_factory=list)

    def finish(self, unique: UniqueKeys, notes: list[str]) -> None:
        if self.unseen:  # A misspelt name must not give a column of nulls.
            missing = names.some(sorted(self.unseen))
            raise OptionError(f"--index: no sample's json has {missing}. Check it.")
        notes += self.left.notes() + unique.notes()


def splits_of(
    division: Division, indexed: list[str], notes: list[str], allowed: Exclusions
) -> list[Split]:
    """Make a split of each group of tars. The `indexed` members of `json` become columns."""
    division.cut()
    read, splits = partial(_items, division.storage, allowed), []
    if division.team.is_one_process:
        sections = partial(_sequential_sections, read, indexed, notes)
    else:
        found = division.gather_findings("keys", partial(_inspect, read, indexed), _Contents)
        sections = partial(_independent_sections, read, indexed, notes, found)
    for name, stretches in division.by_split().items():
        unique = UniqueKeys()
        items = Sections(cache(partial(sections, stretches, unique)))
        splits.append(Split(name=name, items=items, make=partial(_make, indexed), unique=unique))
    return splits


def _sequential_sections(
    read: _Read,
    indexed: list[str],
    notes: list[str],
    sections: list[SectionSpans],
    unique: UniqueKeys,
) -> list[Section]:
    """Make sections for one process, which reads them once and in order."""
    contents = _Contents(set(indexed))

    def items(section: SectionSpans) -> Iterator[Item]:
        for span in section.spans:
            rename = partial(unique.of, prefix=_prefix(span))
            yield from read(span.name, rename, contents)
        if section is sections[-1]:
            contents.finish(unique, notes)

    return [Section(items=partial(items, section)) for section in sections]


def _independent_sections(
    read: _Read,
    indexed: list[str],
    notes: list[str],
    found: dict[Span, _Contents],
    section_spans: list[SectionSpans],
    unique: UniqueKeys,
) -> list[Section]:
    """Make sections that any process can read. Unknown keys are assumed not to repeat."""
    combined, sections = _Contents(set(indexed)), []
    for _, spans, readers in section_spans:
        renamed = {}
        for span in filter(found.__contains__, spans):
            keys, unseen, left = found[span].keys, found[span].unseen, found[span].left
            new = unique.of(keys, _prefix(span))
            renamed[span.name] = {n: key for n, key in enumerate(new) if key != keys[n]}
            combined.unseen &= unseen
            combined.left.include(left)
        items, stamp = partial(_renamed_items, read, renamed), fingerprints.of_values(renamed)
        sections.append(Section(items=items, readers=readers, stamp=stamp))
    if all(span in found for section in section_spans for span in section.spans):
        combined.finish(unique, notes)
    return sections


def _inspect(read: _Read, indexed: list[str], span: Span) -> _Contents:
    contents = _Contents(set(indexed))
    for item in read(span.name, list, contents):
        contents.keys += item.value[1]
    return contents


def _renamed_items(read: _Read, renamed: dict[str, dict[int, str]]) -> Iterator[Item]:
    for name, new in renamed.items():
        yield from read(name, partial(_replace_keys, new, count()), _Contents(set()))


def _replace_keys(new: dict[int, str], places: Iterator[int], keys: Sequence[str]) -> list[str]:
    return [new.get(next(places), key) for key in keys]


def _prefix(span: Span) -> str:
    return archives.SUFFIX.sub("", span.name)


def _items(
    storage: Storage, allowed: Exclusions, name: str, rename: _Rename, contents: _Contents
) -> Iterator[Item]:
    """Yield runs of samples as tar bytes, since a worker cannot seek in a compressed tar."""
    url = storage.url(name)
    with storage.open(name) as file:
        plain = archives.decompressed(file)
        for run in foreign.runs(plain, url, ITEM_BYTES, contents.left, allowed):
            if contents.unseen:
                for sample in blocks.samples(run.raw, len(run.keys), foreign=True):
                    contents.unseen -= _json_members(sample).keys()
            yield Item(url, len(run.raw), (run.raw, rename(run.keys)), len(run.keys))


def _json_members(sample: dict[str, Any]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(sample.get("json", b"")), dict):
            return found
    return {}


def _make(indexed: list[str], run: tuple[bytes, list[str]]) -> Iterator[Record]:
    raw, keys = run
    for sample, key in zip(blocks.samples(raw, len(keys), foreign=True), keys, strict=True):
        sample["__key__"] = key
        described = _json_members(sample) if indexed else {}
        yield sample, {name: described.get(name) for name in indexed}
