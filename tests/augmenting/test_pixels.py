"""Each step against torchvision, draw by draw: so both its pixels and its distribution agree."""

import io
import random
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

import shards
from shards import Transform, native
from shards.reader.transform.decode.augment import transform as module
from shards.reader.transform.decode.augment.foreign import Foreign
from shards.reader.transform.decode.augment.translation import translate

BICUBIC, BILINEAR = InterpolationMode.BICUBIC, InterpolationMode.BILINEAR
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOAT = v2.ToDtype(torch.float32, scale=True)


class TorchChance:
    """Draws each of our numbers as torchvision draws it, from torch's global generator."""

    def __init__(self, seed):
        torch.manual_seed(seed)

    def random(self):
        return float(torch.rand(()))

    def uniform(self, least, most):
        return float(torch.empty(1).uniform_(least, most))

    def randint(self, least, most):
        return int(torch.randint(least, most + 1, ()))

    def choice(self, values):
        return values[self.randint(0, len(values) - 1)]

    def choices(self, values, weights):
        return [values[int(torch.multinomial(torch.tensor(weights), 1))]]

    def sample(self, values, count):
        return [values[place] for place in torch.randperm(count)]


def as_tensor(data):
    return functional.pil_to_tensor(Image.open(io.BytesIO(data)).convert("RGB"))


def pairs(transform, photos, count):
    """Our result and torchvision's, with the same draws. Nothing may be left to torchvision."""
    ours = Transform(transform)
    with mock.patch.object(module, "Random", TorchChance), mock.patch.object(Foreign, "__call__"):
        for seed, data in zip(range(count), cycle(photos)):
            result = ours.apply(data, {}, seed)
            torch.manual_seed(seed)
            expected = transform(as_tensor(data)).as_subclass(torch.Tensor)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            yield result.double(), expected.double()
        assert not Foreign.__call__.called


# Each transform, and by how much a value may differ.
STEPS = [
    (v2.RandomHorizontalFlip(0.3), 0),
    (v2.RandomVerticalFlip(), 0),
    (v2.CenterCrop((31, 40)), 0),
    (v2.CenterCrop((100, 41)), 0),
    (v2.RandomCrop(32), 0),
    (v2.RandomCrop(50, padding=(1, 2, 3, 4), fill=(9, 8, 7)), 0),
    (v1.RandomCrop(50, padding=(1, 2, 3, 4), fill=9), 0),
    (v2.RandomCrop(50, padding=4, padding_mode="reflect"), 0),
    (v2.RandomCrop((99, 30), padding=(2, 1), pad_if_needed=True, padding_mode="edge"), 0),
    (v2.Resize(40), 1),
    (v1.Resize((120, 33)), 1),
    (v2.Resize(40, max_size=45), 1),
    (v2.Resize(None, max_size=50), 1),
    (v2.Compose([v2.Resize(50), v2.RandomCrop(40)]), 1),
    (v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(40), v2.Resize(25)]), 1),
    (v2.Compose([v2.Resize(50), v2.RandomHorizontalFlip(), v2.RandomCrop(40), v2.Resize(60)]), 2),
    (v2.Compose([v2.RandomInvert(), v2.RandomCrop(40), v2.RandomCrop(30), v2.Resize(20)]), 1),
    (v2.Compose([v2.RandomInvert(), v2.RandomHorizontalFlip(), v2.RandomCrop(40)]), 0),
    (v2.ColorJitter(brightness=0.9), 1),
    (v2.ColorJitter(contrast=0.9), 1),
    (v2.ColorJitter(saturation=0.9), 1),
    (v2.ColorJitter(hue=0.5), 1),
    (v2.ColorJitter(0.4, 0.4, 0.4, 0.1), 4),
    (v2.RandomGrayscale(0.5), 1),
    (v2.Grayscale(3), 1),
    (v2.GaussianBlur(23), 1),
    (v2.GaussianBlur((3, 9), (2, 5)), 1),
    (v2.RandomSolarize(128), 0),
    (v2.RandomSolarize(77.5), 0),
    (v2.RandomPosterize(3), 0),
    (v2.RandomAdjustSharpness(1.9), 1),
    (v2.RandomAutocontrast(), 1),
    (v2.RandomEqualize(), 0),
    (v2.RandomErasing(0.8), 0),
    (v1.RandomErasing(0.8, value=(1, 2, 3)), 0),
    (v2.RandomApply([v2.RandomInvert(), v2.CenterCrop(9)], 0.7), 0),
    (v2.RandomChoice([v2.CenterCrop(9), v2.RandomInvert(1)], [1, 3]), 0),
    (v2.RandomOrder([v2.RandomPosterize(2, 1), v2.RandomSolarize(99, 1), v2.RandomCrop(9)]), 0),
    (torch.nn.Sequential(v1.CenterCrop(30), v1.ConvertImageDtype(torch.float32)), 1e-7),
    (v2.Compose([v2.ToImage(), FLOAT, v2.Normalize(MEAN, DEVIATION), v2.RandomErasing()]), 0),
    (v2.Compose([FLOAT, v2.Normalize([0.5], [0.25]), v2.ToDtype(torch.bfloat16)]), 0),
    (v2.Compose([v2.ToDtype(torch.float16), v2.RandomCrop(9), v2.RandomHorizontalFlip()]), 0),
    (ResNet50_Weights.DEFAULT.transforms(crop_size=40, resize_size=47), 1.01 / 255 / 0.224),
    (v2.Compose([FLOAT, v2.Resize(30), v2.ToPureTensor()]), 1.01 / 255),
]


