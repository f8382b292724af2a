"""Connections to web servers, through the proxy and with the certificates that the user has set."""

import os
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from shards.errors import OptionError
from shards.threads import AT_OPENING


class Pools:
    """Reads HTTP_PROXY, HTTPS_PROXY, ALL_PROXY, NO_PROXY and the CA bundle as requests does."""

    def __init__(self, timeout_seconds: float) -> None:
        self._options: dict[str, Any] = {
            "maxsize": AT_OPENING,
            "timeout": timeout_seconds,
            "retries": False,
        }
        if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
            self._options["ca_cert_dir" if os.path.isdir(bundle) else "ca_certs"] = bundle
        self._by_server: dict[tuple[str, str], urllib3.PoolManager] = {}

    def for_url(self, url: str) -> urllib3.PoolManager:
        """Return the pool through which to request this URL."""
        scheme, host = server = urlsplit(url)[:2]
        if server not in self._by_server:
            proxies = {} if proxy_bypass(host) else getproxies()
            self._by_server[server] = self._pool(proxies.get(scheme) or proxies.get("all"))
        return self._by_server[server]

    def _pool(self, proxy: str | None) -> urllib3.PoolManager:
        if not proxy:
            return urllib3.PoolManager(**self._options)
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme not in ("http", "https"):
            raise OptionError(
                f"The environment names a {parts.scheme} proxy, and only http and https ones work. "
                "Set HTTPS_PROXY to one of those, or name the server in NO_PROXY."
            )
        login, _, host = parts.netloc.rpartition("@")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None)
        return urllib3.ProxyManager(
            f"{parts.scheme}://{host}", proxy_headers=headers, **self._options
        )
