"""The compiled core, which scans and packs blocks and takes a JPEG to its place in a batch.

`core` is the extension module, or None where it was not built or SHARDS_NO_CORE is set. Each of
its functions returns None or False for input that it declines. The caller then takes the general
Python path, which gives the same result or explains what is wrong with the input.
"""

import logging
import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any


def _load() -> tuple[Any, str]:
    """The extension module, or None and the reason."""
    if os.environ.get("SHARDS_NO_CORE", "") not in ("", "0"):
        return None, "SHARDS_NO_CORE turns it off"
    try:
        return import_module(f"{__name__}._core"), ""
    except ImportError as error:
        cause = "it was not built" if isinstance(error, ModuleNotFoundError) else error
        return None, (
            f"{cause}. Install a C compiler and libjpeg-turbo's headers (on Debian and Ubuntu: "
            "apt-get install gcc libjpeg-dev), and then install shardstream again"
        )


if TYPE_CHECKING:  # So that calls are checked against _core.pyi.
    from . import _core as core

    _why_absent: str
else:
    core, _why_absent = _load()


def status() -> str:
    """One sentence that says whether the core is in use, and if not, how to get it."""
    if core is None:
        return f"The compiled core is not in use: {_why_absent}."
    return f"The compiled core is in use: libjpeg-turbo {core.LIBJPEG_TURBO}, {core.INSTRUCTIONS}."


@cache
def warn_once_if_absent() -> None:
    """Tell the user, once in a process, that reading is slower than it could be."""
    if core is None:
        logging.getLogger("shards").warning("Reading is slower than it could be. %s", status())
