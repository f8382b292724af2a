"""A Loader's position in a Trainer's checkpoints, and the steps that remain after it."""

import json
import math
from pathlib import Path
from typing import Any

from shards.errors import StateError

from ..loader import Loader
from .batches import TrainerBatches


class ShardsPosition:
    """A callback that keeps the position in the TrainerState, which every checkpoint holds.

    It has no state of its own, since a Trainer may make its callbacks anew on a resume.
    """

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if isinstance(batches := given["train_dataloader"], TrainerBatches):
            saved = self._save(state, batches.loader)
            state.epoch = saved["epoch"] + (saved["step"] and saved["step"] / len(batches))
            control.should_epoch_stop |= batches.loader.end_of_dataloader

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if isinstance(batches := given["train_dataloader"], TrainerBatches):
            self._save(state, batches.loader)

    on_evaluate = on_epoch_end  # Another callback may have changed a mix's weights.

    def _save(self, state: Any, loader: Loader) -> dict[str, Any]:
        saved = loader.state_dict()
        state.stateful_callbacks[type(self).__name__] = {"attributes": {"loader": saved}}
        return saved


def restore(loader: Loader, checkpoint: str, may_start_anew: bool) -> int:
    """Move a loader to a checkpoint's position, and return the checkpoint's optimiser steps."""
    state = json.loads(Path(checkpoint, "trainer_state.json").read_text())
    entry = state.get("stateful_callbacks", {}).get(ShardsPosition.__name__)
    epoch = state["epoch"] or 0
    try:
        if entry:
            loader.load_state_dict(entry["attributes"]["loader"])
        elif epoch == int(epoch):
            loader.set_epoch(int(epoch))
        else:
            raise StateError(
                "It was saved within an epoch and without TrainerMixin, so it does not say which "
                "samples remain. Resume from an epoch's end."
            )
    except StateError as error:
        if not may_start_anew:
            raise StateError(
                f"{checkpoint}: {error} To start its epoch anew, set ignore_data_skip=True."
            ) from None
        loader.set_epoch(int(epoch))
    if loader._position().step >= loader._steps():
        loader.set_epoch(loader.epoch + 1)
    return int(state["global_step"])


def totals(loader: Loader, args: Any, steps_taken: int) -> tuple[int, int]:
    """Count the whole run's epochs and optimiser steps, given the loader's position."""
    now, usual = loader._steps_now_and_usually()
    accumulation = args.gradient_accumulation_steps
    in_this_epoch = math.ceil((now - loader._position().step) / accumulation)
    in_an_epoch = max(math.ceil(usual / accumulation), 1)
    if args.max_steps > 0:
        later = args.max_steps - steps_taken - in_this_epoch
    else:
        later = math.ceil(args.num_train_epochs * in_an_epoch) - (loader.epoch + 1) * in_an_epoch
    epochs = loader.epoch + 1 + math.ceil(max(later, 0) / in_an_epoch)
    return epochs, steps_taken + in_this_epoch + later
