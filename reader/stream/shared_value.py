"""A value that a process shares with its own DataLoader workers, even those already running."""

import mmap
import os
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import torch
from torch.utils.data import get_worker_info

from shards.errors import StateError

T = TypeVar("T")

_LENGTH_BYTES = 4
_BYTES = 1 << 20

_alive: WeakValueDictionary[int, "SharedValue[Any]"] = WeakValueDictionary()


class SharedValue(Generic[T]):
    """Holds one value. Workers see their parent's latest, and any other process has its own.

    Memory is shared only when a process is started. So ranks that were forked from one parent do
    not share theirs, and without workers nothing needs room in /dev/shm.
    """

    def __init__(self, kind: Any, value: T) -> None:
        self._kind, self._value = kind, value
        self._owner = 0  # The process that made the memories.
        self._memories: dict[str, Any] = {}  # By the way in which workers are started.
        _alive[id(self)] = self

    def put(self, value: T) -> None:
        self._value = value
        if self._owner == os.getpid() and self._memories:
            data = msgspec.msgpack.encode(value)
            message = np.frombuffer(len(data).to_bytes(_LENGTH_BYTES) + data, np.uint8)
            for memory in map(np.asarray, self._memories.values()):
                if len(message) > len(memory):
                    raise StateError("The position has too long a history of changed layouts.")
                memory[: len(message)] = message
        elif get_worker_info() is not None:  # A wrapper in the worker has chosen for itself.
            self._memories = {}

    def get(self) -> T:
        if get_worker_info() is None or not self._memories:
            return self._value
        memory = np.asarray(next(iter(self._memories.values())))
        size = int.from_bytes(memory[:_LENGTH_BYTES].tobytes())
        return msgspec.msgpack.decode(memory[_LENGTH_BYTES:][:size].tobytes(), type=self._kind)

    def __getstate__(self) -> dict[str, Any]:
        memories = {"spawn": self._shared("spawn")} if get_spawning_popen() else {}
        return vars(self) | {"_value": self.get(), "_owner": 0, "_memories": memories}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _alive[id(self)] = self

    def _shared(self, way: str) -> Any:
        """The memory for the workers that this process starts in one way."""
        if self._owner != os.getpid():
            self._value, self._memories, self._owner = self.get(), {}, os.getpid()
        if way not in self._memories:
            self._memories[way] = (
                np.frombuffer(mmap.mmap(-1, _BYTES), np.uint8)
                if way == "fork"
                else torch.empty(_BYTES, dtype=torch.uint8).share_memory_()
            )
            self.put(self._value)
        return self._memories[way]


def _share_before_a_fork() -> None:
    if get_worker_info() is None:
        for reference in _alive.valuerefs():
            if (value := reference()) is not None:
                value._shared("fork")


os.register_at_fork(before=_share_before_a_fork)
