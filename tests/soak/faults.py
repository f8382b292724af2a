"""Servers that fail now and then, and processes that are killed."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from shards.writer import leftovers
from tests.support.servers import S3_KEY, S3_SECRET, S3Proxy, WebServer


def die_once(marker):
    """Kill this process if the marker exists, and remove the marker."""
    with suppress(FileNotFoundError):
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def storage(chance, folder, s3_server, events):
    """Where to write, where to read, and the storage options, on a disk or an unreliable server."""
    kind, rate = chance.choice(["disk", "web", "s3"]), chance.choice([0, 0.03, 0.1])
    faults = type(chance)(chance.random())  # The servers' threads draw in no fixed order.

    def fails(*_):
        failing = faults.random() < rate
        events["failed requests"] += failing
        return failing

    def spoil(request):
        if not fails():
            return False
        if faults.random() < 0.5:
            request.send_error(faults.choice([429, 500, 503]))
        request.close_connection = True
        return True

    if kind == "disk":
        yield str(folder), str(folder), None
    elif kind == "web":
        with WebServer(folder) as server:
            server.intercept = spoil
            yield str(folder), server.url, None
    else:
        name = f"soak-{os.urandom(6).hex()}"
        s3_server.client().create_bucket(Bucket=name)
        with S3Proxy(s3_server) as proxy:
            proxy.refuse = proxy.lose_reply = fails
            keys = {"key": S3_KEY, "secret": S3_SECRET}
            yield f"s3://{name}", f"s3://{name}", {"endpoint_url": proxy.url, **keys}


@contextmanager
def cleaning(url, options, events):
    """Clean a dataset over and over in another thread."""
    ended = threading.Event()

    def clean():
        while not ended.is_set():
            leftovers.clean(url, remove=True, storage_options=options)
            events["cleanings"] += 1

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(clean)
        try:
            yield
        finally:
            ended.set()
        done.result()


def killed_and_rerun(job, marker):
    """Run a job in a process that it kills by `die_once`, and then run it here."""
    marker.touch()
    gc.collect()  # Or the child might collect an old Loader, whose workers are not its own.
    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode and not marker.exists()
    job()
