"""Downloads from URLs that somebody else chose: no credential, no private address, a size cap."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import IO, NamedTuple

import httpx

from sluicegate.model.errors import SluicegateError

MAX_REDIRECTS = 5
_TIMEOUT = httpx.Timeout(30, connect=10)
_NAT64 = IPv6Network("64:ff9b::/96")
_tls = cache(httpx.create_ssl_context)


class FetchRefused(SluicegateError):
    """Trying again will not help."""


class TooLarge(FetchRefused):
    """The file is over the size cap."""


class FetchFailed(SluicegateError):
    """Another try may succeed."""


class Download(NamedTuple):
    content_type: str
    size: int


async def download(url: str, file: IO[bytes], *, max_bytes: int, allow_private: bool) -> Download:
    """Write what `url` holds to `file`. Errors name only the host, since a URL may be signed."""
    async with open_url(url, allow_private=allow_private) as response:
        host, status = response.request.headers["host"], response.status_code
        if not response.is_success:
            transient = response.is_server_error or status in (408, 429)
            raise (FetchFailed if transient else FetchRefused)(f"{host} answered HTTP {status}")
        size = await copy_body(response, file, max_bytes)
        return Download(response.headers.get("content-type", "application/octet-stream"), size)


async def copy_body(response: httpx.Response, file: IO[bytes], max_bytes: int) -> int:
    """Stream a reply into `file` and return its size."""
    too_large = TooLarge(f"the file is larger than the limit of {max_bytes:,} bytes")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    async for chunk in response.aiter_bytes():
        size += len(chunk)
        if size > max_bytes:
            raise too_large
        file.write(chunk)
    file.flush()
    return size


@asynccontextmanager
async def open_url(url: str, *, allow_private: bool) -> AsyncIterator[httpx.Response]:
    """GET `url`, checking the address of every redirect, and yield the unread reply."""
    try:
        target = httpx.URL(url)
        for _ in range(MAX_REDIRECTS + 1):
            async with AsyncExitStack() as stack:
                response = await _get(target, await _addresses(target, allow_private), stack)
                if not response.has_redirect_location:
                    yield response
                    return
            target = target.join(response.headers["location"])
    except (httpx.InvalidURL, UnicodeError):
        raise FetchRefused("the URL is not valid") from None
    except (httpx.HTTPError, socket.gaierror) as error:
        raise FetchFailed(f"cannot fetch from {target.host}: {error!r}") from None
    raise FetchRefused(f"more than {MAX_REDIRECTS} redirects")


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
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise FetchRefused("only a valid http or https URL can be fetched")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    if not (allow_private or all(map(is_public, addresses))):
        raise FetchRefused(
            f"{url.host} is a private or loopback address; "
            "set allow_private_urls = true in the configuration to fetch from it"
        )
    return addresses


async def _get(url: httpx.URL, addresses: list[str], stack: AsyncExitStack) -> httpx.Response:
    # Connect to the very address that was checked, and through no proxy: a second look-up of
    # the name could give another answer.
    client = httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=_TIMEOUT)
    await stack.enter_async_context(client)
    request = client.stream(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={"Host": url.netloc.decode(), "Accept-Encoding": "identity"},
        extensions={"sni_hostname": url.raw_host.decode()},
    )
    try:
        return await stack.enter_async_context(request)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if len(addresses) == 1:
            raise
        return await _get(url, addresses[1:], stack)
