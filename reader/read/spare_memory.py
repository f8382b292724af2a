"""Large buffers that are used again, since new memory costs a fault for every page."""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

_MOST_SPARES = 4
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 32 << 20  # `malloc` reuses smaller ones by itself.


class SpareMemory:
    """Gives out buffers to any thread, and keeps a few of those that nothing refers to any more."""

    def __init__(self) -> None:
        self._spares: deque[np.ndarray] = deque(maxlen=_MOST_SPARES)

    def take(self, size: int) -> memoryview:
        """`size` writable bytes, with any contents."""
        if not _LEAST_BYTES <= size <= _MOST_BYTES:
            return np.empty(size, np.uint8).data
        whole = None
        with suppress(IndexError):
            whole = self._spares.pop()
        if whole is None or not size <= len(whole) <= size + size // 4:
            whole = np.empty(size + size // 8, np.uint8)  # So that a slightly larger one fits too.
        weakref.finalize(used := whole[:size], self._spares.append, whole)
        return used.data

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareMemory, ()
