"""From a source and a stream's options to a planner. Nothing here imports torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shards.checks import byte_size, choice, whole
from shards.errors import OptionError
from shards.storage import Location

from ..dataset.dataset import Dataset
from ..dataset.view import View
from ..order.arrays import Ints, edges_of, slices
from ..order.bucket_planner import BucketPlanner
from ..order.fixed_planner import FixedPlanner
from ..order.lanes import USUAL_WINDOW, default_window
from ..order.options import AspectBuckets, Buckets, EarlierPack, Pack
from ..order.planner import Planner
from ..order.position import Entry, Layout, Position, Seat, Source
from ..read.table_outputs import Wanted
from . import roster, selection
from .mix import Mix, mix, shares_of


class Schedule:
    """A stream's selection of samples and its planner.

    It reads what planning needs of the index, once and in the main process.
    """

    def __init__(
        self,
        source: Dataset | Mix | Location,
        *,
        batch_size: int | None,
        buckets: Buckets | AspectBuckets | None,
        shuffle: bool,
        seed: int,
        window: int | str | None,
        drop_last: bool,
        steps_per_epoch: int | None,
        fields: Sequence[str] | None = None,
        weights: Any = None,
        columns: Wanted | None = None,
        fill: Any = None,
        pack: Pack | None = None,
    ) -> None:
        size, budget = _size_and_budget(batch_size, buckets, drop_last)
        self.seed, self.buckets = whole("seed", seed, 0), buckets
        order_seed = self.seed if choice("shuffle", shuffle, (True, False)) else None
        window = None if window is None else byte_size("window", window)
        if steps_per_epoch is not None:
            steps_per_epoch = whole("steps_per_epoch", steps_per_epoch)
        self.is_mix = isinstance(source, Mix)
        mixed = source if isinstance(source, Mix) else mix([source], [1])
        sample_options: dict[str, Any] = dict(
            buckets=buckets, fields=fields, columns=columns, fill=fill
        )
        self._options: dict[str, Any] = dict(
            sample_options, batch_size=batch_size, seed=self.seed, window=window
        )
        if pack is None:
            self.selection = selection.of_samples(
                mixed.views,
                mixed=self.is_mix,
                shuffle=shuffle,
                seed=self.seed,
                weights=weights,
                **sample_options,
            )
        else:
            _check_packing(pack, batch_size, weights=weights, **sample_options)
            self._repacking_options: dict[str, Any] = dict(source=source, shuffle=shuffle)
            self.selection = selection.of_sequences(
                mixed.views, pack, mixed=self.is_mix, seed=order_seed
            )
        self.gatherer = self.selection.gatherer
        catalog, packer = self.gatherer.catalog, self.selection.packer
        window = window or (USUAL_WINDOW if packer else default_window(catalog))
        self._layout = Layout(1, size, budget, window, bool(drop_last))
        settings: dict[str, Any] = {
            "catalog": catalog,
            "seed": order_seed,
            "schedule": self._mix_entries(mixed),
            "ramp": mixed.ramp,
            "steps_per_epoch": steps_per_epoch,
            "sources": self.name_sources(self.selection.order_digests) if self.is_mix else (),
        }
        self.planner: Planner = (
            BucketPlanner(packer=packer, **settings) if packer else FixedPlanner(**settings)
        )

    def __str__(self) -> str:
        batch_size, seed = self._options["batch_size"], self.planner.seed
        parts = [
            f"{self.gatherer.catalog.samples:,} {'sequences' if self.gatherer.pack else 'samples'}",
            batch_size and f"batches of {batch_size}",
            self.buckets and repr(self.buckets),
            "unshuffled" if seed is None else f"shuffled with seed {seed}",
        ]
        return ", ".join(str(part) for part in parts if part)

    def layout(self, ranks: int) -> Layout:
        """Return the layout of a job with this many ranks."""
        base = self._layout
        return Layout(ranks, base.batch_size, base.budget, base.window, base.drop_last)

    @property
    def settings_of_samples(self) -> list[Any]:
        """The options that decide what a sample looks like when it reaches its batch."""
        shapes = self.buckets if isinstance(self.buckets, AspectBuckets) else None
        return [*(self._options[name] for name in ("fields", "columns", "fill", "seed")), shapes]

    def for_one_pass(self, view: View) -> "Schedule":
        """Return a schedule with the same batches and fields that reads `view` once, in order."""
        return Schedule(
            Dataset._of(view), shuffle=False, drop_last=False, steps_per_epoch=None, **self._options
        )

    def with_pack(self, pack: Pack) -> "Schedule":
        """Return this packed schedule with another Pack."""
        steps = self.planner.steps_per_epoch
        return Schedule(
            **self._repacking_options,
            **self._options,
            drop_last=False,
            steps_per_epoch=steps,
            pack=pack,
        )

    def shares(self, weights: Sequence[float]) -> tuple[float, ...]:
        """Check weights for the mix's sources, and return each source's share of the positions."""
        if not self.is_mix:
            raise OptionError(
                "set_weights changes the shares of a shards.mix. For other weights of single "
                "samples, make a new Stream(weights=...)."
            )
        count = len(self.gatherer.catalog.sources)
        shares = self._refuse_empty_sources(shares_of(weights, count))
        if sequences := self.selection.sequences:
            # The weights count tokens, so a source whose sequences are emptier needs more of them.
            sizes = [(s.sequences.edges[-1], max(s.sequences.tokens, 1)) for s in sequences.packed]
            shares = shares_of((w * n / t for w, (n, t) in zip(shares, sizes, strict=True)), count)
        return tuple(map(float, shares))

    def name_sources(self, order_digests: Sequence[str]) -> tuple[Source, ...]:
        """Name each source of the mix by its content, and all else that decides its samples."""
        catalog, inputs, sequences = (
            self.gatherer.catalog,
            self.selection.bucket_inputs,
            self.selection.sequences,
        )
        numbers = range(len(catalog.sources))
        digests = [inputs.digest_of_values(catalog.span(n)) if inputs else "" for n in numbers]
        digests = [source.digest for source in sequences.packed] if sequences else digests
        digests = [values + order for values, order in zip(digests, order_digests, strict=True)]
        return roster.sources_of(self.selection.views, digests, list(map(catalog.size, numbers)))

    def start_of(self, layout: Layout, epoch: int) -> Position:
        """Return the position at which an epoch starts, if the run never changes its layout."""
        return self.planner.at_epoch(self.planner.origin(), layout, whole("epoch", epoch, 0))

    def ids_at(self, layout: Layout, rank: int, epoch: int, step: int) -> Ints:
        """Return the ids in a rank's batch at one step, if the run never changes its layout."""
        planner, start = self.planner, self.start_of(layout, epoch)
        if whole("step", step, 0) >= (steps := planner.remaining(start, layout)):
            raise OptionError(f"An epoch has {steps:,} steps, so there is no step {step:,}.")
        position = planner.advanced(start, layout, step)
        portion = next(planner.portions(position, layout, Seat(rank)))
        return portion.ids[: portion.sizes[0]]

    def keys_of(self, ids: Ints) -> list[Any]:
        """Return each sample's key, or for each packed sequence a list of its documents' keys."""
        view, sequences = self.gatherer.rows.view, self.selection.sequences
        if sequences is None:
            return view.take(ids % max(len(view), 1)).columns(["key"])["key"].to_pylist()
        documents = sequences.documents_of(ids)
        keys = view.take(np.concatenate([ids[:0], *documents])).columns(["key"])["key"].to_pylist()
        return [keys[run] for run in slices(edges_of(np.array(list(map(len, documents)))))]

    def _mix_entries(self, mixed: Mix) -> tuple[Entry, ...]:
        """Return the mix's schedule, with its weights as checked shares of the positions."""
        if len(mixed.schedule) > 1 and self.buckets is not None:
            raise OptionError(
                "A mix's schedule cannot go with buckets, whose batches take their samples from "
                "anywhere in a window. Call loader.set_weights at the step where the shares change."
            )
        if not (self.is_mix and (sequences := self.selection.sequences)):
            return tuple(
                Entry(entry.start, self._refuse_empty_sources(entry.shares))
                for entry in mixed.schedule
            )
        if mixed.by_size:
            return (
                Entry(0, self.shares([source.sequences.tokens for source in sequences.packed])),
            )
        return tuple(Entry(entry.start, self.shares(entry.shares)) for entry in mixed.schedule)

    def _refuse_empty_sources(self, shares: tuple[float, ...]) -> tuple[float, ...]:
        """Return the shares, unless a source that has one has no samples."""
        # A replayed Pack may drop every document of a source that has joined the mix since.
        if isinstance(self.gatherer.pack, EarlierPack):
            return shares
        for number, share in enumerate(shares):
            if share and not self.gatherer.catalog.size(number) and len(shares) > 1:
                raise OptionError(f"Source {number} of the mix has a weight but no samples.")
        return shares


