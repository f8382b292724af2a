"""A prefix in an S3 bucket, with the usual AWS credentials and endpoint variables."""

import base64
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

from botocore import exceptions

from shards.checks import choice
from shards.errors import ConflictError, NotFoundError, OptionError, ShardsError, StorageError
from shards.storage import s3_client
from shards.storage.base import Entry, PerProcess
from shards.storage.objects import (
    ABSENT,
    ObjectStorage,
    PastTheEndError,
    Stored,
    UnsupportedError,
    range_header,
)
from shards.storage.retry import TransientError, network_failure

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
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # The names of S3 Express and its access points end so.


class _UploadConflictError(StorageError):
    """Another request came between the parts of an upload and its completion."""


class S3Storage(ObjectStorage):
    _unused_version = f'"{"0" * 32}"'
    _advice = "Check the credentials, the region and the bucket's policy."

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("An S3 storage option", option, _OPTIONS)
        self._bucket, _, prefix = url.partition("://")[2].rstrip("/").partition("/")
        if "@" in url and ":" in self._bucket:
            raise OptionError("An S3 URL takes no credentials. Use the AWS variables.")
        super().__init__(f"s3://{self._bucket}", prefix, options)
        self._is_directory_bucket = self._bucket.endswith(_DIRECTORY_BUCKETS)
        self._client = PerProcess(partial(s3_client.connect, options))
        self._payer = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        self._encryption = {
            to: options[name] for name, to in _ENCRYPTION.items() if name in options
        }

    def read_unchanged(self, entry: Entry, start: int, size: int) -> bytes:
        try:
            reply, data = self._get_object(entry.name, **range_header(start, size))
        except PastTheEndError:
            return super().read_unchanged(entry, start, size)
        self._check_unchanged(entry, entry._replace(stamp=reply["ETag"]))
        return data

    def _get(self, name: str, start: int, size: int | None) -> bytes:
        return self._get_object(name, **range_header(start, size))[1]

    def _head(self, name: str) -> Stored:
        return _stored(self._call("head_object", name))

    def _snapshot(self, name: str) -> tuple[Stored, bytes]:
        # An ETag can come back with the bytes that it stood for, so both must be from one reply.
        reply, data = self._get_object(name)
        return _stored(reply), data

    def _remove(self, name: str) -> None:
        self._call("delete_object", name)

    def _list_objects(self, prefix: str, recursive: bool) -> Iterator[Entry]:
        # A directory bucket takes only a whole folder, and MinIO refuses "." and "..".
        folder, slash, start = prefix.rpartition("/")
        if self._is_directory_bucket or start in (".", ".."):
            prefix = folder + slash
        query = {"Bucket": self._bucket, "Prefix": prefix, **self._payer} | (
            {} if recursive else {"Delimiter": "/"}
        )
        while True:
            page = self._request("", lambda client: client.list_objects_v2(**query))
            for found in page.get("Contents", ()):
                yield Entry(found["Key"], found["Size"], found["ETag"])
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _conditions_work(self, probe: str) -> bool:
        # Some servers refuse every If-Match, also one that holds.
        return super()._conditions_work(probe) and self._replace_if_match(probe, b"", io.BytesIO())

    def _replace(self, name: str, old: bytes, file: IO[bytes]) -> None:
        if not self._replace_if_match(name, old, file):
            if self.excludes_rivals():
                raise self.conflict(name)
            self._upload(name, file, None, self._require_contents(name, old))

    def _replace_if_match(self, name: str, old: bytes, file: IO[bytes]) -> bool:
        # Ceph refuses an ETag in quotes as if it had changed, so a refusal is checked by reading.
        for quotes in ('"', "") if self._accepts_conditions else ():
            stored = self._require_contents(name, old)
            with suppress(ConflictError, NotFoundError, UnsupportedError):
                self._upload(name, file, quotes + stored.version.strip('"') + quotes, stored)
                return True
        return False

    def _put(
        self, name: str, file: IO[bytes], metadata: dict[str, str], condition: str | None
    ) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        settings = {"Metadata": metadata, **self._encryption}
        only_if = {"IfMatch": condition} if condition else {}
        if condition == ABSENT:
            only_if = {"IfNoneMatch": "*"}
        if size <= _PART_BYTES:
            self._call(
                "put_object", name, **self._body_arguments(file.read()), **settings, **only_if
            )
        else:
            part_bytes = max(_PART_BYTES, size // 9999)
            upload = partial(self._upload_parts, name, file, part_bytes, settings, only_if)
            self._retry_policy.run(upload, self.url(name))

    def _upload_parts(
        self,
        name: str,
        file: IO[bytes],
        part_bytes: int,
        settings: dict[str, Any],
        only_if: dict[str, str],
    ) -> None:
        upload = self._call("create_multipart_upload", name, **settings)["UploadId"]
        call = partial(self._call, name=name, UploadId=upload)
        file.seek(0)
        try:
            bodies = map(self._body_arguments, iter(partial(file.read, part_bytes), b""))
            parts = [
                {"PartNumber": n, "ETag": call("upload_part", PartNumber=n, **body)["ETag"]}
                for n, body in enumerate(bodies, 1)
            ]
            call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **only_if)
        except BaseException as error:
            with suppress(ShardsError):
                call("abort_multipart_upload")
            if isinstance(error, _UploadConflictError):
                raise TransientError("another request came in the way of the upload") from None
            raise

    def _body_arguments(self, data: bytes) -> dict[str, Any]:
        """Add the MD5 that Object Lock needs, except for directory buckets, which refuse it."""
        if self._is_directory_bucket:
            return {"Body": data}
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}

    def _get_object(self, name: str, **extra: str) -> tuple[dict[str, Any], bytes]:
        def get(client: Any) -> tuple[dict[str, Any], bytes]:
            reply = client.get_object(
                Bucket=self._bucket, Key=self._key(name), **self._payer, **extra
            )
            return reply, reply["Body"].read()

        return self._request(name, get)

    def _call(self, method: str, name: str, **extra: Any) -> Any:
        arguments = {"Bucket": self._bucket, "Key": self._key(name), **self._payer, **extra}
        return self._request(name, lambda client: getattr(client, method)(**arguments))

    def _request(self, name: str, action: Callable[[Any], T]) -> T:
        def request() -> T:
            try:
                return action(self._client())
            except exceptions.ClientError as error:
                raise self._translate_error(name, error) from None
            except s3_client.NETWORK_ERRORS as error:
                raise network_failure(self.url(name), error, "AWS_CA_BUNDLE") from None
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

    def _translate_error(self, name: str, error: exceptions.ClientError) -> Exception:
        reply, details = error.response["ResponseMetadata"], error.response.get("Error", {})
        status, code = reply["HTTPStatusCode"], details.get("Code", "")
        if status == 412:
            return self.conflict(name)
        if status == 409 and error.operation_name == "CompleteMultipartUpload":
            return _UploadConflictError(self.url(name))
        if code in s3_client.EXPIRED_CODES:
            s3_client.forget_credentials()
            self._client.forget()
        transient = code in s3_client.EXPIRED_CODES + s3_client.TRANSIENT_CODES
        explanation, headers = details.get("Message") or "", reply.get("HTTPHeaders", {})
        return self._error_for_status(name, status, code, explanation, headers, transient=transient)


def _stored(reply: dict[str, Any]) -> Stored:
    modified = reply["LastModified"].timestamp()
    return Stored(reply.get("ContentLength", 0), reply["ETag"], modified, reply["Metadata"])
