"""Source formats, one module each, and telling which one a source is.

A format's module has `recognise(files, options) -> bool`, `read(files, options) -> Source`, and
`OPTIONS`, the names of the options that it takes besides those that all do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from shards.checks import choice
from shards.writer.sources.base import Options, Source
from shards.writer.sources.files import open_files

FORMATS = ("coco", "images", "table")


@contextmanager
def read(src: Any, options: Options) -> Iterator[Source]:
    """Understand a source."""
    with open_files(src, options) as files:
        name = choice("format", options.format or "table", FORMATS)
        yield import_module(f"{__name__}.{name}").read(files, options)
