"""Trying a request again when the network or the server fails for a while."""

import threading
import time
from collections.abc import Callable, Mapping
from numbers import Real
from random import SystemRandom
from typing import Any, TypeVar

from shards.checks import whole
from shards.errors import OptionError, StorageError

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 20.0


class _Count(threading.local):
    retries = 0


in_this_thread = _Count()


class TransientError(Exception):
    """A failure that another try may not meet. Its message holds no secret."""

    pause_seconds = 0.0  # What the server asked for.


def is_transient(status: int) -> bool:
    """Whether an HTTP status asks the client to come back."""
    return status in (408, 429) or (status >= 500 and status != 501)


class RetryPolicy:
    """The storage options `retries` and `timeout`, which is how long a connection may be idle."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.retries = whole("retries", options.get("retries", 9), 0)
        timeout = options.get("timeout", 30.0)
        if not isinstance(timeout, Real) or not float(timeout) > 0:
            raise OptionError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        self.timeout_seconds = float(timeout)

    def run(self, request: Callable[[], T], url: str) -> T:
        """Return the result of `request`, waiting twice as long after each transient failure."""
        pause, tries = 0.1, 1
        while True:
            try:
                return request()
            except TransientError as error:
                if tries > self.retries:
                    raise StorageError(
                        f"{url}: {error}, after {tries} tries. "
                        "Check the address, the network and the server."
                    ) from None
                # Uneven, so that the ranks that met one fault do not all come back at once.
                wait = max(pause * SystemRandom().uniform(0.7, 1), error.pause_seconds)
            time.sleep(min(wait, _LONGEST_PAUSE_SECONDS))
            pause, tries = min(2 * pause, _LONGEST_PAUSE_SECONDS), tries + 1
            in_this_thread.retries += 1
