"""A Loader under Lightning: its epochs, its resumes, and padding in what is logged."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from shards.errors import StateError

from .stack import running

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _running_loop() -> tuple[str, Any]:
    """The name of the innermost loop of a Lightning Trainer that is running, and that loop."""
    if frame := running(_PACKAGES, "_FitLoop", "_EvaluationLoop", "_PredictionLoop"):
        return frame.f_code.co_qualname.partition(".")[0], frame.f_locals["self"]
    return "", None


class Epochs:
    """Keeps a Loader's epochs in step with Lightning's.

    After a resume the Loader counts its own, since Lightning may then skip a number.
    """

    def __init__(self) -> None:
        self._resumed = False  # Whether the position is from a checkpoint or a replaced Loader.
        self._starting = False  # Whether no epoch has been announced since.
        self._finished = False  # Whether Lightning had ended that position's epoch.

    def restored(self, loader: Any) -> None:
        """Take note of a `load_state_dict`, if Lightning has called it."""
        if running(_PACKAGES, "CombinedLoader") and (loop := _running_loop()[1]):
            self._resume(loader, loop)

    def announce(self, loader: Any, epoch: int) -> None:
        """Choose the Loader's epoch when Lightning or Fabric starts one, or the rest of one."""
        name, loop = _running_loop()
        if name == "_FitLoop" and not loader._restored:
            self._load_forgotten_state(loader, loop)
        if name == "_FitLoop" and self._follows_replaced(loader, loop, epoch):
            return
        unchecked = self._starting or not (self._resumed or loader._begun)
        if name == "_FitLoop" and loader._restored and unchecked:
            _refuse_other_length(loader)
        if name != "_FitLoop" or not self._resumed:
            if not loader._restored or epoch > loader.epoch:  # Fabric counts from 0 after a resume.
                loader.set_epoch(epoch)
            return
        if self._starting:
            continues_epoch = loop.restarting and not loop.epoch_loop.restarted_on_train_batch_end
            starts_next, self._starting = self._finished and not continues_epoch, False
        else:
            starts_next = loader._position().step > 0
        if starts_next:
            loader.set_epoch(loader.epoch + 1)

    def _follows_replaced(self, loader: Any, loop: Any, epoch: int) -> bool:
        """Start after the epoch of the Loader that a reload has replaced, if it had the same data.

        The epoch's number does not tell the place once the steps or a mix's shares have changed.
        """
        callback = _callback_of(loop)
        (replaced, announced), callback.training = callback.training, (loader, epoch)
        is_next = replaced not in (None, loader) and epoch > announced
        is_placed = loader._restored and not self._resumed  # The script has loaded a state itself.
        if not is_next or is_placed or len(loop._combined_loader.flattened) > 1:
            return False
        own_weights = () if self._resumed else loader._position().entries  # From `set_weights`.
        if taken := replaced._position().step:
            replaced.skip(replaced._steps_now_and_usually()[0] - taken)
        try:
            loader.load_state_dict(replaced.state_dict())
        except StateError:
            return False
        if taken:  # That epoch is over, however many steps this Loader would give it.
            steps = loader._planner.steps_per_epoch or taken
            loader._move(replace(loader._position(), step=steps))
            loader.set_epoch(loader.epoch + 1)
        for entry in own_weights:
            shares = loader._states.reorder_shares(loader._planner.sources, entry.shares)
            loader._move(loader._planner.with_shares(loader._position(), shares))
        self._resumed = True
        return True

    def _load_forgotten_state(self, loader: Any, loop: Any) -> None:
        """Load the checkpoint's state where Lightning does not.

        That is at an epoch's end, and after `estimated_stepping_batches`.
        """
        states = loop._combined_loader_states_to_load
        stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
        if len(states) != len(stateful) or not getattr(loop, "is_resuming", loop.restarting):
            return
        if len(loop._combined_loader.flattened) > 1 and not loop.restarting:
            return  # Their epochs differ, so all start from Lightning's number.
        # Between two epochs, a script may change to other data.
        with suppress(*(() if loop.restarting else (StateError,))):
            loader.load_state_dict(states[stateful.index(loader)])
            self._resume(loader, loop)

    def _resume(self, loader: Any, loop: Any) -> None:
        """Number the remaining steps so that their epoch has the usual length.

        Lightning measures one epoch, and ends all of them after that many steps.
        """
        progress, position = loop.epoch_loop.batch_progress, loader._position()
        self._resumed = self._starting = True
        _callback_of(loop).training = loader, -1  # Lightning may reload it before any epoch.
        self._finished = position.step > 0 and (progress.is_last_batch or not loop.restarting)
        steps, usual = loader._steps_now_and_usually()
        limit, *others = loop._combined_loader.limits
        step = position.step + usual - steps
        if self._finished and loader._planner.steps_per_epoch and limit >= usual:
            step = usual
        if step != position.step and step >= 0 and not others:
            loader._move(replace(position, step=step))
            if limit >= usual:
                progress.current.increment_by(step - progress.current.ready)


