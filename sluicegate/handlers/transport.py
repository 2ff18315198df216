"""A transport for httpx on aiohttp, which takes less CPU, and no more with thousands open.

It keeps to what httpx's own does: the same errors, no request sent twice, and the three events of
the extension `trace` that a submit is watched by.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import aiohttp
import httpx
from aiohttp.connector import Connection
from yarl import URL

_LONGEST_HEADER = 2**16
_ERRORS: list[tuple[type[Exception], type[httpx.TransportError]]] = [
    (aiohttp.ConnectionTimeoutError, httpx.ConnectTimeout),
    (aiohttp.SocketTimeoutError, httpx.ReadTimeout),
    (aiohttp.ClientHttpProxyError, httpx.ProxyError),
    (aiohttp.ClientConnectorError, httpx.ConnectError),
    (aiohttp.NonHttpUrlClientError, httpx.UnsupportedProtocol),
    (aiohttp.InvalidURL, httpx.UnsupportedProtocol),
    (aiohttp.ClientOSError, httpx.ReadError),
    (aiohttp.ClientError, httpx.RemoteProtocolError),
    (aiohttp.http.HttpProcessingError, httpx.RemoteProtocolError),
]

_sending: ContextVar[httpx.Request] = ContextVar("sending")


class AiohttpTransport(httpx.AsyncBaseTransport):
    def __init__(
        self,
        proxy: str | None,
        verify: ssl.SSLContext | bool,
        socket_options: Sequence[tuple[int, int, int]],
        limits: httpx.Limits,
    ) -> None:
        def make_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            made = socket.socket(*address[:3])
            for option in socket_options:
                made.setsockopt(*option)
            return made

        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=verify,
                limit=limits.max_connections or 0,
                keepalive_timeout=limits.keepalive_expiry,
                socket_factory=make_socket,
            ),
            proxy=proxy,
            request_class=_TracedRequest,
            # aiohttp sends some requests again after its own errors, and never after httpx's.
            middlewares=[_with_httpx_errors],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            max_line_size=_LONGEST_HEADER,
            max_field_size=_LONGEST_HEADER,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeouts, headers = request.extensions.get("timeout", {}), request.headers
        has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        url = request.url
        name = request.extensions.get("sni_hostname") if url.scheme == "https" else None
        token = _sending.set(request)
        try:
            with _httpx_errors():
                async with asyncio.timeout(None) as writing:
                    reply = await self._session.request(
                        request.method,
                        URL(
                            f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}",
                            encoded=True,
                        ),
                        headers=[
                            (key.decode(), value.decode(errors="replace"))
                            for key, value in headers.raw
                            if key.lower() != b"transfer-encoding"
                        ],
                        data=_body(request, writing) if has_body else None,
                        allow_redirects=False,
                        server_hostname=name,
                        timeout=aiohttp.ClientTimeout(
                            sock_connect=timeouts.get("connect"), sock_read=timeouts.get("read")
                        ),
                    )
        except TimeoutError:
            raise httpx.WriteTimeout("the server takes no more of the request") from None
        finally:
            _sending.reset(token)
        await _trace(request, "receive_response_headers.complete")
        return httpx.Response(reply.status, headers=reply.raw_headers, stream=_Body(reply))

    async def aclose(self) -> None:
        await self._session.close()


class _TracedRequest(aiohttp.ClientRequest):
    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        """This is called once there is a connection, and before anything is written to it."""
        await _trace(request := _sending.get(), "send_request_headers.started")
        response = await super().send(conn)
        if not self.body:
            await _trace(request, "send_request_body.complete")
        return response


class _Body(httpx.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _httpx_errors():
            while piece := await self._reply.content.readany():
                yield piece

    async def aclose(self) -> None:
        self._reply.release()


async def _body(request: httpx.Request, writing: asyncio.Timeout) -> AsyncIterator[bytes]:
    """aiohttp asks for each piece once it has written the last."""
    assert isinstance(request.stream, httpx.AsyncByteStream)
    seconds, loop = request.extensions.get("timeout", {}).get("write"), asyncio.get_running_loop()
    async for piece in request.stream:
        if seconds:
            writing.reschedule(loop.time() + seconds)
        yield piece
        if seconds:
            writing.reschedule(None)
    await _trace(request, "send_request_body.complete")


async def _trace(request: httpx.Request, event: str) -> None:
    if trace := request.extensions.get("trace"):
        await trace(event, {"request": request})


async def _with_httpx_errors(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    with _httpx_errors():
        reply: aiohttp.ClientResponse = await send(request)
    return reply


@contextmanager
def _httpx_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        kind = next(theirs for ours, theirs in _ERRORS if isinstance(error, ours))
        # These name the URL, whose query may be secret.
        has_url = isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL | TimeoutError)
        words = getattr(error, "message", type(error).__name__) if has_url else str(error)
        raise kind(" ".join(words.split())) from None
