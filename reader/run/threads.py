"""Making steps in a thread beside the trainer, for samples that need no process."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

from shards.errors import WorkerError

T = TypeVar("T")

_CHECK_SECONDS = _EXIT_SECONDS = 1.0

_running: dict[threading.Thread, Callable[[], None]] = {}


def parcels(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """Lists of some items, after one by itself. The items before an error still come."""
    parcel: list[T] = []
    wanted = 1  # The first batch waits for no other.
    try:
        for item in items:
            parcel.append(item)
            del item
            if len(parcel) == wanted:
                yield parcel
                parcel, wanted = [], size
    except Exception:
        if parcel:
            yield parcel
        raise
    if parcel:
        yield parcel


def started(work: Callable[[], None], stop: Callable[[], None]) -> threading.Thread:
    """The reader's thread, which `stop` asks to end. A stalled server cannot hold up an exit."""

    def run() -> None:
        try:
            work()
        finally:
            del _running[threading.current_thread()]

    thread = threading.Thread(target=run, name="shards-reader", daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


@atexit.register
def _stop_all() -> None:
    """Python aborts if it has to end a thread that is inside torch, so let them end themselves."""
    deadline = monotonic() + _EXIT_SECONDS
    for thread, stop in list(_running.items()):
        if thread.is_alive():
            stop()
            thread.join(max(deadline - monotonic(), 0))


def in_a_thread(
    items: Generator[T, None, None], size: int, depth: int, timeout: float
) -> Generator[T, None, None]:
    """The same items, made up to `depth` parcels of `size` ahead. A `timeout` of 0 is none."""
    made: SimpleQueue[list[T] | BaseException | None] = SimpleQueue()
    permits: SimpleQueue[bool] = SimpleQueue()
    stopped = False

    def work() -> None:
        try:
            with closing(items):
                source = parcels(items, size)
                while permits.get() and not stopped:
                    made.put(next(source))
        except StopIteration:
            made.put(None)
        except BaseException as error:
            made.put(error)

    def stop() -> None:
        nonlocal stopped
        stopped = True
        permits.put(False)

    for _ in range(depth):
        permits.put(True)
    thread = started(work, stop)
    try:
        while (parcel := _next_from(made, thread, timeout)) is not None:
            if isinstance(parcel, BaseException):
                raise explained(parcel)
            permits.put(True)
            parcel.reverse()
            while parcel:
                yield parcel.pop()
    finally:
        stop()


def _next_from(made: SimpleQueue[T], thread: threading.Thread, timeout: float) -> T:
    start = monotonic()
    while not timeout or monotonic() - start < timeout:
        try:
            return made.get(timeout=min(timeout or _CHECK_SECONDS, _CHECK_SECONDS))
        except Empty:
            if not thread.is_alive() and made.empty():
                raise explained(None) from None
    raise WorkerError(f"The Loader timed out after {timeout} seconds without a batch.")


def explained(error: BaseException | None) -> BaseException:
    """The exception to raise in the trainer when the reader's thread has ended."""
    if isinstance(error, Exception):
        return error
    cause = "it belongs to the process that began this iteration" if error is None else repr(error)
    return WorkerError(
        f"The reader's thread has ended: {cause}. The position is kept in state_dict(), and the "
        "next iteration starts a new one."
    )
