"""webdataset on plain tars, with batches formed in the workers as its guide advises."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import webdataset as wds
from torchvision.transforms import v2

from benchmarks import samples
from benchmarks.loaders import CROP_BATCH, SIDE, SMALL_BATCH, WORKERS
from shards.storage import open_storage


def _write(rows: Iterable[dict[str, Any]], dst: str) -> None:
    os.makedirs(dst)
    # Without mtime=0, it spends two more tar records on each member.
    with wds.ShardWriter(f"{dst}/%06d.tar", maxsize=24 << 20, mtime=0, verbose=0) as writer:
        for row in rows:
            writer.write(row)
    Path(dst, "tars.json").write_text(json.dumps(sorted(os.listdir(dst))))


def write_small(count: int, dst: str) -> None:
    _write(({"__key__": k, "txt": text, "cls": n} for k, text, n in samples.small(count)), dst)


def write_photos(folder: Path, dst: str) -> None:
    rows = samples.photos(folder)
    _write(({"__key__": k, "jpg": path.read_bytes(), "cls": n} for k, path, n in rows), dst)


def tars(url: str) -> list[str]:
    return [f"{url}/{name}" for name in json.loads(open_storage(url).read("tars.json"))]


def shuffled(url: str) -> Any:
    # It has no S3 client. The bucket is public, so curl fetches the tars.
    urls = [tar.replace("s3:/", os.environ.get("AWS_ENDPOINT_URL", "")) for tar in tars(url)]
    return wds.WebDataset(urls, shardshuffle=100, empty_check=False).shuffle(1000)


def small(url: str) -> Iterator[int]:
    return (1 for _ in shuffled(url).decode())


def batches(url: str) -> Iterator[int]:
    pipeline = shuffled(url).decode().to_tuple("txt", "cls").batched(SMALL_BATCH)
    return (len(n) for _, n in wds.WebLoader(pipeline, batch_size=None, num_workers=WORKERS))


def jpegs(url: str) -> Iterator[int]:
    return (1 for _ in shuffled(url))


def crop_loader(url: str, workers: int, batch_size: int, **options: Any) -> Any:
    crop = v2.Compose([v2.RandomResizedCrop(SIDE), v2.PILToTensor()])
    pipeline = shuffled(url).decode("pil").to_tuple("jpg", "cls").map_tuple(crop, None)
    return wds.WebLoader(
        pipeline.batched(batch_size), batch_size=None, num_workers=workers, **options
    )


def crops(url: str) -> Iterator[int]:
    return (len(images) for images, _ in crop_loader(url, WORKERS, CROP_BATCH))
