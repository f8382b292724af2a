"""Storage options that belong to an fsspec package, and may hold secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def for_retrying(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that are None. To these packages, `timeout=None` means the default."""
    return {name: value for name, value in options.items() if value is not None}


def for_package(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for an fsspec file system that is not shared with other callers."""
    theirs = {name: value for name, value in options.items() if name != "retries"}
    return theirs | {"skip_instance_cache": True}


def without_secrets(error: BaseException, given: Iterable[Any]) -> str:
    """Return a package's error message, without any of the `given` option values."""
    message = str(error)
    for secret in sorted(_texts(given), key=len, reverse=True):
        if len(secret) > 3:
            message = message.replace(secret, "...")
    return message


def _texts(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Mapping):
            yield from _texts(value.values())
        elif isinstance(value, str):
            yield value
            yield from re.findall(r"(?i)(?:AccountKey|sig)=([^;&]+)", value)
