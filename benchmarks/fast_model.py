"""A chat server in OpenAI's shape that uses almost no CPU. It enforces nothing, and logs all.

A call's time is the kernel's stamp on its last packet, so a busy machine cannot make calls look
bunched. That takes bare sockets, since no HTTP library passes the stamp on.
"""

import argparse
import asyncio
import gc
import json
import math
import random
import re
import resource
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

from benchmarks.processes import ready_child
from benchmarks.reviews import MODEL, label, marker_in
from sluicegate.testing.log import JobEntry, Log, RequestEntry

_SO_TIMESTAMPNS = 35
_STAMP = struct.Struct("ll")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_DROPPED = 0


class Call(NamedTuple):
    """Times are `time.monotonic()`."""

    at: float
    row: str
    """Its marker. It is empty in a call that is for no row, such as a peer's first look."""
    status: int
    """0 if the connection is dropped instead of an answer. Such a call is billed."""
    input_tokens: int
    output_tokens: int
    end: float = math.inf
    """When the reply left, or would have if the caller had still been there."""

    @property
    def billed(self) -> bool:
        return self.status in (200, _DROPPED)


def busiest(calls: Sequence[Call], seconds: float) -> int:
    """The most calls, refused ones too, in any sliding window of this length."""
    return Log(submits=[RequestEntry(call.at) for call in calls]).peak_rate(seconds)


def most_open(calls: Sequence[Call]) -> int:
    return Log(jobs=[JobEntry(call.row, call.at, call.end) for call in calls]).peak_running()


class _Stated:
    """A limit as OpenAI's headers give it: a minute's worth, which refills evenly."""

    def __init__(self, unit: str, per_minute: int) -> None:
        self.unit, self._size, self._used, self._at = unit, per_minute, 0.0, 0.0

    def take(self, amount: int, now: float) -> str:
        refilled = max(0, now - self._at) * self._size / 60
        self._used, self._at = min(self._size, max(0, self._used - refilled) + amount), now
        return (
            f"x-ratelimit-limit-{self.unit}: {self._size}\r\n"
            f"x-ratelimit-remaining-{self.unit}: {int(self._size - self._used)}\r\n"
            f"x-ratelimit-reset-{self.unit}: {self._used * 60 / self._size:.3f}s\r\n"
        )


class _Server:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._loop = asyncio.get_running_loop()
        self._chance = random.Random(args.seed)
        self._log: list[Call] = []
        self._answered = 0
        limits = {"requests": args.stated_requests, "tokens": args.stated_tokens}
        self._stated = [_Stated(unit, size) for unit, size in limits.items() if size]

    def accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError):
            while True:
                connection, _ = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._loop.add_reader(connection.fileno(), self._read, connection, bytearray())

    def _read(self, connection: socket.socket, received: bytearray) -> None:
        try:
            data, stamps, _, _ = connection.recvmsg(65536, socket.CMSG_SPACE(_STAMP.size))
        except OSError:
            data = b""
        if not data:
            return self._close(connection)
        received += data
        head, is_whole, body = received.partition(b"\r\n\r\n")
        if not is_whole or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
            return None
        received.clear()
        match head.split(b" ", 2)[1]:
            case b"/log":
                return _send(connection, 200, self._log)
            case b"/answered":
                return _send(connection, 200, self._answered)
            case path if path.endswith(b"/chat/completions"):
                return self._chat(connection, body.decode(), _arrival(stamps))
        return _send(connection, 404, _error("There is no such path", "not_found"))

    def _chat(self, connection: socket.socket, text: str, at: float) -> None:
        args, chance, number = self._args, self._chance, len(self._log)
        row = marker_in(text)
        answer = json.dumps(label(row)) if row else "Hello."
        # As with a real model, a schema is input too.
        read, written = len(text) // 4, len(answer) // 4
        cost = {"requests": 1, "tokens": read + written}
        headers = "".join(limit.take(cost[limit.unit], at) for limit in self._stated)
        luck, seconds = chance.random(), args.seconds * chance.uniform(0.8, 1.2)
        if luck < args.throttled:
            status, seconds, body = 429, 0, _error("Rate limit reached", "rate_limit_exceeded")
            headers += "retry-after: 1\r\n"
        elif luck < args.throttled + args.errors:
            status, seconds, body = 500, 0, _error("The server had an error", "server_error")
        else:
            status = _DROPPED if luck < args.throttled + args.errors + args.dropped else 200
            body = _completion(number, answer, read, written)
        self._log.append(Call(at, row, status, read, written))
        self._loop.call_at(at + seconds, self._end, connection, number, body, headers)

    def _end(self, connection: socket.socket, number: int, body: object, headers: str) -> None:
        call = self._log[number] = self._log[number]._replace(end=time.monotonic())
        self._answered += call.status == 200
        if call.status == _DROPPED:
            self._close(connection)
        else:
            _send(connection, call.status, body, headers)

    def _close(self, connection: socket.socket) -> None:
        if connection.fileno() >= 0:
            self._loop.remove_reader(connection.fileno())
            connection.close()


