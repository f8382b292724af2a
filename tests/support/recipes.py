"""Datasets and comparisons for the tests of recipes."""

import io
import json

import numpy as np
import torch
from PIL import Image

import shards
from shards.reader.recipes import build_loader
from tests.support.common import image_bytes

CATEGORIES = [{"id": 3, "name": "red"}, {"id": 7, "name": "green"}]
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def real_coco(real_data, tmp_path_factory):
    """The 50 COCO images, converted once for all test files."""
    folder = tmp_path_factory.getbasetemp() / "recipe-coco"
    if not folder.exists():
        shards.convert(real_data / "coco/annotations/instances_val2017.json", folder, workers=1)
    return folder


def real_photos(real_data, folder, count=21):
    """ImageNet photos in three made-up classes."""
    with shards.Writer(folder, metadata={"classes": ["a", "b", "c"]}) as writer:
        for n, path in enumerate(sorted(real_data.glob("imagenet/*.JPEG"))[:count]):
            writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": n % 3})
    return folder


def labelled(folder, labels, metadata=None):
    """Tiny images with these labels by key."""
    with shards.Writer(folder, metadata=metadata or {}) as writer:
        for seed, (key, label) in enumerate(labels.items()):
            sample = {"__key__": key, "png": image_bytes(seed=seed)}
            writer.write(sample if label is None else sample | {"cls": label})
    return folder


def thing(x, y, width, height, category_id=3, **more):
    """An annotation whose mask is the upper left half of its box."""
    triangle = [x, y, x + width, y, x, y + height]
    box = [x, y, width, height]
    return {"bbox": box, "category_id": category_id, "segmentation": [triangle], **more}


def scenes(folder, by_id, size=(48, 64), categories=CATEGORIES):
    """Black images by id, with each object's box painted in its category's colour."""
    with shards.Writer(folder, metadata={"categories": categories}) as writer:
        for image_id, objects in by_id.items():
            pixels, buffer = np.zeros((*size, 3), np.uint8), io.BytesIO()
            for each in objects:
                x, y, width, height = (max(int(value), 0) for value in each["bbox"])
                pixels[y : y + height, x : x + width, int(each["category_id"] == 7)] = 255
            Image.fromarray(pixels).save(buffer, "PNG")
            described = json.dumps({"image_id": image_id, "annotations": objects}).encode()
            sample = {"__key__": f"key {image_id}", "png": buffer.getvalue(), "json": described}
            writer.write(sample, columns={"num_objects": len(objects)})
    return folder


def one_batch(recipe, source, mode, **options):
    """A whole small dataset as one batch."""
    [batch] = build_loader(recipe, source, mode=mode, batch_size=1000, **options)
    return batch


def unnormalised(images):
    return (images * DEVIATION + MEAN) * 255


def assert_same_batches(some, others):
    assert len(some) == len(others) > 0
    for one, other in zip(some, others, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            same = (
                torch.equal(value, other[name]) if torch.is_tensor(value) else value == other[name]
            )
            assert same, name
