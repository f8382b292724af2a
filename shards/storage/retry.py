"""Trying a request again when the network or the server fails for a while."""

import time
from collections.abc import Callable
from typing import TypeVar

from shards.errors import StorageError

T = TypeVar("T")

RETRIES = 8
TIMEOUT_SECONDS = 30.0


class TransientError(Exception):
    """A failure that another try may not meet. Its message holds no secret."""


def is_transient(status: int) -> bool:
    """Whether an HTTP status asks the client to come back."""
    return status in (408, 429) or (status >= 500 and status != 501)


def retrying(request: Callable[[], T], url: str, retries: int) -> T:
    """Return the result of `request`, waiting twice as long after each transient failure."""
    failures = 0
    while True:
        try:
            return request()
        except TransientError as error:
            if failures == retries:
                raise StorageError(
                    f"{url}: {error}, after {failures + 1} tries. "
                    "Check the address, the network and the server."
                ) from None
        time.sleep(min(0.1 * 2**failures, 20.0))
        failures += 1
