"""The files of a source, wherever they lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shards.errors import NotFoundError
from shards.storage import Entry, Storage, open_storage
from shards.writer.sources.base import Options


@dataclass(frozen=True, kw_only=True)
class Files:
    """The files that SRC names. Read them with `storage.read(name)` or `storage.open(name)`."""

    storage: Storage  # The folder that holds them all. Other files in it can be read too.
    entries: list[Entry]  # Sorted by name, without hidden files.


@contextmanager
def open_files(src: Any, options: Options) -> Iterator[Files]:
    """List a file or a folder."""
    storage = open_storage(src, options.storage_options)
    try:
        size = storage.size("")
    except NotFoundError:
        yield Files(storage=storage, entries=sorted(storage.list()))
    else:
        folder, _, name = storage.url().rpartition("/")
        parent = open_storage(folder or "/", options.storage_options)
        yield Files(storage=parent, entries=[Entry(name, size, "")])
