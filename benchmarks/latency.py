"""One rank's rate from a web server that waits before each answer, and how soon `shards` starts."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import TCPServer
from statistics import median
from typing import Any

import shards
from benchmarks.inputs import Inputs
from benchmarks.reporting import OURS
from benchmarks.works import shared_photos
from shards.cli.demo.server import FileServer, RangeHandler

DELAY_SECONDS = 0.05


class Slow(RangeHandler):
    def do_GET(self) -> None:
        time.sleep(DELAY_SECONDS)
        super().do_GET()


@contextmanager
def serving(server: TCPServer) -> Iterator[str]:
    """Run a server in a process of its own, and give its URL."""
    server.socket.listen(512)
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
    process.start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        process.kill()
        server.server_close()


def _megabytes_per_second(url: str) -> float:
    stream = shards.Stream(url, batch_size=64, shuffle=True, collate=len)
    loader, start = shards.Loader(stream, num_workers=1), time.perf_counter()
    for _ in loader:
        pass
    return loader.stats.bytes_fetched / 1e6 / (time.perf_counter() - start)


def _start_up_seconds(*arguments: str) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    return median(seconds() for _ in range(5))


def measure(inputs: Inputs) -> dict[str, Any]:
    (data := shared_photos(inputs)).prepare(OURS)
    with serving(FileServer(data.path(OURS), Slow)) as url:
        rate = _megabytes_per_second(url)
    return {
        "Latency": {
            "MB a second for one rank, from a server that adds 50 ms": rate,
            "Seconds for `import shards`, with Python's start": _start_up_seconds(
                "-c", "import shards"
            ),
            "Seconds for `shards --help`": _start_up_seconds("-m", "shards", "--help"),
        }
    }
