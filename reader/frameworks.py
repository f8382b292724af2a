"""Refusing what Accelerate, and the Hugging Face Trainer through it, would do to a stream.

Accelerate asks a dataset nothing before it splits or replays it, so only the call stack tells.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack

from shards.errors import OptionError


def refuse_second_split(look_up_rank: Callable[[], tuple[int, int]]) -> None:
    """Accelerate divides a rank's share again, or hands rank 0's share out to all."""
    if _inside_accelerate("IterableDatasetShard", "DataLoaderDispatcher") and look_up_rank()[1] > 1:
        raise OptionError(
            "This Stream is already split between the ranks. Accelerate would split it "
            "again and lose samples. Give shards.Loader(stream) to accelerator.prepare, or "
            "return it from the Trainer's get_train_dataloader. As its eval_dataset, use a Dataset."
        )


def refuse_replay() -> None:
    """Accelerate skips by running a loader's dataset anew, which knows no epoch or position."""
    if _inside_accelerate("skip_first_batches"):
        raise OptionError(
            "skip_first_batches would lose this Loader's epoch and position. After "
            "accelerator.load_state there is nothing to skip. In a Trainer, let "
            "get_resumed_dataloader(self, loader, steps) call "
            "loader.set_epoch(int(self.state.epoch)) and loader.skip(steps), and return the loader."
        )


def _inside_accelerate(*names: str) -> bool:
    """Whether one of these functions, or a method of one of these classes, is running."""
    return "accelerate" in sys.modules and any(
        frame.f_globals.get("__name__") == "accelerate.data_loader"
        and frame.f_code.co_qualname.partition(".")[0] in names
        for frame, _ in walk_stack(sys._getframe())
    )
