"""Running tasks on this machine's cores."""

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

from shards.errors import ShardsError
from shards.writer.tasks import Job, Outcome, Task, run

_job: Job  # Set once in each worker, so that it is not sent again with every task.


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_locally(
    job: Job, tasks: Iterable[Task], workers: int, unclaimed: Callable[[Outcome], None]
) -> Generator[Outcome, None, None]:
    """Yield the tasks' outcomes in order. Those that a failure cuts off go to `unclaimed`."""
    tasks = iter(tasks)
    first = list(islice(tasks, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:
        yield from (run(job, task) for task in chain(first, tasks))
        return
    # A fork starts at once, and does not run the caller's script a second time.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(len(first), context, initializer=_start, initargs=(job,))
    running: deque[Future[Outcome]] = deque(pool.submit(_run, task) for task in first)
    del first
    try:
        for task in tasks:
            running.append(pool.submit(_run, task))
            if len(running) > workers + workers // 4:
                yield running[0].result()
                running.popleft()
        while running:
            yield running[0].result()
            running.popleft()
    except BrokenProcessPool:
        raise ShardsError(
            "A worker process died, perhaps for lack of memory. Try fewer workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
        for future in running:
            if not future.cancelled() and future.exception() is None:
                unclaimed(future.result())


def _start(job: Job) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Task) -> Outcome:
    return run(_job, task)
