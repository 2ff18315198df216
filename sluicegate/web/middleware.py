"""What holds for every request and reply."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from typing import IO

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGE_REPLY = 2**20
_PIECE = 64 * 2**10
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",  # or another site could have an operator click in a hidden frame
}


@dataclass
class StreamLargeReplies:
    """Sends a large reply in pieces from a temporary file, so that a slow reader takes no memory.

    The sending begins when the route has returned, and so has let go of all that it had read.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: IO[bytes] | None = None
        more = False

        async def flush() -> None:
            nonlocal held
            if file := held:
                held = None
                with file:
                    while piece := file.read(_PIECE):
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                await send({"type": "http.response.body", "more_body": more})

        async def holding(message: Message) -> None:
            nonlocal held, more
            if body := message.get("body", b""):
                await flush()
            if len(body) > LARGE_REPLY:
                held = files.enter_context(_spooled(body))
            if held:
                more = message.get("more_body", False)
            else:
                await send(message)

        with ExitStack() as files:
            await self.app(scope, receive, holding)
            await flush()


def _spooled(body: bytes) -> IO[bytes]:
    """The body in a file that has no name, or in memory if no such file can be written."""
    try:
        with ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            file.write(body)
            file.seek(0)
            on_error.pop_all()
    except OSError:
        return BytesIO(body)
    return file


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
