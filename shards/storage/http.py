"""Files behind a web server, read with range requests."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

import urllib3
from urllib3 import BaseHTTPResponse as Response

from shards.checks import choice
from shards.errors import OptionError, StorageError
from shards.storage.base import Entry, PerProcess, Storage
from shards.storage.http_pools import Pools
from shards.storage.retry import (
    RetryPolicy,
    TransientError,
    asked_pause_seconds,
    is_transient,
    network_failure,
)

T = TypeVar("T")

_REDIRECTS = 10
_CHUNK_BYTES = 4 << 20
_REMEMBERED_REDIRECTS = 50_000
_LOCKS = 256
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d*)")

# urllib3 logs each request's query, which may be a signature.
_in_our_request = ContextVar("ours", default=False)
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda record: not _in_our_request.get())


class _EncodedRangeError(Exception):
    """The server has the file gzipped, so a range of it is no range of the file."""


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
        self._pools = PerProcess(partial(Pools, timeout))
        self._redirects: dict[str, str] = {}  # The address at which each file was last found.
        self._resolvers: set[tuple[str, str]] = set()  # The servers that redirect to another.
        self._resolving = PerProcess(_new_locks)

    def url(self, name: str = "") -> str:
        return f"{self._base}/{quote(name)}" if name else self._base

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        return self._read(name, start, size, partial(_read_range, name))

    def read_unchanged(self, entry: Entry, start: int, size: int) -> bytes:
        def body(start: int, size: int | None, response: Response) -> tuple[bytes, bool]:
            total = None if _is_encoded(entry.name, response) else _size_of(response)
            now = Entry(entry.name, entry.size if total is None else total, _stamp_of(response))
            self._check_unchanged(entry, now)
            return _read_range(entry.name, start, size, response)

        return self._read(entry.name, start, size, body)

    def _read(
        self, name: str, start: int, size: int | None, body: Callable[..., tuple[bytes, bool]]
    ) -> bytes:
        pieces: list[bytes] = []
        while True:  # A server may send only the start of a range.
            last = "" if size is None else start + size - 1
            wanted = f"bytes={start}-{last}" if start or size is not None else None
            try:
                piece, goes_on = self._get(name, wanted, partial(body, start, size))
            except _EncodedRangeError:
                piece, goes_on = self._get(name, None, partial(body, start, size))
            pieces.append(piece)
            start, size = start + len(piece), None if size is None else size - len(piece)
            if not goes_on or size == 0:
                return b"".join(pieces)

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        def describe(response: Response) -> Entry:
            if _is_encoded(name, response):
                raise _EncodedRangeError
            if (total := _size_of(response)) is None:
                raise StorageError(f"{self.url(name)}: the server gives no size. Download it.")
            return Entry(name, total, _stamp_of(response))

        def measure(response: Response) -> Entry:
            size = sum(map(len, _chunks(name, response)))
            return Entry(name, size, response.headers.get("ETag", ""))

        try:
            return self._get(name, "bytes=0-0", describe)  # A signed URL may forbid HEAD.
        except _EncodedRangeError:
            return self._get(name, None, measure)

    def reads_ranges(self, name: str) -> bool:
        return self._get(
            name, "bytes=0-0", lambda reply: reply.status != 200 and not _is_encoded(name, reply)
        )

    def download(self, name: str, file: IO[bytes]) -> None:
        def copy(response: Response) -> None:
            file.seek(0)
            file.truncate()
            file.writelines(_chunks(name, response))

        self._get(name, None, copy)

    def _address(self, name: str) -> str:
        """Return the URL at which a file is first requested."""
        return self.url(name) + self._query

    def _get(self, name: str, wanted: str | None, take: Callable[[Response], T]) -> T:
        def request() -> T:
            token = _in_our_request.set(True)
            try:
                response = self._follow(name, {"Range": wanted} if wanted else {})
                try:
                    self._check(name, response)
                    return take(response)
                finally:
                    _release(response)
            except urllib3.exceptions.LocationValueError:
                raise StorageError(f"{self.url(name)} is no valid address. Check it.") from None
            except urllib3.exceptions.HTTPError as error:
                self._redirects.pop(name, None)
                raise network_failure(self.url(name), error, "REQUESTS_CA_BUNDLE") from None
            finally:
                _in_our_request.reset(token)

        return self._retry_policy.run(request, self.url(name))

    def _follow(self, name: str, headers: dict[str, str]) -> Response:
        """Request a file through any redirects, which are remembered for as long as they work.

        The Hugging Face Hub, for one, allows only a few thousand of them in five minutes.
        """
        response = self._request_cached_address(name, headers)
        if response is None and self._resolvers:
            with self._resolving()[hash(name) % _LOCKS]:  # One thread resolves for all.
                if name not in self._redirects:
                    return self._resolve(name, headers)
            response = self._request_cached_address(name, headers)
        return self._resolve(name, headers) if response is None else response

    def _request_cached_address(self, name: str, headers: dict[str, str]) -> Response | None:
        if known := self._redirects.get(name):
            with suppress(urllib3.exceptions.HTTPError):
                if (response := self._send(known, headers)).status in (200, 206, 416):
                    return response
                _release(response)
            if self._redirects.get(name) == known:  # Another thread may have a newer address.
                self._redirects.pop(name, None)
        return None

    def _resolve(self, name: str, headers: dict[str, str]) -> Response:
        """Follow a file's redirects from its own address.

        A server that redirects to another is asked without `Range`. The Hub signs the range into
        the address that it gives, which would then serve no other block.
        """
        url = self._address(name)
        for redirects in range(_REDIRECTS + 1):
            server = urlsplit(url)[:2]
            sent = {} if server in self._resolvers else headers
            response = self._send(url, sent)
            target = response.get_redirect_location()
            if target and sent and urlsplit(urljoin(url, target))[:2] != server:
                self._resolvers.add(server)
                _release(response)
                response, sent = self._send(url, {}), {}
                target = response.get_redirect_location()
            if not target and sent != headers and response.status == 200:
                # The server has this file itself.
                _release(response)
                response = self._send(url, headers)
                target = response.get_redirect_location()
            if not target:
                if (redirects or server in self._resolvers) and response.status in (200, 206):
                    if len(self._redirects) >= _REMEMBERED_REDIRECTS:
                        self._redirects.clear()
                    self._redirects[name] = url
                return response
            _release(response)
            url = urljoin(url, target)
        raise StorageError(f"{self.url(name)}: over {_REDIRECTS} redirects. Check the server.")

    def _send(self, url: str, headers: dict[str, str]) -> Response:
        """Send one request. The user's headers go only to their own server."""
        user_headers = self._headers if urlsplit(url)[:2] == urlsplit(self._base)[:2] else {}
        pool = self._pools().for_url(url)
        return pool.request(
            "GET",
            url,
            headers=user_headers | headers | {"Accept-Encoding": "identity"},
            redirect=False,
            preload_content=False,
            decode_content=False,
        )

    def _check(self, name: str, response: Response) -> None:
        if response.status == 404:
            raise self._not_found(name, "HTTP 404")
        if is_transient(response.status):
            error = TransientError(f"the server answered HTTP {response.status}")
            headers = {key.lower(): value for key, value in response.headers.items()}
            error.pause_seconds = asked_pause_seconds(headers)
            raise error
        if response.status not in (200, 206, 416):
            raise StorageError(
                f"{self.url(name)}: the server answered HTTP {response.status}. "
                "Check the URL, its signature and the headers in storage_options."
            )


