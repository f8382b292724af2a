"""Making a boto3 client, and telling what its errors mean."""

import os
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import boto3
import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from shards.storage.retry import RetryPolicy
from shards.threads import AT_OPENING

NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
CREDENTIAL_SERVICE_ERRORS = (exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError)
EXPIRED_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
TRANSIENT_CODES = (
    "ConditionalRequestConflict",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
)

# Credentials that were looked up, shared by all datasets of a process and by its forked workers.
# Credentials that state when they expire renew themselves.
_credentials: dict[tuple[Any, ...], Any] = {}


@cache
def _service_models() -> Any:
    """botocore's descriptions of S3. Forked workers inherit them, and need not parse them again."""
    return botocore.session.get_session().get_component("data_loader")


def connect(options: Mapping[str, Any]) -> Any:
    """Make a client for these storage options."""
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
    if not options.get("anon") and not options.get("key"):
        variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        source = options.get("profile"), *variables
        found = _credentials[source] = _credentials.get(source) or core.get_credentials()
        provider = SimpleNamespace(load_credentials=lambda: found)
        core.register_component("credential_provider", provider)
    timeout = RetryPolicy(options).timeout_seconds
    config = Config(
        signature_version=botocore.UNSIGNED if options.get("anon") else None,
        connect_timeout=timeout,
        read_timeout=timeout,
        max_pool_connections=AT_OPENING,
        retries={"total_max_attempts": 1},  # Ours also cover a body that is cut.
        # Blocks carry checksums of their own, and many S3 servers reject the newer kinds.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client("s3", endpoint_url=options.get("endpoint_url"), config=config)


def forget_credentials() -> None:
    """Make the next client look its credentials up again."""
    _credentials.clear()
