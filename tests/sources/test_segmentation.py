"""Images with masks: their layouts, their labels, and cutting both alike."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import shards
from tests.support.common import cli, image_bytes
from tests.support.sources import lay_out, refused

LABELS = np.arange(48, dtype=np.uint8).reshape(6, 8) // 16
COLOURS = np.array([[0, 0, 0], [200, 0, 10], [0, 90, 250]], np.uint8)
JPEG, PNG = image_bytes(format="JPEG"), image_bytes()


def saved(pixels, format="PNG", palette=None, **options):
    image = Image.fromarray(pixels)
    if palette is not None:
        image.putpalette(palette.tobytes())
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


MASK = saved(LABELS)


def convert(tmp_path, files, **options):
    done = shards.convert(lay_out(tmp_path / "src", files), tmp_path / "out", workers=1, **options)
    return done, {url.rpartition("/")[2]: shards.Dataset(url) for url in done.datasets}


def masks_of(dataset, field="mask.png"):
    return {s["__key__"]: s.get(field) for s in shards.Stream(dataset).decode("rgb8")}


@pytest.mark.parametrize(
    ("image", "mask", "splits"),
    [
        ("images/{n}.jpg", "masks/{n}.png", ["out"]),
        ("data/Images/{n}.JPG", "data/Ground Truth/{n}.PNG", ["out"]),
        ("imgs/img_{n}.jpg", "labels/mask_{n}.png", ["out"]),
        ("mri-segmentation/p1/{n}.jpg", "mri-segmentation/p1/{n}_mask.png", ["out"]),
        ("scans/{n}.jpg", "masks/{n}.png", ["out"]),
        ("{s}/{n}.jpg", "{s}/{n}_mask.png", ["train", "val"]),
        ("{s}/{n}.jpg", "{s}annot/{n}.png", ["train", "val"]),
        ("{s}/{n}.jpg", "{s}_labels/{n}_L.png", ["train", "val"]),
        ("{s}_images/{n}.jpg", "{s}_masks/{n}_mask.png", ["train", "val"]),
        ("ADE/images/{s}/{n}.jpg", "ADE/annotations/{s}/{n}.png", ["train", "val"]),
        ("701_StillsRaw_full/{n}.jpg", "LabeledApproved_full/{n}_L.png", ["out"]),
        (
            "leftImg8bit/{s}/ulm/{n}_leftImg8bit.png",
            "gtFine/{s}/ulm/{n}_gtFine_labelIds.png",
            ["train", "val"],
        ),
    ],
)
def test_usual_layouts(tmp_path, image, mask, splits):
    files = {}
    for shift, split in enumerate(splits):
        for n in (1, 2):
            files[image.format(s=split, n=n)] = JPEG
            files[mask.format(s=split, n=n)] = saved(LABELS + 10 * shift + n)
    done, found = convert(tmp_path, files)
    assert (done.format, list(found), done.warnings) == ("segmentation", splits, [])
    for shift, dataset in enumerate(found.values()):
        assert dataset.metadata["masks"] == ["mask.png"]
        labels = [each.tolist() for _, each in sorted(masks_of(dataset).items())]
        assert labels == [(LABELS + 10 * shift + n).tolist() for n in (1, 2)]


def test_cityscapes_has_its_names_its_instances_and_unlabelled_tests(tmp_path):
    stem, instances = "gtFine/train/ulm/a_gtFine_", LABELS.astype(np.uint16) + 26_000
    files = {f"{stem}labelIds.png": MASK, f"{stem}instanceIds.png": saved(instances)}
    files |= {f"{stem}color.png": saved(COLOURS[LABELS]), f"{stem}polygons.json": {}}
    files |= {f"leftImg8bit/{split}/ulm/a_leftImg8bit.png": PNG for split in ("train", "test")}
    done, found = convert(tmp_path, files)
    assert found["train"].metadata["classes"][26] == "car" and not done.warnings
    assert masks_of(found["train"], "instances.png")["a_leftImg8bit"].tolist() == instances.tolist()
    assert masks_of(found["test"]) == {"a_leftImg8bit": None}


def test_vocs_lists_give_the_splits(tmp_path):
    files = {f"JPEGImages/{n}.jpg": JPEG for n in "abcd"}
    files |= {f"SegmentationClass/{n}.png": saved(LABELS, palette=COLOURS) for n in "abc"}
    lists = {"train": "a\r\nb\r\n", "val": "c\n\n", "trainval": "a\nb\nc\n"}
    files |= {f"ImageSets/Segmentation/{split}.txt": text for split, text in lists.items()}
    done, found = convert(tmp_path, {f"VOC2012/{name}": data for name, data in files.items()})
    assert {split: sorted(masks_of(d)) for split, d in found.items()} == {
        "train": ["a", "b"],
        "val": ["c"],
    }
    assert found["val"].metadata["classes"][15] == "person"
    assert "of VOC's other tasks: VOC2012/JPEGImages/d.jpg" in done.notes[-1]


@pytest.mark.parametrize(
    ("name", "data", "labels"),
    [
        ("png", saved(LABELS, palette=COLOURS), LABELS),
        ("png", saved(LABELS.astype(np.uint16) * 30_000), LABELS.astype(int) * 30_000),
        ("png", saved(LABELS > 0), LABELS > 0),
        ("png", saved(np.dstack([LABELS * 100] * 3)), LABELS * 100),
        ("png", saved(np.dstack([LABELS * 0] * 3 + [LABELS])), LABELS),
        ("png", saved(COLOURS[LABELS]), np.array([0, 2, 1])[LABELS]),
        ("bmp", saved(LABELS, "BMP"), LABELS),
        ("tif", saved(LABELS.astype(np.int32) * 70_000, "TIFF"), LABELS.astype(int) * 70_000),
        ("jpg", saved((LABELS > 0) * np.uint8(255), "JPEG", quality=95), (LABELS > 0) * 255),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_survive_exactly(tmp_path, name, data, labels):
    _, found = convert(tmp_path, {"images/a.jpg": JPEG, f"masks/a.{name}": data})
    assert masks_of(found["out"])["a"].tolist() == labels.astype(int).tolist()


def test_palettes_that_differ_from_file_to_file_go_by_colour(tmp_path):
    files = {"images/a.jpg": JPEG, "masks/a.png": saved(LABELS, palette=COLOURS)}
    files |= {"images/b.jpg": JPEG, "masks/b.png": saved(2 - LABELS, palette=COLOURS[::-1])}
    _, found = convert(tmp_path, files)
    first, second = masks_of(found["out"]).values()
    assert first.tolist() == second.tolist()
    assert found["out"].metadata["classes"] == ["#000000", "#005afa", "#c8000a"]


@pytest.mark.parametrize("usual", ["palette", "grey"])
def test_one_mask_among_many_has_a_palette_of_its_own(tmp_path, usual):
    colours = COLOURS if usual == "palette" else np.repeat(np.uint8([[0], [1], [2]]), 3, 1)
    mask = saved(LABELS, palette=colours if usual == "palette" else None)
    files = {f"images/{n:02}.jpg": JPEG for n in range(26)} | {"classes.txt": "a\nb\nc"}
    files |= {f"masks/{n:02}.png": mask for n in range(26)}
    files["masks/13.png"] = saved(2 - LABELS, palette=colours[::-1])  # It is no probe.
    _, found = convert(tmp_path, files)
    assert all(np.array_equal(mask, LABELS) for mask in masks_of(found["out"]).values())
    assert found["out"].metadata["classes"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{s}/{n}.png", "{s}/{n}_matte.png"),
        ("{s}/{n}.jpg", "{s}/{n}.png"),
        ("{s}/x{n}_raw.png", "{s}/cut/x{n}.png"),
        ("{s}_in/{n}.png", "{s}_out/{n}.png"),
    ],
)
def test_masks_under_any_name_are_known_by_their_pixels(tmp_path, image, mask):
    photo = saved(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8))
    labels, files = LABELS.repeat(2, 0).repeat(2, 1), {}
    for split, n in (("train", 1), ("train", 2), ("val", 1)):
        files |= {image.format(s=split, n=n): photo, mask.format(s=split, n=n): saved(labels + n)}
    _, found = convert(tmp_path, files)
    least = {s: sorted(int(m.min()) for m in masks_of(d).values()) for s, d in found.items()}
    assert least == {"train": [1, 2], "val": [1]}


@pytest.mark.parametrize(
    ("name", "text", "coloured"),
    [
        ("class_names.txt", "void\r\nred car\r\nsky\r\n\r\n", False),
        ("classes.txt", "void, red car, sky\n", False),
        ("classes.txt", "CLASSES = ['void',\n 'red car', 'sky',]", False),
        ("classes.txt", "0|void\n1|red car\n2|sky", False),
        ("classes.txt", "0. void\n1) red car\n2 - sky", False),
        ("classes.txt", 'class_name\n"void"\n"red car"\n"sky"', False),
        ("labels.csv", "id,label\n2,sky\n1,red car\n0,void", False),
        ("labels.csv", "class_id,name\n2,sky\n1,red car\n0,void", False),
        ("classes.txt", "void = (0, 0, 0)\nred car = (200, 0, 10)\nsky = (0, 90, 250)", True),
        ("_classes.csv", "Pixel Value, Class\n0, void\n1, red car\n2, sky", False),
        (
            "objectInfo150.txt",
            "Idx\tRatio\tName\n2\t0.1\tsky\n1\t0.2\tred car\n0\t0.7\tvoid",
            False,
        ),
        ("class_dict.csv", "\ufeffname;r;g;b\nvoid;0;0;0\nred car;200;0;10\nsky;0;90;250", True),
        (
            "class_dict.csv",
            'Classes\n\n"b","g","r","name","note"\n0,0,0,void,x\n'
            "10,0,200,red car,x\n250,90,0.0,sky,x",
            True,
        ),
        ("class_dict.csv", "void,0,0,0\nred car,200,0,10\nsky,0,90,250", True),
        ("label_colors.txt", "0 0 0\t\tvoid\n200 0 10\tred car\n0 90 250\tsky\n", True),
        ("labelmap.txt", "# label:color\nvoid:0,0,0::\nred car:200,0,10::\nsky:0,90,250::", True),
    ],
)
def test_class_names_and_colours_are_kept(tmp_path, name, text, coloured):
    mask = saved(COLOURS[LABELS]) if coloured else MASK
    _, found = convert(tmp_path, {"images/a.jpg": JPEG, "masks/a.png": mask, name: text})
    assert found["out"].metadata["classes"] == ["void", "red car", "sky"]
    assert masks_of(found["out"])["a"].tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"masks/b.png": MASK}, "masks/b.png: it is a mask, but no image"),
        (
            {"masks/a.png": saved(LABELS[:3])},
            "masks/a.png: it has 8 x 3 pixels, but its image has 8 x 6",
        ),
        (
            {"masks/a.png": saved(COLOURS[LABELS]), "class_dict.csv": "a,0,0,0\nb,200,0,10"},
            "(0, 90, 250)",
        ),
        ({"class_dict.csv": "name,r,g,b\n"}, "class_dict.csv seems to have only a header"),
        ({"labels.csv": '\ufeff"id";"name"\r\n;\r\n'}, "labels.csv seems to have only a header"),
        ({"classes.csv": "class_name"}, "classes.csv seems to have only a header"),
        ({"images/b.jpg": JPEG, "masks/b.jpg": JPEG}, "blurred its labels"),
        ({"masks/a.bmp": MASK}, "has the mask masks/a.bmp already"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, more, words):
    src = lay_out(tmp_path / "src", {"images/a.jpg": JPEG, "masks/a.png": MASK} | more)
    assert words in refused(src, tmp_path / "out")


@pytest.mark.parametrize(
    "folders", [("mask", "no_mask"), ("with_mask", "without_mask"), ("mask", "face")]
)
def test_photos_of_faces_with_masks_are_still_classes(tmp_path, folders):
    done, found = convert(tmp_path, {f"{f}/1.png": image_bytes(40, 40) for f in folders})
    assert done.format == "images" and found["out"].metadata["classes"] == sorted(folders)


def test_masks_whose_names_match_no_image_are_not_a_class(tmp_path):
    src = lay_out(tmp_path / "src", {"images/a.jpg": JPEG, "masks/a_lesion.png": MASK})
    assert "no image with a mask" in refused(src, tmp_path / "out")


@pytest.mark.parametrize(
    "files",
    [
        ["shirts/tee.jpg", "shirts/tee_l.jpg", "pants/a.jpg"],
        ["label/1.jpg", "bottle/1.jpg"],
        ["toys/1_mask.png", "cars/1.png", *(f"toys/{n}.png" for n in range(1, 20))],
    ],
)
def test_photos_that_are_merely_named_like_masks_stay_photos(tmp_path, files):
    done, found = convert(tmp_path, dict.fromkeys(files, PNG))
    assert done.format == "images" and len(found["out"]) == len(files)


def test_real_voc_masks(real_data, tmp_path):
    src = real_data / "segmentation/voc"
    assert not shards.convert(src, tmp_path / "d").warnings
    dataset = shards.Dataset(tmp_path / "d")
    assert dataset.metadata["classes"] == (src / "class_names.txt").read_text().splitlines()
    for key, labels in masks_of(dataset).items():
        assert np.array_equal(labels, Image.open(src / f"SegmentationClass/{key}.png"))
    assert np.unique(masks_of(dataset)["2011_000003"]).tolist() == [0, 5, 15, 255]
    assert cli("preview", tmp_path / "d", "-o", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count('<image href="data:image/webp') == 3 and ">person</span>" in page


@pytest.mark.parametrize("max_side", [None, 320])
def test_real_panoptic_masks(real_data, tmp_path, max_side):
    assert not shards.convert(
        real_data / "segmentation/panoptic", tmp_path, max_side=max_side
    ).warnings
    counts = []
    for sample in shards.Stream(tmp_path).decode("rgb8"):
        labels, segments = sample["mask.png"], sample["json"]["segments_info"]
        assert labels.shape == sample["jpg"].shape[:2]
        assert set(np.unique(labels)) - {0} == {segment["id"] for segment in segments}
        largest = max(segments, key=lambda segment: segment["area"])
        assert (labels == largest["id"]).sum() == pytest.approx(
            largest["area"], rel=0.02 * bool(max_side)
        )
        counts.append(len(segments))
    assert counts == [18, 32]


def coordinates(folder, orientation=1, **options):
    """Images whose red and green are x and y, with masks whose labels say the same."""
    y, x = np.mgrid[:120, :160].astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = saved(np.dstack([x, y, x]), "JPEG", quality=100, subsampling=0, exif=exif)
    mask = saved(x + 256 * y.astype(np.uint16))
    files = {
        name: data
        for n in range(6)
        for name, data in [(f"images/{n}.jpg", photo), (f"masks/{n}.png", mask)]
    }
    return convert(folder, files, **options)[1]["out"]


@pytest.mark.parametrize(("orientation", "max_side"), [(1, None), (6, None), (1, 100)])
@pytest.mark.parametrize(
    "crop",
    [
        shards.RandomResizedCrop(48),
        shards.CenterCrop(40, 50),
        shards.Resize((30, 200)),
        shards.FitBucket(random_crop=True),
    ],
)
def test_an_image_and_its_mask_are_cut_alike(tmp_path, crop, orientation, max_side):
    dataset = coordinates(tmp_path, orientation, max_side=max_side)
    buckets = (
        shards.AspectBuckets(area=48**2, step=16) if isinstance(crop, shards.FitBucket) else None
    )
    stream = shards.Stream(dataset, batch_size=3, buckets=buckets)
    for batch, again in zip(
        shards.Loader(stream.decode(crop), 1), stream.decode(crop, handler=print), strict=True
    ):
        image, labels = batch["jpg"].long(), batch["mask.png"]
        assert labels.dtype == torch.int64 and labels.shape == (3, *image.shape[2:])
        assert (image[:, :2] - torch.stack([labels % 256, labels // 256], 1)).abs().max() <= 4
        assert torch.equal(labels, again["mask.png"])


def test_masks_of_another_dataset_are_named_and_checked(tmp_path):
    with shards.Writer(tmp_path) as writer:
        writer.write({"__key__": "good", "png": PNG, "seg.png": MASK})
        writer.write({"__key__": "bad", "png": PNG, "seg.png": saved(LABELS[:3])})
    stream = shards.Stream(tmp_path)
    samples = iter(stream.decode(shards.Resize((12, 16)), masks="seg.png"))
    assert next(samples)["seg.png"].tolist() == LABELS.repeat(2, 0).repeat(2, 1).tolist()
    with pytest.raises(shards.ShardsError, match=r"'bad'.*8 x 3 pixels"):
        next(samples)
    with pytest.raises(shards.ShardsError, match="must be one of"):
        stream.decode(masks="mask.png")
