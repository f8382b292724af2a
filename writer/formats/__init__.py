"""The formats that `convert` reads. To add one, add a module here that makes a `Format`.

No format imports another. What two of them share lies in `files/`, `tables/` or `annotations/`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from shards.format.media import Medium

from ..files.source_files import Files
from ..options import Options
from ..source import Source


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """One way to read files. `read` says in `files.account` what becomes of each."""

    name: str
    # Lower numbers are tried first, so annotations come before the images and tables they claim.
    priority: int
    evidence: str  # What `recognise` looks for, as the reason why the format was chosen.
    recognise: Callable[[Files, Options], bool]
    read: Callable[[Files, Options], Source]
    options: Collection[str] = ()  # The options that it takes, besides those that all formats take.
    # The files that later formats must ignore once this one has recognised the source.
    claimed: Callable[[Files, Options], Collection[str]] = lambda files, options: ()
    medium: Medium | None = None  # If each file of this medium is a sample by itself.
    media_only: bool = False  # Whether media files alone make it, so that archives may hold more.


@cache
def by_name() -> dict[str, Format]:
    """Return every format, in the order of their priorities."""
    modules = (
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    )
    found = [each for module in modules for each in vars(module).values() if type(each) is Format]
    return {each.name: each for each in sorted(found, key=lambda each: each.priority)}
