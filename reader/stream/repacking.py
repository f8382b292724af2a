"""Resuming with another Pack, as when a run lengthens its context.

The state is read with its own Pack, which tells what each source has left of its pass. Those pieces
of documents are packed anew, and lead the source's order as leftovers. New states carry the old one
until they have all come. If the Pack changes again before that, they carry a *history* of states.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from ..order.arrays import Ints, Purpose, key_of, run_edges, scramble, slices
from ..order.fixed_planner import FixedPlanner
from ..order.passes import Backlog
from ..order.planner import Planner
from ..order.position import Entry, Position, Source
from ..order.sequences import Remainder
from .schedule import Schedule


def is_history(earlier: str) -> bool:
    """Whether `Position.earlier` holds a list of states, and not an earlier planner's position."""
    return earlier.startswith("[")


def extend_history(state: Mapping[str, Any]) -> str:
    """Return a state's history with the state itself appended, as JSON.

    The list is kept flat, since nested JSON text would double its escapes at every level.
    """
    members = msgspec.json.decode(state["position"])
    before = members.pop("earlier") if is_history(members.get("earlier", "")) else "[]"
    last = dict(sorted(state.items())) | {"position": members}
    return msgspec.json.encode([*msgspec.json.decode(before), last]).decode()


def last_state(history: str) -> dict[str, Any]:
    """Return the last state of a history. This is the inverse of `extend_history`."""
    *before, last = msgspec.json.decode(history, type=list[dict[str, Any]]) or [{}]
    earlier = {"earlier": msgspec.json.encode(before).decode()} if before else {}
    return last | {"position": msgspec.json.encode(last["position"] | earlier).decode()}


