"""Writing a position as a state that a checkpoint can hold, and resuming from one.

Reading a state takes these steps:

1. If it was saved with another Pack, read it with that one, and pack what remains anew.
2. Otherwise, check that its data, seed, weights and buckets are this stream's.
3. If an earlier planner wrote it, replay that planner to find the samples that remain.
4. Number the mix's sources as the state does, with any new ones after them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from shards.errors import StateError
from shards.format import manifest
from shards.lazy import cached_property

from .. import migration
from ..order.bucket_planner import BucketPlanner
from ..order.options import EarlierPack
from ..order.planner import Planner
from ..order.position import PLANNER_VERSION, Entry, Position, Source
from . import repacking, roster, state_versions
from .schedule import Schedule
from .state_columns import ColumnDigests

_MISMATCHES = {
    "data": "dataset or view. Resume with the same one",
    "weights": "seed or other weights for the samples. Resume with the same ones",
    "seed": "seed or shuffle setting. Resume with the same one",
    "buckets": "kind of buckets or packing, or other values in their columns. Resume with the same",
}


class _Metadata(msgspec.Struct, omit_defaults=True):
    """What a state holds beside its position."""

    versions: dict[str, int] = {}  # Of the datasets, so that an error can say which to open.
    mix: str = ""  # A digest of the schedule that the mix was made with.
    active: str = ""  # A 1 for each of the mix's sources that has had a weight, and else a 0.
    columns: dict[str, str] = {}  # For each index column that is read, a digest for each source.
    pack: tuple[int, bool | None, str] | None = None  # Its length, split and oversize.

    def active_sources(self, count: int) -> list[int]:
        """Return the numbers of those of the first `count` sources that have had a weight."""
        return [number for number, mark in enumerate(self.active[:count]) if mark == "1"]


class Run(NamedTuple):
    """A position, with a planner that numbers the mix's sources in the same way."""

    planner: Planner
    position: Position


