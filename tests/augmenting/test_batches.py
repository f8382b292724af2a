"""A Transform in a Loader: views, one order, resume, and bad input."""

import pickle

import pytest
import torch
from torchvision.transforms import v2

import shards
from shards import Loader, Stream, Transform
from shards.errors import OptionError, SampleError
from shards.writer.jobs import function_record


def view(side, dtype=torch.float32):
    steps = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.RandAugment()]
    return v2.Compose([*steps, v2.RandomRotation(9), v2.ToDtype(dtype, scale=True)])


VIEWS = Transform([view(64), view(64, torch.bfloat16), v2.RandomResizedCrop(16)])


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    with shards.Writer(folder) as writer:
        for number in range(24):
            writer.write({"__key__": str(number), "png": photos[number % 2], "cls": number})
    return shards.Dataset(folder)


def stream(data, **options):
    return Stream(data, shuffle=True, fields=("image", "cls"), **options)


def by_sample(batches):
    return {
        key: [tensor[row].float().tolist() for tensor in batch["image"]]
        for batch in batches
        for row, key in enumerate(batch["__key__"])
    }


def test_views_are_the_same_on_any_ranks_and_workers_and_after_a_resume(data):
    batches = list(stream(data, batch_size=12).decode(VIEWS))
    assert [(*each.shape, each.dtype) for each in batches[0]["image"]] == [
        (12, 3, 64, 64, torch.float32),
        (12, 3, 64, 64, torch.bfloat16),
        (12, 3, 16, 16, torch.uint8),
    ]
    expected = by_sample(batches)
    assert len({str(views[2]) for views in expected.values()}) == 24
    assert (batches[0]["image"][0] - batches[0]["image"][1]).abs().mean((1, 2, 3)).min() > 0.01
    loader = Loader(stream(data, batch_size=12).decode(pickle.loads(pickle.dumps(VIEWS))), 2)
    found = by_sample([next(iter(loader))])
    for rank in range(2):
        other = Loader(stream(data, batch_size=3, rank=rank, world_size=2).decode(VIEWS), 0)
        other.load_state_dict(loader.state_dict())
        found |= by_sample(other)
    assert found == expected
    assert by_sample(stream(data, batch_size=8).decode(VIEWS).map(dict)) == expected
    assert by_sample(stream(data, batch_size=8).compose(iter).decode(VIEWS)) == expected
    images, labels = next(iter(stream(data, batch_size=12).decode(VIEWS).to_tuple("image", "cls")))
    assert torch.equal(images[1], batches[0]["image"][1]) and len(labels) == 12


def test_a_function_that_returns_several_images_gives_views(data):
    batch = next(iter(stream(data, batch_size=4).decode(Transform(v2.FiveCrop(9)))))
    assert [each.shape for each in batch["image"]] == [(4, 3, 9, 9)] * 5


def test_a_bucket_is_filled_and_then_augmented(data):
    steps = v2.Compose([shards.FitBucket(), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32)])
    plain = stream(data, batch_size=4, buckets=shards.AspectBuckets(area=32**2, step=8))
    pairs = zip(plain.decode(shards.FitBucket()), plain.decode(Transform(steps)), strict=True)
    for bare, augmented in pairs:
        assert torch.equal(bare["image"].flip(-1).float(), augmented["image"])
        assert torch.equal(bare["crop_offset"], augmented["crop_offset"])


def test_a_sample_that_fails_in_a_later_view_is_named_or_skipped(data):
    calls = []

    def fussy(image):
        calls.append(image)
        return image if len(calls) % 8 != 3 else 1 / 0

    transform = Transform([view(8), v2.Compose([v2.CenterCrop(8), fussy])])
    with pytest.raises(SampleError, match=r"fussy, given a PIL image, raised ZeroDivisionError"):
        list(stream(data, batch_size=8).decode(transform))
    calls.clear()
    kept = by_sample(stream(data, batch_size=8, on_error="skip").decode(transform))
    whole = by_sample(stream(data, batch_size=8).decode(Transform([view(8), v2.CenterCrop(8)])))
    assert len(kept) == 21 and kept.items() <= whole.items()


def test_compute_tells_one_transform_from_another_and_a_used_one_from_none(data):
    def record(transform):
        return function_record.record(stream(data).decode(transform)._work.pipeline)

    used = Transform(view(8))
    next(iter(stream(data).decode(used)))
    assert record(used) == record(Transform(view(8))) != record(Transform(view(9)))
    assert not record(used).unreadable


def test_a_mistake_is_named(data):
    with pytest.raises(OptionError, match=r"wrap it in shards\.Transform"):
        stream(data).decode(view(8))
    with pytest.raises(OptionError, match="would do nothing"):
        stream(data).decode(shards.CenterCrop(8), Transform(view(8)))
    for wrong in (v2.ToImage, [], "flip", v2.Compose([v2.ToImage])):
        with pytest.raises(OptionError, match="Transform"):
            Transform(wrong)
    with pytest.raises(SampleError, match=r"Normalize.*float tensor"):
        list(stream(data).decode(Transform(v2.Normalize([0], [1]))))
    with pytest.raises(SampleError, match="RandomCrop needs"):
        list(stream(data).decode(Transform(v2.RandomCrop(500))))
