"""Running a function over many items, on this machine's cores or on a Ray cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from shards import fork
from shards.errors import OptionError, ShardsError, WorkerError

T = TypeVar("T")
R = TypeVar("R")

_RAY_RETRIES = 5  # Of a task whose worker or machine dies.
_PATIENCE_SECONDS = 30.0  # For workers to end. After a failure, tasks that finish in it are kept.

_MAIN_GUARD = ' On this system, a script must write under `if __name__ == "__main__":`.'

_function: Callable[[Any], Any]  # Set once in each worker, not sent again with every item.


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_order(
    function: Callable[[T], R], items: Iterable[T], workers: int | None
) -> Generator[R, None, None]:
    """Yield function(item) for each item, computed by a pool of processes a few items ahead."""
    items, workers = iter(items), workers or cores()
    first = list(islice(items, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:
        yield from map(function, chain(first, items))
        return
    # A fork starts at once, and does not run the caller's script a second time.
    context = fork.guarded(multiprocessing.get_context("fork" if sys.platform == "linux" else None))
    pool = ProcessPoolExecutor(len(first), context, _start, (function,))
    patience = _PATIENCE_SECONDS
    try:
        try:
            running: deque[Future[R]] = deque(pool.submit(_run, item) for item in first)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise OptionError(
                f"On this system the function is sent to other processes, but it cannot be "
                f"pickled: {error}. Define it at the top of a module, or set workers=1."
            ) from None
        del first
        for item in items:
            running.append(pool.submit(_run, item))
            if len(running) > workers + workers // 4:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        guard = "" if context.get_start_method() == "fork" else _MAIN_GUARD
        raise WorkerError(
            "A worker process died, perhaps for lack of memory. Run it again with fewer workers."
            + guard
        ) from None
    except KeyboardInterrupt:
        patience = 0
        raise
    finally:
        _shut_down(pool, patience)


def _shut_down(pool: Any, patience_seconds: float) -> None:
    """Let the workers end, and kill those that take too long. `shutdown` would wait for ever."""
    workers, manager = list(pool._processes.values()), pool._executor_manager_thread
    results = pool._result_queue._writer
    pool.shutdown(wait=False, cancel_futures=True)
    try:
        if manager:
            manager.join(patience_seconds)
    finally:
        for worker in workers:
            worker.kill()
        results.close()  # Or the manager would wait for the rest of a result that was half sent.
        for each in [manager] if manager else workers:
            each.join()


def on_ray(
    function: Callable[[T], R], items: Iterable[T], workers: int | None
) -> Generator[R, None, None]:
    """The same on the Ray cluster that is connected or that RAY_ADDRESS names, else a local one."""
    ray = _connected_ray()
    remote: Any = ray.remote(max_retries=_RAY_RETRIES)(lambda function, item: function(item))
    shared = ray.put(function)
    running: deque[Any] = deque()
    try:
        for item in items:
            running.append(remote.remote(shared, item))
            # More than it can run, so that a cluster that scales sees a reason to.
            while len(running) >= (workers or 2 * ray_cores()):
                yield ray.get(running.popleft())
        while running:
            yield ray.get(running.popleft())
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), ShardsError):
            raise cause from error
        raise ShardsError(f"A task failed on Ray: {error} Run it again.") from error
    finally:
        for task in running:
            ray.cancel(task)


def ray_cores() -> float:
    """How many cores the Ray cluster has now."""
    return float(_connected_ray().cluster_resources().get("CPU", 1))


def _connected_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise OptionError("The engine 'ray' needs the extra: shardstream[ray].") from None
    if not ray.is_initialized():
        ray.init()
    return ray


ENGINES: dict[str, Callable[..., Generator[Any, None, None]]] = {"local": in_order, "ray": on_ray}


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(item: Any) -> Any:
    return _function(item)
