"""Streaming datasets for PyTorch: every sample once, every rank in step, exact resume.

Names are imported on first use, so that writing and inspecting data never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shards.errors import ShardsError as ShardsError
    from shards.reader.collate import pad_collate as pad_collate
    from shards.reader.crops import CenterCrop as CenterCrop
    from shards.reader.crops import FitBucket as FitBucket
    from shards.reader.crops import RandomResizedCrop as RandomResizedCrop
    from shards.reader.crops import Resize as Resize
    from shards.reader.dataset import Dataset as Dataset
    from shards.reader.dataset import concat as concat
    from shards.reader.loader import Loader as Loader
    from shards.reader.mixing import mix as mix
    from shards.reader.plan.options import AspectBuckets as AspectBuckets
    from shards.reader.plan.options import Buckets as Buckets
    from shards.reader.stream import Stream as Stream
    from shards.writer.conversion import convert as convert
    from shards.writer.mapping import write as write
    from shards.writer.parts import commit as commit
    from shards.writer.sequential import Writer as Writer

_HOMES = {
    "AspectBuckets": "reader.plan.options",
    "Buckets": "reader.plan.options",
    "CenterCrop": "reader.crops",
    "Dataset": "reader.dataset",
    "FitBucket": "reader.crops",
    "Loader": "reader.loader",
    "RandomResizedCrop": "reader.crops",
    "Resize": "reader.crops",
    "ShardsError": "errors",
    "Stream": "reader.stream",
    "Writer": "writer.sequential",
    "commit": "writer.parts",
    "concat": "reader.dataset",
    "convert": "writer.conversion",
    "mix": "reader.mixing",
    "pad_collate": "reader.collate",
    "write": "writer.mapping",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shards' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"shards.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
