"""Which epoch an iteration of a Stream gives, also when a plain DataLoader's workers make it.

Each iteration starts the next epoch, unless `set_epoch` has chosen one. An iteration's workers must
agree on that, and their parent must learn of it. So they keep a small record in a file that they
all inherit, and know one another by the seed that their DataLoader has given them.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from torch.utils.data import get_worker_info

from ..run.handover import MemoryFile

_RECORD_BYTES, _LENGTH_BYTES = 4096, 2
_REMEMBERED_ITERATIONS = 8

_counters: WeakValueDictionary[int, "EpochCounter"] = WeakValueDictionary()
_files: dict[int, MemoryFile] = {}  # By process id. One file holds all of a process's records.
_record_numbers = count()


class _Record(msgspec.Struct, array_like=True):
    choices: int = 0  # How often `set_epoch` was called.
    chosen: int = 0  # Its last argument.
    following: int = 0  # The epoch of the next iteration.
    # The latest iterations in workers: their seed, their epoch, and the workers that have joined.
    iterations: list[tuple[int, int, list[int]]] = []


class EpochCounter:
    """Counts a Stream's epochs. A process shares it with its own workers, and with no others."""

    def __init__(self, chosen: int | None = None) -> None:
        self._record = _Record() if chosen is None else _Record(1, chosen, chosen)
        self._owner = 0  # The process that has shared the record.
        self._shared: tuple[MemoryFile, int] | None = None  # The record's file and offset.
        # In a worker: the calls of `set_epoch` that it has seen, and the last epoch that it began.
        self._in_worker: tuple[int, int] | None = None
        _counters[id(self)] = self

    @property
    def choice(self) -> tuple[int, int]:
        """How often this process has called `set_epoch`, and its last argument."""
        return self._record.choices, self._record.chosen

    @property
    def following(self) -> int:
        """The epoch of the next iteration."""
        with self._locked_record() as record:
            return record.following

    def choose(self, epoch: int) -> None:
        """Set the epoch of the next iteration."""
        if get_worker_info() is not None:  # A call inside a worker affects only that worker.
            self._shared = None
        with self._locked_record() as record:
            record.choices, record.iterations = record.choices + 1, []
            record.chosen = record.following = epoch

    def begin(self) -> int:
        """Count an iteration that starts now, and return its epoch."""
        info = get_worker_info()
        with self._locked_record() as record:
            if info is None:
                epoch = record.following
            elif self._in_worker is None:
                epoch = _join_iteration(record, (info.seed - info.id) % 2**62, info.id)
            else:  # A persistent worker counts by itself, since the others may be ahead of it.
                choices, last = self._in_worker
                epoch = last + 1 if choices == record.choices else record.chosen
            if info is not None:
                self._in_worker = record.choices, epoch
            record.following = max(record.following, epoch + 1)
        return epoch

    def share(self) -> None:
        """Let the workers that this process starts from now on see the record."""
        if self._owner != os.getpid():
            if os.getpid() not in _files:
                _files[os.getpid()] = MemoryFile()
            self._shared = _files[os.getpid()], next(_record_numbers) * _RECORD_BYTES
            self._owner = os.getpid()

    @contextmanager
    def _locked_record(self) -> Iterator[_Record]:
        """Lock the shared record and read it, and write it back afterwards."""
        if self._shared is None or (get_worker_info() is None and self._owner != os.getpid()):
            yield self._record
            return
        descriptor, offset = self._shared[0].fileno(), self._shared[1]
        fcntl.lockf(descriptor, fcntl.LOCK_EX, _RECORD_BYTES, offset)
        try:
            data = os.pread(descriptor, _RECORD_BYTES, offset)
            if size := int.from_bytes(data[:_LENGTH_BYTES]):
                self._record = msgspec.msgpack.decode(data[_LENGTH_BYTES:][:size], type=_Record)
            yield self._record
            data = msgspec.msgpack.encode(self._record)
            os.pwrite(descriptor, len(data).to_bytes(_LENGTH_BYTES) + data, offset)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, _RECORD_BYTES, offset)

    def __getstate__(self) -> dict[str, Any]:
        if spawning := get_spawning_popen() is not None:
            self.share()
        with self._locked_record():
            return vars(self) | {"_owner": 0, "_shared": self._shared if spawning else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _counters[id(self)] = self


def _join_iteration(record: _Record, seed: int, worker: int) -> int:
    """Add a new worker to the iteration with its seed, and return that iteration's epoch.

    The first worker to ask begins the iteration.
    """
    for known_seed, epoch, workers in record.iterations[::-1]:
        if known_seed == seed:
            if worker in workers:  # The program has given a later iteration the same seed.
                break
            workers.append(worker)
            return epoch
    record.iterations.append((seed, record.following, [worker]))
    del record.iterations[:-_REMEMBERED_ITERATIONS]
    return record.following


def _share_before_a_fork() -> None:
    if get_worker_info() is None:
        for reference in _counters.valuerefs():
            if (counter := reference()) is not None:
                counter.share()


os.register_at_fork(before=_share_before_a_fork)
