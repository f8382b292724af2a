"""Digests that tell whether a rerun has the same input."""

import os
import pickle
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import xxhash

from shards.errors import OptionError

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError)


def of_values(values: Any) -> str:
    """Equal values give equal digests, unless they hold sets of text."""
    hashed = xxhash.xxh3_64()
    pickler = pickle.Pickler(SimpleNamespace(write=hashed.update), protocol=5)
    pickler.fast = True  # No memo, which would tell a shared object from an equal one.
    try:
        pickler.dump(values)
    except _UNPICKLABLE as error:
        raise OptionError(
            f"Items go to other processes, so they must be picklable and not hold themselves: "
            f"{error}. Pass paths or numbers, and open them in the function."
        ) from None
    return hashed.hexdigest()


def of_file(item: Any) -> tuple[int, int] | None:
    """The size and time of the local file that an item names, if it does."""
    if isinstance(item, str | os.PathLike):
        with suppress(OSError, ValueError):
            status = os.stat(item)
            return status.st_size, status.st_mtime_ns
    return None
