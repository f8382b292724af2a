"""Running a function over many items on this machine's cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from shards.errors import ShardsError

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]  # Set once in each worker, not sent again with every item.


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_order(
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Yield function(item) for each item, computed by a pool of processes a few items ahead."""
    items = iter(items)
    first = list(islice(items, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:
        yield from map(function, chain(first, items))
        return
    # A fork starts at once, and does not run the caller's script a second time.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(len(first), context, initializer=_start, initargs=(function,))
    try:
        running: deque[Future[R]] = deque(pool.submit(_run, item) for item in first)
        del first
        for item in items:
            running.append(pool.submit(_run, item))
            if len(running) > workers + workers // 4:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise ShardsError(
            "A worker process died, perhaps for lack of memory. Try fewer workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(item: Any) -> Any:
    return _function(item)
