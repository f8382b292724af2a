"""A prefix in a container of Azure Blob Storage, with or without a hierarchical namespace.

adlfs finds the account and its credentials. The requests go through the Azure client that it makes,
since adlfs caches listings, and cannot list one level or read an empty file.
"""

import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import IO, Any, TypeVar

from fsspec.asyn import sync

from shards.checks import from_extra
from shards.errors import OptionError, ShardsError, StorageError
from shards.storage import fsspec_options
from shards.storage.base import Entry, PerProcess
from shards.storage.objects import ABSENT, ObjectStorage, Stored
from shards.storage.retry import TransientError, network_failure

_FileSystem = from_extra("adlfs", "azure").AzureBlobFileSystem
aiohttp = from_extra("aiohttp", "azure")
_blobs = from_extra("azure.storage.blob", "azure")
_errors = from_extra("azure.core.exceptions", "azure")
_Match = from_extra("azure.core", "azure").MatchConditions

T = TypeVar("T")

_PART_BYTES = 32 << 20
_FOLDER_MARKS = ("hdi_isfolder", "is_directory")
_NETWORK_ERRORS = (
    _errors.ServiceRequestError,
    _errors.ServiceResponseError,
    _errors.HttpResponseError,  # Without a failing status, this is a body that was cut.
    aiohttp.ClientError,
    TimeoutError,
)


class _PartsDiscardedError(StorageError):
    """A write to the same name has discarded the parts of an upload."""


class AzureStorage(ObjectStorage):
    _unused_version = "0x1"
    _advice = "Check the account, the credentials and their rights in the container."

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        scheme, _, path = url.partition("://")
        host, _, prefix = path.rstrip("/").partition("/")
        self._container, _, account = host.partition("@")
        if ":" in self._container or "sig=" in url.partition("?")[2]:
            raise OptionError(
                "An Azure URL takes no credentials. "
                "Use the storage option account_key, sas_token or connection_string."
            )
        if "." in self._container:  # No container has a dot, so this host is the account's.
            account, (self._container, _, prefix) = host, prefix.partition("/")
            host += f"/{self._container}"
        super().__init__(f"{scheme}://{host}", prefix, fsspec_options.for_retrying(options))
        self._secrets = list(options.values())
        named = {"account_name": account.partition(".")[0]} if account else {}
        self._system = PerProcess(
            partial(_FileSystem, **named | fsspec_options.for_package(options))
        )
        self._settings = {"retry_total": 0} | {  # The client's own retries begin after 15 s.
            name: options.get(name) or self._retry_policy.timeout_seconds
            for name in ("connection_timeout", "read_timeout")
        }

    def _get(self, name: str, start: int, size: int | None) -> bytes:
        async def get(blob: Any) -> bytes:
            offset = start if start or size is not None else None
            try:
                download = await blob.download_blob(offset, size, **self._settings)
                data = await download.readall()
            except _errors.ResourceModifiedError:  # A long read takes several requests.
                raise TransientError("the file was replaced while it was read") from None
            if _is_folder(download.properties):
                raise self._not_found(name)
            return data

        return self._on_blob(name, get)

    def _head(self, name: str) -> Stored:
        found = self._call("get_blob_properties", name)
        if _is_folder(found):
            raise self._not_found(name)
        modified = found.last_modified.timestamp()
        return Stored(found.size, found.etag.strip('"'), modified, found.metadata or {})

    def _remove(self, name: str) -> None:
        self._call("delete_blob", name)

    def _list_objects(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        async def page(token: str | None, container: Any) -> tuple[list[Any], str | None]:
            listing = container.list_blobs if recursive else container.walk_blobs
            pages = listing(prefix or None, include=["metadata"], **self._settings).by_page(token)
            return [found async for found in await anext(pages)], pages.continuation_token

        token = None
        while True:
            blobs, token = self._request("", partial(page, token))
            for found in blobs:
                if isinstance(found, _blobs.BlobProperties) and not _is_folder(found):
                    yield Entry(found.name, found.size, found.etag.strip('"'))
            if not token:
                return

    def _put(
        self, name: str, file: IO[bytes], metadata: dict[str, str], condition: str | None
    ) -> None:
        settings: dict[str, Any] = {"metadata": metadata}
        if condition == ABSENT:
            settings |= {"match_condition": _Match.IfMissing}
        elif condition is not None:
            settings |= {"match_condition": _Match.IfNotModified, "etag": f'"{condition}"'}
        if file.seek(0, os.SEEK_END) > _PART_BYTES:
            self._retry_policy.run(partial(self._put_parts, name, file, settings), self.url(name))
        else:
            file.seek(0)
            data = file.read()
            self._call("upload_blob", name, data, overwrite=True, validate_content=True, **settings)

    def _put_parts(self, name: str, file: IO[bytes], settings: dict[str, Any]) -> None:
        # All who upload to one name share its parts. Parts that were named by their place, as some
        # releases of Azure's client do, could be a rival's by the time that they are committed.
        parts = []
        file.seek(0)
        for data in iter(partial(file.read, _PART_BYTES), b""):
            parts.append(_blobs.BlobBlock(uuid.uuid4().hex))
            self._call("stage_block", name, parts[-1].id, data, validate_content=True)
        try:
            self._call("commit_block_list", name, parts, **settings)
        except _PartsDiscardedError:
            raise TransientError("another request came in the way of the upload") from None

    def _require_file(self, name: str) -> str:
        if not self._container:
            raise self._not_found(name)
        return super()._require_file(name)

    def _call(self, method: str, name: str, *values: Any, **extra: Any) -> Any:
        return self._on_blob(
            name, lambda blob: getattr(blob, method)(*values, **extra, **self._settings)
        )

    def _on_blob(self, name: str, action: Callable[[Any], Awaitable[T]]) -> T:
        return self._request(name, lambda inside: action(inside.get_blob_client(self._key(name))))

    def _request(self, name: str, action: Callable[[Any], Awaitable[T]]) -> T:
        async def send(system: Any) -> T:
            return await action(system.service_client.get_container_client(self._container))

        def request() -> T:
            try:
                system = self._system()
                return sync(system.loop, send, system)
            except (ShardsError, TransientError):
                raise
            except Exception as error:  # adlfs and Azure's packages have errors of many kinds.
                raise self._translate_error(name, error) from None

        return self._retry_policy.run(request, self.url(name))

    def _translate_error(self, name: str, error: Any) -> Exception:
        status = getattr(error, "status_code", None) or 0
        if status >= 300:
            headers = error.response.headers
            code = headers.get("x-ms-error-code", "")
            if code in ("BlobAlreadyExists", "ConditionNotMet"):
                return self.conflict(name)
            if code == "InvalidBlockList":
                return _PartsDiscardedError(self.url(name))
            # Only the first line is shown, since the others can hold a signature.
            explanation = fsspec_options.without_secrets(error, self._secrets).partition("\n")[0]
            return self._error_for_status(name, status, code, explanation, headers)
        lacks_credentials = isinstance(error, _errors.ClientAuthenticationError)
        if isinstance(error, _NETWORK_ERRORS) and not lacks_credentials:
            return network_failure(self.url(name), error, "SSL_CERT_FILE")
        message = fsspec_options.without_secrets(error, self._secrets)
        return StorageError(f"{self.url(name)}: {message.rstrip('.')}. Check the storage options.")


def _is_folder(properties: Any) -> bool:
    """Whether a blob only stands for a folder, as those of a hierarchical namespace do."""
    metadata = properties.metadata or {}
    return any(key.lower() in _FOLDER_MARKS and metadata[key].lower() == "true" for key in metadata)
