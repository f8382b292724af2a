"""A prefix in a Google Cloud Storage bucket, through its JSON API.

gcsfs finds the credentials and the endpoint, and holds the connections. The requests are our own,
so that no listing is cached, any write can have a condition, and faults are retried as on S3.
"""

import base64
import json
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import google_crc32c
from fsspec.asyn import sync

from shards.checks import from_extra
from shards.errors import OptionError, StorageError
from shards.storage import fsspec_options
from shards.storage.base import Entry, PerProcess
from shards.storage.objects import ABSENT, ObjectStorage, Stored, range_header
from shards.storage.retry import TransientError, network_failure

# The class that gcsfs registers with fsspec starts gRPC, which does not survive a fork.
_FileSystem = from_extra("gcsfs.core", "gcs").GCSFileSystem
aiohttp = from_extra("aiohttp", "gcs")
_auth_errors = from_extra("google.auth.exceptions", "gcs")

_PIECE_BYTES = 1 << 20


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsStorage(ObjectStorage):
    _unused_version = "1"
    _advice = "Check the storage options token and requester_pays, and the bucket's permissions."

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        scheme, _, path = url.partition("://")
        self._bucket, _, prefix = path.rstrip("/").partition("/")
        if "@" in self._bucket:
            raise OptionError("A gs:// URL takes no credentials. Use the storage option token.")
        super().__init__(f"{scheme}://{self._bucket}", prefix, fsspec_options.for_retrying(options))
        self._secrets = list(options.values())
        idle = self._retry_policy.timeout_seconds
        limit = options.get("requests_timeout") or (options.get("session_kwargs") or {}).get(
            "timeout"
        )
        if not isinstance(limit, aiohttp.ClientTimeout):
            limit = aiohttp.ClientTimeout(total=limit, sock_connect=idle, sock_read=idle)
        self._timeout = limit
        self._system = PerProcess(partial(_FileSystem, **fsspec_options.for_package(options)))

    def _get(self, name: str, start: int, size: int | None) -> bytes:
        headers = range_header(start, size) | {"Accept-Encoding": "identity"}
        reply = self._request(
            "GET", name, "/download" + self._path(name), {"alt": "media"}, headers
        )
        if reply.status == 206:
            return reply.body
        return reply.body[start:][:size]  # A file that is stored gzipped comes whole.

    def _head(self, name: str) -> Stored:
        found = json.loads(self._request("GET", name, self._path(name)).body)
        modified = datetime.fromisoformat(found["updated"]).timestamp()
        return Stored(int(found["size"]), found["generation"], modified, found.get("metadata", {}))

    def _remove(self, name: str) -> None:
        self._request("DELETE", name, self._path(name))

    def _list_objects(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        query = {"prefix": prefix, "fields": "items(name,size,generation),nextPageToken"}
        query |= {} if recursive else {"delimiter": "/"}
        while True:
            page = json.loads(self._request("GET", "", self._path(), query).body)
            for found in page.get("items", ()):
                yield Entry(found["name"], int(found["size"]), found["generation"])
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _put(
        self, name: str, file: IO[bytes], metadata: dict[str, str], condition: str | None
    ) -> None:
        size, boundary = file.seek(0, os.SEEK_END), uuid.uuid4().hex
        checksum = google_crc32c.Checksum()
        for piece in _pieces(file, size):
            checksum.update(piece)
        described = {"metadata": metadata, "crc32c": base64.b64encode(checksum.digest()).decode()}
        opening = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps(described | {'name': self._key(name)})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        ).encode()
        closing = f"\r\n--{boundary}--\r\n".encode()

        async def body() -> AsyncIterator[bytes]:
            yield opening
            for piece in _pieces(file, size):
                yield piece
            yield closing

        query = {"uploadType": "multipart", "name": self._key(name)}
        if condition is not None:
            query["ifGenerationMatch"] = "0" if condition == ABSENT else condition
        headers = {
            "Content-Type": f"multipart/related; boundary={boundary}",
            "Content-Length": str(len(opening) + size + len(closing)),
        }
        self._request("POST", name, "/upload" + self._path(), query, headers, body)

    def _path(self, name: str | None = None) -> str:
        """Return the API path of a file, or of the bucket's collection of files."""
        objects = f"/storage/v1/b/{quote(self._bucket, safe='')}/o"
        return objects if name is None else f"{objects}/{quote(self._key(name), safe='')}"

    def _request(
        self,
        method: str,
        name: str,
        path: str,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Callable[[], AsyncIterator[bytes]] | None = None,
    ) -> _Reply:
        async def send(system: Any, signed: dict[str, str]) -> _Reply:
            session = await system._set_session()
            async with session.request(
                method,
                system.base.removesuffix("/storage/v1/") + path,
                params=system._get_params(query or {}),
                headers=signed,
                data=body() if body else None,
                timeout=self._timeout,
            ) as response:
                return _Reply(response.status, response.headers, await response.read())

        def request() -> _Reply:
            try:
                system, signed = self._system(), dict(headers or {})
                system.credentials.apply(signed)
                reply = sync(system.loop, send, system, signed)
            except Exception as error:  # gcsfs and google-auth have errors of many kinds.
                raise self._failure(name, error) from None
            if reply.status >= 300:
                raise self._translate_error(name, reply)
            return reply

        return self._retry_policy.run(request, self.url(name))

    def _failure(self, name: str, error: Exception) -> Exception:
        """Return the error for a request that got no whole answer."""
        if isinstance(error, aiohttp.ClientError | TimeoutError) and not isinstance(
            error, aiohttp.InvalidURL
        ):
            return network_failure(self.url(name), error, "SSL_CERT_FILE")
        for each in (error, error.__cause__ or error.__context__):
            if isinstance(each, _auth_errors.TransportError) or getattr(each, "retryable", False):
                return TransientError("the service that gives the credentials failed")
        message = fsspec_options.without_secrets(error, self._secrets)
        return StorageError(
            f"{self.url(name)}: {type(error).__name__}: {message}. Check the storage options."
        )

    def _translate_error(self, name: str, reply: _Reply) -> Exception:
        try:
            details = json.loads(reply.body)["error"]
            reason = details.get("errors", [{}])[0].get("reason", "")
            explanation = details["message"]
        except (ValueError, LookupError, TypeError, AttributeError):  # Downloads answer in text.
            reason, explanation = "", reply.body[:1000].decode(errors="replace")
        # An organisation's policy also refuses with 412, but gives another reason.
        if reply.status == 412 and reason in ("conditionNotMet", ""):
            return self.conflict(name)
        if expired := reply.status == 401 and "Invalid Credentials" in str(explanation):
            self._system.forget()
        return self._error_for_status(
            name, reply.status, reason, str(explanation), reply.headers, transient=expired
        )


def _pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    for start in range(0, size, _PIECE_BYTES):
        file.seek(start)
        yield file.read(_PIECE_BYTES)
