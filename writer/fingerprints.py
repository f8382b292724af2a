"""Digests that tell whether a rerun has the same input and the same function."""

import functools
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import xxhash

from shards.errors import OptionError

_CONSTANT = (type(None), bool, int, float, str, bytes, tuple, os.PathLike)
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


def of_function(function: Any) -> str:
    """Its code and arguments, and the constants and functions of its own module that it uses."""
    return of_values(list(_traits(function, set())))


def _traits(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, functools.partial):
        for each in (value.func, *value.args, *sum(sorted(value.keywords.items()), ())):
            yield from _traits(each, seen)
    elif isinstance(value, MethodType):
        yield from _traits(value.__func__, seen)
        yield _of_state(value.__self__)
    elif isinstance(value, FunctionType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _function_traits(value, seen)
    elif callable(value) and isinstance(value.__call__, MethodType):
        yield from _traits(value.__call__, seen)
    else:
        yield _of_state(value)


def _function_traits(function: FunctionType, seen: set[int]) -> Iterator[str]:
    codes = list(_nested(function.__code__))
    for code in codes:
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        listed = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        yield repr((code.co_code, code.co_names, listed))
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield from _traits(default, seen)
    used = [function.__globals__.get(name) for code in codes for name in code.co_names]
    with suppress(ValueError):  # A cell that is still empty.
        used += [cell.cell_contents for cell in function.__closure__ or ()]
    for each in used:
        near = isinstance(each, FunctionType) and each.__module__ == function.__module__
        if near or isinstance(each, _CONSTANT):  # Lists and dicts are as often caches.
            yield from _traits(each, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _of_state(value: Any) -> str:
    try:
        return of_values(value)
    except OptionError:
        return type(value).__qualname__
