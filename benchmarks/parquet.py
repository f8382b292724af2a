"""Parquet read where it lies, beside `datasets` and litdata, from MinIO and its bounds."""

import os
import socket
import socketserver
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import shards
from benchmarks import tables
from benchmarks.inputs import Inputs
from benchmarks.latency import DELAY_SECONDS, Slow, serving
from benchmarks.loaders import PARQUET_FILES
from benchmarks.measuring import Result, cells, in_turn, measure, preload
from benchmarks.reporting import OURS
from benchmarks.works import s3_server, upload
from shards.cli.demo.server import FileServer

_PHOTO_FIELDS = {"fields": ("image", "label"), "batch_size": 64}


def _first_file(folder: Path) -> Path:
    folder.mkdir()
    return folder / "0.parquet"


def _repeat(file: Path, folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    for number in range(file.parent == folder, count):
        os.link(file, folder / f"{number}.parquet")


def _write_photos(inputs: Inputs) -> int:
    """Photos as `datasets` writes them today and did earlier. Returns how many an epoch has."""
    datasets, originals = import_module("datasets"), sorted(inputs.photos.iterdir())
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=1000)}
    paths = [originals[n % len(originals)] for n in range(inputs.scaled(1000, 100))]
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
        "label": list(range(len(paths))),
    }
    made = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    made.to_parquet(indexed := _first_file(inputs.scratch / "crops"))
    plain = _first_file(inputs.scratch / "groups of 100")
    pq.write_table(made.data.table, plain, 100, use_dictionary=False)
    for file in (indexed, plain):
        _repeat(file, file.parent, PARQUET_FILES)
    return PARQUET_FILES * len(paths)


def _write_rows(inputs: Inputs) -> int:
    count = inputs.scaled(1_000_000, 50_000)
    tables.make(file := _first_file(inputs.scratch / "rows"), count)
    _repeat(file, file.parent, PARQUET_FILES)
    return PARQUET_FILES * count


class _Delaying(socketserver.BaseRequestHandler):
    """Passes a connection on to MinIO, and holds back each request."""

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.target)) as target:
            for end in (target, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_relay, args=(target, self.request, 0), daemon=True).start()
            _relay(self.request, target, DELAY_SECONDS)


def _relay(source: socket.socket, target: socket.socket, delay: float) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            if delay:
                time.sleep(delay)
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_RDWR)


def _epoch(loader: str, work: str, count: int) -> Result:
    module = "litdata_parquet" if loader == "litdata" else "parquet"
    return measure(module, f"{loader}_{work}", work, epoch=None if loader == OURS else count)


def rates(inputs: Inputs) -> dict[str, Any]:
    """Samples a second, from the path on and with no cache. The servers share the cores."""
    preload("parquet", "litdata_parquet")
    photos, rows, folder = _write_photos(inputs), _write_rows(inputs), inputs.scratch
    import_module("litdata").index_parquet_dataset(str(folder / "crops"), str(folder / "crops"))
    with s3_server(inputs) as server:
        for work in ("crops", "rows"):
            upload(server, work, {f"data/{path.name}": path for path in (folder / work).iterdir()})
        crops = {n: partial(_epoch, n, "crops", photos) for n in (OURS, "datasets", "litdata")}
        found = {
            "Photos to crops": cells(in_turn(crops, inputs.rounds, once=["datasets"])),
            "Table rows": {n: _epoch(n, "rows", rows)["rate"] for n in (OURS, "datasets")},
        }
        proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Delaying)
        proxy.target = server.port
        with serving(proxy) as url:
            os.environ["AWS_ENDPOINT_URL"] = url
            slow = _epoch(OURS, "crops", photos)
        found["Photos to crops, with 50 ms on each request"] = {OURS: slow["rate"]}
    return {"Samples a second, from Parquet on MinIO": found}


def _opening(folder: Path, kind: str, count: int) -> dict[str, float]:
    """The seconds for many files, on a web server that waits before each answer."""
    _repeat(folder / kind / "0.parquet", many := folder / f"many {kind}", count)
    with serving(FileServer(many, Slow)) as url:
        result = measure("parquet", "opening", f"{url}/{{0..{count - 1}}}.parquet")
    return {"Seconds to open": result["first_seconds"], "With a Stream planned": result["seconds"]}


def _fetched(folder: Path, leaves: tuple[str, ...], **options: Any) -> float:
    """What eight ranks fetch, over the bytes of the wanted columns."""
    data, wanted, fetched = shards.Dataset(folder), 0, 0
    for file in map(pq.read_metadata, folder.glob("*.parquet")):
        groups = map(file.row_group, range(file.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(file.num_columns))
        wanted += sum(c.total_compressed_size for c in chunks if c.path_in_schema in leaves)
    for rank in range(8):
        stream = shards.Stream(data, shuffle=True, rank=rank, world_size=8, **options)
        for _ in (loader := shards.Loader(stream)):
            pass
        fetched += loader.stats.bytes_fetched
    return fetched / wanted


def bounds(inputs: Inputs) -> dict[str, Any]:
    """Opening many files, what the ranks fetch, and the memory with large row groups."""
    folder, count, size = inputs.scratch, inputs.scaled(1000, 10), inputs.scaled(500)
    _write_photos(inputs)
    _write_rows(inputs)
    photos = pq.read_table(folder / "crops")
    photos = photos[: len(photos) * size * 10**6 // photos.nbytes]
    huge = _first_file(folder / "huge")
    pq.write_table(photos, huge, len(photos), use_dictionary=False, write_batch_size=16)
    _repeat(huge, huge.parent, 4)
    del photos
    kinds = {"crops": "Photos with page indexes", "groups of 100": "Photos in row groups of 100"}
    opened = {title: _opening(folder, kind, count) for kind, title in kinds.items()}
    leaves, columns = ("image.bytes", "label"), ("i1", "c1", "clicked")
    fetched = {title: _fetched(folder / k, leaves, **_PHOTO_FIELDS) for k, title in kinds.items()}
    # With this window each rank has a lane.
    fetched["Rows, 3 of 40 columns, with a window of 2 GiB"] = _fetched(
        folder / "rows", columns, columns=list(columns), batch_size=8192, window="2GiB"
    )
    kinds |= {"huge": f"Photos in row groups of {size} MB", "rows": "Rows, a row group a file"}
    memory = {
        title: measure("parquet", "memory", str(folder / kind))["added_bytes"] / 1e6
        for kind, title in kinds.items()
    }
    return {
        f"{count:,} Parquet files, on a web server that adds 50 ms": opened,
        "What eight ranks fetch of Parquet, over the wanted columns": fetched,
        "MB by which Parquet raises a rank's peak memory": memory,
    }
