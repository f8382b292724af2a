"""`--max-side` and `--quality`, with Pillow and pycocotools as the oracles."""

import io
import json

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as oracle

import shards
from tests.support.common import cli, files_of, image_bytes
from tests.support.sources import converted, lay_out, pack, refused, samples_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

PHOTO = image_bytes(80, 60, "JPEG")


def opened(sample):
    (data,) = (v for name, v in sample.items() if name in ("jpg", "png", "webp", "tif"))
    return Image.open(io.BytesIO(data))


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def sizes(dataset):
    rows = shards.Dataset(dataset).index(["key", "width", "height"]).to_pylist()
    return {row["key"]: (row["width"], row["height"]) for row in rows}


def objects(sample):
    return json.loads(sample["json"])["annotations"]


def mask_of(annotation, size):
    shape = annotation["segmentation"]
    if isinstance(shape, list):
        return oracle.decode(oracle.merge(oracle.frPyObjects(shape, size[1], size[0])))
    packed = isinstance(shape["counts"], str)
    return oracle.decode(shape if packed else oracle.frPyObjects(shape, size[1], size[0]))


def test_coco_geometry_follows_its_image(real_data, tmp_path):
    before = converted(real_data / "coco", tmp_path / "full")
    after = converted(real_data / "coco", tmp_path / "small", max_side=320, workers=2)
    assert sizes(tmp_path / "small") == {key: opened(s).size for key, s in after.items()}
    crowds = points = 0
    for key, sample in after.items():
        old, new = opened(before[key]).size, opened(sample).size
        assert max(new) == 320
        factors = np.divide(new, old)
        for was, now in zip(objects(before[key]), objects(sample), strict=True):
            assert now["bbox"] == pytest.approx(was["bbox"] * np.tile(factors, 2), abs=0.006)
            assert now["area"] == pytest.approx(was["area"] * factors.prod(), abs=0.006)
            if "keypoints" in was:
                expected = was["keypoints"] * np.tile([*factors, 1], 17)
                assert now["keypoints"] == pytest.approx(expected, abs=0.006)
                points += 1
            crowds += now["iscrowd"]
            if now["area"] > 500 or now["iscrowd"]:
                shrunk = Image.fromarray(mask_of(was, old) * 255).resize(new, Image.Resampling.BOX)
                expected, found = np.asarray(shrunk) > 127, mask_of(now, new) > 0
                assert (expected & found).sum() > 0.8 * (expected | found).sum()
    assert (crowds, points) == (5, 127)
    # Repacking a dataset, from its files or as a view, does the same.
    assert converted(tmp_path / "full", tmp_path / "again", max_side=320) == after
    view = shards.Dataset(tmp_path / "full").filter(pc.field("num_objects") > 20)
    some = converted(view, tmp_path / "view", max_side=320)
    assert some and some == {key: after[key] for key in some}
    assert sizes(tmp_path / "view").items() <= sizes(tmp_path / "small").items()


@pytest.mark.parametrize("name", ["voc", "yolo", "tfrecord", "pubtabnet"])
def test_boxes_keep_their_place_in_every_format(real_data, tmp_path, name):
    def fractions(src, dst, **options):
        found = []
        shards.convert(src, dst, workers=1, **options)
        for dataset in sorted(path.parent for path in dst.rglob("manifest.json")):
            for sample in samples_of(dataset).values():
                described, size = json.loads(sample["json"]), opened(sample).size
                assert max(size) <= options.get("max_side", np.inf)
                things = described.get("annotations") or described.get("cells", ())
                found += [np.divide(each["bbox"], size * 2) for each in things if "bbox" in each]
        return np.array(found)

    full = fractions(real_data / name, tmp_path / "full")
    assert len(full) >= 44
    small = fractions(real_data / name, tmp_path / "small", max_side=100)
    assert small == pytest.approx(full, abs=1e-3)
    assert np.array_equal(fractions(tmp_path / "full", tmp_path / "again", max_side=100), small)


def test_orientation_is_applied(real_data, tmp_path):
    samples = converted(real_data / "images/exif", tmp_path, max_side=150)
    assert len(samples) == 9
    for key, sample in samples.items():
        with Image.open(real_data / f"images/exif/{key}.jpg") as source:
            source.draft(None, (400, 400))
            expected = ImageOps.exif_transpose(source).resize((150, 100), Image.Resampling.LANCZOS)
        assert not opened(sample).getexif()
        assert np.abs(np.subtract(opened(sample), expected, dtype=int)).mean() < 6


@pytest.mark.parametrize("folder", ["pngsuite", "other"])
@pytest.mark.parametrize("quality", [None, 80])
def test_every_real_image_shrinks(real_data, tmp_path, folder, quality):
    samples = converted(real_data / "images" / folder, tmp_path, max_side=20, quality=quality)
    assert len(samples) == len(list((real_data / "images" / folder).iterdir()))
    assert sizes(tmp_path) == {key: opened(sample).size for key, sample in samples.items()}
    assert max(map(max, sizes(tmp_path).values())) == 20


