"""The comparison with other loaders: small samples, photos, and photos from a bucket."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import samples
from benchmarks.inputs import Inputs
from benchmarks.measuring import Result, cells, in_turn, measure, preload
from benchmarks.reporting import OURS, RATES
from tests.support.servers import S3Server

_FORMATS = [OURS, "webdataset", "litdata", "mosaic", "lancedb"]
_TEXTS, _PHOTOS = 500_000, 8000
_NO_CORE = {"SHARDS_NO_CORE": "1"}
_COSTS, _TRAINER = "Sizes and waits", "Beside a trainer"


@dataclass(frozen=True)
class Copies:
    """The same samples in each loader's format. They are texts, unless `photos` is given."""

    folder: Path
    count: int
    photos: Path | None = None

    def path(self, loader: str) -> Path:
        return self.folder / loader

    def _count(self, loader: str) -> int:
        """webdataset would take a minute to write all the texts."""
        return self.count // 10 if loader == "webdataset" and not self.photos else self.count

    def write(self, loader: str, *more: Any) -> Result:
        dst, count = self.path(loader), self._count(loader)
        (whole := self.folder / f"{loader}.whole").unlink(missing_ok=True)
        shutil.rmtree(dst, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.photos and not self.path("torchvision").exists():
            samples.repeat_photos(self.photos, self.path("torchvision"), count)
        what = ("write_photos", self.path("torchvision")) if self.photos else ("write_small", count)
        seconds = measure(loader, *what, str(dst), *more)["seconds"]
        size = sum(path.stat().st_size for path in self.files(loader))
        if loader == "mosaic":  # Its first epoch would otherwise pay for this.
            measure(loader, "unpack", str(dst))
        whole.touch()
        return {"rate": count / seconds, "bytes": size / count}

    def files(self, loader: str) -> list[Path]:
        return [path for path in self.path(loader).rglob("*") if path.is_file()]

    def prepare(self, *loaders: str) -> None:
        """Write the copies that no earlier part has, and bring all into the page cache."""
        for loader in loaders:
            if not (self.folder / f"{loader}.whole").exists():
                self.write(loader)
            self._warm(loader)

    def _warm(self, loader: str) -> None:
        for path in self.files(loader):
            path.read_bytes()

    def read(
        self,
        function: str,
        loaders: Sequence[str],
        rounds: int = 1,
        once: Collection[str] = (),
        bucket: str | None = None,
        **options: Any,
    ) -> dict[str, list[Result]]:
        """Time an epoch of each loader. The peers may be cut off, and ours runs to its end.

        So does webdataset's, since it speeds up late and an estimate would be up to 16% too low.
        """
        whole = [OURS] if options.get("memory") else [OURS, "webdataset"]

        def run(loader: str) -> Result:
            if not bucket:
                self._warm(loader)
            url = f"s3://{bucket}/{loader}" if bucket else str(self.path(loader))
            count = samples.ROWS_READ if function == "rows" else self._count(loader)
            epoch = None if loader in whole else count
            return measure(loader, function, url, epoch=epoch, **options)

        return in_turn({loader: partial(run, loader) for loader in loaders}, rounds, once)


def shared_photos(inputs: Inputs) -> Copies:
    return Copies(inputs.shared / "photos", inputs.scaled(_PHOTOS, 256), inputs.photos)


@contextmanager
def s3_server(inputs: Inputs) -> Iterator[S3Server]:
    """MinIO on loopback, as the endpoint of every S3 client from now on."""
    with S3Server(inputs.scratch / "s3") as server:
        os.environ.update(AWS_ENDPOINT_URL=server.endpoint, S3_ENDPOINT_URL=server.endpoint)
        yield server


def upload(server: S3Server, bucket: str, files: dict[str, Path]) -> None:
    """Make a public bucket with these keys."""
    server.create_public_bucket(bucket)
    put = partial(server.client().put_object, Bucket=bucket)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: put(Key=key, Body=files[key].read_bytes()), files))


def _trainer_rows(work: str, found: dict[str, list[Result]]) -> dict[str, Any]:
    return {
        f"{work}, {name}": {
            "Samples a second": result["rate"],
            "The trainer keeps, %": 100 * result["trainers_pace"],
        }
        for name, (result,) in found.items()
    }


