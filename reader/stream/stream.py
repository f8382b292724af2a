"""`Stream`: a dataset as planned steps, run through a webdataset pipeline."""

import copy
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial as bind
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset, get_worker_info
from webdataset import filters, reraise_exception

from shards.checks import choice, whole
from shards.errors import OptionError
from shards.storage import Location

from .. import frameworks
from ..dataset.dataset import Dataset
from ..dataset.view import View
from ..order.options import AspectBuckets, Buckets, Pack
from ..order.position import Layout, Position, Seat
from ..read.table_outputs import Wanted
from ..run.job import Work
from ..run.steps import Steps
from ..transform.decode.decoder import Decoder, Handler
from ..transform.decode.masks import mask_fields
from ..transform.stages import Pipeline, SampleStage, Stage, checked, regroup
from . import ranks
from .epochs import EpochCounter
from .mix import Mix
from .schedule import Schedule

ErrorHandler = Callable[[Exception], bool]

_log = logging.getLogger("shards")


class Stream(IterableDataset[Any]):
    """This rank's share of a dataset, as batches in a planned order.

    The order follows from the data, the seed and the options that choose samples, and is the same
    on any ranks, workers and batch size. Give the Stream to a Loader. Iterated by itself, or by a
    plain DataLoader with `batch_size=None`, it gives the next epoch each time. `len(stream)` is the
    number of steps in an epoch.

    Args:
        source: A Dataset, a path or URL, or what `shards.mix` returns.
        batch_size: The samples in each rank's batch. With neither this nor `buckets`, the stream
            gives single samples.
        buckets: Buckets or AspectBuckets, for batches of similar samples.
        shuffle: Whether to shuffle. If not, the samples come in the dataset's or view's own order.
        seed: The order and all random transforms follow from it. Give every rank the same.
        window: How many uncompressed bytes the whole job shuffles at once, of which a rank holds
            its share. By default 256 MiB, and up to 4 GiB for terabytes of data. With buckets it is
            each rank's, by default 256 MiB.
        drop_last: Whether to give only full batches. The epoch's last samples, less than a batch
            for each rank, are left out. A batch that loses a sample is filled with a repeat.
        pad: Whether a rank that has run out of samples repeats one, so that all take equal steps.
        steps_per_epoch: Makes epochs of this length, which run on from one pass to the next.
        fields: The stored fields and index columns to deliver. By default, all stored fields.
            "image", "audio" and "video" are a sample's main file, whichever extension it has, and
            "images", "audios" and "videos" are its lists.
        columns: A table's or the index's columns as tensors: a list of names, or a dict from each
            entry of the batch to one name or several. Then only fields that `fields` names come.
        fill: What stands for a null in `columns`: one value, or a dict of them by column or entry.
        weights: How often each sample comes: the name of a column, or a number for each sample.
        pack: A Pack, which makes the samples sequences of tokens.
        rank, world_size: The data-parallel rank and the number of ranks. By default they come from
            the process group, or from the variables of torchrun, MPI or Slurm.
        mesh: The data-parallel dimension of a DeviceMesh, which gives both of those.
        collate: A function from a list of samples to a batch. By default, numbers and arrays are
            stacked into tensors, and all else is a list.
        on_error: "raise", or "skip" to leave out and log a sample that fails to decode or to be
            transformed. Storage errors and damaged blocks are never skipped.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=8, shuffle=True)
        >>> batch = next(iter(stream.decode(shards.RandomResizedCrop(224))))
    """

    def __init__(
        self,
        source: Dataset | Mix | Location,
        *,
        batch_size: int | None = None,
        buckets: Buckets | AspectBuckets | None = None,
        shuffle: bool = False,
        seed: int = 0,
        window: int | str | None = None,
        drop_last: bool = False,
        pad: bool = True,
        steps_per_epoch: int | None = None,
        fields: Sequence[str] | None = None,
        columns: Wanted | None = None,
        fill: Any = None,
        weights: str | ArrayLike | None = None,
        pack: Pack | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: str = "raise",
    ) -> None:
        batched = batch_size is not None or buckets is not None
        if collate is not None and not (batched and callable(collate)):
            raise OptionError("collate must be a function, and needs batch_size or buckets.")
        if collate is not None and pack is not None:
            raise OptionError("collate cannot go with pack. Change its batches with map_batch.")
        self._given_rank = ranks.from_arguments(rank, world_size, mesh)
        self._rank_of_parent: tuple[int, int] | None = None
        self._unpickling_pid = 0
        self._last_start: tuple[Layout, Position] | None = None
        skip = choice("on_error", on_error, ("raise", "skip")) == "skip"
        self._schedule = schedule = Schedule(
            source,
            batch_size=batch_size,
            buckets=buckets,
            shuffle=shuffle,
            seed=seed,
            window=window,
            drop_last=drop_last,
            steps_per_epoch=steps_per_epoch,
            fields=fields,
            weights=weights,
            columns=columns,
            fill=fill,
            pack=pack,
        )
        self._work = Work(
            gatherer=schedule.gatherer,
            pipeline=Pipeline(skip=skip),
            seed=schedule.seed,
            batched=batched,
            collate=collate,
            pad=bool(pad),
        )
        self._epochs = EpochCounter()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives, also by a Loader or persistent workers.

        Args:
            epoch: Its number, from 0.

        Example:
            >>> stream = shards.Stream("data/photos", batch_size=8, shuffle=True)
            >>> stream.set_epoch(3)
        """
        frameworks.refuse_second_split(self._rank)
        self._epochs.choose(whole("epoch", epoch, 0))
        if self._schedule.buckets is not None and get_worker_info() is None:
            with suppress(OptionError):  # The ranks may not exist yet.
                self._start(self._place()[0], int(epoch))  # New workers then inherit the plan.

    def keys_at(self, step: int, epoch: int = 0) -> list[Any]:
        """Tell which samples this rank's batch holds at some step, without reading any.

        Args:
            step: The step within the epoch, from 0.
            epoch: The epoch's number.

        Returns:
            The keys, as in the batch's "__key__" before any stage leaves a sample out. A batch that
            only pads has none. With `pack`, each sequence has a list of its documents' keys.

        Example:
            >>> stream = shards.Stream("data/photos", batch_size=8, shuffle=True)
            >>> assert stream.keys_at(0) == next(iter(stream))["__key__"]
        """
        return self._schedule.keys_of(self._schedule.ids_at(*self._place(), epoch, step))

    def __len__(self) -> int:
        (layout, rank), planner = self._place(), self._schedule.planner
        if self._work.pad:  # The same in every epoch.
            return planner.remaining(planner.origin(), layout)
        return planner.filled(self._start(layout, self._epochs.following), layout, rank)

    def __iter__(self) -> Iterator[Any]:
        frameworks.refuse_second_split(self._rank)
        (layout, rank), info = self._place(), get_worker_info()
        seat = Seat(rank, info.id, info.num_workers) if info else Seat(rank)
        # A worker claims its epoch now, with the others. Any other process does at the first step.
        steps = self._steps(layout, seat, self._epochs.begin() if info else None)
        return chain.from_iterable(map(_unpack_batches, steps))

    def __repr__(self) -> str:
        return f"<Stream of {self._schedule}, {len(self._work.pipeline.stages)} stages>"

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it is given its parent's rank.
        state = dict(vars(self))
        with suppress(OptionError):
            state["_rank_of_parent"] = self._rank()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickling_pid=os.getpid())

    def decode(
        self,
        *handlers: Handler | str,
        pre: Sequence[Handler] | None = None,
        post: Sequence[Handler] | None = None,
        only: str | Collection[str] | None = None,
        partial: bool = True,
        handler: ErrorHandler = reraise_exception,
        allow_pickle: bool = False,
        masks: str | Collection[str] | None = None,
    ) -> Self:
        """Decode each field by its extension. Values that are not bytes pass through.

        Text, numbers, JSON and arrays need no handler. Images, sounds and videos stay bytes unless
        they are given one. Boxes and points in the fields that are decoded follow a crop.

        Args:
            handlers: Crops, Transform, Audio, Clip, webdataset's image specs such as "pil", or
                functions of a field's name and bytes that return None for other fields.
            pre, post: As in webdataset, handlers that take the place of its first and last ones.
            only: The names of the fields to decode. By default all.
            partial: Accepted for webdataset's sake, and changes nothing.
            handler: What webdataset calls with an exception. `on_error` is usually simpler.
            allow_pickle: Whether to decode pickles, which can run code.
            masks: The fields whose pixels are labels, by default those that the dataset's metadata
                lists, or else those named like "mask.png". A crop cuts them as it cuts the image,
                and gives int64 [height, width].

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "txt"))
            >>> stream = stream.decode(shards.RandomResizedCrop(224))
        """
        entries, view = self._schedule.selection.entries, self._work.gatherer.rows.view
        fields = None if self._work.pipeline.stages else entries.fields
        decoder = Decoder(
            handlers,
            pre=pre,
            post=post,
            only=only,
            columns=entries.plain,
            allow_pickle=allow_pickle,
            masks=mask_fields(masks, view.mask_names, fields, handlers),
        )
        decoder.check_after(self._work.pipeline.decoders, entries.fields)
        takes_columns = decoder.takes_columns and handler is reraise_exception
        stage = Stage(
            filters.map(decoder, handler=handler),
            decoder.on_columns if takes_columns else None,
            draws=decoder.draws,
            expands=decoder.expands(entries.fields),
            decoder=decoder,
        )
        return self._with(self._work.pipeline.then(stage))

    def map(self, f: Callable[[Any], Any], handler: ErrorHandler = reraise_exception) -> Self:
        """Replace each sample by what a function makes of it.

        Args:
            f: Takes a sample, and returns the new one, or None to leave it out. The global random
                generators are seeded for each sample.
            handler: What webdataset calls with an exception. `on_error` is usually simpler.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.map(lambda sample: sample | {"letters": len(sample["txt"])})
        """
        return self._with_sample_stage(filters.map(f, handler=handler))

    def map_dict(self, handler: ErrorHandler = reraise_exception, **functions: Any) -> Self:
        """Apply a function to each of some fields.

        Args:
            handler: What webdataset calls with an exception. `on_error` is usually simpler.
            functions: A function under the name of each field to change.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.map_dict(txt=str.upper)
        """
        return self._with_sample_stage(filters.map_dict(handler=handler, **functions))

    def select(self, predicate: Callable[[Any], Any]) -> Self:
        """Keep only some samples, which shortens their batches.

        `Dataset.filter` keeps the batches full, and does not read the other samples.

        Args:
            predicate: Takes a sample, and returns whether to keep it.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.select(lambda sample: "red" in sample["txt"])
        """
        return self._with_sample_stage(filters.select(predicate))

    def rename(self, **names: Any) -> Self:
        """Rename fields.

        Args:
            names: Such as `new="old"`, or `new="jpg;png"` for the first of those that is there.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.rename(label="cls")
        """
        return self._with_regrouping(filters.rename, **names)

    def to_tuple(self, *names: str, **options: Any) -> Self:
        """Turn each sample into a tuple, so that a batch is a tuple too.

        Args:
            names: The field for each place. "jpg;png" means the first of those that is there.
            options: Those of webdataset's `to_tuple`, such as `missing_is_error`.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> text, label = next(iter(stream.to_tuple("txt", "cls")))
        """
        return self._with_regrouping(filters.to_tuple, *names, **options)

    def map_tuple(self, *functions: Any, handler: ErrorHandler = reraise_exception) -> Self:
        """Apply a function to each place of a sample that is a tuple.

        Args:
            functions: One for each place. None leaves a place as it is.
            handler: What webdataset calls with an exception. `on_error` is usually simpler.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.to_tuple("txt", "cls").map_tuple(str.upper, None)
        """
        return self._with_sample_stage(filters.map_tuple(*functions, handler=handler))

    def compose(self, *stages: SampleStage) -> Self:
        """Add stages in webdataset's own form.

        Args:
            stages: Functions from one iterator of samples to another, which are run once for each
                batch. A stage gives at most one sample for each that it takes.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", fields=("txt", "cls")).decode()
            >>> stream = stream.compose(lambda samples: (s for s in samples if s["cls"] > 0))
        """
        stream = self
        for stage in stages:
            stream = stream._with_sample_stage(stage)
        return stream

    def map_batch(self, fn: Callable[[Any], Any]) -> Self:
        """Replace each collated batch by `fn(batch)`, in the worker.

        This is the place for Mixup, tokenisers and padding. Python's, NumPy's and torch's global
        generators are seeded from the batch's samples, so a resumed run draws the same numbers.
        Stages on single samples must come before it.

        Args:
            fn: Takes a batch as the trainer would have got it. What it returns is the batch, with
                nothing added, so keep `"__pad__"` if you need it, or use `loader.is_pad`.

        Returns:
            A new Stream.

        Example:
            >>> stream = shards.Stream("data/photos", batch_size=16, fields=("image", "cls"))
            >>> stream = stream.decode(shards.CenterCrop(64))
            >>> stream = stream.map_batch(lambda b: {"x": b["image"] / 255, "y": b["cls"]})
        """
        if not (self._work.batched and callable(fn)):
            raise OptionError("map_batch takes a function, and needs batch_size or buckets.")
        pipeline = self._work.pipeline
        return self._with(replace(pipeline, batch_functions=(*pipeline.batch_functions, fn)))

    def _with_sample_stage(self, stage: SampleStage) -> Self:
        return self._with(self._work.pipeline.then(Stage(checked(stage))))

    def _with_regrouping(
        self, make_stage: Callable[..., SampleStage], /, *names: str, **options: Any
    ) -> Self:
        """Add a stage that only renames or reorders values, and so can work on whole columns."""
        on_columns = bind(regroup, make_stage(*names, **options | {"handler": reraise_exception}))
        stage = Stage(make_stage(*names, **options), on_columns, draws=False)
        return self._with(self._work.pipeline.then(stage))

    def _with(self, pipeline: Pipeline) -> Self:
        """Return a copy of this stream that has another pipeline."""
        if pipeline.stages and self._work.gatherer.pack is not None:
            raise OptionError(
                "A packed stream gives whole batches, already decoded. Change them with map_batch, "
                "and choose documents with Dataset.filter."
            )
        stream = copy.copy(self)
        stream._work = replace(self._work, pipeline=pipeline)
        choices, chosen = self._epochs.choice
        stream._epochs = EpochCounter(chosen if choices else None)
        return stream

    def _once_over(self, view: View) -> Self:
        """Return a stream with the same stages that reads all of `view` once, on one rank."""
        stream = copy.copy(self)
        stream._schedule = schedule = self._schedule.for_one_pass(view)
        stream._given_rank, stream._last_start, stream._epochs = (0, 1), None, EpochCounter()
        stream._work = replace(self._work, gatherer=schedule.gatherer, pad=False, tracks=True)
        return stream

    def _rank(self) -> tuple[int, int]:
        """Return this process's rank and the number of ranks."""
        is_spawned_worker = get_worker_info() is not None and self._unpickling_pid == os.getpid()
        inherited = self._rank_of_parent if is_spawned_worker else None
        return self._given_rank or inherited or ranks.look_up()

    def _place(self) -> tuple[Layout, int]:
        """Return the job's layout, and this rank's number."""
        rank, count = self._rank()
        return self._schedule.layout(count), rank

    def _steps(self, layout: Layout, seat: Seat, epoch: int | None) -> Iterator[Steps]:
        start = self._start(layout, self._epochs.begin() if epoch is None else epoch)
        portions = self._schedule.planner.portions(start, layout, seat)
        yield from self._work.job(portions, layout).steps(np.empty)

    def _start(self, layout: Layout, epoch: int) -> Position:
        """Return the position at which an epoch starts.

        The last result is kept, since with buckets every epoch in between must be planned.
        """
        planner, (known_layout, start) = self._schedule.planner, self._last_start or (None, None)
        if start is None or known_layout != layout:
            start = planner.origin()
        if start.epoch != epoch:
            start = planner.at_epoch(start, layout, epoch)
        self._last_start = layout, start
        return start


def _unpack_batches(steps: Steps) -> Sequence[Any]:
    """Log the samples that some steps have skipped, and return their batches."""
    log_skipped(steps.skipped)
    return steps.batches


def log_skipped(messages: Sequence[str]) -> None:
    for message in messages:
        _log.warning("Skipped. %s", message)