@pytest.mark.parametrize(("transform", "error"), STEPS, ids=range(len(STEPS)))
def test_a_step_gives_torchvisions_pixels_from_the_same_draws(transform, error, photos):
    for ours, theirs in pairs(transform, photos, 12):
        assert (ours - theirs).abs().max() <= error


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandAugment(1, 17),
        v2.RandAugment(),
        v2.RandAugment(1, 9, interpolation=BILINEAR, fill=(124, 116, 104)),
        v2.TrivialAugmentWide(fill=128),
        v2.TrivialAugmentWide(interpolation=BILINEAR),
        v2.AutoAugment(),
        v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
    ],
    ids=range(7),
)
def test_a_policy_gives_torchvisions_pixels_from_the_same_draws(transform, photos):
    # A point half-way between two pixels may take either, and a threshold can widen a gap of 1.
    wrong = [((a - b).abs() > 1).double().mean() for a, b in pairs(transform, photos, 80)]
    assert np.mean(wrong) < 0.004 and np.median(wrong) == 0 and max(wrong) < 0.15


def test_v1_and_v2_become_the_same_steps():
    arguments = {"RandomResizedCrop": [9], "GaussianBlur": [3], "ColorJitter": [0.1, 0.2, 0.3, 0.4]}
    for name in (*arguments, "RandAugment", "AutoAugment", "TrivialAugmentWide", "RandomErasing"):
        old, new = (translate(getattr(v, name)(*arguments.get(name, ()))) for v in (v1, v2))
        assert old.step == new.step


@pytest.mark.parametrize("interpolation", [BILINEAR, BICUBIC])
def test_a_resized_crop_shows_its_box_as_torchvision_does(interpolation, photos):
    transform = Transform(v2.RandomResizedCrop((48, 40), interpolation=interpolation))
    for seed, data in zip(range(36), cycle(photos)):
        ours = transform.apply(data, notes := {}, seed)
        left, top, right, bottom = notes["__window__"].links[0].box
        assert notes["__window__"].links[0] == shards.RandomResizedCrop((48, 40)).window(
            {}, seed, *as_tensor(data).shape[1:]
        )
        part = Image.open(io.BytesIO(data)).crop((left, top, right, bottom))
        theirs = functional.pil_to_tensor(functional.resize(part, (48, 40), interpolation))
        assert (ours.double() - theirs).abs().mean() < 0.3


