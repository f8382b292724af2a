"""Under Lightning, a Loader that `train_dataloader` makes anew goes on from the one before."""

import lightning.pytorch as lightning
import pytest
import torch

import shards
from tests.support.common import keys, numbered

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    """`stream_of` gives an epoch's Stream, or its Loader."""

    def __init__(self, stream_of, asks_for_steps):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.stream_of, self.asks_for_steps, self.batches = stream_of, asks_for_steps, []

    def train_dataloader(self):
        made = self.stream_of(self.current_epoch)
        return made if isinstance(made, shards.Loader) else shards.Loader(made)

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        _ = self.asks_for_steps and self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(stream_of, checkpoint=None, asks_for_steps=False, every=1, **options):
    """The keys of four epochs."""
    module = Module(stream_of, asks_for_steps)
    options = QUIET | {"enable_checkpointing": "callbacks" in options, "max_epochs": 4} | options
    trainer = lightning.Trainer(
        accelerator="cpu", reload_dataloaders_every_n_epochs=every, **options
    )
    trainer.fit(module, ckpt_path=checkpoint)
    return keys(module.batches)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 60)


def short_epochs(data, batch_size, samples=12):
    options = {"batch_size": batch_size, "steps_per_epoch": samples // batch_size}
    return shards.Stream(data, shuffle=True, fields="n", **options)


def order_of(data):
    return keys(shards.Stream(data, batch_size=1, shuffle=True, fields="n"))


@pytest.fixture(scope="module")
def checkpoints(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    keep = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    savers = [
        lightning.callbacks.ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **keep),
        lightning.callbacks.ModelCheckpoint(filename="end-{step}", every_n_epochs=1, **keep),
    ]
    fit(lambda _: short_epochs(data, 4), callbacks=savers, max_epochs=2)
    return folder


@pytest.mark.parametrize("asks_for_steps", [False, True])
@pytest.mark.parametrize(("saved", "taken"), [("step-4", 16), ("step-6", 24), ("end-6", 24)])
def test_a_resume_with_other_epochs_goes_on_in_the_one_order(
    data, checkpoints, saved, taken, asks_for_steps
):
    found = fit(lambda _: short_epochs(data, 2, 8), checkpoints / f"{saved}.ckpt", asks_for_steps)
    assert len(found) >= 16 and sorted(found) == sorted(order_of(data)[taken:][: len(found)])


@pytest.mark.parametrize(("every", "count"), [(1, 6 + 12 + 18 + 24), (2, 6 + 6 + 18 + 18)])
def test_the_batch_size_may_grow_from_epoch_to_epoch(data, every, count):
    found = fit(lambda epoch: short_epochs(data, 2 * epoch + 2, 6 * epoch + 6), every=every)
    assert sorted(found) == sorted(order_of(data)[:count])


def test_a_mix_that_changes_goes_through_each_source_before_it_repeats(data):
    parts = [data.take(range(start, start + 20)) for start in (0, 20, 40)]
    mixes = [shards.mix(parts[:2], weights) for weights in ([9, 1], [1, 3], [2, 1])]
    mixes.append(shards.mix(parts, [1, 1, 1]))
    found = fit(lambda epoch: shards.Stream(mixes[epoch], batch_size=1, shuffle=True, fields="n"))
    assert len(found) == 3 * 40 + 60
    for source in range(3):
        own = [key for key in found if int(key) // 20 == source]
        passes = [own[start : start + 20] for start in range(0, len(own), 20)]
        assert all(len(set(each)) == len(each) for each in passes)


def test_two_loaders_of_one_dataset_take_turns(data):
    loaders = [shards.Loader(short_epochs(data, size)) for size in (2, 6)]
    assert sorted(fit(lambda epoch: loaders[epoch % 2])) == sorted(order_of(data)[:48])


def test_weights_that_are_set_on_the_new_loader_hold(data):
    def loader_of(epoch):
        loader = shards.Loader(short_epochs(mixed, 4))
        loader.set_weights([epoch % 2, 1 - epoch % 2])
        return loader

    mixed = shards.mix([data.take(range(30)), data.take(range(30, 60))])
    found = fit(loader_of)
    assert [int(key) // 30 for key in found] == ([1] * 12 + [0] * 12) * 2 and len(set(found)) == 48


def test_other_data_starts_at_lightnings_epoch(data):
    streams = [short_epochs(data.take(range(60 - epoch)), 4) for epoch in range(4)]
    expected = [
        key for n, own in enumerate(streams) for step in range(3) for key in own.keys_at(step, n)
    ]
    assert fit(streams.__getitem__) == expected
