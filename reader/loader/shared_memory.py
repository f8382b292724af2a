"""A worker's batches on their way to the trainer.

torch shares new memory for every tensor. That takes 0.5 ms for a small one, and for a batch of
photos the page faults cost a tenth as much as decoding it.
"""

from typing import Any

import numpy as np
import torch

_INLINE_BYTES = 128 << 10  # Up to here, a copy through the pipe is quickest.
_HEADER_BYTES = 64  # Of a slab. The first byte says that the trainer has yet to copy it.


class BatchSender:
    """Sends tensors through a few slabs of shared memory, each used again once it is copied out."""

    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []

    def packed(self, batch: Any) -> Any:
        """Something that unpickles as the batch. It must be unpickled only once."""
        if type(batch) is dict:
            return {name: self.packed(value) for name, value in batch.items()}
        if type(batch) is tuple:
            return tuple(map(self.packed, batch))
        if type(batch) is not torch.Tensor:
            return batch
        try:
            array = batch.numpy()
        except (TypeError, RuntimeError):  # NumPy has no form for some.
            return batch
        if batch.is_shared() or not array.flags.c_contiguous:
            return batch
        if array.nbytes <= _INLINE_BYTES:
            return _Call(torch.tensor, array)
        slab = self._claim(_HEADER_BYTES + array.nbytes)
        _contents(slab, array.shape, array.dtype)[...] = array
        return _Call(_received, slab, array.shape, array.dtype)

    def _claim(self, size: int) -> torch.Tensor:
        self._slabs.sort(key=len)
        free = [n for n, slab in enumerate(self._slabs) if not slab.numpy()[0]]
        if fitting := [n for n in free if len(self._slabs[n]) >= size]:
            slab = self._slabs[fitting[0]]
        else:
            if free:  # So that there are never more than were under way at once.
                del self._slabs[free[-1]]
            self._slabs.append(slab := torch.empty(size, dtype=torch.uint8).share_memory_())
        slab.numpy()[0] = 1
        return slab


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _contents(slab: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, slab.numpy(), _HEADER_BYTES)


def _received(slab: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
    array = _contents(slab, shape, dtype).copy()
    slab.numpy()[0] = 0
    return torch.from_numpy(array)