class States:
    """Writes and reads the states of one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._selection = schedule, schedule.selection
        self._stores = schedule.gatherer.rows.view.stores
        self._columns = ColumnDigests(schedule.selection, schedule.planner.sources)

    def write(self, run: Run) -> dict[str, Any]:
        """Return a run's state as a flat dict.

        Distributed checkpoints need the same keys every time.
        """
        planner, position = run
        metadata = _Metadata(state_versions.versions_of(self._stores, self._schedule.is_mix))
        metadata.columns = self._columns.for_state(position.sources)
        if pack := self._schedule.gatherer.pack:
            metadata.pack = pack.length, pack.split, pack.oversize
        if position.sources:
            shares = [entry.shares for entry in (*planner.schedule, *position.entries)]
            metadata.mix = _digest_of_schedule(planner)
            metadata.active = "".join("01"[any(each)] for each in zip(*shares, strict=True))
        members = msgspec.to_builtins(replace(position, epoch=0, step=0))
        text = msgspec.json.encode(members | msgspec.to_builtins(metadata)).decode()
        top_level = {"planner": PLANNER_VERSION, "epoch": position.epoch, "step": position.step}
        identity = self._identity(PLANNER_VERSION, bool(position.sources))
        return identity | top_level | {"position": text}

    def read(self, state: Mapping[str, Any]) -> Run:
        """Return the run that a state describes. Raise StateError if it is another stream's."""
        try:
            if state["planner"] not in range(1, PLANNER_VERSION + 1):
                raise StateError(
                    "The state comes from a later planner version. Upgrade shardstream to resume."
                )
            top_level = {name: state[name] for name in ("planner", "epoch", "step")}
            members = msgspec.json.decode(state["position"]) | top_level
            metadata = msgspec.convert(members, _Metadata)
            if (earlier_states := self._reader_for_other_pack(state, metadata)) is not None:
                return self._resume_with_new_pack(earlier_states, state, metadata)
            advice = state_versions.advice(self._stores, self._schedule.is_mix, metadata.versions)
            identity = self._identity(state["planner"], bool(members.get("sources")))
            stored, expected = {"weights": "", **state}, {"weights": "", **identity}
            if differing := [name for name, value in expected.items() if stored[name] != value]:
                advice, what = advice * (differing != ["seed"]), _MISMATCHES[differing[0]]
                raise StateError(f"The state comes from another {what}.{advice}")
            if state["planner"] < PLANNER_VERSION:
                return self._resume_earlier_planner(members, advice)
            return self._resume(msgspec.convert(members, Position), metadata, advice)
        except (KeyError, TypeError, msgspec.MsgspecError) as error:
            raise StateError(
                f"This is not a Loader's state ({error!r}). Pass what state_dict returned."
            ) from None

    def reorder_shares(
        self, sources: Sequence[Source], shares: Sequence[float]
    ) -> tuple[float, ...]:
        """Put the mix's shares in the order of a run's `sources`, with 0 for any that has left."""
        by_source = dict(zip(self._schedule.planner.sources, shares, strict=True))
        return tuple(by_source.get(source, 0.0) for source in sources)

    def _reader_for_other_pack(
        self, state: Mapping[str, Any], metadata: _Metadata
    ) -> "States | None":
        """If a state was saved with another Pack, return the States that can read it."""
        pack, sequences = self._schedule.gatherer.pack, self._selection.sequences
        if pack is None or sequences is None:
            return None
        if metadata.pack is None:
            # A state that records no Pack may be from when the default let chats run on too.
            if pack.split is None and not all(source.split for source in sequences.packed):
                with suppress(StateError):
                    (earlier := self._with_saved_pack(metadata)).read(state)
                    return earlier
        elif metadata.pack != (pack.length, pack.split, pack.oversize):
            earlier = self._with_saved_pack(metadata)
            return None if earlier._digests == self._digests else earlier
        return None

    def _with_saved_pack(self, metadata: _Metadata) -> "States":
        """Return the States of this stream with the Pack that a state records."""
        if (pack := self._schedule.gatherer.pack) is None:
            raise msgspec.ValidationError("it has a Pack")
        length, split, oversize = metadata.pack or (pack.length, True, pack.oversize)
        saved = EarlierPack(length, split=split, oversize=oversize, field=pack.field, by=pack.by)
        return States(self._schedule.with_pack(saved))

    def _resume_with_new_pack(
        self, earlier: "States", state: Mapping[str, Any], metadata: _Metadata
    ) -> Run:
        """Resume a state that was saved with another Pack. The tokens that remained come first."""
        history = repacking.extend_history(state)
        change = repacking.PackChange(
            earlier._schedule, *earlier.read(state), self._schedule, history
        )
        stored = change.sources[: len(metadata.active) or None]
        planner = self._planner_for(stored, (), metadata.active_sources(len(stored)), "")
        planner = replace_fields(planner, inherited=change.backlogs(planner))
        return Run(planner, change.position(planner))

    def _resume(self, position: Position, metadata: _Metadata, advice: str) -> Run:
        """Check a position of the present planner, and fit it to the mix as it is listed now."""
        if not _is_consistent(position, self._schedule.planner):
            raise msgspec.ValidationError("its counts disagree")
        self._columns.check(metadata.columns, position.sources, advice)
        active = metadata.active_sources(len(position.given))
        planner = self._planner_for(position.sources, position.spreads, active, advice)
        if position.earlier:
            if repacking.is_history(position.earlier):
                planner = self._inherit_from_other_pack(planner, position.earlier)
            else:
                members = msgspec.json.decode(position.earlier)
                planner, _ = self._inherit_from_earlier_planner(planner, members)
            pairs = zip(position.given, planner.inherited, strict=False)
            if any(given < backlog.given for given, backlog in pairs):
                raise msgspec.ValidationError("its counts disagree")
        new_sources = (0,) * (len(planner.catalog.sources) - len(position.given))
        position = replace(position, sources=planner.sources, given=position.given + new_sources)
        if not position.sources or metadata.mix == _digest_of_schedule(planner):
            return Run(planner, position)
        removed = [n for n, blocks in enumerate(planner.catalog.sources) if not blocks]
        legs = [leg for leg in (*position.past, position.leg) if leg is not None and leg.taken]
        if any(leg.starts[n:][:1] != leg.stops[n:][:1] for leg in legs for n in removed):
            raise StateError(
                "With buckets, a source cannot leave a mix in the middle of a pass, since its "
                "sizes decided the batches so far. Keep it in the mix with a weight of 0."
            )
        return _with_constructor_weights(Run(planner, position))

    def _resume_earlier_planner(self, members: dict[str, Any], advice: str) -> Run:
        """Resume a state of planner 1 or 2. The samples that remained come first."""
        earlier, current = migration.parse_position(members), self._schedule.planner
        # Those planners read every view in stored order, so a source's name left its order out.
        names = self._schedule.name_sources([""] * len(current.sources)) if current.sources else ()
        renamed = dict(zip(names, current.sources, strict=True))
        sources = (
            tuple(renamed.get(source, source) for source in earlier.sources) or current.sources
        )
        active = [number for number, share in enumerate(earlier.weights[: len(sources)]) if share]
        planner = self._planner_for(sources, earlier.spreads, active, advice)
        planner, position = self._inherit_from_earlier_planner(planner, members)
        if not sources:
            return Run(planner, position)
        shares = current.schedule[0].shares
        if earlier.shares and earlier.mix == manifest.digest(msgspec.json.encode([names, shares])):
            self._schedule.shares(earlier.shares)
            shares = earlier.shares
        elif len(current.schedule) > 1:
            return _with_constructor_weights(Run(planner, position))
        shares = self.reorder_shares(planner.sources, shares)
        if shares != earlier.weights:
            position = planner.with_shares(position, shares)
        return Run(planner, position)

    def _inherit_from_earlier_planner(self, planner: Planner, members: dict[str, Any]) -> Run:
        """Convert a position of planner 1 or 2, and give the planner the samples that it left."""
        sizes = migration.sample_bytes(self._schedule.gatherer)
        migrated = migration.Migration(migration.parse_position(members), planner, sizes)
        return Run(replace_fields(planner, inherited=migrated.backlogs()), migrated.position())

    def _inherit_from_other_pack(self, planner: Planner, history: str) -> Planner:
        """Give the planner the tokens that were left in the last state of `history`."""
        state = repacking.last_state(history)
        earlier = self._with_saved_pack(msgspec.json.decode(state["position"], type=_Metadata))
        change = repacking.PackChange(
            earlier._schedule, *earlier.read(state), self._schedule, history
        )
        return replace_fields(planner, inherited=change.backlogs(planner))

    def _planner_for(
        self, stored: Sequence[Source], spreads: tuple[float, ...], active: list[int], advice: str
    ) -> Planner:
        """Return a planner that numbers the sources as a state does, with any new ones after them.

        A source that has left the mix keeps its number, but has neither blocks nor a share.
        """
        planner = self._schedule.planner
        if not stored:
            return planner
        try:
            is_replay = isinstance(self._schedule.gatherer.pack, EarlierPack)
            sources = roster.add_new_sources(stored, planner.sources, active, quiet=is_replay)
        except StateError as error:
            raise StateError(f"{error}{advice}") from None
        blocks = dict(zip(planner.sources, planner.catalog.sources, strict=True))
        planner = replace_fields(
            planner,
            catalog=replace_fields(
                planner.catalog, sources=[blocks.get(s, range(0)) for s in sources]
            ),
            schedule=tuple(
                Entry(e.start, self.reorder_shares(sources, e.shares)) for e in planner.schedule
            ),
            sources=sources,
        )
        if isinstance(planner, BucketPlanner) and len(spreads) == len(planner.packer.spreads):
            planner = replace_fields(planner, packer=planner.packer.with_spreads(spreads))
        return planner

    def _identity(self, version: int, names_sources: bool) -> dict[str, Any]:
        """Return the digests and the seed that a state must share with this stream.

        With `names_sources`, the state lists a mix's sources, and `roster` checks each by itself.
        """
        selection, seed = self._selection, self._schedule.planner.seed
        identity: dict[str, Any] = (
            {"weights": selection.weights_digest} if selection.weights_digest else {}
        )
        identity |= {"data": "mix", "seed": -1 if seed is None else seed}
        if names_sources and self._schedule.is_mix:
            inputs = selection.bucket_inputs
            return identity | {"buckets": manifest.combine([inputs.settings]) if inputs else ""}
        data, buckets = self._digests
        order = selection.order_digests[0] * (version == PLANNER_VERSION)
        return identity | {"data": data + order, "buckets": buckets}

    @cached_property
    def _digests(self) -> tuple[str, str]:
        """A digest of all the samples, and one of the buckets' inputs or of the packing."""
        inputs, sequences = self._selection.bucket_inputs, self._selection.sequences
        sizes = repr(list(map(len, self._selection.views)))
        data = manifest.combine([self._schedule.gatherer.rows.view.fingerprint(), sizes])
        packing = "".join(source.digest for source in sequences.packed) if sequences else ""
        return data, inputs.digest() if inputs else packing


