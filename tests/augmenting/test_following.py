"""Boxes, keypoints and masks stay on their pixels through a Transform."""

import json

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import shards
from shards import Stream, Transform
from shards.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

FIELDS = ("image", "json", "mask.png")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A red rectangle with a green spot, also as a box, a polygon, two masks and a point."""
    picture, labels = np.zeros((120, 160, 3), np.uint8), np.zeros((120, 160), np.uint8)
    picture[30:70, 40:100, 0], picture[40:46, 50:56, 1], labels[30:70, 40:100] = 255, 255, 7
    runs = coco_mask.encode(np.asfortranarray(labels // 7))
    own = {"iscrowd": 0, "bbox": [40, 30, 60, 40], "area": 2400, "keypoints": [53, 43, 2]}
    shapes = [[40, 30, 100, 30, 100, 70, 40, 70]], runs | {"counts": runs["counts"].decode()}
    objects = {"annotations": [own | {"segmentation": shape} for shape in shapes]}
    folder = tmp_path_factory.mktemp("objects")
    with shards.Writer(folder) as writer:
        writer.write({"__key__": "a", "png": picture, "mask.png": labels, "json": objects})
    return shards.Dataset(folder).take([0] * 10)


def overlap(one, other):
    return (one & other).sum() / max((one | other).sum(), 1)


GEOMETRY = [
    [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
    [v2.RandomHorizontalFlip(), v2.RandomResizedCrop(128, (0.3, 1)), v2.RandomHorizontalFlip()],
    [v2.RandomCrop(90), v2.RandomCrop(120, padding=20), v2.ColorJitter(0.1)],
    [shards.CenterCrop(100), v1.RandomHorizontalFlip()],
    [v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomErasing(1, (0, 0)), v2.RandomCrop(100)],
    [v2.RandomZoomOut(side_range=(1, 2)), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()],
    [v2.ScaleJitter((160, 160), (0.8, 1.5)), v2.RandomHorizontalFlip()],
    [v2.RandomRotation(40, expand=True), v2.RandomHorizontalFlip()],
    [v2.RandomPerspective(0.4, 1)],
]


@pytest.mark.parametrize("steps", GEOMETRY, ids=range(len(GEOMETRY)))
def test_every_kind_of_position_stays_on_its_pixels(data, steps):
    stream = Stream(data, fields=FIELDS).decode(Transform(v2.Compose(steps)))
    points = 0
    for sample in stream:
        red, green = sample["image"][:2].numpy() > 127
        if red.sum() > 500:
            points += check(sample, red, green)
    assert points > 3


def check(sample, red, green):
    assert overlap(sample["mask.png"].numpy() == 7, red) > 0.9
    polygon, runs = sample["json"]["annotations"]
    drawn = coco_mask.frPyObjects(polygon["segmentation"], *red.shape)
    for shape, own in ((drawn[0], polygon), (runs["segmentation"], runs)):
        assert overlap(coco_mask.decode(shape) > 0, red) > 0.9
        assert own["area"] == pytest.approx(red.sum(), rel=0.15)
    rows, columns = np.nonzero(red)
    x, y, width, height = polygon["bbox"]
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert [x, y, x + width, y + height] == pytest.approx(expected, abs=1.6)
    x, y, seen = polygon["keypoints"]
    assert not seen or green[min(int(y), len(green) - 1), min(int(x), green.shape[1] - 1)]
    return bool(seen)


def test_positions_follow_the_shears_shifts_and_rotations_of_a_policy(data):
    policy = v2.AutoAugment()
    names = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
    policy._policies = [((name, 1.0, 4),) for name in names]
    for sample in Stream(data.take([0] * 30), fields=FIELDS).decode(Transform(policy)):
        assert check(sample, *(sample["image"][:2].numpy() > 127))


def test_every_path_gives_the_same_positions(data):
    transform = Transform(v2.Compose([v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]))
    stream = Stream(data, fields=FIELDS)
    by_columns, by_samples = (list(s.decode(transform)) for s in (stream, stream.compose(iter)))
    assert len({json.dumps(sample["json"]) for sample in by_columns}) > 3
    for one, other in zip(by_columns, by_samples, strict=True):
        assert one["json"] == other["json"] and torch.equal(one["mask.png"], other["mask.png"])
        assert one.keys() == other.keys() == {*FIELDS, "__key__"}
    flip = Transform(v2.RandomHorizontalFlip(1))
    alone = Stream(data, fields=("mask.png",)).decode(flip)
    assert next(iter(alone))["mask.png"][30, [59, 60, 119, 120]].tolist() == [0, 7, 7, 0]
    assert data.decode(flip)[0]["json"]["annotations"][0]["bbox"] == [60, 30, 60, 40]


def test_a_crop_by_overlap_has_torchvisions_distribution(data):
    crop = v2.RandomIoUCrop(trials=5)
    boxes = tv_tensors.BoundingBoxes([[40, 30, 100, 70]], format="XYXY", canvas_size=(120, 160))
    torch.manual_seed(0)
    theirs = [crop(torch.zeros(1, 120, 160), boxes)[0].shape[1:] for _ in range(100)]
    stream = Stream(data.take([0] * 400), fields=("image", "json"))
    ours = [sample["image"].shape[1:] for sample in stream.decode(Transform(crop))]
    assert np.mean(ours, 0) == pytest.approx(np.mean(theirs, 0), rel=0.1)
    assert np.std(ours, 0) == pytest.approx(np.std(theirs, 0), rel=0.2)


def test_small_objects_are_dropped_and_a_mask_gets_its_own_fill(data):
    def first(*steps):
        return next(iter(Stream(data, fields=FIELDS).decode(Transform(v2.Compose(steps)))))

    for least, count in ((20, 2), (21, 0)):
        sample = first(v2.Resize(60), v2.SanitizeBoundingBoxes(least), v2.Resize(240))
        assert len(sample["json"]["annotations"]) == count
    padded = first(v2.Pad(5, {tv_tensors.Image: 99, tv_tensors.Mask: 255}))
    assert (padded["image"][0, 0, 0], padded["mask.png"][0, 0], padded["mask.png"][5, 5]) == (
        99,
        255,
        0,
    )


@pytest.mark.parametrize("field", ["json", "mask.png"])
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda image: image.rotate(9), "where <lambda> moves pixels"),
        (v1.RandomRotation(9), "where RandomRotation moves pixels"),
        (v2.ElasticTransform(300.0), "ElasticTransform cannot move"),
        (v2.AugMix(), "AugMix cannot move"),
        (v2.RandomCrop(99, 9, padding_mode="reflect"), "padding_mode='reflect'"),
        ([v2.Resize(20), v2.Resize(30)], "several views"),
    ],
    ids=range(6),
)
def test_what_positions_cannot_follow_is_refused_by_name(data, field, transform, cause):
    data = data.take([0])
    with pytest.raises(OptionError, match=cause):
        list(Stream(data, fields=("image", field), on_error="skip").decode(Transform(transform)))
    assert len(list(Stream(data, fields=("image",)).decode(Transform(transform)))) == 1
