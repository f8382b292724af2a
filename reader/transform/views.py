"""Several views of one image, as a sample holds them and as a batch does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


class Views(list[Any]):
    """The views of one sample. They are collated into a list with one tensor for each view."""


@dataclass(frozen=True)
class StackedViews:
    """A column whose views have been written straight into those tensors."""

    tensors: list[torch.Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, row: int) -> Views:
        return Views(tensor[row].clone() for tensor in self.tensors)

    def __iter__(self) -> Iterator[Views]:
        return map(self.__getitem__, range(len(self)))
