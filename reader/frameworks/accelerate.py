"""A Loader under Accelerate, where a script must see what it would see of a DataLoader."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from shards.errors import OptionError

from .stack import running

_DATA_LOADER = ("accelerate.data_loader",)
# These take `len(loader)` in order to run it, and never prepare it afterwards.
_RUNNERS = ("transformers", "lightning", "pytorch_lightning", "tqdm")


class Preparation:
    """Whether a Loader has been through `accelerator.prepare`, and what length it gave before."""

    def __init__(self) -> None:
        self._accelerator: Any = None
        self._gave_own_length = self._gave_length_for_all = False

    def notice(self, loader: Any) -> None:
        """Do what `prepare` does for a DataLoader, if that is the caller."""
        if not (frame := running(("accelerate.accelerator",), "Accelerator")):
            return
        self._accelerator = accelerator = frame.f_locals["self"]
        parallelism = getattr(accelerator, "parallelism_config", None)
        sharing = getattr(parallelism, "non_data_parallel_size", 1)
        refuse_split_model(loader, accelerator.num_processes, sharing)
        if self._gave_length_for_all and accelerator.split_batches:
            raise OptionError(
                "split_batches=True cannot divide a Stream's batches, which are already one "
                "rank's. Leave it out, and give the Stream the batch_size of a single rank."
            )
        places_on_device = frame.f_locals.get("device_placement")
        places_on_device = (
            accelerator.device_placement if places_on_device is None else places_on_device
        )
        if places_on_device and loader.device is None and accelerator.device.type != "cpu":
            loader.device = loader._device = accelerator.device
        # The Accelerator's method needs batches of one size on all ranks, and offers no hook.
        accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator)

    def length(self, loader: Any) -> int:
        """`len(loader)`, which counts the batches of all ranks until the Loader is prepared.

        A DataLoader's does too, and Accelerate steps a scheduler once for each rank to match it.
        """
        steps, (layout, _) = loader._steps(), loader._stream._place()
        is_unprepared = self._accelerator is None and loader._iteration is None
        if not is_unprepared or layout.ranks == 1 or running(_RUNNERS):
            return steps
        state = sys.modules.get("accelerate.state")
        if not state or state.AcceleratorState._shared_state.get("num_processes", 1) == 1:
            self._gave_own_length = True
            return steps
        self._gave_length_for_all = True
        schedule = loader._stream._schedule
        if schedule.buckets is not None or schedule.planner.steps_per_epoch:
            return steps * layout.ranks
        return schedule.planner.remaining(schedule.planner.origin(), schedule.layout(1))

    def check(self) -> None:
        """Refuse to run if a length that was given has turned out to be the wrong one."""
        if self._accelerator is None:
            if self._gave_length_for_all:
                raise OptionError(
                    "Under Accelerate, len(loader) has counted the batches of all ranks, as it "
                    "does until accelerator.prepare. Prepare this Loader before you iterate it."
                )
        elif self._gave_own_length and any(
            each.step_with_optimizer and not each.split_batches
            for each in self._accelerator._schedulers
        ):
            raise OptionError(
                "len(loader) was taken before there was an Accelerator, and counted one rank's "
                "batches. Accelerate steps a prepared scheduler once for each rank, so the "
                "schedule would end early. Make the Accelerator first."
            )

    def registered(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Wrap the batches so that a prepared Loader is Accelerate's active one while they run."""
        if self._accelerator is None:
            return batches
        return _while_active(self._accelerator.gradient_state, loader, batches)


def _while_active(state: Any, loader: Any, batches: Iterator[Any]) -> Generator[Any, None, None]:
    state._add_dataloader(loader)
    try:
        yield from batches
    finally:
        state._remove_dataloader(loader)


def gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gather all ranks' results for batches of any sizes, and leave out those of padding."""
    from accelerate.utils import gather_object, recursively_apply

    loader = accelerator.gradient_state.active_dataloader
    if not hasattr(loader, "_samples_in_batch"):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    samples, full = loader._samples_in_batch, loader._running_layout.batch_size

    def without_padding(rows: Any) -> Any:
        # A full batch's rows for a shorter one are repeats, as in `loss.repeat(batch_size)`.
        return rows[:samples] if not samples or len(rows) == full else rows

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor.as_subclass(torch.Tensor))
        return gather_rows(accelerator, without_padding(rows))

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return recursively_apply(gathered, input_data)
    has_rows = hasattr(input_data, "__getitem__") and not isinstance(input_data, Mapping)
    return gather_object(without_padding(input_data) if has_rows else input_data)


def gather_rows(accelerator: Any, rows: torch.Tensor) -> torch.Tensor:
    """Gather all ranks' rows, of which each rank may have any number."""
    gather = partial(type(accelerator).gather, accelerator)
    sizes = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    longest = max(*sizes, 1)
    padded = torch.cat([rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])])
    parts = gather(padded).split(longest)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def refuse_split_model(loader: Any, processes: int, sharing: int) -> None:
    """Refuse to give different batches to the `sharing` processes that hold one model."""
    if sharing > 1 and loader._stream._rank()[1] == processes:
        raise OptionError(
            f"Under tensor or context parallelism, {sharing} processes need the same batches, but "
            f"the Stream is split among all {processes}. Give it the data-parallel mesh=, or rank= "
            "and world_size=."
        )


def refuse_second_split(look_up_rank: Callable[[], tuple[int, int]]) -> None:
    """Refuse to let Accelerate divide a rank's share again, or hand rank 0's share out to all."""
    splitting = running(_DATA_LOADER, "IterableDatasetShard", "DataLoaderDispatcher")
    if splitting and look_up_rank()[1] > 1:
        raise OptionError(
            "This Stream is already split between the ranks. Accelerate would split it again and "
            "lose samples. Give shards.Loader(stream) to accelerator.prepare, or define "
            "`class MyTrainer(shards.TrainerMixin, Trainer)`."
        )


def is_skipping() -> bool:
    """Whether `skip_first_batches` is calling, which would run the Stream without its position."""
    return running(_DATA_LOADER, "skip_first_batches") is not None


def refuse_skipping() -> None:
    raise OptionError(
        "skip_first_batches would lose this Loader's epoch and position. After "
        "accelerator.load_state there is nothing to skip. To jump over batches, call loader.skip."
    )
