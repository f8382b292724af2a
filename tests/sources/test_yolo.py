"""The `yolo` format."""

import json

import pytest
from PIL import Image

import shards
from shards.writer.annotations import class_lists
from tests.support.common import image_bytes
from tests.support.sources import converted, lay_out, pack, refused, samples_of

PHOTO, OTHER = image_bytes(80, 60, seed=1), image_bytes(80, 60, seed=2)
LINE = "1 0.5 0.5 0.25 0.5\n"
NAMES = "names: [cat, dog]\n"
ROBOFLOW = "train: ../train/images\nval: ../val/images\ntest: ../test/images\n"
CATEGORIES = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]


def objects(sample):
    return json.loads(sample["json"])["annotations"]


def two_splits(image="images/{}/a.png", label="labels/{}/a.txt"):
    files = {image.format("train"): PHOTO, image.format("val"): OTHER}
    return files | {label.format("train"): LINE, label.format("val"): "0" + LINE[1:]}


@pytest.fixture
def convert(tmp_path):
    """Convert one image with a label file and a YAML."""

    def run(label, using=converted, yaml=NAMES, more=(), **options):
        files = {"images/a.png": PHOTO, "labels/a.txt": label, **dict(more)}
        files |= {"data.yaml": f"train: images\n{yaml}"} if yaml else {}
        return using(lay_out(tmp_path / "src", files), tmp_path / "dst", **options)

    return run


@pytest.mark.parametrize("src", ["yolo", "yolo/config.yaml"])
def test_coco128_gives_back_its_lines(real_data, tmp_path, src):
    shards.convert(real_data / src, tmp_path, workers=1)
    for split, count in {"train": 54, "val": 95}.items():
        samples = samples_of(tmp_path / split)
        assert (len(samples), sum(len(objects(s)) for s in samples.values())) == (12, count)
        assert shards.Dataset(tmp_path / split).metadata["categories"][79]["name"] == "toothbrush"
        for key, sample in samples.items():
            with Image.open(real_data / f"yolo/images/{split}2017/{key}.jpg") as image:
                width, height = image.size
            lines = (real_data / f"yolo/labels/{split}2017/{key}.txt").read_text().splitlines()
            for line, found in zip(lines, objects(sample), strict=True):
                x, y, w, h = found["bbox"]
                back = [(x + w / 2) / width, (y + h / 2) / height, w / width, h / height]
                expected = pytest.approx([*map(float, line.split())], abs=1e-4)
                assert [found["category_id"], *back] == expected


@pytest.mark.parametrize(
    "files",
    [
        two_splits() | {"d.yml": NAMES + "path: ../x\ntrain: images/train\nval: images/val\ntest:"},
        two_splits() | {"d.YAML": NAMES + "train: C:\\me\\images\\train\\\r\nval: [images\\val]"},
        two_splits("{}/images/a.PNG", "{}/labels/a.TXT") | {"d.yaml": "\ufeff" + NAMES + ROBOFLOW},
        two_splits()
        | {"d.yaml": "train: one.txt\nval: two.txt\nnames: {1: dog, '0': cat}\nnc: 2"}
        | {"one.txt": "./images/train/a.png\n\n", "two.txt": "D:\\x\\images\\val\\a.png\r\n"},
        two_splits() | {"d.yaml": f"nc: '2'\r{NAMES}"},
        two_splits() | {"classes.txt": "cat\r\ndog\r\n\r\n"},
        two_splits() | {"d.yaml": NAMES, "runs/args.yaml": "val: true\nname: x", "plot.png": PHOTO},
        two_splits("{}/a.png", "{}/a.txt")
        | {"train/classes.txt": "cat\ndog", "val/classes.txt": "cat"},
        two_splits("obj/{}_/a.png", "obj/{}_/a.txt")
        | {"train.txt": "data/obj/train_/a.png", "val.txt": "obj/val_/a.png"}
        | {"obj.names": "cat\ndog\n"},
    ],
)
def test_layouts(tmp_path, files):
    done = shards.convert(lay_out(tmp_path / "src", files), tmp_path / "dst", workers=1)
    assert (done.format, len(done.datasets)) == ("yolo", 2)
    for split, photo, label in [("train", PHOTO, 1), ("val", OTHER, 0)]:
        sample = samples_of(tmp_path / "dst" / split)["a"]
        assert (sample["png"], objects(sample)[0]["category_id"]) == (photo, label)
        assert shards.Dataset(tmp_path / "dst" / split).metadata["categories"] == CATEGORIES


def test_a_yaml_elsewhere_an_archive_and_images_apart(tmp_path):
    yaml = "path: ../sets/pets\ntrain: images/train\nval: images/val\n" + NAMES
    files = {f"sets/pets/{name}": data for name, data in two_splits().items()}
    lay_out(tmp_path, files | {"config/pets.yaml": yaml})
    expected = converted(tmp_path / "config/pets.yaml", tmp_path / "a", split="val")
    assert expected["a"]["png"] == OTHER
    zipped = pack(tmp_path / "pets.zip", two_splits() | {"d.yaml": yaml})
    assert converted(zipped, tmp_path / "b", split="val", workers=2) == expected
    labels, images = tmp_path / "sets/pets/labels", tmp_path / "sets/pets/images"
    assert converted(labels, tmp_path / "c", split="val") == expected
    assert converted(labels / "val", tmp_path / "d", images=images / "val") == expected


