"""The parts of a Loader that are there only because a framework looks for them."""

from collections.abc import Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from . import accelerate, lightning, transformers


class LoaderHooks:
    """The attributes that frameworks read, and the calls by which a Loader keeps them informed."""

    use_stateful_dataloader = True  # Makes Accelerate's `save_state` store the position.
    end_of_dataloader = False  # Makes its `accumulate` step on an epoch's last batch.
    remainder = 0  # With 0, Accelerate cuts no gathered samples out of the last step.

    _preparation: accelerate.Preparation
    _epochs_of_lightning: lightning.Epochs

    def _start_hooks(self) -> None:
        self._preparation = accelerate.Preparation()
        self._epochs_of_lightning = lightning.Epochs()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` asks this first, and then does not split the Loader again."""
        self._preparation.notice(self)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` sets it on all that it returns."""

    @property
    def dataset(self: Any) -> Any:
        """The Stream."""
        if accelerate.is_skipping():
            transformers.refuse_resume_without_state(self)
            accelerate.refuse_skipping()
        return self._stream

    @dataset.setter
    def dataset(self, stream: Any) -> None:
        vars(self)["dataset"] = stream  # Where Lightning looks for it.

    @property
    def sampler(self) -> Any:
        """Only there because Lightning announces each epoch to a loader's sampler."""
        return SimpleNamespace(set_epoch=partial(self._epochs_of_lightning.announce, self))

    @sampler.setter
    def sampler(self, _: Any) -> None:
        """DataLoader sets one that a Loader never uses."""

    def _check_frameworks(self) -> None:
        """Refuse an iteration that the framework around it would get wrong."""
        self._preparation.check()
        transformers.refuse_resume_without_state(self)

    def _for_frameworks(self, batches: Generator[Any, None, None]) -> Iterator[Any]:
        return self._preparation.registered(self, lightning.watched(self, batches))
