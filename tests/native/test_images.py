"""The core's JPEG decoding and resizing, with Pillow as the oracle."""

import io
import random
import threading

import numpy as np
import pytest
from PIL import Image

from shards.format import images
from shards.reader.transform.decode import pixels
from tests.native import fuzz_jpegs
from tests.native.paths import cropped, on_both_paths, random_framing, random_jpeg


def test_resizing_is_pillows_but_for_rounding_and_equal_on_any_processor(core):
    for seed in range(400):
        chance = random.Random(seed)
        height, width = chance.choices([1, 2, 7, 33, 100, 700], k=2)
        image = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
        left, top, right, bottom = (chance.random() * 0.45 for _ in range(4))
        box = left, top, width - right, height - bottom
        size = chance.choices([1, 5, 8, 9, 64, 225], k=2)
        vector, plain = np.zeros((2, 3, *size), np.uint8)
        core.resize(image, box, vector)
        core.resize(image, box, plain, False)
        np.testing.assert_array_equal(vector, plain)
        expected = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR, box)
        assert np.abs(vector.transpose(1, 2, 0) - np.asarray(expected, int)).max() <= 1


def test_a_box_of_a_jpeg_is_exactly_that_box_of_the_whole(core):
    """Rows and columns that are skipped must not change the colours at the box's edge."""
    for seed in range(400):
        chance = random.Random(seed)
        data, shrink = random_jpeg(chance), chance.choice([1, 1, 2, 4, 8])
        height, width = (-(-side // shrink) for side in core.jpeg_header(data)[:2])
        whole = np.empty((3, height, width), np.uint8)
        assert core.crop_jpeg(data, shrink, (0, 0, width, height), whole)
        left, right = sorted(chance.sample(range(width + 1), 2))
        top, bottom = sorted(chance.sample(range(height + 1), 2))
        part = np.empty((3, bottom - top, right - left), np.uint8)
        assert core.crop_jpeg(data, shrink, (left, top, right, bottom), part)
        np.testing.assert_array_equal(part, whole[:, top:bottom, left:right])


def test_both_paths_give_the_same_pixels_but_for_rounding():
    for seed in range(400):
        chance = random.Random(seed)
        data = random_jpeg(chance)
        ours, python = on_both_paths(cropped, data, random_framing(chance))
        assert np.abs(ours - python).max() <= 1, seed
        np.testing.assert_array_equal(*on_both_paths(pixels.decode, data))


def test_the_core_takes_real_photos_and_reads_them_as_pillow_does(core, real_data):
    for path in [*(real_data / "imagenet").iterdir(), *(real_data / "images/exif").iterdir()]:
        data = path.read_bytes()
        (height, width, may_be_turned), header = core.jpeg_header(data), images.read_header(data)
        assert Image.open(path).size == (width, height)
        assert may_be_turned or header.orientation == 1
        decoded = np.empty((height, width, 3), np.uint8)
        assert core.decode_jpeg(data, decoded)
        np.testing.assert_array_equal(decoded, Image.open(path).convert("RGB"))


def test_what_the_core_declines(core):
    out, file = np.empty((3, 4, 4), np.uint8), io.BytesIO()
    Image.new("CMYK", (8, 8)).save(file, "JPEG")
    assert core.jpeg_header(file.getvalue()) is None and core.jpeg_header(b"") is None
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()
    assert core.crop_jpeg(data, 1, (0, 0, 4, 4), out)
    assert not core.crop_jpeg(data[:-2], 1, (0, 0, 4, 4), out)  # Cut, though below the box.
    for box in [(0, 0, 65, 4), (-1, 0, 4, 4), (4, 0, 4, 4), (0, 0, float("nan"), 4)]:
        assert not core.crop_jpeg(data, 1, box, out)
    assert not core.decode_jpeg(data, np.empty((63, 64, 3), np.uint8))
    for wrong in [out[:2], out[:, ::2], out.astype(int), out[0], out[:, :0]]:
        with pytest.raises(ValueError):
            core.crop_jpeg(data, 1, (0, 0, 4, 4), wrong)


def test_other_threads_run_while_the_core_decodes(core):
    Image.new("RGB", (4000, 4000), "white").save(file := io.BytesIO(), "JPEG")
    out, seen_half_done = np.zeros((4000, 4000, 3), np.uint8), False
    for _ in range(20):
        out[0] = out[-1] = 0
        thread = threading.Thread(target=core.decode_jpeg, args=(file.getvalue(), out))
        thread.start()
        while thread.is_alive():
            seen_half_done |= bool(out[0, 0, 0] and not out[-1, -1, -1])
        if seen_half_done:
            break
    assert seen_half_done


def test_a_damaged_jpeg_gives_pixels_or_the_same_error_on_both_paths():
    assert set(map(fuzz_jpegs.case, range(1500))) == {"read", "refused", "declined"}
