"""The methods of a Hugging Face Trainer that `TrainerMixin` overrides."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from shards.errors import OptionError

from ..frameworks.accelerate import refuse_split_model
from ..loader import Loader
from ..run.padding_tensor import nothing_of
from ..stream.stream import Stream
from . import checkpoints, separation, trl_trainers
from .batches import Inputs, TrainerBatches, collated_by

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TrainerMixin(_Trainer):
    """Lets a Hugging Face Trainer take Streams or Loaders as its datasets. List it first.

    The Trainer may also be TRL's SFTTrainer or DPOTrainer, with a tokenised dataset.

    Each sample is trained on or evaluated once, and padding counts in no loss or metric. Every
    checkpoint holds the position, so it resumes on any ranks, batch size and accumulation.

    A Stream without a batch size gets the Trainer's. One without `collate`, `pack` or `map_batch`
    gets the Trainer's `data_collator`. Any other kind of dataset is left to the Trainer. A model
    that does not keep the documents of a packed Stream apart is refused.

    Args:
        args, options: The Trainer's own.

    Example:
        >>> import transformers
        >>> class Trainer(shards.TrainerMixin, transformers.Trainer):
        ...     pass
    """

    compute_loss: Any
    eval_dataset: Any
    _checkpoint: str | None = None  # The folder from which `train` is resuming.
    _steps_taken = 0  # The optimiser steps before that checkpoint.
    _loss_comes_next = False  # Whether an evaluation step's next gather is that of its loss.
    _keeps_documents_apart = False  # Whether the model has passed `separation.check`.

    def __init__(self, *args: Any, **options: Any) -> None:
        if (kind := trl_trainers.kind_of(self)) is None:
            super().__init__(*args, **options)
            return
        if any(map(trl_trainers.is_ours, args)):
            raise OptionError("Give TRL's trainer a Stream by name, as train_dataset=stream.")
        names = options.keys() & {"train_dataset", "eval_dataset"}
        super().__init__(*args, **options | {name: kind.stand_in(options[name]) for name in names})
        for name in names:
            setattr(self, name, trl_trainers.put_back(options[name], getattr(self, name)))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        before = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(each.__module__ == "transformers.trainer" for each in before):
            raise OptionError(f"List shards.TrainerMixin first among the bases of {cls.__name__}.")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """Train as the Trainer does, from the checkpoint's position if there is one."""
        if isinstance(self.train_dataset, Stream | Loader):
            if self.args.auto_find_batch_size:
                raise OptionError(
                    "auto_find_batch_size cannot change a Stream's batches. Turn it off."
                )
            self._checkpoint = _resolved(resume_from_checkpoint, self.args.output_dir)
            handler, ours = self.callback_handler, checkpoints.ShardsPosition()
            others = [each for each in handler.callbacks if type(each) is not type(ours)]
            # Ours runs first to set the epoch, and last to save a position that others have moved.
            handler.callbacks = [ours, *others, ours]
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self._checkpoint = None

    def evaluate(self, eval_dataset: Any = None, *args: Any, **options: Any) -> Any:
        """Evaluate as the Trainer does. TRL would prepare a Stream that it is given here."""
        listed = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if not (trl_trainers.kind_of(self) and listed and all(map(trl_trainers.is_ours, listed))):
            return super().evaluate(eval_dataset, *args, **options)
        original, self.eval_dataset = self.eval_dataset, eval_dataset
        try:
            return super().evaluate(None, *args, **options)
        finally:
            self.eval_dataset = original

    def get_train_dataloader(self) -> Any:
        """Give the batches of `train_dataset`."""
        if not isinstance(self.train_dataset, Stream | Loader):
            return super().get_train_dataloader()
        batches = self._batches_of(self.train_dataset, training=True)
        if self._checkpoint:
            anew = self.args.ignore_data_skip
            self._steps_taken = checkpoints.restore(batches.loader, self._checkpoint, anew)
        return batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip nothing of a Stream, whose position has been restored."""
        if isinstance(dataloader, TrainerBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Give the batches of a dataset to evaluate on."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Stream | Loader):
            return self._batches_of(data, training=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Give the batches of a dataset to predict."""
        if isinstance(test_dataset, Stream | Loader):
            return self._batches_of(test_dataset, training=False)
        return super().get_test_dataloader(test_dataset)

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        """Give the length of the run, which after a resume follows from the samples that remain."""
        values = super().set_initial_training_values(args, dataloader, *others)
        if not (self._checkpoint and isinstance(dataloader, TrainerBatches)):
            return values
        epochs, steps = checkpoints.totals(dataloader.loader, args, self._steps_taken)
        if steps <= self._steps_taken:
            epochs, steps = 0, self._steps_taken
        # The Trainer finds its place by dividing its step count by an epoch's, which is wrong for
        # another layout. So it is told of epochs that outlast the run, and our callback ends them.
        updates, (_, _, *sizes, _, _) = steps + 1, values
        return epochs, updates, *sizes, updates * args.gradient_accumulation_steps, steps

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """Take a step in which a batch that only pads has no loss, whatever computes it."""
        if not isinstance(inputs, Inputs):
            return super().training_step(model, inputs, *args, **options)
        # The Loader has read ahead, but `gather_for_metrics` needs the present batch's count.
        self.callback_handler.train_dataloader.loader._samples_in_batch = inputs.samples
        with self._step_on(model, inputs):
            if inputs.samples:
                return super().training_step(model, inputs, *args, **options)
            compute_loss = self.compute_loss  # An override here would lose to a subclass's own.
            self.compute_loss = lambda *given, **named: nothing_of(compute_loss(*given, **named))
            try:
                return super().training_step(model, inputs, *args, **options)
            finally:
                del self.compute_loss

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate on batches of any sizes, with each sample counted once."""
        if isinstance(dataloader, TrainerBatches):
            self.gather_function = self._gathered  # The Trainer resets it after the loop.
        return super().evaluation_loop(dataloader, *args, **options)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """Give a batch's loss, logits and labels."""
        if not isinstance(inputs, Inputs):
            return super().prediction_step(model, inputs, *args, **options)
        shared = self.args.average_tokens_across_devices and "labels" in inputs
        shared = shared and not trl_trainers.kind_of(self)
        with self._step_on(model, inputs):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        if loss is not None:
            self._loss_comes_next = True
            if shared and (self.model_accepts_loss_kwargs or self.compute_loss_func):
                # Each rank then has a part of the step's loss, and not its own batch's mean.
                loss = self.accelerator.reduce(loss if inputs.samples else nothing_of(loss), "mean")
        return loss, logits, labels

    def _step_on(self, model: Any, inputs: Inputs) -> AbstractContextManager[None]:
        """Check the model before its first packed batch, and return the context for a step."""
        if inputs.is_packed and not self._keeps_documents_apart:
            separation.check(model, inputs, self.accelerator.mixed_precision != "no")
            self._keeps_documents_apart = True
        if trl_trainers.kind_of(self) is None:
            return nullcontext()
        return trl_trainers.gathering_any_sizes(self.accelerator, is_pad=not inputs.samples)

    def _gathered(self, values: Any) -> Any:
        if self._loss_comes_next:
            # The Trainer has repeated the loss for the batch size in its arguments.
            loader = self.accelerator.gradient_state.active_dataloader
            values, self._loss_comes_next = values[:1].repeat(loader._samples_in_batch), False
            return self.accelerator.gather_for_metrics(values)
        return self.accelerator.gather_for_metrics(values, self.args.eval_use_gather_object)

    def _batches_of(self, data: Stream | Loader, *, training: bool) -> TrainerBatches:
        args = self.args
        if kind := trl_trainers.kind_of(self):
            kind.check(data, args)
        if isinstance(data, Stream):
            workers, names = (
                args.dataloader_num_workers,
                ["prefetch_factor", "multiprocessing_context"],
            )
            names += ["persistent_workers"] * training  # Each evaluation has a new Loader.
            options: dict[str, Any] = {
                name: getattr(args, f"dataloader_{name}", None) for name in names if workers
            }
            size = args.train_batch_size if training else args.eval_batch_size
            data = Loader(self._collated(data, size), workers, **options)
        if args.world_size > 1 and not data._stream._work.pad:
            raise OptionError(
                "With pad=False the ranks take different numbers of steps, and the Trainer would "
                "wait for ever. Leave it out: padding counts in no loss or metric."
            )
        batches = args.train_batch_size * args.gradient_accumulation_steps
        data_parallel = self.get_total_train_batch_size(args) // batches
        refuse_split_model(data, args.world_size, args.world_size // max(data_parallel, 1))
        return TrainerBatches(self.accelerator.prepare_data_loader(data))

    def _collated(self, stream: Stream, batch_size: int) -> Stream:
        from transformers import default_data_collator

        work = stream._work
        if work.collate or work.gatherer.pack or work.pipeline.batch_functions:
            return stream
        if work.batched and self.data_collator is default_data_collator:
            return stream  # Its own collation does the same, without a dict for each sample.
        kind = trl_trainers.kind_of(self)
        collator = partial(kind.collate, self.data_collator) if kind else self.data_collator
        return collated_by(stream, collator, batch_size, self.args.dataloader_drop_last)


def _resolved(checkpoint: Any, output_dir: str) -> str | None:
    """Return the folder that `resume_from_checkpoint` stands for."""
    from transformers import Trainer
    from transformers.trainer_utils import get_last_checkpoint

    if checkpoint and not hasattr(Trainer, "get_resumed_dataloader"):
        raise OptionError(
            "Before transformers 5.25, the Trainer resumes with skip_first_batches, which would "
            'lose the position. Upgrade with `pip install "transformers>=5.25"`, and resume from '
            "the same checkpoint."
        )
    return get_last_checkpoint(output_dir) if checkpoint is True else checkpoint or None