class PackChange:
    """Carries a position over from the `old` schedule's Pack to that of the `new`.

    `planner` and `position` are those of the old run.
    """

    def __init__(
        self, old: Schedule, planner: Planner, position: Position, new: Schedule, history: str
    ) -> None:
        assert isinstance(planner, FixedPlanner)
        assert old.selection.sequences is not None and new.selection.sequences is not None
        self._old_sequences, self._new_sequences = old.selection.sequences, new.selection.sequences
        self._old_planner, self._old_position, self._new_schedule = planner, position, new
        self._history, self._digest = history, xxhash.xxh3_64_intdigest(history.encode())
        # A run numbers its sources in the order in which they joined. For each, find its number in
        # the mix's present list, or None if it has left.
        mix_numbers = {source: number for number, source in enumerate(old.planner.sources)}
        self._mix_numbers = [mix_numbers.get(source) for source in position.sources] or [0]
        self.sources: tuple[Source, ...] = tuple(
            source if number is None else new.planner.sources[number]
            for source, number in zip(position.sources, self._mix_numbers, strict=False)
        )
        self._remaining_ids = planner.rest_of_passes(position, old.layout(1))

    def backlogs(self, planner: Planner) -> list[Backlog]:
        """Return each source's backlog for the new planner, with the leftovers first."""
        backlogs, numbers = [], {source: number for number, source in enumerate(self.sources)}
        for source, number in enumerate([numbers.get(each) for each in planner.sources] or [0]):
            if number is None or (mix_number := self._mix_numbers[number]) is None:
                backlogs.append(Backlog(planner.catalog, source, planner.seed))
                continue
            leftovers = self._repack(mix_number, self._remaining_ids[number])
            size = planner.catalog.size(source)
            old_pass_end = self._old_position.given[number] + len(self._remaining_ids[number])
            passes = old_pass_end // max(self._old_planner.catalog.size(number), 1)
            passes = max(passes, -(-sum(map(len, leftovers)) // max(size, 1)))
            backlogs.append(
                Backlog(planner.catalog, source, planner.seed, leftovers, passes * size)
            )
        return backlogs

    def position(self, planner: Planner) -> Position:
        """Return the position in the new run, for a planner that has inherited `backlogs`."""
        old = self._old_position
        scale = planner.catalog.samples / max(self._old_planner.catalog.samples, 1)
        given = tuple(
            round(old.given[source] * scale)
            if mix_number is None
            else planner.inherited[source].given
            for source, mix_number in enumerate(self._mix_numbers)
        )
        offset, due = sum(given), self._sequences_due_in_round(planner)
        left = round(max(old.stop - old.offset, 0) * scale)
        stop = offset + (sum(due) if due else min(left, planner.catalog.samples))
        position = replace(planner.origin(), epoch=old.epoch, step=old.step, earlier=self._history)
        position = replace(position, given=given, stop=stop)
        if len(given) == 1:
            return position
        shares = planner.schedule[0].shares
        if old.entries and old.entries[-1].shares != self._old_planner.schedule[0].shares:
            shares = self._convert_shares(old.entries[-1].shares)
        if len(planner.schedule) > 1 or not any(due):
            return replace(position, entries=(Entry(offset, shares),) * bool(old.entries))
        # With shares in proportion to these counts, each source gives exactly what it has left.
        exact = Entry(offset, tuple(count / sum(due) for count in due))
        return replace(position, entries=(exact, Entry(stop, shares)))

    def _sequences_due_in_round(self, planner: Planner) -> list[int]:
        """Count the new sequences that each source has still to give in the round.

        The list is empty unless the old round was to end just where every source's pass did.
        """
        due = []
        old_counts = self._old_planner.rest_of_round(self._old_position).tolist()
        for source, count in enumerate(old_counts):
            backlog, rest = planner.inherited[source], len(self._remaining_ids[source])
            if count == rest:
                due.append(backlog.resumes - backlog.given)
            elif not rest and count == self._old_planner.catalog.size(source):
                due.append(planner.catalog.size(source))
            else:
                return []
        return due

    def _convert_shares(self, shares: tuple[float, ...]) -> tuple[float, ...]:
        """Convert shares of the old sequences into shares of the new that give the same tokens."""
        weights = [0.0] * len(self._old_sequences.packed)
        for share, mix_number in zip(shares, self._mix_numbers, strict=True):
            if mix_number is not None:
                sequences = self._old_sequences.packed[mix_number].sequences
                weights[mix_number] = share * sequences.tokens / max(sequences.edges.item(-1), 1)
        converted = self._new_schedule.shares(weights)
        return tuple(0.0 if number is None else converted[number] for number in self._mix_numbers)

    def _repack(self, mix_number: int, old_ids: Ints) -> tuple[Ints, ...]:
        """Pack the tokens of some old sequences anew. Return their ids, in an array by pass."""
        if not len(old_ids):
            return ()
        catalog, seed = self._new_sequences.catalog, self._new_schedule.planner.seed
        remainder = self._pack_remainder(mix_number, old_ids)
        ids = self._new_sequences.admit(mix_number, remainder, self._digest)
        passes = ids // catalog.rows
        if self._new_sequences.packed[mix_number].split:
            passes[-1] += 1  # So that the one short sequence comes last, as in any pass.
        if seed is not None:
            # Shuffle by rows within the source, which stay the same wherever the mix lists it.
            key, start = key_of(seed, Purpose.SAMPLE_ORDER, 0), catalog.span(mix_number).start
            rows, blocks = (each % catalog.rows - start for each in (ids, catalog.first_ids(ids)))
            ids = ids[np.lexsort((scramble(rows, key), scramble(blocks, key ^ 1), passes))]
        return tuple(ids[run] for run in slices(run_edges(passes)))

    def _pack_remainder(self, mix_number: int, old_ids: Ints) -> Remainder:
        """Find the pieces of documents in some old sequences, and pack them with the new Pack."""
        old, new = self._old_sequences.packed[mix_number], self._new_sequences.packed[mix_number]
        parts = (pieces[:3] for _, pieces in self._old_sequences.pieces_of(old_ids))
        documents, starts, sizes = map(np.concatenate, zip(*parts, strict=True))
        stops = starts + sizes
        if not old.split:  # What was truncated may fit now.
            stops = np.where(stops == self._old_sequences.length, old.lengths[documents], stops)
        # The pieces of one document that follow one another become one again.
        firsts = np.append(True, (documents[1:] != documents[:-1]) | (starts[1:] != stops[:-1]))
        sizes = stops[np.append(firsts[1:], True)] - starts[firsts]
        return new.sequences.remainder(documents[firsts], starts[firsts], sizes)
