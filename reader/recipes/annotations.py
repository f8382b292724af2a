"""The objects of a detection sample, and a whole dataset's as pycocotools wants them."""

import io
from collections import Counter
from contextlib import redirect_stdout
from typing import Annotated, Any

import msgspec
import numpy as np

from shards.errors import OptionError, SampleError
from shards.format.blocks import Sample

from ..dataset.dataset import Dataset
from .building import Source, open_source
from .common import vision

Id = int | float | str
# The limit keeps areas finite, and rasterising a polygon takes memory in step with its length.
Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class Object(msgspec.Struct):
    category_id: Id
    bbox: Annotated[list[Coordinate], msgspec.Meta(max_length=4)] | None = None
    iscrowd: bool | int | None = 0
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # Most of the text, and seldom needed.


class _Identified(msgspec.Struct):
    image_id: Id | None = None


class _Annotated(msgspec.Struct):
    annotations: list[Object]


def image_id_of(sample: Sample) -> Id:
    """The id in a sample's annotations. An image without any goes by its key."""
    found = decoded(sample["json"], _Identified).image_id if "json" in sample else None
    return sample["__key__"] if found is None else found


def objects_of(sample: Sample) -> list[Object]:
    """A sample's annotations that have a box."""
    objects = decoded(sample.get("json", b"{}"), _Annotated).annotations
    return [each for each in objects if len(each.bbox or ()) == 4]


def corners_of(objects: list[Object]) -> np.ndarray:
    """The boxes as (x1, y1, x2, y2) in pixels."""
    boxes = np.array([each.bbox for each in objects], np.float64).reshape(-1, 4)
    boxes[:, 2:] = boxes[:, :2] + boxes[:, 2:].clip(0)
    return boxes


def decoded(text: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise SampleError(f"its json does not hold annotations in COCO's terms ({error})") from None


def require_annotations(dataset: Dataset) -> None:
    if "json" not in dataset.fields:
        raise OptionError(
            f"{dataset!r} has no annotations. Convert a detection format, such as COCO or VOC."
        )


def coco_ground_truth(dataset: Source) -> Any:
    """Gather a detection dataset's annotations for pycocotools, without decoding an image.

    If only some image ids are numbers, all become text, because pycocotools sorts them.

    Args:
        dataset: A Dataset, a path or URL, or a list of them.

    Returns:
        A `pycocotools.coco.COCO`, for `COCOeval`.

    Example:
        >>> from shards.reader.recipes import coco_ground_truth
        >>> image_ids = coco_ground_truth("data/coco/val").getImgIds()
    """
    coco = vision("pycocotools.coco").COCO()
    dataset = open_source(dataset)
    require_annotations(dataset)
    sizes = dataset.index(["width", "height"]).to_pylist()
    images, listed = [], []
    for sample, size in zip(dataset, sizes, strict=True):
        try:
            objects_of(sample)  # For its checks.
            images.append({"id": image_id_of(sample), "file_name": sample["__key__"], **size})
        except SampleError as error:
            raise SampleError(f"Sample {sample['__key__']!r}: {error}. Filter it out.") from None
        listed.append(msgspec.json.decode(sample["json"])["annotations"])
    if any(isinstance(image["id"], str) for image in images):
        images = [image | {"id": str(image["id"])} for image in images]
    for image_id, count in Counter(image["id"] for image in images).most_common(1):
        if count > 1:
            raise OptionError(
                f"{count} images have the id {image_id!r}, so their detections cannot be told "
                "apart. Evaluate one dataset at a time."
            )
    annotations = [
        {"area": box[2] * box[3], "iscrowd": 0} | each | {"image_id": image["id"]}
        for image, own in zip(images, listed, strict=True)
        for each in own
        if len(box := each.get("bbox") or []) == 4
    ]
    # COCOeval takes the id 0 for "no match", and silently loses objects that share one.
    ids = {each["id"] for each in annotations if type(each.get("id")) is int and each["id"] > 0}
    if len(ids) < len(annotations):
        annotations = [each | {"id": number} for number, each in enumerate(annotations, 1)]
    used = dict.fromkeys(each["category_id"] for each in annotations)
    categories = dataset.metadata.get("categories") or [{"id": n, "name": str(n)} for n in used]
    coco.dataset = dict(info={}, images=images, annotations=annotations, categories=categories)
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco
