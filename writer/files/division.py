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

_EXPANSION = 4  # About how many times its size a compressed file holds.
_MOST_SMALL_SECTIONS, _SMALLEST_SHARE = 256, 64  # Of a source, and of a shard.
_MARGIN_BYTES = 4096  # Copied around a span, since its last line may reach beyond it.


class Span(NamedTuple):
    """A file, or a stretch of one that can be read by itself."""

    name: str
    at: range | None = None  # Its bytes, unless it needs the whole file.
    groups: range | None = None  # Its row groups in a Parquet file, or its records in a shard.
    weight: int = 0  # About how many bytes it unpacks to, if its size does not tell.


class Stretch(NamedTuple):
    """The spans of one section."""

    split: str
    spans: list[Span]
    readers: range  # The parts that read it.


class Division:
    """The files of some splits. Whoever knows their format calls `cut` before reading them."""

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
        self.stretches: list[Stretch] = []
        self.spans: list[Span] = []
        self.sampled: list[Span] = []  # Those at which to look, to learn what the columns hold.
        self._own: list[int] = []

    @classmethod
    def of(cls, files: Files, groups: Mapping[str, Sequence[str]]) -> "Division":
        """The files of each split of a source, for the team that converts it."""
        team, packing = files.team, files.options.packing
        team.name = fingerprints.of_values((team.options, files.seen))
        sizes = {entry.name: entry.size for entry in files.entries}
        shard_bytes = packing.shard_bytes if packing else float("inf")
        return cls(files.storage, groups, sizes, shard_bytes, team)

    @classmethod
    def alone(cls, storage: Storage, name: str) -> "Division":
        """One file, which this process reads."""
        return cls(storage, {"": [name]}, {name: storage.size(name)})

    def byte_spans(self, name: str) -> list[Span]:
        """A file as equal spans of at most a shard's size."""
        size = self.sizes[name]
        count = int(-(-size // self.shard_bytes))
        ends = [size * n // count for n in range(count + 1)]
        return [Span(name, range(start, stop)) for start, stop in pairwise(ends)]

    def cut(
        self,
        spans_of: Callable[[str], Iterable[Span]] = lambda name: [Span(name)],
        always_read: Callable[[str], range] = lambda name: range(0),
    ) -> None:
        """Make the sections, and share them out. `always_read` gives a file's footer, say."""
        spans = {s: list(chain(*map(spans_of, group))) for s, group in self._groups.items()}
        self.sampled = self.spans = list(chain(*spans.values()))
        share = sum(map(self.weight, self.spans)) / _MOST_SMALL_SECTIONS
        most = min(self.shard_bytes, max(share, self.shard_bytes / _SMALLEST_SHARE))
        sections = [(split, run) for split, own in spans.items() for run in self._runs(own, most)]
        weights = [sum(map(self.weight, run)) for _, run in sections]
        readers = self.team.readers(weights, self.shard_bytes)
        self.stretches = [Stretch(*each, r) for each, r in zip(sections, readers, strict=True)]
        if self.team.part is not None and not self.team.shares_tasks:
            self._take_share(self.team.part[0], always_read)

    def by_split(self) -> dict[str, list[Stretch]]:
        """The sections of each split."""
        found: dict[str, list[Stretch]] = {split: [] for split in self._groups}
        for each in self.stretches:
            found[each.split].append(each)
        return found

    def findings(self, topic: Any, look: Callable[[Span], R], kind: Any) -> dict[Span, R]:
        """What `look` gives for each span. A part may lack some of the others'."""
        return self.team.findings(repr(topic), self.spans, self._own, look, kind)

    def _take_share(self, part: int, always_read: Callable[[str], range]) -> None:
        team, own = self.team, [each for each in self.stretches if part in each.readers]
        mine = {span for each in own for span in each.spans}
        if not mine:  # There are more parts than sections, but these may name other files.
            mine = {min(self.spans, key=self.weight)}
        if team.scope is Scope.SPLIT_STARTS:
            mine |= {*{each.split: each.spans[0] for each in reversed(self.stretches)}.values()}
        self._own = [number for number, span in enumerate(self.spans) if span in mine]
        if team.scope < Scope.ALL_SAMPLED:
            self.sampled = [self.spans[number] for number in self._own]
        if team.copies is None and not team.on_ray:
            alone = [span for each in own if len(each.readers) == 1 for span in each.spans]
            wanted = [(span.name, self._bytes(span, _MARGIN_BYTES)) for span in alone]
            wanted += [(span.name, always_read(span.name)) for span in alone]
            team.copies = LocalCopies.of(self.storage, wanted, team.stack)
        self.storage = team.copies or self.storage

    def _bytes(self, span: Span, margin: int = 0) -> range:
        size = self.sizes[span.name]
        at = range(size) if span.at is None else span.at
        return range(max(at.start - margin, 0), min(at.stop + margin, size))

    def weight(self, span: Span) -> int:
        """About how many bytes a span unpacks to."""
        compressed = span.name != names.uncompressed(span.name)
        return span.weight or len(self._bytes(span)) * (_EXPANSION if compressed else 1)

    def _runs(self, spans: list[Span], most: float) -> list[list[Span]]:
        """Consecutive spans, joined while they are small."""
        runs: list[list[Span]] = []
        size = 0
        for span in spans:
            if not runs or size + self.weight(span) > most:
                runs.append([])
                size = 0
            runs[-1].append(span)
            size += self.weight(span)
        return runs
