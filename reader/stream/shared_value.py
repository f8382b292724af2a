"""A message from a process to its DataLoader workers, even those that are already running."""

from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import torch

from shards.errors import StateError

T = TypeVar("T")

_BYTES = 1 << 16


class SharedValue(Generic[T]):
    """Holds one value in shared memory. The system frees that with its last user."""

    def __init__(self, kind: Any, value: T) -> None:
        self._kind = kind
        self._memory = torch.empty(_BYTES, dtype=torch.uint8).share_memory_()
        self.put(value)

    def put(self, value: T) -> None:
        data = msgspec.msgpack.encode(value)
        if len(data) + 4 > _BYTES:
            raise StateError("The position has too long a history of changed layouts.")
        message = np.frombuffer(len(data).to_bytes(4) + data, np.uint8)
        self._memory.numpy()[: len(message)] = message

    def get(self) -> T:
        memory = self._memory.numpy()
        size = int.from_bytes(memory[:4].tobytes())
        return msgspec.msgpack.decode(memory[4 : 4 + size].tobytes(), type=self._kind)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Sent to a worker, the memory is still shared. Any other copy gets its own.
        vars(self).update(state)
        self._memory.share_memory_()