def _check_packing(pack: Pack, batch_size: int | None, **others: Any) -> None:
    if not isinstance(pack, Pack) or batch_size is None:
        raise OptionError(
            "pack takes a shards.Pack, and needs a batch_size, which counts sequences."
        )
    for name, value in others.items():
        if value is not None:
            raise OptionError(
                f"{name} cannot go with pack, whose samples are sequences and not documents."
            )


def _size_and_budget(
    batch_size: int | None, buckets: Buckets | AspectBuckets | None, drop_last: bool
) -> tuple[int, float]:
    """Check the options for batches, and return the batch size and the budget of a Layout."""
    size = 1 if batch_size is None else whole("batch_size", batch_size)
    if isinstance(buckets, Buckets):
        if batch_size is not None:
            raise OptionError("Buckets choose each batch's size. Use their max_batch_size instead.")
        if drop_last:
            raise OptionError("drop_last cannot go with Buckets, whose batches have no full size.")
        return int(buckets.max_batch_size or 0), float(buckets.budget)
    if isinstance(buckets, AspectBuckets):
        if batch_size is None:
            raise OptionError("AspectBuckets need a batch_size.")
    elif buckets is not None:
        raise OptionError(f"buckets must be Buckets or AspectBuckets, got {buckets!r}.")
    return size, 0.0
