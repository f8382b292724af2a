"""Files behind a web server, read with range requests."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import urllib3

from shards.checks import choice, whole
from shards.errors import StorageError
from shards.storage.base import PerProcess, Storage
from shards.storage.retry import RETRIES, TIMEOUT_SECONDS, TransientError, is_transient, retrying

T = TypeVar("T")

_REDIRECTS_ONLY = urllib3.Retry(
    total=None, connect=0, read=0, status=0, other=0, redirect=10, respect_retry_after_header=False
)


class HttpStorage(Storage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("An HTTP storage option", option, ("headers", "retries", "timeout"))
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._base = urlunsplit((parts.scheme, host, parts.path.rstrip("/"), "", ""))
        self._query = f"?{parts.query}" if parts.query else ""  # A signature must stay as it is.
        self._headers = {
            **urllib3.make_headers(basic_auth=unquote(login) or None),
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
        }
        self._retries = whole("retries", options.get("retries", RETRIES), 0)
        timeout = options.get("timeout", TIMEOUT_SECONDS)
        self._pool = PerProcess(
            partial(urllib3.PoolManager, maxsize=32, timeout=timeout, retries=_REDIRECTS_ONLY)
        )

    def url(self, name: str = "") -> str:
        return f"{self._base}/{quote(name)}" if name else self._base

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        last = "" if size is None else start + size - 1
        headers = {"Range": f"bytes={start}-{last}"} if start or size is not None else {}

        def body(response: urllib3.BaseHTTPResponse) -> bytes:
            if response.status == 416:
                return b""
            data = response.read()
            # Some servers ignore Range and send the whole file.
            return data if response.status == 206 else data[start:][:size]

        return self._get(name, headers, body)

    def size(self, name: str) -> int:
        def length(response: urllib3.BaseHTTPResponse) -> int:
            header = "Content-Length" if response.status == 200 else "Content-Range"
            total = response.headers.get(header, "").rpartition("/")[2]
            if not total.isdigit():
                raise StorageError(f"{self.url(name)}: the server gives no size. Download it.")
            return int(total)

        return self._get(name, {"Range": "bytes=0-0"}, length)  # A signed URL may forbid HEAD.

    def _get(
        self, name: str, headers: dict[str, str], take: Callable[[urllib3.BaseHTTPResponse], T]
    ) -> T:
        def request() -> T:
            try:
                response = self._pool().request(
                    "GET",
                    self.url(name) + self._query,
                    headers=self._headers | headers,
                    preload_content=False,
                    decode_content=False,
                )
                try:
                    self._check(name, response.status)
                    return take(response)
                finally:
                    response.close()  # A connection that was read to its end is already released.
                    response.release_conn()
            except urllib3.exceptions.HTTPError as error:
                # Only the kind of failure: urllib3's own message holds the signed URL.
                kind = type(getattr(error, "reason", None) or error).__name__
                raise TransientError(f"the request failed ({kind})") from None

        return retrying(request, self.url(name), self._retries)

    def _check(self, name: str, status: int) -> None:
        if status == 404:
            raise self._not_found(name, "HTTP 404")
        if is_transient(status):
            raise TransientError(f"the server answered HTTP {status}")
        if status not in (200, 206, 416):
            raise StorageError(
                f"{self.url(name)}: the server answered HTTP {status}. "
                "Check the URL, its signature and the headers in storage_options."
            )