def small(inputs: Inputs) -> dict[str, Any]:
    """Writing and reading texts of 660 bytes."""
    preload(*_FORMATS)
    data, rounds = Copies(inputs.scratch, inputs.scaled(_TEXTS, 10_000)), inputs.rounds
    writers = {loader: partial(data.write, loader) for loader in _FORMATS}
    written = in_turn(writers, rounds, once=["webdataset", "litdata"])
    single = data.read("small", _FORMATS, rounds, once=["webdataset", "mosaic", "lancedb"])
    batches = data.read("batches", _FORMATS, rounds, once=["mosaic", "lancedb"])
    indexed = [loader for loader in _FORMATS if loader != "webdataset"]
    rows, resumed = data.read("rows", indexed), data.read("resume", indexed)
    beside = data.read("batches", [OURS, "litdata"], trainer=True)
    return {
        RATES: {
            "Small samples one by one, one process": cells(single),
            "Small samples in batches of 256": cells(batches),
            "Small samples by row, in random order": cells(rows),
            "Writing small samples, one process": cells(written),
        },
        _COSTS: {
            "Bytes on disk for a small sample": cells(written, "bytes"),
            "Seconds to the first batch, small": cells(batches, "first_seconds"),
            "Seconds to resume at 90%, small": cells(resumed, "seconds"),
        },
        _TRAINER: _trainer_rows("Small samples in batches", beside),
    }


def photos(inputs: Inputs) -> dict[str, Any]:
    """Converting photos, and reading them from the disk."""
    decoders = [*_FORMATS, "dali", "torchvision"]
    preload(*decoders)
    data, rounds = shared_photos(inputs), inputs.rounds
    written = in_turn({loader: partial(data.write, loader) for loader in decoders[:-1]})
    jpegs = data.read("jpegs", _FORMATS, rounds, once=["webdataset", "mosaic"])
    crops = data.read("crops", decoders, rounds, once=["webdataset", "mosaic"])
    reduced = Copies(inputs.scratch, data.count // 2, inputs.photos)
    reduced.write(OURS, 320)
    own_crops = partial(measure, OURS, "crops", str(data.path(OURS)))
    beside = data.read("crops", [OURS, "litdata"], trainer=True)
    beside[f"{OURS} with no worker"] = [own_crops(0, epoch=data.count, trainer=True)]
    beside[f"{OURS} with one worker"] = [own_crops(1, epoch=data.count, trainer=True)]
    alone = {
        "Crops a second, written with --max-side 320": cells(reduced.read("crops", [OURS], rounds)),
        "Crops a second, without the core": {
            OURS: own_crops(epoch=data.count, variables=_NO_CORE)["rate"]
        },
    }
    memory = data.read("crops", decoders, memory=True)
    alone["Peak MB, crops with 8 workers"] = {OURS: own_crops(8, memory=True)["peak_bytes"] / 1e6}
    return {
        RATES: {
            "JPEG bytes, undecoded": cells(jpegs),
            "JPEG to a random 224 crop": cells(crops),
            "Converting an image folder": cells(written),
        },
        _COSTS: {
            "Bytes on disk for a photo": cells(written, "bytes"),
            "Seconds to the first batch, crops": cells(crops, "first_seconds"),
            "Peak MB, crops": cells(memory, "peak_bytes", 1e6),
        },
        _TRAINER: _trainer_rows("Crops", beside),
        "Other set-ups": alone,
    }


def photos_from_s3(inputs: Inputs) -> dict[str, Any]:
    """No loader has a cache when it starts. MinIO shares the machine's cores."""
    preload(*_FORMATS)
    (data := shared_photos(inputs)).prepare(*_FORMATS)
    files = (path for loader in _FORMATS for path in data.files(loader))
    # Mosaic's unpacked copy stays behind.
    keys = {str(path.relative_to(data.folder)): path for path in files if path.suffix != ".mds"}
    with s3_server(inputs) as server:
        upload(server, "data", keys)
        crops = data.read("crops", _FORMATS, inputs.rounds, ["webdataset", "mosaic"], bucket="data")
    return {
        RATES: {"Crops from MinIO, cold": cells(crops)},
        _COSTS: {"Seconds to the first batch, MinIO": cells(crops, "first_seconds")},
    }


def growth(inputs: Inputs) -> dict[str, Any]:
    """Whether the rate, the waits and the memory hold with ten times the samples."""
    rows = {}
    for count in (inputs.scaled(_TEXTS, 10_000) * times for times in (1, 10)):
        url = str(inputs.scratch / str(count))
        measure(OURS, "write_small_in_parallel", count, url)
        resumed, epoch = measure(OURS, "resume", url), measure(OURS, "batches", url, memory=True)
        rows[f"{count:,}"] = {
            "In batches, a second": epoch["rate"],
            "Seconds to the first batch": epoch["first_seconds"],
            "Seconds to resume at 90%": resumed["seconds"],
            "Peak MB": epoch["peak_bytes"] / 1e6,
        }
    return {"Small samples": rows}