def _refuse_other_length(loader: Any) -> None:
    steps, usual = loader._steps_now_and_usually()
    if steps != usual:
        raise StateError(
            f"The restored epoch has {steps} steps and the others have {usual}, but Lightning "
            "keeps one length and would lose samples. Resume a single training Loader through "
            "ckpt_path, or with as many samples in a step as before, or from an epoch's end."
        )


def watched(loader: Any, batches: Generator[Any, None, None]) -> Iterator[Any]:
    """Wrap the batches so that padding counts in no metric, if a Lightning loop asks for them."""
    name, loop = _running_loop()
    if loop is None:
        return batches
    if name == "_PredictionLoop":  # There, Lightning lets ranks take different numbers of steps.
        return (batch for batch in batches if not loader.is_pad)
    return _callback_of(loop).watching(loader, batches)


def _callback_of(loop: Any) -> "_ExactMetrics":
    """Our callback in a loop's Trainer, which gets one if it has none."""
    trainer = loop.trainer
    if not any(isinstance(each, _ExactMetrics) for each in trainer.callbacks):
        package = next(each for each in _PACKAGES if type(loop).__module__.startswith(each))
        trainer.callbacks = [_new_callback(package), *trainer.callbacks]
    return next(each for each in trainer.callbacks if isinstance(each, _ExactMetrics))


def _new_callback(package: str) -> Any:
    """Make an _ExactMetrics that derives from the Callback of the package in use."""
    bases = (_ExactMetrics, import_module(package).Callback)
    return type("ExactMetrics", bases, {"_package": package})()


class _ExactMetrics:
    """A callback under which each sample counts once in `self.log` and in torchmetrics."""

    _package: str
    _padding = False
    # The latest training Loader and the epoch that was announced to it, which outlive a reload.
    training: tuple[Any, int] = (None, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self._package,)

    def watching(self, loader: Any, batches: Generator[Any, None, None]) -> Iterator[Any]:
        with closing(batches):
            for batch in batches:
                self._padding = loader.is_pad
                yield batch

    def _before_batch(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self._padding:
            self._kept = {id(m): copy.deepcopy(m.metric_state) for m in _metrics(trainer, module)}

    def _after_batch(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self._padding:
            for metric in _metrics(trainer, module):
                states = self._kept.get(id(metric)) or copy.deepcopy(metric._defaults)
                for name, value in states.items():
                    setattr(metric, name, value)
            self._padding, self._kept = False, {}
        # Lightning averages the ranks' numbers of samples, and would round that mean down.
        for metric in trainer._results.values():
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _before_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _after_batch


def _metrics(trainer: Any, module: Any) -> list[Any]:
    found = (*module.modules(), *trainer._results.values())
    return [each for each in found if hasattr(each, "metric_state")]