@pytest.mark.parametrize(
    "label",
    [
        LINE,
        "\ufeff\r\n 1\t0.5  .5 0.250 0.5 \r\n\r\n",
        "1.000000e+00 5.0e-01 5.0e-01 2.5e-01 5.0e-01",
        "1 0,5 0,5 0,25 0,5",
        "1,0.5,0.5,0.25,0.5",
        "1, 0.5, 0.5, 0.25, 0.5",
    ],
)
@pytest.mark.parametrize("yaml", [NAMES, None])
def test_labels_as_people_save_them(convert, label, yaml):
    assert objects(convert(label, yaml=yaml)["a"]) == [
        {"category_id": 1, "bbox": [30, 15, 20, 30], "area": 600, "iscrowd": 0, "image_id": "a"}
    ]


def test_images_without_labels_have_no_objects(convert):
    more = {"images/b.png": PHOTO, "images/c.png": PHOTO, "labels/c.txt": "", "labels/d.txt": LINE}
    samples = convert(LINE, more=more | {"runs/predict/labels/b.txt": LINE}, exclude="unused:*.txt")
    assert {key: len(objects(s)) for key, s in samples.items()} == {"a": 1, "b": 0, "c": 0}


def test_polygons_and_scores(convert):
    polygon, box = objects(convert("0 0.25 0.5 0.75 0.5 0.75 1\n1 0.5 0.5 1 1 0.9")["a"])
    assert polygon["segmentation"] == [[20, 30, 60, 30, 60, 60]]
    assert (polygon["bbox"], polygon["area"]) == ([20, 30, 40, 30], 600)
    assert (box["bbox"], box["score"]) == ([0, 0, 80, 60], 0.9)


@pytest.mark.parametrize(("points", "step"), [("0.5 0.25 2 0.1 0.1 0", 3), ("0.5 0.25 0 0", 2)])
def test_keypoints(convert, points, step):
    yaml = f"{NAMES}kpt_shape: [2, {step}]"
    (found,) = objects(convert(f"0 0.5 0.5 1 1 {points}", yaml=yaml)["a"])
    assert (found["keypoints"], found["num_keypoints"]) == ([40, 15, 2, 0, 0, 0], 1)


def test_names_stay_as_spelled_and_download_is_not_run(convert, tmp_path):
    convert(LINE, yaml=f"names: [no, 010, 1.50, null]\ndownload: touch {tmp_path}/ran")
    categories = shards.Dataset(tmp_path / "dst").metadata["categories"]
    assert [category["name"] for category in categories] == ["no", "010", "1.50", "null"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1 0.5 0.5 0.2", "3 numbers"),
        ("1 40 30 20 30", "fractions of the image"),
        ("1 0.5 0.5 nan 0.5", "fractions of the image"),
        ("1 0.5 0.5 -0.2 0.5", "before it starts"),
        ("dog 0.5 0.5 0.2 0.5", "expected a class"),
        ("0.5 0.5 0.5 0.2 0.5", "expected a class"),
        ("2 0.5 0.5 0.2 0.5", "class 2 is not among the 2 names"),
        ("1 0.5 0.5 0.2 0.5 0.5 0.5 2", "kpt_shape"),
    ],
)
def test_a_bad_line_is_named_or_its_image_skipped(convert, line, words):
    message = convert(LINE + line, refused, more={"images/b.png": PHOTO})
    assert "a.txt, line 2: " in message and words in message
    assert list(convert(LINE + line, on_error="skip")) == ["b"]


@pytest.mark.parametrize(
    ("yaml", "words"),
    [
        ("names: [cat, dog", "line 2"),
        ("names: !!python/object/apply:os.getcwd []", "not plain YAML"),
        ("names: cat", "names must be"),
        ("names: [[cat]]", "names must be"),
        ("names: {cat: 0}", "names must be"),
        ("names: {0: cat, 0: dog}", "same number"),
        (NAMES + "nc: 3", "nc is 3"),
        (NAMES + "val: {a: b}", "val must be"),
        (NAMES + "kpt_shape: 17", "kpt_shape"),
        (NAMES + "a: &a {b: c}\nd: {<<: [" + "*a, " * 20 + "]}", "aliases"),
        (NAMES + "a: " + "[" * 500, "levels"),
        (NAMES + "train: nowhere", "nowhere"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_yaml_is_named(convert, yaml, words):
    message = convert(LINE, refused, yaml=yaml)
    assert "data.yaml" in message and words in message


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("cat, dog", ["cat", "dog"]),
        ('["cat", "dog"]', ["cat", "dog"]),
        ("class_name\n1: dog\n0: cat\n", ["cat", "dog"]),
        ("name\n2 euro, coin\n", ["name", "2 euro, coin"]),
        ("0\n1\n10", ["0", "1", "10"]),
        ("class_name\n", []),
        ("0s\n1s", ["0s", "1s"]),
    ],
)
def test_a_list_of_classes_in_any_spelling(text, names):
    assert class_lists.names(text) == names


def test_rival_lists_of_classes_are_refused(convert):
    more = {"classes.txt": "cat\ndog", "labels/classes.txt": "dog\ncat"}
    assert "number the classes differently" in convert(LINE, refused, yaml=None, more=more)
    assert "Give one of them" in convert(LINE, refused, more={"b.yaml": "names: [ant, bee]"})


def test_captions_are_not_labels(tmp_path):
    src = lay_out(tmp_path / "src", {"a.png": PHOTO, "a.txt": "2 dogs, 1 cat, 0.5 apples"})
    assert shards.convert(src, tmp_path / "dst", workers=1).format == "images"
