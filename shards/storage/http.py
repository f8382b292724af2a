"""Files behind a web server, read with range requests."""

import logging
import re
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

import urllib3
from urllib3 import BaseHTTPResponse as Response

from shards.checks import choice
from shards.errors import OptionError, StorageError
from shards.storage.base import Entry, PerProcess, Storage
from shards.storage.retry import RetryPolicy, TransientError, is_transient

T = TypeVar("T")

_REDIRECTS = 10
_CHUNK_BYTES = 4 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/")

# urllib3 logs each request's query, which may be a signature.
_ours = ContextVar("ours", default=False)
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda record: not _ours.get())


class HttpStorage(Storage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("An HTTP storage option", option, ("headers", "retries", "timeout"))
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._base = urlunsplit((parts.scheme, host, parts.path.rstrip("/"), "", ""))
        self._query = f"?{parts.query}" if parts.query else ""  # A signature must stay as it is.
        given = options.get("headers", {})
        if not isinstance(given, dict) or not all(map(_is_header, [*given, *given.values()])):
            raise OptionError("headers must be a dict of names and values, each one line of text.")
        self._headers = urllib3.make_headers(basic_auth=unquote(login) or None) | given
        self._retry_policy = RetryPolicy(options)
        timeout = self._retry_policy.timeout_seconds
        self._pool = PerProcess(
            partial(urllib3.PoolManager, maxsize=32, timeout=timeout, retries=False)
        )

    def url(self, name: str = "") -> str:
        return f"{self._base}/{quote(name)}" if name else self._base

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        last = "" if size is None else start + size - 1
        wanted = f"bytes={start}-{last}" if start or size is not None else None
        return self._get(name, wanted, partial(_body, start, size))

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        def describe(response: Response) -> Entry:
            headers = response.headers
            length = headers.get(
                "Content-Length" if response.status == 200 else "Content-Range", ""
            )
            if not (total := length.rpartition("/")[2]).isdigit():
                raise StorageError(f"{self.url(name)}: the server gives no size. Download it.")
            return Entry(name, int(total), headers.get("ETag") or headers.get("Last-Modified", ""))

        return self._get(name, "bytes=0-0", describe)  # A signed URL may forbid HEAD.

    def reads_ranges(self, name: str) -> bool:
        return self._get(name, "bytes=0-0", lambda response: response.status != 200)

    def download(self, name: str, file: IO[bytes]) -> None:
        def copy(response: Response) -> None:
            file.seek(0)
            file.truncate()
            shutil.copyfileobj(response, file, _CHUNK_BYTES)

        self._get(name, None, copy)

    def _get(self, name: str, wanted: str | None, take: Callable[[Response], T]) -> T:
        def request() -> T:
            token = _ours.set(True)
            try:
                response = self._follow(name, {"Range": wanted} if wanted else {})
                try:
                    self._check(name, response)
                    return take(response)
                finally:
                    _finish(response)
            except urllib3.exceptions.LocationValueError:
                raise StorageError(f"{self.url(name)} is no valid address. Check it.") from None
            except urllib3.exceptions.HTTPError as error:
                # Only the kind of failure: urllib3's own message holds the signed URL.
                raise TransientError(f"the request failed ({type(error).__name__})") from None
            finally:
                _ours.reset(token)

        return self._retry_policy.run(request, self.url(name))

    def _follow(self, name: str, headers: dict[str, str]) -> Response:
        """The answer after any redirects. The user's headers go to their own server alone."""
        url = self.url(name) + self._query
        for _ in range(_REDIRECTS + 1):
            own = self._headers if urlsplit(url)[:2] == urlsplit(self._base)[:2] else {}
            response = self._pool().request(
                "GET",
                url,
                headers=own | headers | {"Accept-Encoding": "identity"},
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if not (target := response.get_redirect_location()):
                return response
            _finish(response)
            url = urljoin(url, target)
        raise StorageError(f"{self.url(name)}: over {_REDIRECTS} redirects. Check the server.")

    def _check(self, name: str, response: Response) -> None:
        if response.status == 404:
            raise self._not_found(name, "HTTP 404")
        if is_transient(response.status):
            error = TransientError(f"the server answered HTTP {response.status}")
            if (asked := response.headers.get("Retry-After", "")).isdigit():
                error.pause_seconds = float(asked)
            raise error
        if response.status not in (200, 206, 416):
            raise StorageError(
                f"{self.url(name)}: the server answered HTTP {response.status}. "
                "Check the URL, its signature and the headers in storage_options."
            )


def _is_header(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable()


def _body(start: int, size: int | None, response: Response) -> bytes:
    if response.status == 416:
        return b""
    if response.status == 200:  # Range was ignored: this is the whole file.
        while start and (skipped := response.read(min(start, _CHUNK_BYTES))):
            start -= len(skipped)
        return _up_to(size, response)
    data = _up_to(size, response)
    sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if sent and (int(sent[1]), int(sent[2]) + 1) != (start, start + len(data)):
        raise TransientError("the answer was cut short, or is not the range that was asked for")
    return data


def _up_to(size: int | None, response: Response) -> bytes:
    declared = response.length_remaining
    if size is None or (declared is not None and declared <= size):
        return response.read()
    pieces = []
    while size and (piece := response.read(min(size, _CHUNK_BYTES))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _finish(response: Response) -> None:
    if response.length_remaining is not None and response.length_remaining < 4096:
        response.drain_conn()  # Which keeps the connection for the next request.
    response.close()
    response.release_conn()