def test_a_bicubic_resize_and_crop_of_a_jpeg_are_close_to_pillows(real_data):
    steps = v1.Compose([v1.Resize(256, BICUBIC), v1.CenterCrop(224), v1.PILToTensor()])
    for path in sorted((real_data / "imagenet").glob("*.JPEG"))[::31]:
        theirs = steps(Image.open(path).convert("RGB"))
        for ours in (
            Transform(steps)(".jpg", path.read_bytes()),
            *Transform([steps] * 2)(".jpg", path.read_bytes()),
        ):
            assert (ours.double() - theirs).abs().mean() < 2


def test_erasing_with_noise_is_standard_normal(photos):
    transform = Transform(v2.Compose([FLOAT, v2.RandomErasing(1, (0.2, 0.3), value="random")]))
    plain = FLOAT(as_tensor(photos[0]))
    noise = torch.cat([(e := transform.apply(photos[0], {}, n))[e != plain] for n in range(9)])
    assert len(noise) > 9 * 0.19 * plain.numel()
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.03)


def test_the_python_path_makes_the_same_draws(photos):
    steps = [v2.TrivialAugmentWide(), v2.RandomHorizontalFlip(), v2.GaussianBlur(5), FLOAT]
    transform = Transform(v2.Compose(steps))
    errors = []
    for seed, data in zip(range(60), cycle(photos)):
        usual = transform.apply(data, {}, seed)
        with mock.patch.object(native, "core", None):
            errors.append(float((transform.apply(data, {}, seed) - usual).abs().mean()) * 255)
    assert np.mean(errors) < 0.1 and max(errors) < 2


def turned(image):
    assert isinstance(image, Image.Image)
    return image.transpose(Image.Transpose.ROTATE_90)


def doubled(image):
    assert type(image) is tv_tensors.Image
    return image * 2


@pytest.mark.parametrize(
    ("steps", "takes_pil"),
    [
        ([v1.CenterCrop(40), turned, v1.RandomInvert(1), v1.ToTensor(), v1.Normalize(0, 2)], True),
        (
            [v2.CenterCrop(40), v2.Lambda(turned), v2.RandomHorizontalFlip(1), v2.PILToTensor()],
            True,
        ),
        ([v2.ToImage(), v2.RandomInvert(1), doubled, v2.CenterCrop(20), FLOAT], True),
        ([v1.Grayscale(), v1.CenterCrop(20), v1.ToTensor(), v1.Normalize([0.5], [0.5])], True),
        ([v1.ToPILImage(), turned, v1.PILToTensor()], False),
        ([v2.Pad(3), v2.CenterCrop(99), FLOAT, doubled], False),
        ([FLOAT, v2.RandomSolarize(0.5, 1), v2.RandomHorizontalFlip(1), v2.CenterCrop(99)], False),
        ([v2.Resize(20, InterpolationMode.NEAREST), v2.ToDtype(torch.float64, scale=True)], False),
    ],
    ids=range(8),
)
def test_any_other_transform_runs_in_its_place_on_the_class_that_it_expects(
    steps, takes_pil, photos
):
    data, transform = photos[0], v2.Compose(steps)
    expected = transform(
        Image.open(io.BytesIO(data)) if takes_pil else tv_tensors.Image(as_tensor(data))
    )
    ours = Transform(transform)(".png", data)
    assert type(ours) is torch.Tensor
    torch.testing.assert_close(ours, expected.as_subclass(torch.Tensor))


def test_a_foreign_step_is_seeded_and_leaves_the_global_generators_alone(photos):
    def noisy(image):
        return torch.tensor([[[random.random(), np.random.rand(), float(torch.rand(()))]]])

    transform, before = Transform(noisy), (random.getstate(), torch.get_rng_state())
    first, again, other = (transform.apply(photos[0], {}, seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and (first != other).all()
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