def _new_locks() -> list[threading.Lock]:
    return [threading.Lock() for _ in range(_LOCKS)]


def _size_of(response: Response) -> int | None:
    """Return the length of the whole file, if the response states it."""
    length = response.headers.get("Content-Length" if response.status == 200 else "Content-Range")
    total = (length or "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


def _stamp_of(response: Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _is_header(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable()


def _is_encoded(name: str, response: Response) -> bool:
    """Whether the server gzipped the file. Some say so of any file that is a gzip by itself."""
    gzipped = response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")
    path = name or urlsplit(response.url or "").path
    return gzipped and not path.lower().endswith((".gz", ".tgz"))


def _chunks(name: str, response: Response) -> Iterator[bytes]:
    return response.stream(_CHUNK_BYTES, decode_content=_is_encoded(name, response))


def _read_range(name: str, start: int, size: int | None, response: Response) -> tuple[bytes, bool]:
    """Read what a response has of a range, and return whether the file goes on after that."""
    encoded = _is_encoded(name, response)
    if encoded and response.status != 200:
        raise _EncodedRangeError
    if response.status == 416:
        return b"", False
    if response.status == 200:  # Range was ignored: this is the whole file.
        while start and (skipped := response.read(min(start, _CHUNK_BYTES), encoded)):
            start -= len(skipped)
        return _read_up_to(size, response, encoded), False
    data = _read_up_to(size, response, False)
    sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if sent and (not data or (int(sent[1]), int(sent[2]) + 1) != (start, start + len(data))):
        raise TransientError("the answer was cut short, or is not the range that was asked for")
    return data, sent is not None and (not sent[3] or start + len(data) < int(sent[3]))


def _read_up_to(size: int | None, response: Response, encoded: bool) -> bytes:
    declared = None if encoded else response.length_remaining
    if size is None or (declared is not None and declared <= size):
        return response.read(decode_content=encoded)
    pieces = []
    while size and (piece := response.read(min(size, _CHUNK_BYTES), encoded)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _release(response: Response) -> None:
    if response.length_remaining is not None and response.length_remaining < 4096:
        response.drain_conn()  # This keeps the connection open for the next request.
    response.close()
    response.release_conn()
