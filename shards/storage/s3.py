"""A prefix in an S3 bucket, with the usual AWS credentials and endpoint variables."""

import base64
import hashlib
import io
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar

from botocore import exceptions

from shards.checks import choice
from shards.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    OptionError,
    ShardsError,
    StorageError,
)
from shards.storage import s3_client
from shards.storage.base import Entry, PerProcess, Storage
from shards.storage.retry import RetryPolicy, TransientError, asked_pause_seconds, untrusted

T = TypeVar("T")

_PART_BYTES = 128 << 20
_OPTIONS = (
    "anon",
    "endpoint_url",
    "key",
    "profile",
    "region",
    "requester_pays",
    "retries",
    "secret",
    "sse",
    "sse_kms_key_id",
    "timeout",
    "token",
)
_ENCRYPTION = {"sse": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId"}

_log = logging.getLogger("shards")


class _PastTheEndError(StorageError):
    """A range starts after the end of the file."""


class _NotImplementedError(StorageError):
    """The server does not have something that a request asked for, such as a condition."""


class _UploadVoidError(StorageError):
    """Another request came between the parts of an upload and its completion."""


class S3Storage(Storage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("An S3 storage option", option, _OPTIONS)
        self._bucket, _, self._prefix = url.partition("://")[2].rstrip("/").partition("/")
        if "@" in url and ":" in self._bucket:
            raise OptionError("An S3 URL takes no credentials. Use the AWS variables.")
        self._retry_policy = RetryPolicy(options)
        self._client = PerProcess(partial(s3_client.connect, options))
        self._payer = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        self._encryption = {
            to: options[name] for name, to in _ENCRYPTION.items() if name in options
        }
        self._takes_conditions = True  # Until the server says that it does not.
        self._keeps_conditions: bool | None = None  # Some servers take them and ignore them.

    def url(self, name: str = "") -> str:
        return f"s3://{self._bucket}/{self._key(name)}"

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        last = "" if size is None else start + size - 1
        extra = {"Range": f"bytes={start}-{last}"} if start or size is not None else {}
        try:
            return self._get(name, **extra)[0]
        except _PastTheEndError:
            return b""

    def size(self, name: str) -> int:
        return self.entry(name).size

    def entry(self, name: str) -> Entry:
        if not self._key(name):
            raise self._not_found(name)
        head = self._call("head_object", name)
        return Entry(name, head["ContentLength"], head["ETag"])

    def modified(self, name: str) -> float:
        return self._call("head_object", name)["LastModified"].timestamp()

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        prefix = f"{self._prefix}/" if self._prefix else ""
        query = {"Bucket": self._bucket, "Prefix": prefix, **self._payer} | (
            {} if recursive else {"Delimiter": "/"}
        )
        while True:
            page = self._request("", lambda client: client.list_objects_v2(**query))
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Entry(found["Key"][len(prefix) :], found["Size"], found["ETag"])
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with tempfile.SpooledTemporaryFile(_PART_BYTES) as file:
                yield file
                self._upload_new(name, file)
        except OSError as error:
            raise StorageError(
                f"{self.url(name)} cannot be held for upload: {error.strerror}. "
                "Set TMPDIR to a folder with room for a shard."
            ) from error

    def excludes_rivals(self) -> bool:
        if self._keeps_conditions is None:
            probe, kept = f".{uuid.uuid4().hex}.tmp", False
            try:
                for _ in range(2):
                    self._upload(probe, io.BytesIO(), {"IfNoneMatch": "*"})
            except ConflictError:
                kept = True
            except _NotImplementedError:
                self._takes_conditions = False
            self._keeps_conditions = kept
            with suppress(StorageError):
                self.delete(probe)
        return self._keeps_conditions

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        if old is None:
            return self._upload_new(name, io.BytesIO(new))
        # Ceph refuses an ETag in quotes as if it had changed, so a refusal is checked by reading.
        for quotes in ('"', "") if self._takes_conditions else ():
            etag = quotes + self._etag_while_it_holds(name, old).strip('"') + quotes
            with suppress(ConflictError, NotFoundError, _NotImplementedError):
                return self._upload(name, io.BytesIO(new), {"IfMatch": etag})
        self._etag_while_it_holds(name, old)
        if self._keeps_conditions:
            _log.warning(
                "%s is replaced without If-Match, which the server refuses.", self.url(name)
            )
        return self._upload(name, io.BytesIO(new), {})

    def delete(self, name: str) -> None:
        self._call("delete_object", name)

    def _key(self, name: str) -> str:
        return "/".join(filter(None, (self._prefix, name)))

    def _get(self, name: str, **extra: str) -> tuple[bytes, str]:
        def get(client: Any) -> tuple[bytes, str]:
            reply = client.get_object(
                Bucket=self._bucket, Key=self._key(name), **self._payer, **extra
            )
            return reply["Body"].read(), reply["ETag"]

        return self._request(name, get)

    def _etag_while_it_holds(self, name: str, expected: bytes) -> str:
        with suppress(NotFoundError):
            present, etag = self._get(name)
            if present == expected:
                return etag
        raise self.conflict(name)

    def _upload_new(self, name: str, file: IO[bytes]) -> None:
        if self._keeps_conditions is not False:
            try:
                return self._upload(name, file, {"IfNoneMatch": "*"})
            except _NotImplementedError:
                self._takes_conditions = self._keeps_conditions = False
        with suppress(NotFoundError):
            self.entry(name)
            raise self.conflict(name)
        return self._upload(name, file, {})

    def _upload(self, name: str, file: IO[bytes], condition: dict[str, str]) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # After a lost reply, our own write fails the condition just as a rival's would.
        mark = {"writer": uuid.uuid4().hex}
        settings = {"Metadata": mark, **self._encryption}
        try:
            if size <= _PART_BYTES:
                self._call("put_object", name, **_body(file.read()), **settings, **condition)
            else:
                part_bytes = max(_PART_BYTES, size // 9999)
                upload = partial(self._upload_parts, name, file, part_bytes, settings, condition)
                self._retry_policy.run(upload, self.url(name))
        except (ConflictError, NotFoundError) as error:
            with suppress(NotFoundError):
                stored = self._call("head_object", name)["Metadata"]
                if list(stored.values()) == list(mark.values()):
                    return
            raise error

    def _upload_parts(
        self,
        name: str,
        file: IO[bytes],
        part_bytes: int,
        settings: dict[str, Any],
        condition: dict[str, str],
    ) -> None:
        upload = self._call("create_multipart_upload", name, **settings)["UploadId"]
        call = partial(self._call, name=name, UploadId=upload)
        file.seek(0)
        try:
            parts = [
                {"PartNumber": n, "ETag": call("upload_part", PartNumber=n, **_body(body))["ETag"]}
                for n, body in enumerate(iter(partial(file.read, part_bytes), b""), 1)
            ]
            call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **condition)
        except BaseException as error:
            with suppress(ShardsError):
                call("abort_multipart_upload")
            if isinstance(error, _UploadVoidError):
                raise TransientError("another request came in the way of the upload") from None
            raise

    def _call(self, method: str, name: str, **extra: Any) -> Any:
        arguments = {"Bucket": self._bucket, "Key": self._key(name), **self._payer, **extra}
        return self._request(name, lambda client: getattr(client, method)(**arguments))

    def _request(self, name: str, action: Callable[[Any], T]) -> T:
        def request() -> T:
            try:
                return action(self._client())
            except exceptions.ClientError as error:
                raise self._refusal(name, error) from None
            except s3_client.NETWORK_ERRORS as error:
                failure = TransientError(f"the request failed ({type(error).__name__})")
                raise untrusted(self.url(name), error, "AWS_CA_BUNDLE") or failure from None
            except s3_client.CREDENTIAL_SERVICE_ERRORS:
                raise TransientError("the service that gives the credentials failed") from None
            except exceptions.NoCredentialsError:
                raise StorageError(
                    f"{self.url(name)}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or the storage option anon=true for a public bucket."
                ) from None
            except (exceptions.BotoCoreError, ValueError) as error:
                raise StorageError(f"{self.url(name)}: {error}") from None

        return self._retry_policy.run(request, self.url(name))

    def _refusal(self, name: str, error: exceptions.ClientError) -> Exception:
        reply, said = error.response["ResponseMetadata"], error.response.get("Error", {})
        status, code = reply["HTTPStatusCode"], said.get("Code", "")
        answer = f"HTTP {status}" if code == str(status) else f"HTTP {status} {code}".strip()
        if status == 404:
            return self._not_found(name, answer)
        if status == 412:
            return self.conflict(name)
        if status == 416:
            return _PastTheEndError(self.url(name))
        if status == 409 and error.operation_name == "CompleteMultipartUpload":
            return _UploadVoidError(self.url(name))
        if explanation := " ".join((said.get("Message") or "").split()).rstrip("."):
            answer += f" ({explanation[:300]!r})"
        if code in s3_client.EXPIRED_CODES:
            s3_client.forget_credentials()
            self._client.forget()
        if code in s3_client.EXPIRED_CODES or s3_client.asks_to_come_back(status, code):
            transient = TransientError(f"the server answered {answer}")
            transient.pause_seconds = asked_pause_seconds(reply.get("HTTPHeaders", {}))
            return transient
        kind = ForbiddenError if status == 403 else StorageError
        return (_NotImplementedError if status == 501 or code == "NotImplemented" else kind)(
            f"{self.url(name)}: the server answered {answer}. "
            "Check the credentials, the region and the bucket's policy."
        )


def _body(data: bytes) -> dict[str, Any]:
    """Buckets with Object Lock need a checksum, and this is the kind that every server takes."""
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}
