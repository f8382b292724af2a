"""Files by name under a folder or URL prefix. This layer knows only bytes."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from shards.errors import OptionError
from shards.storage.base import Entry, Storage

__all__ = ["Entry", "Location", "Storage", "is_on_hub", "open_storage", "within"]

Location = str | os.PathLike[str]


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    """Return the storage for a path or URL. Nothing is contacted until it is used."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise OptionError(f"Expected a path or URL, got {location!r}.")
    options = dict(options or {})
    if not isinstance(single_writer := options.pop("single_writer", False), bool):
        raise OptionError("The storage option single_writer takes true or false.")
    storage = _open_by_scheme(os.fspath(location), options)
    storage.single_writer = single_writer
    return storage


def _open_by_scheme(url: str, options: dict[str, Any]) -> Storage:
    # The clients are imported here because boto3 alone takes a third of a second.
    match url.partition("://")[0].lower() if "://" in url else None:
        case None | "file" as scheme:
            from shards.storage.local import LocalStorage

            return LocalStorage(unquote(urlsplit(url).path) if scheme else url)
        case "http" | "https":
            from shards.storage.http import HttpStorage

            return HttpStorage(url, options)
        case "s3":
            from shards.storage.s3 import S3Storage

            return S3Storage(url, options)
        case "gs" | "gcs":
            from shards.storage.gcs import GcsStorage

            return GcsStorage(url, options)
        case "az" | "abfs" | "abfss":
            from shards.storage.azure import AzureStorage

            return AzureStorage(url, options)
        case "hf" if is_on_hub(url):
            from shards.storage.hub import HubStorage

            return HubStorage(url, options)
        case _:
            from shards.storage.other import FsspecStorage

            return FsspecStorage(url, options)


def is_on_hub(url: str) -> bool:
    """Whether a URL names a dataset on the Hugging Face Hub, or something in one."""
    return url.lower().startswith("hf://datasets/")


def within(location: Location, name: str) -> str:
    """The path or URL of something inside a folder. A web address keeps its query."""
    url = os.fspath(location)
    web = url.lower().startswith(("http://", "https://"))
    base, mark, query = url.partition("?") if web else (url, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{query}"