def _digest_of_schedule(planner: Planner) -> str:
    present = list(map(bool, planner.catalog.sources))
    return manifest.digest(msgspec.json.encode([planner.schedule, planner.ramp, present]))[:16]


def _with_constructor_weights(run: Run) -> Run:
    """The constructor's weights override saved ones if the mix has changed."""
    planner, position = run
    if len(planner.schedule) == 1:
        return Run(planner, planner.with_shares(position, planner.schedule[0].shares))
    return Run(planner, replace(position, entries=(), window=0))


def _is_consistent(position: Position, planner: Planner) -> bool:
    """Whether a position's counts agree with one another, and with the sizes of its sources."""
    sizes = [source.samples for source in position.sources] or [planner.catalog.samples]
    legs = position.past + ((position.leg,) if position.leg else ())
    leg_starts = [leg.starts for leg in legs] + ([] if position.leg else [position.given])
    lanes = [*position.lanes, *(count for _, _, count in position.recuts)]
    return (
        len(position.given) == len(sizes) >= len(position.lanes)
        and len(set(position.sources)) == len(position.sources)
        and bool(position.sources) == bool(planner.sources)
        and position.stop <= position.offset + sum(sizes) * (2 if position.earlier else 1)
        and all(len(entry.shares) == len(sizes) and any(entry.shares) for entry in position.entries)
        and all(size or not e.shares[n] for e in position.entries for n, size in enumerate(sizes))
        and all(count.bit_count() == 1 for count in lanes)
        and all(
            n < len(sizes) and sizes[n] and at <= position.given[n] for n, at, _ in position.recuts
        )
        and leg_starts == sorted(leg_starts)
        and all(
            0 < len(leg.starts) == len(leg.stops) <= len(sizes)
            and leg.taken <= leg.length
            and (leg.layout.batch_size or leg.layout.budget > 0)
            and (len(leg.starts) > 1 or leg.stops[0] - leg.starts[0] <= sizes[0])
            and all(
                start == stop or (start < stop and size)
                for start, stop, size in zip(leg.starts, leg.stops, sizes, strict=False)
            )
            for leg in legs
        )
    )
