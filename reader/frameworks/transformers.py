"""A Loader under a Hugging Face Trainer that lacks `shards.TrainerMixin`."""

import math
from typing import Any

from shards.errors import StateError

from .stack import running


def refuse_resume_without_state(loader: Any) -> None:
    """Refuse to resume within an epoch, since such a Trainer stores only a count of steps."""
    if loader._iteration is not None or loader._restored:
        return
    if not (frame := running(("transformers.trainer",), "Trainer")):
        return
    trainer = frame.f_locals["self"]
    if trainer.callback_handler.train_dataloader is not loader or trainer.args.ignore_data_skip:
        return
    updates = math.ceil(loader._steps() / trainer.args.gradient_accumulation_steps)
    epochs, steps = divmod(trainer.state.global_step, max(updates, 1))
    if steps or epochs != (trainer.state.epoch or 0):
        raise StateError(
            "The Trainer's checkpoint holds a count of steps but no position, so samples could be "
            "repeated or lost. Define `class MyTrainer(shards.TrainerMixin, Trainer)` without a "
            "get_train_dataloader of your own, and resume from an epoch's end. Its checkpoints "
            "resume from any step."
        )
