"""The processes that read a source: one process, a cluster's workers, or an array job's parts.

Some facts need all of a source, such as a table's types and the number of each file's first row.
Each part inspects its own share, and posts its *findings* in the destination. It goes on with the
findings that have been posted so far, and the last part to end sees them all.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from shards.format import manifest
from shards.storage import Storage

from ..notes import JOB
from . import engines, receipts

T = TypeVar("T")
R = TypeVar("R")

_LEAST_WAIT_SECONDS, _POLL_SECONDS = 5, 0.5
_MOST_SHARES = 2  # A section that is larger than this many parts' shares has several readers.


class ReadAgainError(Exception):
    """The team's scope has widened, so the source must be opened again."""


class Scope(IntEnum):
    """How much of a source a part looks at. A part's scope only ever increases."""

    OWN_SECTIONS = 0
    SPLIT_STARTS = 1  # While it lacks findings, it also samples the start of every split.
    ALL_FINDINGS = 2  # It computes the findings that other parts have not posted.
    ALL_SAMPLED = 3  # It infers what the columns hold from all files.
    ALL_SECTIONS = 4  # It reads every section, and runs its share of the tasks of each.


@dataclass(kw_only=True)
class Team:
    """The processes that convert a source. By default there is one, which reads all of it."""

    on_ray: bool = False
    workers: int | None = None
    part: tuple[int, int] | None = None
    destination: Storage | None = None
    options: str = ""  # The options on which all parts must agree, as text.
    scope: Scope = Scope.OWN_SECTIONS
    lacks_findings: bool = False
    name: str = ""  # The job's name. It is set only once the source is divided into sections.
    copies: Storage | None = None  # The source, with local copies of this part's share.
    stack: ExitStack = field(default_factory=ExitStack)  # Removes the local copies when it closes.

    @property
    def is_one_process(self) -> bool:
        return self.part is None and not self.on_ray

    @property
    def shares_tasks(self) -> bool:
        return self.scope is Scope.ALL_SECTIONS

    def widen(self, scope: Scope) -> bool:
        """Look at least this far from now on. Return whether that is further than before."""
        before, self.scope = self.scope, max(self.scope, scope)
        return self.scope > before

    def share_tasks(self) -> None:
        """Divide the work by task and not by section, as when a small table names large files."""
        if self.widen(Scope.ALL_SECTIONS) and self.part is not None:
            raise ReadAgainError

    def assign_readers(self, sizes: Sequence[int], shard_bytes: float) -> list[range]:
        """Return the parts that read each section, so that all read about as many bytes."""
        count, total, before, readers = self.part[1] if self.part else 1, sum(sizes) or 1, 0, []
        for size in sizes:
            start, stop = before * count / total, (before + size) * count / total
            if stop - start > _MOST_SHARES and size > shard_bytes:
                readers.append(range(round(start), round(stop)))
            else:
                middle = min(int((start + stop) / 2), count - 1)
                readers.append(range(middle, middle + 1))
            before += size
        return readers

    def gather_findings(
        self,
        topic: str,
        spans: Sequence[T],
        assigned: Sequence[int],
        inspect: Callable[[T], R],
        kind: Any,
    ) -> dict[T, R]:
        """Return the result of `inspect` for each span, in order. `kind` is that result's type.

        A part inspects the spans whose numbers are `assigned` to it, and takes the other results
        from what other parts have posted. So some may be missing, which sets `lacks_findings`.
        """
        if self.part is None or self.shares_tasks:
            return dict(zip(spans, self._inspect_all(inspect, spans), strict=True))
        assert self.destination is not None
        prefix = f"{JOB}{self.name}-found-{manifest.combine([topic])[:8]}-"
        found = self._load_posted(prefix, kind)
        if any(number not in found for number in assigned):
            began = time.monotonic()
            receipts.put(self.destination, f"{prefix}{self.part[0]}-begun", None)
            found = dict(
                zip(assigned, self._inspect_all(inspect, [spans[n] for n in assigned]), strict=True)
            )
            receipts.put(self.destination, f"{prefix}{self.part[0]}", found)
            self._wait_for_running_parts(prefix, time.monotonic() - began + _LEAST_WAIT_SECONDS)
            found = self._load_posted(prefix, kind) | found
        if self.scope >= Scope.ALL_FINDINGS:
            missing = [number for number in range(len(spans)) if number not in found]
            found |= zip(
                missing, self._inspect_all(inspect, [spans[n] for n in missing]), strict=True
            )
        self.lacks_findings |= len(found) < len(spans)
        return {spans[number]: found[number] for number in sorted(found)}

    def _inspect_all(self, inspect: Callable[[T], R], spans: Sequence[T]) -> list[R]:
        if not self.on_ray:
            return list(map(inspect, spans))
        with closing(engines.on_ray(inspect, spans, self.workers)) as results:
            return list(results)

    def _load_posted(self, prefix: str, kind: Any) -> dict[int, Any]:
        assert self.destination is not None
        found: dict[int, Any] = {}
        for name in self.destination.names(prefix):
            if name.removeprefix(prefix).isdecimal():
                found |= receipts.get(self.destination, name, dict[int, kind]) or {}
        return found

    def _wait_for_running_parts(self, prefix: str, seconds: float) -> None:
        """Wait for parts that have begun. Their shares are as large, so they should end soon."""
        assert self.destination is not None
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            names = set(self.destination.names(prefix))
            if all(name.removesuffix("-begun") in names for name in names):
                return
            time.sleep(_POLL_SECONDS)
