"""Who reads a source: one process, a cluster's workers, or the parts of an array job.

Some things can only be learnt from all of a source, such as a table's types and the number of its
first row in each file. A part looks at its own share, and leaves its *findings* in the destination
for the others. It goes on with those that have come, and the last part to end sees them all.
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
_MOST_SHARES = 2  # A section that is larger than so many parts' shares has several readers.


class ReadAgainError(Exception):
    """A part has learnt that it must look at more of the source than its own sections."""


class Scope(IntEnum):
    """How much of a source a part looks at. It only ever moves down this list."""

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
    options: str = ""  # Those that the parts must share.
    scope: Scope = Scope.OWN_SECTIONS
    lacks_findings: bool = False
    name: str = ""  # Of the job, if its source has been divided into sections.
    copies: Storage | None = None  # The source, with local copies of this part's share.
    stack: ExitStack = field(default_factory=ExitStack)  # Removes those.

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
        """Divide the work task by task, as where the sections only name the data's files."""
        if self.widen(Scope.ALL_SECTIONS) and self.part is not None:
            raise ReadAgainError

    def readers(self, sizes: Sequence[int], shard_bytes: float) -> list[range]:
        """The parts that read each of a source's sections, so that all get about as many bytes."""
        count, total, before, found = self.part[1] if self.part else 1, sum(sizes) or 1, 0, []
        for size in sizes:
            start, stop = before * count / total, (before + size) * count / total
            if stop - start > _MOST_SHARES and size > shard_bytes:
                found.append(range(round(start), round(stop)))
            else:
                middle = min(int((start + stop) / 2), count - 1)
                found.append(range(middle, middle + 1))
            before += size
        return found

    def findings(
        self, topic: str, spans: Sequence[T], own: Sequence[int], look: Callable[[T], R], kind: Any
    ) -> dict[T, R]:
        """What `look` gives for each span, in order, as far as it is known. `kind` is its type."""
        if self.part is None or self.shares_tasks:
            return dict(zip(spans, self._each(look, spans), strict=True))
        assert self.destination is not None
        prefix = f"{JOB}{self.name}-found-{manifest.combine([topic])[:8]}-"
        found = self._posted(prefix, kind)
        if any(number not in found for number in own):
            began = time.monotonic()
            receipts.put(self.destination, f"{prefix}{self.part[0]}-begun", None)
            found = dict(zip(own, self._each(look, [spans[n] for n in own]), strict=True))
            receipts.put(self.destination, f"{prefix}{self.part[0]}", found)
            self._wait(prefix, time.monotonic() - began + _LEAST_WAIT_SECONDS)
            found = self._posted(prefix, kind) | found
        if self.scope >= Scope.ALL_FINDINGS:
            missing = [number for number in range(len(spans)) if number not in found]
            found |= zip(missing, self._each(look, [spans[n] for n in missing]), strict=True)
        self.lacks_findings |= len(found) < len(spans)
        return {spans[number]: found[number] for number in sorted(found)}

    def _each(self, look: Callable[[T], R], spans: Sequence[T]) -> list[R]:
        if not self.on_ray:
            return list(map(look, spans))
        with closing(engines.on_ray(look, spans, self.workers)) as results:
            return list(results)

    def _posted(self, prefix: str, kind: Any) -> dict[int, Any]:
        assert self.destination is not None
        found: dict[int, Any] = {}
        for name in self.destination.names(prefix):
            if name.removeprefix(prefix).isdecimal():
                found |= receipts.get(self.destination, name, dict[int, kind]) or {}
        return found

    def _wait(self, prefix: str, seconds: float) -> None:
        """Parts that run side by side have equal shares, so their findings are about to come."""
        assert self.destination is not None
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            names = set(self.destination.names(prefix))
            if all(name.removesuffix("-begun") in names for name in names):
                return
            time.sleep(_POLL_SECONDS)
