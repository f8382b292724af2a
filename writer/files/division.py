"""Dividing a source's files into sections, each of which can be read without the others.

The sections follow from the files alone, and no shard holds samples of two. So the result is the
same whoever reads which.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

from shards.storage import Storage

from ..jobs import fingerprints
from ..jobs.team import Scope, Team
from . import names
from .local_copies import LocalCopies
from .source_files import Files

R = TypeVar("R")

_EXPANSION = 4  # The assumed compression ratio of a compressed file.
# Small spans are joined into at most about 256 sections, of at least 1/64 of a shard.
_MOST_SMALL_SECTIONS, _SMALLEST_SHARE = 256, 64
_MARGIN_BYTES = 4096  # Copied around a span, since its last line may reach beyond it.


class Span(NamedTuple):
    """A file, or a stretch of one that can be read by itself."""

    name: str
    at: range | None = None  # Its byte range, or None for the whole file.
    groups: range | None = None  # Its row groups in a Parquet file, or its records in a shard.
    weight: int = 0  # Its estimated uncompressed bytes, or 0 to estimate them from its size.


class SectionSpans(NamedTuple):
    """The spans of one section."""

    split: str
    spans: list[Span]
    readers: range  # The parts that read it.


class Division:
    """A source's files by split. The format calls `cut` to make sections, before reading."""

    def __init__(
        self,
        storage: Storage,
        groups: Mapping[str, Sequence[str]],
        sizes: Mapping[str, int],
        shard_bytes: float = float("inf"),
        team: Team | None = None,
    ) -> None:
        self.storage, self.sizes, self.shard_bytes = storage, sizes, shard_bytes
        self.team, self._groups = team or Team(), groups
        self.names = [name for group in groups.values() for name in group]
        self.sections: list[SectionSpans] = []
        self.spans: list[Span] = []
        self.sampled: list[Span] = []  # The spans from which the columns' contents are inferred.
        self._assigned: list[int] = []

    @classmethod
    def of(cls, files: Files, groups: Mapping[str, Sequence[str]]) -> "Division":
        """Make the division of a source's files, for the team that converts it."""
        team, packing = files.team, files.options.packing
        team.name = fingerprints.of_values((team.options, files.seen))
        sizes = {entry.name: entry.size for entry in files.entries}
        shard_bytes = packing.shard_bytes if packing else float("inf")
        return cls(files.storage, groups, sizes, shard_bytes, team)

    @classmethod
    def of_one_file(cls, storage: Storage, name: str) -> "Division":
        """Make the division of one file, which this process reads alone."""
        return cls(storage, {"": [name]}, {name: storage.size(name)})

    def byte_spans(self, name: str) -> list[Span]:
        """Cut a file into equal spans of at most a shard's size."""
        size = self.sizes[name]
        count = int(-(-size // self.shard_bytes))
        ends = [size * n // count for n in range(count + 1)]
        return [Span(name, range(start, stop)) for start, stop in pairwise(ends)]

    def cut(
        self,
        spans_of: Callable[[str], Iterable[Span]] = lambda name: [Span(name)],
        always_read: Callable[[str], range] = lambda name: range(0),
    ) -> None:
        """Group the spans into sections, and assign those to the parts.

        `always_read` gives the bytes of a file that every reader of it needs, such as a footer.
        """
        spans = {s: list(chain(*map(spans_of, group))) for s, group in self._groups.items()}
        self.sampled = self.spans = list(chain(*spans.values()))
        even_bytes = sum(map(self.weight, self.spans)) / _MOST_SMALL_SECTIONS
        max_bytes = min(self.shard_bytes, max(even_bytes, self.shard_bytes / _SMALLEST_SHARE))
        sections = [
            (split, run)
            for split, of_split in spans.items()
            for run in self._group_spans(of_split, max_bytes)
        ]
        weights = [sum(map(self.weight, run)) for _, run in sections]
        readers = self.team.assign_readers(weights, self.shard_bytes)
        self.sections = [SectionSpans(*each, r) for each, r in zip(sections, readers, strict=True)]
        if self.team.part is not None and not self.team.shares_tasks:
            self._select_share(self.team.part[0], always_read)

    def by_split(self) -> dict[str, list[SectionSpans]]:
        """Return the sections of each split."""
        found: dict[str, list[SectionSpans]] = {split: [] for split in self._groups}
        for each in self.sections:
            found[each.split].append(each)
        return found

    def gather_findings(self, topic: Any, inspect: Callable[[Span], R], kind: Any) -> dict[Span, R]:
        """Inspect each span, and return the results. A part may lack other parts' results."""
        return self.team.gather_findings(repr(topic), self.spans, self._assigned, inspect, kind)

    def _select_share(self, part: int, always_read: Callable[[str], range]) -> None:
        """Limit inspection and sampling to one part's sections, and copy those to local disk."""
        team, sections = self.team, [each for each in self.sections if part in each.readers]
        selected = {span for each in sections for span in each.spans}
        if not selected:
            # There are more parts than sections, but this part must still learn the columns.
            selected = {min(self.spans, key=self.weight)}
        if team.scope is Scope.SPLIT_STARTS:
            selected |= {*{each.split: each.spans[0] for each in reversed(self.sections)}.values()}
        self._assigned = [number for number, span in enumerate(self.spans) if span in selected]
        if team.scope < Scope.ALL_SAMPLED:
            self.sampled = [self.spans[number] for number in self._assigned]
        if team.copies is None and not team.on_ray:
            unshared = [span for each in sections if len(each.readers) == 1 for span in each.spans]
            wanted = [(span.name, self._byte_range(span, _MARGIN_BYTES)) for span in unshared]
            wanted += [(span.name, always_read(span.name)) for span in unshared]
            team.copies = LocalCopies.of(self.storage, wanted, team.stack)
        self.storage = team.copies or self.storage

    def _byte_range(self, span: Span, margin: int = 0) -> range:
        size = self.sizes[span.name]
        at = range(size) if span.at is None else span.at
        return range(max(at.start - margin, 0), min(at.stop + margin, size))

    def weight(self, span: Span) -> int:
        """Estimate a span's uncompressed bytes."""
        compressed = span.name != names.uncompressed(span.name)
        return span.weight or len(self._byte_range(span)) * (_EXPANSION if compressed else 1)

    def _group_spans(self, spans: list[Span], max_bytes: float) -> list[list[Span]]:
        """Group consecutive spans into runs of at most `max_bytes`. A larger span is alone."""
        runs: list[list[Span]] = []
        size = 0
        for span in spans:
            if not runs or size + self.weight(span) > max_bytes:
                runs.append([])
                size = 0
            runs[-1].append(span)
            size += self.weight(span)
        return runs
