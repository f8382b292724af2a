"""Checks of single arguments, with the message that each failure deserves."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any, TypeVar

from shards.errors import OptionError

T = TypeVar("T")

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a float, if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def choice(name: str, value: T, valid: Collection[T]) -> T:
    """Return `value`, if it is one of `valid`."""
    if value not in list(valid):
        raise OptionError(f"{name} must be one of {', '.join(map(str, valid))}; got {value!r}.")
    return value


def byte_size(name: str, value: int | str) -> int:
    """Return the bytes in a size such as 4096, "64MiB" or "1.5 GB"."""
    if not isinstance(value, str):
        return whole(name, value)
    match = _SIZE.fullmatch(value)
    if match is None:
        raise OptionError(f"{name} must be a size such as 4096, 64MiB or 1GB, got {value!r}.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return whole(name, int(float(number) * (1024 if binary else 1000) ** power))


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number of things for a message, such as "1 sample" or "1,200 samples"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def nearest(name: str, known: Sequence[str]) -> str:
    """Sentences that help whoever has given a name that is not among the known ones."""
    folded = {other.casefold(): other for other in known}
    near = [repr(folded[n]) for n in get_close_matches(str(name).casefold(), folded, 5, 0.5)]
    more = f" and {len(known) - 30:,} more" if len(known) > 30 else ""
    listed = f"It has {', '.join(known[:30])}{more}."
    return f"{listed} The nearest: {', '.join(near)}." if near else listed


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged it before."""
    logging.getLogger("shards").warning("%s", message)


def from_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of our extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise OptionError(
            f"This needs {module.partition('.')[0]} ({error}). "
            f"Install it with: pip install 'shardstream[{extra}]'"
        ) from None
