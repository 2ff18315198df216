"""The HTTP client that handlers are given as `ctx.http`."""

import re
import socket
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from ipaddress import ip_address
from typing import Any

import httpx

from sluicegate.handlers.bodies import (
    MAX_REPLY_BYTES,
    CappedBody,
    TooLarge,
    read_whole,
    reply_seconds,
)
from sluicegate.handlers.watching import watcher

ACCEPT_ENCODING = {"Accept-Encoding": "gzip, deflate"}

_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), 60)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")  # The second is its name on macOS.
        if hasattr(socket, name)
    ),
]
"""A direct call is silent for minutes, and NAT gateways forget a connection that seems idle."""
_certificates = cache(httpx.create_ssl_context)
"""Loading them takes tens of milliseconds."""


def http_client(
    *,
    verify: bool = True,
    limits: httpx.Limits | None = None,
    trust_env: bool = True,
    **options: Any,
) -> httpx.AsyncClient:
    """A client that accounts can share: it keeps no cookies, and reads every reply under caps.

    A request's extensions `max_bytes` and `max_seconds` replace the caps for its reply.
    """
    pool: dict[str, Any] = {"verify": verify and _certificates(), "socket_options": _KEEP_ALIVE}
    pool["limits"] = limits or httpx.Limits(max_connections=100)
    return _Client(
        transport=_Transport(Proxies() if trust_env else None, pool),
        headers=ACCEPT_ENCODING,
        trust_env=trust_env,
        **options,
    )


class Proxies:
    """The proxies that the environment names. Loopback never goes through one."""

    def __init__(self) -> None:
        self._urls = urllib.request.getproxies()
        self._exempt = {"no": re.sub(r"\w+://", "", self._urls.get("no", ""))}

    def for_url(self, url: httpx.URL) -> str | None:
        proxy = self._urls.get(url.scheme) or self._urls.get("all")
        if not proxy or _is_loopback(url.host) or self._is_exempt(url):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _is_exempt(self, url: httpx.URL) -> bool:
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        everything = "*" in map(str.strip, self._exempt["no"].split(","))
        return everything or any(bypass(h, self._exempt) for h in (url.host, url.netloc.decode()))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


class _Transport(httpx.AsyncBaseTransport):
    def __init__(self, proxies: Proxies | None, pool: dict[str, Any]) -> None:
        self._proxies = proxies
        self._pool = pool
        self._routes: dict[str | None, httpx.AsyncBaseTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        route = self._route(self._proxies.for_url(request.url) if self._proxies else None)
        response = await route.handle_async_request(request)
        response.stream = body = CappedBody(
            response,
            request.extensions.get("max_bytes", MAX_REPLY_BYTES),
            request.extensions.get("max_seconds", reply_seconds.get()),
        )
        if request.method != "HEAD":
            try:
                body.check_announced_size()
            except TooLarge:
                await body.aclose()
                raise
        return response

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.aclose()

    def _route(self, proxy: str | None) -> httpx.AsyncBaseTransport:
        """A proxy is set up on first use, so one that no request needs cannot be in the way."""
        if proxy not in self._routes:
            try:
                # Only httpx's own transport speaks SOCKS.
                is_socks = proxy and httpx.Proxy(proxy).url.scheme.startswith("socks")
                kind = httpx.AsyncHTTPTransport if is_socks else _aiohttp()
                self._routes[proxy] = kind(proxy=proxy, **self._pool)
            except ImportError:
                raise httpx.ProxyError(
                    "the environment names a SOCKS proxy, which needs: pip install 'httpx[socks]'"
                ) from None
            except (ValueError, httpx.InvalidURL):
                # The proxy's URL may hold a password.
                raise httpx.ProxyError(
                    "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be an http, https "
                    "or socks5 URL"
                ) from None
        return self._routes[proxy]


def _aiohttp() -> Callable[..., httpx.AsyncBaseTransport]:
    """It is slow to import, and most commands send no request."""
    from sluicegate.handlers.transport import AiohttpTransport

    return AiohttpTransport


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """One account's cookie must not go out with another's request."""


class _Client(httpx.AsyncClient):
    cookies: Any = _NoCookies()

    async def send(
        self, request: httpx.Request, *, stream: bool = False, **options: Any
    ) -> httpx.Response:
        watcher.get().request(request)
        response = await super().send(request, stream=True, **options)
        if not stream:
            await read_whole(response)
            watcher.get().reply(response)
        return response
