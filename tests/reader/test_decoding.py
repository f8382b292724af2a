"""Decoding and crops, with Pillow and torchvision as the oracles."""

import io
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import shards
from shards import AspectBuckets, CenterCrop, FitBucket, RandomResizedCrop, Resize, Stream
from tests.native.paths import on_both_paths
from tests.support.common import image_bytes


@pytest.fixture(scope="module")
def awkward(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    shards.convert(real_data / "images", folder)
    return shards.Dataset(folder)


@pytest.fixture(scope="module")
def photos(real_data):
    return [path.read_bytes() for path in sorted((real_data / "imagenet").iterdir())[::5]]


def pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def error(tensor, image):
    return np.abs(tensor.permute(1, 2, 0).numpy() - np.asarray(image, float)).mean()


def test_every_awkward_image_decodes_to_its_indexed_size(awkward):
    fits_8_bits = ["16bit" not in key for key in awkward.index()["key"].to_pylist()]
    stream = Stream(awkward.filter(fits_8_bits), fields=("image", "height", "width"))
    for sample, small in zip(stream.decode("rgb8"), stream.decode(Resize((24, 32))), strict=True):
        assert sample["image"].shape == (sample["height"], sample["width"], 3)
        expected = Image.fromarray(sample["image"]).resize((32, 24), Image.Resampling.BILINEAR)
        assert small["image"].dtype == torch.uint8 and error(small["image"], expected) < 4


def test_all_orientations_come_out_upright(awkward):
    turned = awkward.take([n for n, key in enumerate(awkward.index()["key"]) if "exif" in str(key)])
    crops = [s["jpg"].float() for s in Stream(turned).decode(CenterCrop((40, 60)))]
    assert len(crops) == 9 and all((crop - crops[0]).abs().mean() < 3 for crop in crops)


@pytest.mark.parametrize("size", [64, 224])
def test_crops_are_close_to_pillows(photos, size):
    crop, errors = RandomResizedCrop(size), []
    for seed, data in enumerate(photos):
        image = pillow(data)
        box, _ = crop._frame({}, random.Random(seed), image.height, image.width)
        expected = image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
        errors.append(error(crop.apply(data, {}, seed), expected))
    assert np.mean(errors) < {64: 2.0, 224: 0.3}[size] and max(errors) < 8, (
        np.mean(errors),
        max(errors),
    )


def test_a_jpeg_that_is_cut_below_the_crop_is_still_an_error(photos):
    for data in photos[:10]:
        with pytest.raises(shards.ShardsError, match="not a readable image"):
            CenterCrop(8, 224)("jpg", data[:-200])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_random_crop_of_a_turned_photo_is_that_of_the_upright_one(photos, orientation):
    exif, crop = Image.Exif(), RandomResizedCrop((40, 56))
    exif[0x0112] = orientation
    pillow(photos[1]).resize((90, 70)).save(file := io.BytesIO(), "JPEG", exif=exif)
    upright = pillow(file.getvalue())
    for seed in range(5):
        box, _ = crop._frame({}, random.Random(seed), upright.height, upright.width)
        expected = upright.crop(box).resize((56, 40), Image.Resampling.BILINEAR)
        assert error(crop.apply(file.getvalue(), {}, seed), expected) < 0.5


def lossless_jpeg(side):
    """An even grey in JPEG's lossless mode, where one bit says that a pixel equals the last."""

    def segment(marker, body):
        return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body

    frame = segment(0xC3, b"\x08" + side.to_bytes(2) * 2 + b"\x01\x01\x11\x00")
    table = segment(0xC4, b"\x00\x01" + bytes(15) + b"\x00")
    scan = segment(0xDA, b"\x01\x01\x00\x01\x00\x00") + bytes(side * side // 8)
    return b"\xff\xd8" + frame + table + scan + b"\xff\xd9"


def test_a_lossless_jpeg_is_never_decoded_at_a_smaller_scale():
    """libjpeg would ignore the scale and overrun the buffer, so this has a process of its own."""
    program = (
        "import sys, shards; print(shards.CenterCrop(32)('jpg', sys.stdin.buffer.read()).unique())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=lossless_jpeg(1024))
    assert printed.startswith(b"tensor([128]")


def test_crops_are_antialiased():
    buffer = io.BytesIO()
    stripes = np.tile(np.uint8([0, 0, 255]), (900, 300))
    Image.fromarray(stripes).save(buffer, "JPEG", quality=100)
    for size in (90, 200, 290):
        assert Resize(size)("jpg", buffer.getvalue())[..., 2:-2].float().std() < stripes.std() / 5


def test_the_crops_frame_as_torchvisions_do(photos):
    from torchvision.transforms import v2

    for data in photos[:8]:
        image = pillow(data)
        assert error(Resize(200)("jpg", data), v2.Resize(200)(image)) < 4
    torch.manual_seed(0)
    image, bounds = torch.empty(3, 300, 500), ((0.08, 1.0), (3 / 4, 4 / 3))
    theirs = [v2.RandomResizedCrop.get_params(image, *bounds) for _ in range(2000)]
    boxes = [
        RandomResizedCrop(8)._frame({}, random.Random(seed), 300, 500)[0] for seed in range(2000)
    ]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    np.testing.assert_allclose(np.mean(ours, axis=0), np.mean(theirs, axis=0), rtol=0.08)


@pytest.mark.parametrize(("size", "resize"), [(21, None), (20, 27), ((16, 23), 30), (70, 75)])
def test_center_crop_is_torchvisions_but_for_rounding(size, resize):
    from torchvision.transforms import v2

    theirs = v2.Compose([v2.Resize(resize or size), v2.CenterCrop(size), v2.PILToTensor()])
    for width, height, kind in [
        (41, 33, "JPEG"),
        (37, 58, "JPEG"),
        (131, 77, "PNG"),
        (30, 30, "PNG"),
    ]:
        data = image_bytes(width, height, kind)
        for ours in on_both_paths(CenterCrop(size, resize), "image", data):
            assert (ours.int() - theirs(pillow(data))).abs().max() <= 1


def test_a_second_crop_follows_a_resize_or_is_refused(tmp_path):
    from torchvision.transforms import v2

    with shards.Writer(tmp_path) as writer:
        writer.write({"__key__": "a", "png": (data := image_bytes(100, 80))})
    stream = Stream(tmp_path)
    (sample,) = stream.decode(Resize(64), CenterCrop(32))
    assert error(sample["png"], v2.CenterCrop(32)(v2.Resize(64)(pillow(data)))) < 0.5
    for first in (Resize((64, 64)), CenterCrop(64), "pil"):
        with pytest.raises(shards.ShardsError, match=r"RandomResizedCrop.* would do nothing"):
            stream.decode(first, RandomResizedCrop(8))
        with pytest.raises(shards.ShardsError, match=r"CenterCrop.* an earlier decode"):
            stream.decode(first).decode(CenterCrop(8))


def test_fit_bucket_reports_where_it_cropped(tmp_path):
    with shards.Writer(tmp_path) as writer:
        for n, (width, height) in enumerate([(40, 32), (38, 32), (16, 70), (16, 75), (90, 16)]):
            writer.write({"__key__": str(n), "png": image_bytes(width, height, seed=n)})
    data = shards.Dataset(tmp_path)
    stream = Stream(data, batch_size=2, buckets=AspectBuckets(area=32**2, step=16))
    batches = list(stream.decode(FitBucket(random_crop=True)))
    assert sorted(tuple(b["png"].shape) for b in batches) == [
        (1, 3, 16, 64),
        (2, 3, 32, 32),
        (2, 3, 64, 16),
    ]
    for batch in batches:
        for n, key in enumerate(batch["__key__"]):
            whole, (top, left) = pillow(data[key]["png"]), batch["crop_offset"][n].tolist()
            height, width = batch["__shape__"][n]
            assert batch["original_size"][n].tolist() == [whole.height, whole.width]
            assert error(batch["png"][n], whole.crop((left, top, left + width, top + height))) == 0


def test_half_a_jpeg_is_an_error_and_stray_bytes_are_not(photos):
    data = photos[0]
    with pytest.raises(shards.ShardsError, match="not a readable image"):
        Resize(32)("jpg", data[: len(data) // 2])
    at = data.index(b"\xff\xdb")
    stray = Resize(300)("jpg", data[:at] + b"\0\0\0" + data[at:])
    assert (stray.float() - Resize(300)("jpg", data)).abs().mean() < 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("field", ["pkl", "pyd", "pth", "x.PKL", "pkl.gz", "npy", "npz"])
def test_pickles_are_refused_unless_allowed(tmp_path, field):
    value = Trap(tmp_path / "ran")
    if field.startswith("np"):
        buffer = io.BytesIO()
        (np.save if field == "npy" else np.savez)(buffer, np.array([value]))
        value = buffer.getvalue()
    with shards.Writer(tmp_path / "d") as writer:
        writer.write({"__key__": "a", field: value})
    with pytest.raises(shards.ShardsError, match="allow_pickle=True"):
        list(Stream(tmp_path / "d", on_error="skip").decode())
    assert not (tmp_path / "ran").exists()


def test_an_allowed_pickle_is_decoded(tmp_path):
    with shards.Writer(tmp_path) as writer:
        writer.write({"__key__": "a", "pkl": pickle.dumps({1: 2}), "pth": torch.ones(2)})
    (sample,) = Stream(tmp_path).decode(allow_pickle=True)
    assert sample["pkl"] == {1: 2} and sample["pth"].tolist() == [1, 1]
