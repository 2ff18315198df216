"""Downloads from URLs that somebody else chose: no stray credential, no private address, caps."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import IO, Any, TypeVar

import httpx

from sluicegate.handlers.connections import Proxies, http_client
from sluicegate.model.errors import SluicegateError

T = TypeVar("T")
Take = Callable[[str, AsyncIterator[bytes]], Awaitable[T]]
"""Is given a file's media type and its content."""
Trusted = Callable[[httpx.URL], Mapping[str, str] | None]
"""Gives the headers for a URL that is the provider's own, and None for any other."""

MAX_REDIRECTS = 5
MAX_FILE_SECONDS = 3600.0
_TIMEOUT = httpx.Timeout(30, connect=10)
_NAT64 = IPv6Network("64:ff9b::/96")
_INTERNAL_NAME = re.compile(r"[^.]*|.*\.(internal|local|localhost|localdomain|lan|arpa|svc|\d\w*)")


class FetchRefused(SluicegateError):
    """Trying this URL again is unlikely to help."""


class FileMissing(FetchRefused):
    """The server answered with a 4xx: the file is late or gone, or its link has expired."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class FetchFailed(SluicegateError):
    """Another try may succeed."""


def _trust_none(url: httpx.URL) -> None:
    return None


async def download(url: str, file: IO[bytes], **options: Any) -> str:
    """Write what `url` holds to `file`, and return its media type. The options are `stream`'s."""

    async def write(media_type: str, pieces: AsyncIterator[bytes]) -> str:
        async for piece in pieces:
            file.write(piece)
        file.flush()
        return media_type

    return await stream(url, write, **options)


async def stream(
    url: str,
    take: Take[T],
    *,
    max_bytes: int,
    allow_private: bool | Callable[[httpx.URL], bool],
    trusted: Trusted | None = None,
) -> T:
    """Errors name only the host, since a URL may be signed."""
    caps = {"max_bytes": max_bytes, "max_seconds": MAX_FILE_SECONDS}
    async with open_url(url, caps, allow_private, trusted or _trust_none) as response:
        status = response.status_code
        if not response.is_success:
            message = f"{response.url.netloc.decode()} answered HTTP {status}"
            if response.is_server_error or status in (408, 429):
                raise FetchFailed(message)
            if trusted and status in (401, 403):
                message += _about_the_key(response.url, trusted)
            raise FileMissing(message, status)
        media_type = response.headers.get("content-type", "application/octet-stream")
        return await take(media_type, response.aiter_bytes())


def _about_the_key(url: httpx.URL, trusted: Trusted) -> str:
    if (headers := trusted(url)) is None:
        return (
            f"; the link has expired, or {url.scheme}://{url.netloc.decode()} wants the key, "
            "which it gets only if the handler lists it in trusted_origins"
        )
    return "" if headers else "; no key was sent, since none is set in this process"


@asynccontextmanager
async def open_url(
    url: str,
    caps: dict[str, Any],
    allow_private: bool | Callable[[httpx.URL], bool],
    trusted: Trusted = _trust_none,
) -> AsyncIterator[httpx.Response]:
    """GET `url`, checking the address of every redirect, and yield the unread reply."""
    try:
        target, led_astray = httpx.URL(url), False
        for _ in range(MAX_REDIRECTS + 1):
            # Another origin must not be able to aim a request that has the key.
            headers = None if led_astray else trusted(target)
            led_astray = headers is None
            allowed = allow_private(target) if callable(allow_private) else allow_private
            addresses = await _addresses(target, allowed or not led_astray)
            async with AsyncExitStack() as stack:
                response = await _send(target, addresses, headers or {}, caps, stack)
                if not response.has_redirect_location:
                    response.request = httpx.Request("GET", target)
                    yield response
                    return
            target = target.join(response.headers["location"])
    except (httpx.InvalidURL, UnicodeError):
        raise FetchRefused("the URL is not valid") from None
    except (httpx.HTTPError, socket.gaierror) as error:
        raise FetchFailed(f"cannot fetch from {target.host}: {error!r}") from None
    raise FetchRefused(f"more than {MAX_REDIRECTS} redirects")


async def upload(
    url: str, content: httpx.AsyncByteStream, size: int, *, allow_private: bool
) -> int:
    """PUT to a signed URL, with no credential and no media type. Return the HTTP status."""
    target = httpx.URL(url)
    addresses = await _addresses(target, allow_private)
    async with AsyncExitStack() as stack:
        headers = {"Content-Length": str(size)}
        return (await _send(target, addresses, headers, {}, stack, content)).status_code


def is_public(address: str) -> bool:
    """Whether an IP address is on the public internet, also when IPv6 wraps an IPv4 address."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        translated = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = translated or ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


async def _addresses(url: httpx.URL, allow_private: bool) -> list[str]:
    """Return the addresses to connect to, or none if the request goes through a proxy."""
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise FetchRefused("only a valid http or https URL can be fetched")
    proxied = Proxies().for_url(url) is not None
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if not proxied:
            raise
        # Behind a proxy, often only the proxy can resolve names, so the name must tell.
        addresses, public = [], not _INTERNAL_NAME.fullmatch(url.host.rstrip("."))
    else:
        addresses = [str(entry[4][0]) for entry in found]
        public = all(map(is_public, addresses))
    if not (allow_private or public):
        raise FetchRefused(
            f"{url.host} is a private or loopback address; "
            "set allow_private_urls = true in the configuration to fetch from it"
        )
    return [] if proxied and public else addresses


async def _send(
    url: httpx.URL,
    addresses: list[str],
    headers: Mapping[str, str],
    caps: dict[str, Any],
    stack: AsyncExitStack,
    content: httpx.AsyncByteStream | None = None,
) -> httpx.Response:
    # Connect to the very address that was checked: a second look-up of the name could give
    # another answer. A proxy is given the name, since its rules and the certificate need it.
    client = http_client(trust_env=not addresses, timeout=_TIMEOUT)
    await stack.enter_async_context(client)
    request = client.stream(
        "PUT" if content else "GET",
        url.copy_with(host=addresses[0]) if addresses else url,
        content=content,
        headers={**headers, "Host": url.netloc.decode(), "Accept-Encoding": "identity"},
        extensions=caps | ({"sni_hostname": url.raw_host.decode()} if addresses else {}),
    )
    try:
        return await stack.enter_async_context(request)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if len(addresses) <= 1:
            raise
        return await _send(url, addresses[1:], headers, caps, stack, content)
