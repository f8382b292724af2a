"""Converting data that is already in Python."""

import json

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torchvision
from PIL import Image

import shards
from tests.support.common import image_bytes
from tests.support.sources import converted, lay_out, refused, samples_of

JPEGS = [image_bytes(format="JPEG", seed=n) for n in range(4)]
ROWS = [{"n": n, "pet": ["dog", "cat"][n % 2], "parts": [n, None]} for n in range(5000)]


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list]
)
def test_a_frame_gives_its_rows(tmp_path, make):
    samples = converted(make(ROWS), tmp_path, label_column="pet", workers=2, shard_size="1MB")
    assert [json.loads(sample["json"]) for sample in samples.values()] == ROWS
    assert shards.Dataset(tmp_path).metadata["classes"] == ["cat", "dog"]
    assert [sample["cls"] for sample in samples.values()][:2] == [b"1", b"0"]


def test_a_frames_own_index_is_kept_and_its_paths_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, {"a.jpg": JPEGS[0]}))
    frame = pd.DataFrame({"file": ["a.jpg"], "metadata": [1]}, pd.Index(["first"], name="id"))
    samples = converted(frame, "out", image_column="file", key_column="id")
    assert samples["first"]["jpg"] == JPEGS[0]
    assert "The DataFrame, row 0" in refused(frame.assign(file="b.jpg"), "bad", image_column="file")
    assert "Arrow cannot hold" in refused(pd.DataFrame({"a": [1, "x"]}), "bad")


def test_a_dataset_dict_keeps_its_bytes_classes_and_selection(tmp_path):
    lay_out(tmp_path, {"3.jpg": JPEGS[3]})
    pictures = [{"bytes": data, "path": None} for data in JPEGS[:3]] + [str(tmp_path / "3.jpg")]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "a"])}
    whole = datasets.Dataset.from_dict(
        {"image": pictures, "label": [0, 1, 1, 0]}, datasets.Features(features)
    )
    splits = datasets.DatasetDict(train=whole.select([3, 0, 1]), test=whole.select([2]))
    shards.convert(splits, tmp_path / "out")
    found = [(s["jpg"], s["cls"]) for s in samples_of(tmp_path / "out/train").values()]
    assert found == [(JPEGS[3], b"0"), (JPEGS[0], b"0"), (JPEGS[1], b"1")]
    assert shards.Dataset(tmp_path / "out/test").metadata["classes"] == ["z", "a"]
    assert "is lazy" in refused(whole.to_iterable_dataset(), tmp_path / "bad")
    assert "cannot name a split" in refused({"../up": whole}, tmp_path / "bad")


def test_an_image_folder_keeps_its_bytes_unless_it_transforms_them(tmp_path):
    src = lay_out(tmp_path / "src", {f"{'ab'[n // 2]}/{n}.jpg": JPEGS[n] for n in range(4)})
    subset = torch.utils.data.Subset(torchvision.datasets.ImageFolder(src), [3, 0])
    assert converted(subset, tmp_path / "plain", workers=2, shard_size=1) == {
        "000000000": {"jpg": JPEGS[3], "cls": b"1"},
        "000000001": {"jpg": JPEGS[0], "cls": b"0"},
    }
    assert shards.Dataset(tmp_path / "plain").metadata["classes"] == ["a", "b"]
    turned = torchvision.datasets.ImageFolder(src, lambda image: image.rotate(180))
    converted(turned, tmp_path / "turned", shuffle=False)
    for sample, (image, _) in zip(
        shards.Stream(tmp_path / "turned").decode("rgb8"), turned, strict=True
    ):
        assert np.array_equal(sample["png"], image)


class Items:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 3

    def __getitem__(self, number):
        return self.make(number)


def test_the_values_of_a_map_style_dataset_choose_their_fields(tmp_path):
    path = lay_out(tmp_path, {"a.jpg": JPEGS[0]}) / "a.jpg"

    def first(make, name):
        converted(Items(make), tmp_path / name, shuffle=False)
        return next(iter(shards.Stream(tmp_path / name).decode("rgb8")))

    pair = first(lambda n: (Image.open(path), Image.new("L", (8, 6), 7)), "pair")
    assert "jpg" in pair and pair["mask.png"].tolist() == [[7] * 8] * 6
    tensors = first(lambda n: (torch.ones(2), torch.tensor(4)), "tensors")
    assert (tensors["npy"].tolist(), tensors["cls"]) == ([1, 1], 4)
    named = first(lambda n: {"caption": "a", "score": 0.5, "label": 2, "id": 9}, "named")
    assert [named[f] for f in ("txt", "score.json", "cls", "id.cls")] == ["a", 0.5, 2, 9]
    failing = Items(lambda n: 1 // (n - 1))
    assert "dataset[1]: it raised ZeroDivisionError" in refused(failing, tmp_path / "bad")
    assert len(converted(failing, tmp_path / "rest", on_error="skip")) == 2