@pytest.mark.parametrize(
    ("mode", "colour", "format", "plain", "with_quality"),
    [
        ("RGB", (200, 90, 30), "PNG", "PNG RGB", "JPEG RGB"),
        ("RGB", (200, 90, 30), "BMP", "PNG RGB", "JPEG RGB"),
        ("RGB", (200, 90, 30), "WEBP", "WEBP RGB", "JPEG RGB"),
        ("L", 77, "JPEG", "JPEG L", "JPEG L"),
        ("1", 1, "PNG", "PNG L", "JPEG L"),
        ("CMYK", (0, 90, 200, 0), "JPEG", "JPEG RGB", "JPEG RGB"),
        ("RGBA", (255, 0, 0, 128), "PNG", "PNG RGBA", "PNG RGBA"),
        ("RGBA", (200, 90, 30, 255), "PNG", "PNG RGB", "JPEG RGB"),
        ("I;16", 40_001, "PNG", "PNG I;16", "PNG I;16"),
        ("F", 0.125, "TIFF", "TIFF F", "TIFF F"),
    ],
)
def test_kinds_of_image(tmp_path, mode, colour, format, plain, with_quality):
    image = Image.new(mode, (64, 31), colour)
    src = lay_out(tmp_path / "src", {"a.png": saved(image, format, lossless=True)})
    for quality, kind in [(None, plain), (90, with_quality)]:
        found = opened(converted(src, tmp_path / f"{quality}", max_side=16, quality=quality)["a"])
        assert (f"{found.format} {found.mode}", found.size) == (kind, (16, 8))
        error = np.asarray(found, float) - np.asarray(image.convert(found.mode))[0, 0]
        assert np.abs(error).max() <= (3 if found.format == "JPEG" else 0)


def test_small_images_stay_unless_a_quality_is_given(tmp_path):
    clear = saved(Image.new("RGBA", (8, 8)), "PNG", compress_level=0)
    src = lay_out(tmp_path / "src", {"a.jpg": PHOTO, "b.png": clear})
    stored = {"a": {"jpg": PHOTO}, "b": {"png": clear}}
    assert converted(src, tmp_path / "same", max_side=80) == stored
    assert cli("convert", src, tmp_path / "low", "--quality", 20, "--max-side", 99).returncode == 0
    low = samples_of(tmp_path / "low")
    assert low["b"] == stored["b"]
    assert opened(low["a"]).size == (80, 60) and len(low["a"]["jpg"]) < len(PHOTO)


def test_shards_are_cut_by_the_new_size_whatever_the_workers(tmp_path):
    src = lay_out(tmp_path / "src", {f"{n}.png": image_bytes(200, 200, seed=n) for n in range(12)})
    for workers in (1, 2):
        shards.convert(
            src, tmp_path / f"{workers}", max_side=32, shard_size="64KiB", workers=workers
        )
    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")
    assert len(list((tmp_path / "1").glob("shard-*"))) == 2


def test_a_tar_keeps_its_fields(tmp_path):
    fractions = b'{"bbox": [0.1, 0.2, 1, 1], "width": 80}'
    files = {"a.jpeg": PHOTO, "a.json": fractions, "b.bmp": image_bytes(80, 60, "BMP")}
    src = pack(tmp_path / "a.tar", files | {"c.txt": b"no image"})
    samples = converted(src, tmp_path / "dst", format="webdataset", max_side=40)
    assert [sorted(sample) for sample in samples.values()] == [["jpeg", "json"], ["png"], ["txt"]]
    assert samples["a"]["json"] == fractions
    assert sizes(tmp_path / "dst") == {"a": (40, 30), "b": (40, 30), "c": (None, None)}


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("mask.png", np.zeros((60, 80), np.uint8), "'mask.png'"),
        ("depth.npy", np.zeros((60, 80)), "'depth.npy'"),
        ("json", {"objects": [{"bbox": [10, 20, 30, 40]}]}, "'bbox'"),
        ("json", {"shapes": [{"points": [[10, 20]]}]}, "'points'"),
        ("json", {"bbox": "[10, 20, 30, 40]"}, "'bbox'"),
    ],
)
def test_what_cannot_follow_the_image_is_refused(tmp_path, field, value, named):
    with shards.Writer(tmp_path / "src") as writer:
        writer.write({"__key__": "a", "jpg": PHOTO, field: value})
    message = refused(tmp_path / "src", tmp_path / "dst", max_side=40, on_error="skip")
    assert named in message and "sample 'a'" in message and "--max-side" in message
    assert field in converted(tmp_path / "src", tmp_path / "dst", quality=50)["a"]


def test_an_image_that_does_not_decode_is_named_or_skipped(tmp_path):
    whole = image_bytes(80, 60)
    src = lay_out(tmp_path / "src", {"a.png": whole[:200] + whole[-12:], "b.png": whole})
    assert "a.png" in refused(src, tmp_path / "dst", max_side=40)
    assert list(converted(src, tmp_path / "dst", max_side=40, on_error="skip")) == ["b"]


@pytest.mark.parametrize("options", [{"max_side": 0}, {"max_side": "big"}, {"quality": 101}])
def test_bad_values(tmp_path, options):
    assert next(iter(options)) in refused(tmp_path, tmp_path / "dst", **options)
