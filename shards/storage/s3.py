"""A prefix in an S3 bucket, with the usual AWS credentials and endpoint variables."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import IO, Any, TypeVar

import boto3
import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from shards.checks import choice
from shards.errors import ConflictError, NotFoundError, OptionError, ShardsError, StorageError
from shards.storage.base import Entry, PerProcess, Storage
from shards.storage.retry import RetryPolicy, TransientError, is_transient

T = TypeVar("T")

_PART_BYTES = 128 << 20
_OPTIONS = (
    "anon",
    "endpoint_url",
    "key",
    "profile",
    "region",
    "retries",
    "secret",
    "timeout",
    "token",
)
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class _PastTheEndError(StorageError):
    """A range starts after the end of the file."""


@cache
def _service_models() -> Any:
    """botocore's descriptions of S3. Forked workers inherit them, and need not parse them again."""
    return botocore.session.get_session().get_component("data_loader")


def _connect(options: dict[str, Any]) -> Any:
    core = botocore.session.get_session()
    core.register_component("data_loader", _service_models())
    session = boto3.Session(
        botocore_session=core,
        aws_access_key_id=options.get("key"),
        aws_secret_access_key=options.get("secret"),
        aws_session_token=options.get("token"),
        profile_name=options.get("profile"),
        region_name=options.get("region"),
    )
    config = Config(
        signature_version=botocore.UNSIGNED if options.get("anon") else None,
        connect_timeout=RetryPolicy(options).timeout_seconds,
        read_timeout=RetryPolicy(options).timeout_seconds,
        max_pool_connections=32,
        retries={"total_max_attempts": 1},  # Ours also cover a body that is cut.
        # Blocks carry checksums of their own, and many S3 servers reject the newer kinds.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client("s3", endpoint_url=options.get("endpoint_url"), config=config)


class S3Storage(Storage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("An S3 storage option", option, _OPTIONS)
        self._bucket, _, self._prefix = url.partition("://")[2].rstrip("/").partition("/")
        if "@" in url and ":" in self._bucket:
            raise OptionError("An S3 URL takes no credentials. Use the AWS variables.")
        self._retry_policy = RetryPolicy(options)
        self._client = PerProcess(partial(_connect, options))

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

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        prefix = f"{self._prefix}/" if self._prefix else ""
        query = {"Bucket": self._bucket, "Prefix": prefix} | (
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
                self._upload(name, file, {"IfNoneMatch": "*"})
        except OSError as error:
            raise StorageError(
                f"{self.url(name)} cannot be held for upload: {error.strerror}. "
                "Set TMPDIR to a folder with room for a shard."
            ) from error

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        condition = {"IfNoneMatch": "*"}
        if old is not None:
            try:
                present, etag = self._get(name)
            except NotFoundError:
                raise self.conflict(name) from None
            if present != old:
                raise self.conflict(name)
            condition = {"IfMatch": etag}
        with tempfile.SpooledTemporaryFile() as file:
            file.write(new)
            self._upload(name, file, condition)

    def delete(self, name: str) -> None:
        self._call("delete_object", name)

    def _key(self, name: str) -> str:
        return "/".join(filter(None, (self._prefix, name)))

    def _get(self, name: str, **extra: str) -> tuple[bytes, str]:
        def get(client: Any) -> tuple[bytes, str]:
            reply = client.get_object(Bucket=self._bucket, Key=self._key(name), **extra)
            return reply["Body"].read(), reply["ETag"]

        return self._request(name, get)

    def _upload(self, name: str, file: IO[bytes], condition: dict[str, str]) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # After a lost reply, our own write fails the condition just as a rival's would.
        mark = {"writer": uuid.uuid4().hex}
        try:
            if size <= _PART_BYTES:
                self._call("put_object", name, Body=file.read(), Metadata=mark, **condition)
            else:
                self._upload_parts(name, file, max(_PART_BYTES, size // 9999), mark, condition)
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
        mark: dict[str, str],
        condition: dict[str, str],
    ) -> None:
        upload = self._call("create_multipart_upload", name, Metadata=mark)["UploadId"]
        call = partial(self._call, name=name, UploadId=upload)
        try:
            parts = [
                {"PartNumber": n, "ETag": call("upload_part", PartNumber=n, Body=body)["ETag"]}
                for n, body in enumerate(iter(partial(file.read, part_bytes), b""), 1)
            ]
            call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **condition)
        except BaseException:
            with suppress(ShardsError):
                call("abort_multipart_upload")
            raise

    def _call(self, method: str, name: str, **extra: Any) -> Any:
        arguments = {"Bucket": self._bucket, "Key": self._key(name), **extra}
        return self._request(name, lambda client: getattr(client, method)(**arguments))

    def _request(self, name: str, action: Callable[[Any], T]) -> T:
        def request() -> T:
            try:
                return action(self._client())
            except exceptions.ClientError as error:
                raise self._refusal(name, error.response) from None
            except _NETWORK_ERRORS as error:
                raise TransientError(f"the request failed ({type(error).__name__})") from None
            except exceptions.NoCredentialsError:
                raise StorageError(
                    f"{self.url(name)}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or the storage option anon=true for a public bucket."
                ) from None
            except (exceptions.BotoCoreError, ValueError) as error:
                raise StorageError(f"{self.url(name)}: {error}") from None

        return self._retry_policy.run(request, self.url(name))

    def _refusal(self, name: str, reply: dict[str, Any]) -> Exception:
        status = reply["ResponseMetadata"]["HTTPStatusCode"]
        code = reply.get("Error", {}).get("Code", "")
        answer = f"HTTP {status}" if code == str(status) else f"HTTP {status} {code}".strip()
        if status == 404:
            return self._not_found(name, answer)
        if status == 412:
            return self.conflict(name)
        if status == 416:
            return _PastTheEndError(self.url(name))
        if is_transient(status) or code in ("RequestTimeout", "ConditionalRequestConflict"):
            return TransientError(f"the server answered {answer}")
        return StorageError(
            f"{self.url(name)}: the server answered {answer}. "
            "Check the credentials, the region and the bucket's policy."
        )