def _arrival(stamps: list[tuple[int, int, bytes]]) -> float:
    """The kernel's stamp is by the wall clock. It begins to stamp a moment after it is asked to."""
    if not stamps:
        return time.monotonic()
    seconds, nanoseconds = _STAMP.unpack(stamps[0][2])
    while True:  # until nothing has come between the readings of the two clocks
        before, wall, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < 1e-4:
            return seconds + nanoseconds / 1e9 - wall + after


def _completion(number: int, answer: str, read: int, written: int) -> dict[str, Any]:
    message = {"role": "assistant", "content": answer, "refusal": None}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": usage,
    }


def _error(message: str, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": code, "param": None, "code": code}}


def _send(connection: socket.socket, status: int, body: object, headers: str = "") -> None:
    text = json.dumps(body)
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
    with suppress(OSError):  # The caller has gone.
        connection.sendall(f"{head}{headers}content-length: {len(text)}\r\n\r\n{text}".encode())


@dataclass(frozen=True)
class FastModel:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    async def log(self) -> list[Call]:
        """In order of arrival. The server answers nothing else while it writes this."""
        return sorted(Call(*each) for each in await self._get("/log"))

    async def answered(self) -> int:
        return int(await self._get("/answered"))

    async def _get(self, path: str) -> Any:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        writer.write_eof()
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])


@asynccontextmanager
async def fast_model(**options: float) -> AsyncIterator[FastModel]:
    """The server in a process of its own, with the options of its command line."""
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with ready_child(sys.executable, "-m", __name__, f"--port={port}", *words):
        yield FastModel(port)


def allow_many_connections() -> None:
    """For this process, and those that it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def _serve(args: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", args.port), backlog=4096) as listener:
        listener.setblocking(False)
        listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)  # Connections inherit it.
        asyncio.get_running_loop().add_reader(listener, _Server(args).accept, listener)
        print(FastModel(listener.getsockname()[1]).url, flush=True)
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fast_model", description=__doc__)
    add = parser.add_argument
    add("--port", type=int, default=0)
    add("--seed", type=int, default=0)
    add("--seconds", type=float, default=1, help="that a call takes, give or take a fifth")
    add("--stated-requests", type=int, metavar="N", help="a minute, to state in headers")
    add("--stated-tokens", type=int, metavar="N", help="a minute, to state in headers")
    add("--throttled", type=float, default=0, metavar="SHARE", help="of calls, which get 429")
    add("--errors", type=float, default=0, metavar="SHARE", help="of calls, which get 500")
    add("--dropped", type=float, default=0, metavar="SHARE", help="of calls, billed and cut off")
    allow_many_connections()
    gc.disable()  # It would stop the server to walk the log, and nothing here makes cycles.
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(parser.parse_args()))


if __name__ == "__main__":
    main()
