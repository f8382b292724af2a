"""How the batches of workers reach the trainer."""

import multiprocessing
import sys

import numpy as np
import pytest
import torch

import shards
from shards import Loader, Stream
from shards.reader.run.shared_memory import BatchSender
from tests.support.common import image_bytes, numbered


def large_tensors(sample):
    n = int(sample["__key__"])
    pixels = torch.full((3, 100 + n // 4 % 5 * 30, 200), n, dtype=torch.uint8)
    return {"n": n, "pixels": pixels, "wave": np.full(20_000, n / 2), "half": pixels.bfloat16()}


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "batch_multiplier": 3}])
def test_large_batches_that_the_trainer_keeps_are_not_overwritten(tmp_path, options):
    stream = Stream(numbered(tmp_path, 120), batch_size=4).map(large_tensors)
    loader = Loader(stream, 2, **options)
    next(iter(loader))  # Leaves batches under way.
    batches = [*loader, *loader]
    assert len(batches) == 60
    for batch in batches:
        for name, scale in [("pixels", 1), ("wave", 2), ("half", 1)]:
            assert (batch[name].flatten(1) * scale == batch["n"][:, None]).all()
        assert batch["pixels"].dtype == torch.uint8 and not batch["pixels"].is_shared()


def test_shared_memory_is_used_again_whatever_the_sizes():
    sender, under_way = BatchSender(), []
    for size in np.random.default_rng(0).integers(200_000, 900_000, 100).tolist():
        sent = torch.arange(size // 4, dtype=torch.int32)
        under_way.append((sent, sender.packed(sent)))
        if len(under_way) == 3:
            sent, packed = under_way.pop(0)
            function, arguments = packed.__reduce__()
            assert torch.equal(function(*arguments), sent)
    assert len(sender._slabs) == 3


def received(packed):
    function, arguments = packed.__reduce__()
    return function(*arguments)


def test_the_trainer_gets_the_workers_memory_and_holds_it_through_any_view():
    sender = BatchSender()

    def sent(value):
        (memory := sender.allocate((500, 500), np.uint8))[...] = value
        tensor = received(sender.packed(torch.from_numpy(memory)))
        assert tensor.data_ptr() == memory.ctypes.data
        return tensor

    views = [sent(1)[7], sent(2).numpy()[3:], sent(3).untyped_storage()]
    assert len({sent(9).data_ptr() for _ in range(5)}) == 1
    assert [views[0][0], views[1][0, 0], views[2][0]] == [1, 2, 3]


@pytest.fixture
def crops(tmp_path):
    with shards.Writer(tmp_path) as writer:
        for n in range(160):
            writer.write({"__key__": str(n), "jpg": image_bytes(20, 20, "JPEG", n)})
    return Stream(tmp_path, batch_size=4).decode(shards.CenterCrop(128))


def test_crops_that_the_trainer_keeps_or_changes_stay_as_they_are(crops):
    expected = {batch["__key__"][0]: batch["jpg"] for batch in crops}
    kept = {}
    for step, batch in enumerate(Loader(crops, 2)):
        assert torch.equal(batch["jpg"], expected[batch["__key__"][0]])
        if step % 3:
            kept[batch["__key__"][0]] = batch["jpg"][1]
        else:
            batch["jpg"].zero_()
    assert len(kept) == 26 and all(torch.equal(kept[key], expected[key][1]) for key in kept)


def test_a_batch_that_a_forked_child_still_holds_is_not_overwritten(crops):
    context, batches = multiprocessing.get_context("fork"), iter(Loader(crops, 1))
    done, images = context.Event(), next(batches)["jpg"].numpy()

    def check(held, copy):
        sys.exit(not (done.wait(60) and np.array_equal(held, copy)))

    child = context.Process(target=check, args=(images, images.copy()))
    child.start()
    del images
    assert sum(1 for _ in batches) == 39
    done.set()
    child.join()
    assert child.exitcode == 0
