"""What holds for every request and reply."""

from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY = 4 * 2**20
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",  # or another site could have an operator click in a hidden frame
}


@dataclass
class BodyLimit:
    """Fails the reading of a body that is too large. Starlette's limit answers in plain text."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        announced, read = int(Headers(scope=scope).get("content-length", 0)), 0

        async def limited() -> Message:
            nonlocal read
            if announced <= LARGEST_BODY:
                message = await receive()
                if (read := read + len(message.get("body", b""))) <= LARGEST_BODY:
                    return message
            raise HTTPException(413, f"the body is larger than {LARGEST_BODY // 2**20} MiB")

        return await self.app(scope, limited, send)


@dataclass
class SafeHeaders:
    """Adds those of `_HEADERS` that a reply does not set itself."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def adding(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self.app(scope, receive, adding)
