"""Trying a request again when the network or the server fails for a while."""

import logging
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from numbers import Real
from random import SystemRandom
from typing import Any, TypeVar

from shards.checks import whole
from shards.errors import OptionError, StorageError

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 20.0
_LONGEST_ASKED_SECONDS = 3600.0

_log = logging.getLogger("shards")


class _Count(threading.local):
    retries = 0


in_this_thread = _Count()


class TransientError(Exception):
    """A failure that may not recur on a retry. Its message holds no secret."""

    pause_seconds = 0.0  # What the server asked for.


def asked_pause_seconds(headers: Mapping[str, str]) -> float:
    """Return how long a server asks us to wait, by `Retry-After` or by a used-up `RateLimit`."""
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    policies = headers.get("ratelimit", "").split(",")
    used_up = [policy for policy in policies if re.search(r"\br=0\b", policy)]
    return max(map(float, re.findall(r"\bt=(\d+)", ",".join(used_up))), default=0)


def network_failure(url: str, error: BaseException, variable: str) -> Exception:
    """Return the error for a request without a response. A certificate error is not retried."""
    cause: BaseException | None = error
    while cause is not None:
        # aiohttp's own error is of this class too, but only its cause has the reason.
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            return StorageError(
                f"{url}: the server's certificate is not trusted ({cause.verify_message}). If it "
                f"is your own, set {variable} to the file of its certificate authority."
            )
        cause = cause.__cause__ or cause.__context__
    # Only the type is given, since a client's own message may hold a signed URL.
    return TransientError(f"the request failed ({type(error).__name__})")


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
                if error.pause_seconds > _LONGEST_ASKED_SECONDS:
                    raise StorageError(
                        f"{url}: {error}, and asks for a pause of {error.pause_seconds:,.0f} s. "
                        "Try again after that, or raise your quota with the server."
                    ) from None
                if error.pause_seconds > _LONGEST_PAUSE_SECONDS:
                    _log.warning("%s: %s. Waiting %.0f s.", url, error, error.pause_seconds)
                # With jitter, so that ranks which met the same fault do not all retry at once.
                wait = max(pause * SystemRandom().uniform(0.7, 1), error.pause_seconds)
            time.sleep(wait)
            pause, tries = min(2 * pause, _LONGEST_PAUSE_SECONDS), tries + 1
            in_this_thread.retries += 1
