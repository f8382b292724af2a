"""`Loader`: a DataLoader that knows where it is."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from shards import native
from shards.checks import whole
from shards.errors import OptionError

from . import frameworks
from .order.position import Position, Seat
from .read.prefetch import BlockRead, Prefetcher
from .run import devices
from .run.executor import Executor
from .run.padding_tensor import keep_out_of_graphs
from .run.stats import Stats, StatsRecorder
from .run.steps import Steps
from .stream.state import Run, States
from .stream.stream import Stream, log_skipped

_REFUSED_OPTIONS = ("batch_size", "batch_sampler", "collate_fn", "drop_last", "sampler", "shuffle")


class _PicklableGenerator(torch.Generator):
    """torch's Generator cannot be sent to a spawned rank. Nothing depends on this one's state."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _PicklableGenerator, ()


class Loader(frameworks.LoaderHooks, DataLoader[Any]):  # type: ignore[misc]
    """A torch DataLoader that runs a Stream beside the trainer, and keeps the position.

    Each `iter(loader)` starts the next epoch, unless `set_epoch`, `load_state_dict` or `skip` has
    said where to start. `len(loader)` is the number of steps in an epoch, on every rank.

    Args:
        dataset: The Stream.
        num_workers: How many processes decode media and run your functions. A stream that needs
            neither uses a thread in their place. With 0, the trainer's own thread does the work.
            It changes the speed and nothing else.
        device: Where every tensor of a batch is delivered, such as "cuda". A batch is copied from
            pinned memory while the step before it runs.
        batch_multiplier: A worker hands over this many batches at once, which saves time on very
            small ones and changes nothing else.
        options: DataLoader's own, such as `prefetch_factor` and `persistent_workers`, but not those
            that batch or shuffle.

    Attributes:
        is_pad: Whether the last batch only repeats a sample, to keep this rank in step. Such a
            batch adds nothing to torch's losses.
        skipped: How many samples `on_error="skip"` has left out on this rank.
        repeated: How many samples this rank has repeated to fill batches.

    Example:
        >>> stream = shards.Stream("data/photos", batch_size=8, fields=("image", "cls"))
        >>> stream = stream.decode(shards.CenterCrop(64))
        >>> loader = shards.Loader(stream, num_workers=2, device="cpu")
        >>> for batch in loader:
        ...     images, labels = batch["image"], batch["cls"]
    """

    _start: Position
    _taken: int  # Steps that the trainer has taken since `_start`.
    _planned: int  # Steps from `_start` to the epoch's end.
    _begun: bool  # Whether an iteration has taken a step since the last move.
    _moved: bool  # Whether a running iteration must restart its reader at `_start`.

    def __init__(
        self,
        dataset: Stream,
        num_workers: int = 0,
        *,
        device: devices.Device | None = None,
        batch_multiplier: int = 1,
        **options: Any,
    ) -> None:
        # Lightning's `predict` builds a copy from the attributes that are named like arguments.
        if not isinstance(dataset, Stream):
            raise OptionError(f"Loader takes a shards.Stream, got {dataset!r}.")
        for name in _REFUSED_OPTIONS:
            if options.pop(name, None):
                raise OptionError(f"Loader takes no {name}: the Stream batches and shuffles.")
        if not options.get("in_order", True):
            raise OptionError("in_order=False would make the position unknowable.")
        # Without a generator of its own, a DataLoader draws from the trainer's.
        options["generator"] = options.get("generator") or _PicklableGenerator()
        options |= {"batch_size": None, "num_workers": whole("num_workers", num_workers, 0)}
        self._stream = dataset
        self._start_hooks()
        self.device = self._device = None if device is None else devices.checked(device)
        self.batch_multiplier = whole("batch_multiplier", batch_multiplier)
        self._executor, self._states = Executor(dataset._work), States(dataset._schedule)
        try:
            super().__init__(dataset, **options)
        except (TypeError, ValueError) as error:
            raise OptionError(f"Loader: {error}") from None
        self.collate_fn = None  # type: ignore[assignment]  # The Stream collates.
        self.is_pad = False
        self._samples_in_batch = 0  # In the last batch, without repeats.
        self.skipped = 0
        self.repeated = 0
        self._recorder = StatsRecorder()
        self._iteration: object = None
        self._restored = False
        native.warn_once_if_absent()
        self._choices_followed = 0
        self._planner = dataset._schedule.planner
        self._move(self._planner.origin())

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that starts next."""
        self._follow_stream()
        return self._start.epoch

    @property
    def stats(self) -> Stats:
        """A Stats, which says how fast this rank is fed, and what holds it up."""
        return self._recorder.stats()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that starts next. A position that was restored within it is kept.

        Args:
            epoch: Its number, from 0.

        Example:
            >>> loader = shards.Loader(shards.Stream("data/photos", batch_size=8, shuffle=True))
            >>> loader.set_epoch(3)
        """
        if whole("epoch", epoch, 0) != self.epoch or self._begun:
            layout = self._stream._place()[0]
            self._move(self._planner.at_epoch(self._position(), layout, int(epoch)))

    def skip(self, steps: int) -> None:
        """Jump over steps without reading them, also from inside the loop. Do so on every rank.

        Args:
            steps: How many. They may reach into later epochs.

        Example:
            >>> loader = shards.Loader(shards.Stream("data/photos", batch_size=8, shuffle=True))
            >>> loader.skip(2)
        """
        steps = whole("steps", steps, 0)
        layout, position = self._stream._place()[0], self._position()
        while steps > (left := self._planner.remaining(position, layout)):
            position = self._planner.at_epoch(position, layout, position.epoch + 1)
            steps = steps - left if self._planner.remaining(position, layout) else 0
        self._move(self._planner.advanced(position, layout, steps))

    def set_weights(self, weights: Sequence[float]) -> None:
        """Change the shares of a mix's sources from the next step on. Do so on every rank.

        This adds an entry to the mix's schedule, and restarts nothing, so it can be called at every
        step. States keep the entry, unless the mix that resumes has been changed too.

        Args:
            weights: One for each source, as for `shards.mix`.

        Example:
            >>> mixed = shards.mix(["data/photos", "data/drawings"])
            >>> loader = shards.Loader(shards.Stream(mixed, batch_size=8))
            >>> loader.set_weights([0.2, 0.8])
        """
        shares = self._stream._schedule.shares(weights)
        shares = self._states.reorder_shares(self._planner.sources, shares)
        self._move(self._planner.with_shares(self._position(), shares))

    def state_dict(self) -> dict[str, Any]:
        """Give the position after the batches that the trainer has taken, to keep with the model.

        Returns:
            A small dict that JSON can hold. It is equal on all ranks, so any one may save it.

        Example:
            >>> loader = shards.Loader(shards.Stream("data/photos", batch_size=8, shuffle=True))
            >>> state = loader.state_dict()
        """
        return self._states.write(Run(self._planner, self._position()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, in the same order.

        Args:
            state: What `state_dict` returned, also on other ranks, workers or batch sizes.

        Example:
            >>> loader = shards.Loader(shards.Stream("data/photos", batch_size=8, shuffle=True))
            >>> loader.load_state_dict(loader.state_dict())
        """
        self._follow_stream()
        self._planner, position = self._states.read(state)
        self._move(position)
        self._restored = True
        self._epochs_of_lightning.restored(self)

    def __len__(self) -> int:
        return self._preparation.length(self)

    def __repr__(self) -> str:
        step = self._position().step
        return f"<Loader at epoch {self.epoch}, step {step} of {self._stream!r}>"

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._follow_stream()
        self._check_frameworks()
        if self._begun:
            self.set_epoch(self.epoch + 1)
        self._iteration = iteration = object()
        self._executor.rest(self.persistent_workers)
        return self._for_frameworks(self._batches(iteration, *self._launch()))

    def _follow_stream(self) -> None:
        """Take over the Stream's epoch, if its `set_epoch` has been called since the last look."""
        choices, epoch = self._stream._epochs.choice
        if choices != self._choices_followed:
            self._choices_followed = choices
            self.set_epoch(epoch)

    def _steps(self) -> int:
        """Count this rank's steps in the present epoch, including those that it has taken."""
        self._follow_stream()
        layout, rank = self._stream._place()
        if self._start.leg is not None:  # Keep the plan of a bucketed round, which is costly.
            self._start = self._planner.settled(self._start, layout)
        if self._stream._work.pad:
            return self._start.step + self._planner.remaining(self._start, layout)
        return self._start.step + self._planner.filled(self._start, layout, rank)

    def _steps_now_and_usually(self) -> tuple[int, int]:
        """Count the steps in the present epoch, and those in an epoch of a new run."""
        layout, planner = self._stream._place()[0], self._planner
        steps = self._start.step + planner.remaining(self._start, layout)
        return steps, planner.remaining(planner.origin(), layout)

    def _move(self, position: Position) -> None:
        """Make `position` the place from which the next step comes."""
        self._start, self._taken = position, 0
        self._begun, self._moved = False, True

    def _position(self) -> Position:
        """Return the position after the steps that the trainer has taken."""
        self._follow_stream()
        if not self._taken:
            return self._start
        return self._planner.advanced(self._start, self._running_layout, self._taken)

    def _launch(
        self, inherited: Mapping[int, BlockRead] = {}
    ) -> tuple[Generator[Steps, None, None], Prefetcher]:
        """Start a reader at the present position. It may take over an earlier one's blocks."""
        layout, rank = self._stream._place()
        self._start, self._running_layout = self._planner.settled(self._start, layout), layout
        # This raises for options that leave no step, before any thread or process starts.
        self._planned = self._planner.remaining(self._start, layout)
        self._moved = False
        portions = self._planner.portions(self._start, layout, Seat(rank))
        return self._executor.start(
            self, portions, layout, self._device, self._recorder.meter, inherited
        )

    def _batches(
        self, iteration: object, steps: Generator[Steps, None, None], reader: Prefetcher
    ) -> Generator[Any, None, None]:
        """Yield an epoch's batches, and restart the reader whenever the position is moved."""
        epoch, recorder, since = self._start.epoch, self._recorder, perf_counter()
        taken = 0  # Steps since this reader started.
        try:
            while True:
                if self._iteration is not iteration:
                    raise OptionError(
                        "A newer iter(loader) has replaced this one. Use one at a time."
                    )
                if self.epoch != epoch:
                    return
                if self._moved:
                    steps, reader = self._launch(reader.bequest(taken))
                    taken = 0
                step = next(steps, None)
                if step is None:
                    self.set_epoch(epoch + 1)
                    return
                arrived = perf_counter()
                recorder.waiting_seconds += arrived - since
                recorder.samples += step.samples
                self.skipped += len(step.skipped)
                log_skipped(step.skipped)
                if step.repeated:
                    keep_out_of_graphs()
                # Nothing is called from here to the yield, so Ctrl-C cannot come between them.
                self._taken, taken = self._taken + 1, taken + 1
                self._begun = True
                if step.batches:
                    self.is_pad, self._samples_in_batch = step.is_pad, step.samples
                    self.end_of_dataloader = self._taken == self._planned
                    self.repeated += step.repeated
                    yield step.batches[0]
                since = perf_counter()
                recorder.training_seconds += since - arrived
        finally:
            steps.close()
            if self._iteration is iteration:
                self._executor.rest(self.persistent_workers)
