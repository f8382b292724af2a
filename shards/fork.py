"""Forking workers from a process that has other threads, which a child does not get.

Three things can hang such a child:

1. Its garbage collector frees one of the parent's objects, which then waits for its threads. PyAV's
   decoders and filters do so. So a worker never collects what it has inherited. That also keeps
   it from writing to, and so copying, all of the parent's objects.
2. In Python 3.11, it hangs inside `fork` if a native thread was entering the interpreter at that
   moment. gloo's threads do so after each collective, which is just when an epoch's workers start.
   So a worker that does not report in time is replaced.
3. It needs a module that another thread was importing, and waits for that thread's lock. So the
   parent lets such imports finish first.
"""

import gc
import multiprocessing
import signal
import threading
import time
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext, ForkContext, ForkProcess
from multiprocessing.popen_fork import Popen
from typing import Any

from shards.errors import WorkerError

_START_TIMEOUTS_SECONDS = (5, 10, 20, 40, 80)  # They grow, since the machine may only be slow.
_IMPORT_TIMEOUT_SECONDS = 30.0

_endless_imports: set[str] = set()  # A whole program may run within an import. It is awaited once.


class _Process(ForkProcess):
    _ends: tuple[Connection, Connection]

    @staticmethod
    def _Popen(process: Any) -> Popen:
        for timeout in _START_TIMEOUTS_SECONDS:
            _await_imports()
            parent, child = process._ends = multiprocessing.Pipe()
            with parent, child:
                forked = _fork_without_collecting(process)
                if wait([parent, forked.sentinel], timeout):
                    parent.send_bytes(b"go")
                    return forked
                forked.kill()
                forked.wait()
        raise WorkerError(
            "A worker hangs whenever it is forked, on something that another thread of this "
            "process holds. End that thread first, or work without worker processes."
        )

    def run(self) -> None:
        gc.freeze()
        gc.enable()
        while _imports_of_other_threads():  # One began just before the fork. Wait to be replaced.
            signal.pause()
        parent, child = self._ends
        parent.close()
        with child:
            child.send_bytes(b"here")
            child.recv_bytes()  # Until then it may be killed, so it must take no queue's lock.
        super().run()


def _fork_without_collecting(process: _Process) -> Popen:
    """The child starts with its collector off, since handlers of the fork run before `run` does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return Popen(process)
    finally:
        if was_enabled:
            gc.enable()


def _await_imports() -> None:
    deadline = time.monotonic() + _IMPORT_TIMEOUT_SECONDS
    while names := _imports_of_other_threads():
        if time.monotonic() > deadline:
            _endless_imports.update(names)
        time.sleep(0.01)


def _imports_of_other_threads() -> set[str]:
    locks = import_module("importlib._bootstrap")._module_locks.copy()
    owners = {name: getattr(lock(), "owner", None) for name, lock in locks.items()}
    others = {name for name, owner in owners.items() if owner not in (None, threading.get_ident())}
    return others - _endless_imports


class _Context(ForkContext):
    Process = _Process


def guarded(context: BaseContext | None) -> BaseContext:
    """The context, or the default one. If it forks, its children are safe from these hangs."""
    context = context or multiprocessing.get_context()
    return _Context() if type(context) is ForkContext else context
