"""A small HTTP server on loopback that knows when each request arrived, and can go down."""

import json
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

_SO_TIMESTAMP = 29  # Linux's number; the socket module has no name for it.
_TIMEVAL = struct.Struct("ll")


@dataclass(frozen=True)
class Request:
    at: float
    method: str
    path: str
    headers: Message
    body: bytes


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes | Mapping[str, Any]
    headers: Mapping[str, str] = field(default_factory=dict)
    endless: bool = False
    """The body is repeated until the client hangs up."""


Answer = Callable[[Request], Reply | None]


class Listener(ThreadingTCPServer):
    """Owns its port from the start, but refuses connections until `serve`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, answer: Answer, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Connection, bind_and_activate=False)
        if sys.platform == "linux":
            self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self.server_bind()
        self.answer = answer
        self.port = self.server_address[1]
        self._connections: set[socket.socket] = set()
        self._thread = threading.Thread(target=self.serve_forever, args=[0.05], daemon=True)

    def serve(self) -> None:
        if not self._thread.is_alive():
            self.server_activate()
            self._thread.start()

    def close(self) -> None:
        """Stop listening and cut every open connection."""
        if self._thread.is_alive():
            self.shutdown()
        self.server_close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)


class _Connection(BaseHTTPRequestHandler):
    server: Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # Head and body leave in one write.

    def handle(self) -> None:
        with suppress(ConnectionError):  # Tests kill clients.
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError):
            super().finish()

    def handle_one_request(self) -> None:
        self._arrived = _wait_for_data(self.connection)
        super().handle_one_request()

    def _respond(self) -> None:
        body = self.rfile.read(expected := int(self.headers.get("Content-Length", 0)))
        request = Request(self._arrived, self.command, self.path, self.headers, body)
        # Like a real server, it does nothing for a request whose connection was cut halfway.
        reply = self.server.answer(request) if len(body) == expected else None
        if reply is None:
            self.close_connection = True
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response_only(reply.status)
        length = {"Connection": "close"} if reply.endless else {"Content-Length": str(len(content))}
        headers = {"Content-Type": "application/json", **length}
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
        while reply.endless:
            self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _respond


def _wait_for_data(connection: socket.socket) -> float:
    """Return when the next request arrived, by the kernel's stamp where there is one.

    On a busy machine this thread wakes late, which would bunch requests that were sent apart.
    """
    _, stamps, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(_TIMEVAL.size), socket.MSG_PEEK)
    if not stamps:
        return time.monotonic()
    seconds, microseconds = _TIMEVAL.unpack(stamps[0][2])
    return float(seconds + microseconds / 1e6 - _wall_clock_lead())


def _wall_clock_lead() -> float:
    # A thread switch between the two readings can only make the difference smaller.
    return max(time.time() - time.monotonic() for _ in range(3))
