"""A dataset on the Hugging Face Hub, named as `hf://datasets/OWNER/NAME@REVISION/PATH`.

The revision is turned into its commit once, and every file is listed and read at that commit. The
token goes only to the Hub's own server, and never to those that it redirects to.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from urllib3 import BaseHTTPResponse as Response

from shards.checks import choice
from shards.errors import ForbiddenError, NotFoundError, OptionError, StorageError
from shards.lazy import cached_property
from shards.storage.base import Entry
from shards.storage.http import HttpStorage

_URL = re.compile(
    r"(?P<repository>hf://datasets/(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?)(?:/(?P<path>.*))?",
    re.ASCII | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next"?')
_LOG_IN = "set HF_TOKEN, or run `hf auth login`"


def parse(url: str) -> re.Match[str]:
    """Split a Hub URL into its repository with any revision, its name, revision and path."""
    if (parts := _URL.fullmatch(url)) is None:
        raise OptionError(f"Expected hf://datasets/OWNER/NAME, with any path after it; got {url}.")
    return parts


class HubStorage(HttpStorage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        for option in options:
            choice("A Hub storage option", option, ("endpoint", "retries", "timeout", "token"))
        parts = parse(url.rstrip("/"))
        self._shown, self._name, self._folder = parts[0], parts["name"], parts["path"] or ""
        self._revision = unquote(parts["revision"] or "main")
        token = _token(options.pop("token", True))
        endpoint = options.pop("endpoint", None) or _endpoint()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(endpoint, options | {"headers": headers})
        self._resolvers.add(urlsplit(self._base)[:2])

    def url(self, name: str = "") -> str:
        return f"{self._shown}/{name}" if name and not name.startswith("/") else self._shown

    def pinned_url(self) -> str:
        return f"hf://datasets/{self._name}@{self._commit}/{self._folder}".rstrip("/")

    def entry(self, name: str) -> Entry:
        if not (name or self._folder):
            raise self._not_found(name)
        return super().entry(name)._replace(stamp=self._commit)

    def read_unchanged(self, entry: Entry, start: int, size: int) -> bytes:
        return self.read(entry.name, start, size)  # A commit's files never change.

    def list(self, *, recursive: bool = True) -> Iterator[Entry]:
        folder = f"/{quote(self._folder, safe='')}" if self._folder else ""
        query: str | None = f"recursive={str(recursive).lower()}"
        with suppress(NotFoundError):
            while query is not None:
                page, query = self._call_api(f"tree/{self._commit}{folder}?{query}", list)
                for found in page:
                    name = found["path"].removeprefix(self._folder).lstrip("/")
                    if found["type"] == "file" and name:
                        yield Entry(name, found["size"], found.get("oid", ""))

    @cached_property
    def _commit(self) -> str:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        about, _ = self._call_api(f"revision/{quote(self._revision, safe='')}?expand=sha", dict)
        if not _COMMIT.fullmatch(commit := str(about.get("sha"))):
            raise self._not_a_hub_error()
        return commit

    def _address(self, name: str) -> str:
        if name.startswith("/"):  # No file's name does, so these stand for the API.
            return self._base + name
        path = quote(f"{self._folder}/{name}".strip("/"))
        return f"{self._base}/datasets/{self._name}/resolve/{self._commit}/{path}"

    def _call_api(self, path: str, kind: type) -> tuple[Any, str | None]:
        """Return an API response and the query of its next page. The link's host is ignored."""
        name = f"/api/datasets/{self._name}/{path}"
        body, link = self._get(name, None, lambda r: (r.read(), r.headers.get("Link", "")))
        with suppress(ValueError):
            if isinstance(answer := json.loads(body), kind):
                following = _NEXT_PAGE.search(link)
                return answer, urlsplit(following[1]).query if following else None
        raise self._not_a_hub_error()

    def _not_a_hub_error(self) -> StorageError:
        return StorageError(f"{self._base} does not answer as the Hub does. Check HF_ENDPOINT.")

    def _check(self, name: str, response: Response) -> None:
        code = response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            raise ForbiddenError(
                f"{self._shown} is gated. Accept its terms at {self._base}/datasets/{self._name}, "
                f"and {_LOG_IN}."
            )
        if code == "RevisionNotFound":
            raise StorageError(f"{self._name} has no revision {self._revision!r}. Check it.")
        # The Hub does not tell a stranger whether a private dataset exists.
        if code == "RepoNotFound" or response.status == 401:
            raise ForbiddenError(
                f"{self._shown} does not exist, or is private, or the token is not valid. Check "
                f"the name, and {_LOG_IN}."
            )
        super()._check(name, response)


def _endpoint() -> str:
    if endpoint := os.environ.get("HF_ENDPOINT"):
        return endpoint
    if _is_set("HF_HUB_OFFLINE"):
        raise OptionError("HF_HUB_OFFLINE is set, so the Hub is not contacted. Unset it.")
    return "https://huggingface.co"


def _token(given: str | bool | None) -> str:
    """Return the given token, or else the one that huggingface_hub would use. False means none."""
    if isinstance(given, str):
        return given.strip()
    if given is False or _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    home = os.environ.get("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    with suppress(OSError):
        path = Path(os.environ.get("HF_TOKEN_PATH", f"{home}/token")).expanduser()
        return path.read_text("utf-8-sig", "replace").strip()
    return ""


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")
