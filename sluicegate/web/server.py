"""Running the app with uvicorn, beside whatever else the process does."""

import asyncio
import os
import socket
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from sluicegate.model.errors import BadInput

_GRACE = 10
"""The seconds that requests under way get to finish when the server stops."""
_PATIENCE = 30.0
"""The seconds that a client gets to send a whole request, or to read more of its reply."""
_UPLOAD_PART = 2**18
_MOST_CONNECTIONS = 4096
_ACCEPTED_AT_ONCE = 16
_BACKLOG = 2048


class _Connection(H11Protocol):
    """Drops a client that keeps the server waiting. Uvicorn does so only between requests."""

    def __init__(
        self,
        awaited: OrderedDict["_Connection", asyncio.TimerHandle],
        patience: float,
        most: int,
        **uvicorns: Any,
    ) -> None:
        super().__init__(**uvicorns)
        self._awaited = awaited
        """All the server's connections that wait for their clients, the next to drop first."""
        self._patience, self._most = patience, most
        self.app_state = self.app_state | {
            "sluicegate_drop_first": self._drop_first,
            "sluicegate_still_sending": self._still_sending,
        }
        self._uploaded = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses the writing
        self._time_client()
        if len(self.connections) > self._most:
            next(iter(self._awaited))._drop()  # which is this one, if all others are being served

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def handle_events(self) -> None:
        super().handle_events()
        self._time_client()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time_client()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._time_client()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._time_client()

    def _time_client(self) -> None:
        cycle = self.cycle
        unfinished = not cycle or cycle.more_body or cycle.response_complete
        if unfinished or self.flow.write_paused:
            self._start_timer()
        else:
            self._stop_timer()

    def _drop_first(self) -> None:
        """For the app to call when it refuses a tenant, which must not keep others' clients out."""
        self._start_timer()
        if self in self._awaited:
            self._awaited.move_to_end(self, last=False)

    def _still_sending(self, size: int) -> None:
        """For the app to call as an upload arrives. Each part of that gets the whole patience."""
        self._uploaded += size
        if self._uploaded >= _UPLOAD_PART:
            self._uploaded = 0
            self._stop_timer()
            self._time_client()

    def _start_timer(self) -> None:
        if self not in self._awaited and self in self.connections:
            self._awaited[self] = self.loop.call_later(self._patience, self._drop)

    def _stop_timer(self) -> None:
        if timer := self._awaited.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._stop_timer()
        self.connections.discard(self)
        self.transport.abort()


def _most_connections() -> int:
    """Half of the open-file limit, which leaves files for large replies, Temporal and a worker."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(files // 2, _MOST_CONNECTIONS) if files > 0 else _MOST_CONNECTIONS


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio accepts a whole backlog before any connection is counted, so it is given a small
        one. The kernel's own queue takes no files, and can be long."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command, which may have a worker to drain."""
        yield


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise BadInput(f"cannot listen on {host} port {port}: {cause}") from None
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serving(
    app: FastAPI, listener: socket.socket, *, patience: float = _PATIENCE, connections: int = 0
) -> AsyncIterator[str]:
    """Serve until the block ends, and give the address to open.

    It keeps at most so many `connections`, or by default what the open-file limit allows.
    """
    connection = partial(_Connection, OrderedDict(), patience, connections or _most_connections())
    config = uvicorn.Config(
        app,
        http=cast(type[asyncio.Protocol], connection),
        backlog=_ACCEPTED_AT_ONCE,
        log_config=None,
        access_log=False,  # callbacks and the sign-in link have secrets in their addresses
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_GRACE,
    )
    server = _Server(config)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        if closing := getattr(app.state, "closing", None):
            closing.set()
        server.should_exit = True
        await running
