"""What the HTTP API adds to the client's own time, on small and large inputs."""

import secrets
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import httpx

from benchmarks.figures import Delays
from benchmarks.processes import ready_child
from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate
from sluicegate.testing import until

Call = Callable[[], Awaitable[object]]


async def api(quick: bool) -> AsyncIterator[Row]:
    repeats, listed = (2, 20) if quick else (15, 500)
    system, token = Sluicegate(Setup(workers=1)), secrets.token_hex(24)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with (
        system.running(),
        ready_child(
            *(sys.executable, "-m", "sluicegate", "serve", f"--port={port}"),
            SLUICEGATE_CONFIG=str(system.server.directory / "sluicegate.toml"),
            SLUICEGATE_TOKEN=token,
            TEMPORAL_ADDRESS=system.server.address,
        ),
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        ) as http,
    ):
        client = system.client

        async def call(method: str, path: str, status: int = 200, **request: Any) -> None:
            reply = await http.request(method, path, **request)
            assert reply.status_code == status, reply.text

        async def row(title: str, over_http: Call, direct: Call | None = None) -> Row:
            baselines = {"Client": await _timed(direct, repeats)} if direct else {}
            return Row(f"API: {title}", str(await _timed(over_http, repeats)), baselines=baselines)

        for size, length in (("100 B", 100), ("250 KiB", 250 * 1024)):
            task: dict[str, Any] = {"params": {"text": "x" * length}, "delay": "1d"}
            yield await row(
                f"submit, {size} of parameters",
                partial(call, "POST", "/tasks", 201, json={"handler": "job", **task}),
                partial(client.submit, "job", **task),
            )
        for size, length in (("100 B", 100), ("10 MiB", 10 * 2**20)):
            ended = await client.submit("job", {"result_bytes": length})
            await ended.wait()
            yield await row(
                f"get, a result of {size}", partial(call, "GET", f"/tasks/{ended.id}"), ended.get
            )
        too_large = partial(call, "POST", "/tasks", 413, content=b" " * 5 * 2**20)
        yield await row("refuse a body of 5 MiB", too_large)

        many = [{"handler": "job", "tenant": "many", "delay": "1d"}] * listed
        began = time.monotonic()
        await call("POST", "/bulk/submit", json={"tasks": many})
        yield Row(f"API: submit {listed:,} tasks at once", f"{time.monotonic() - began:.1f} s")

        async def all_listed() -> bool:
            return await client.count(tenant="many") == listed

        await until(all_listed)
        for limit in (listed // 10, listed):
            yield await row(
                f"a page of {limit:,} tasks",
                partial(call, "GET", f"/tasks?limit={limit}"),
                partial(client.page, limit=limit),
            )
        yield await row("status", partial(call, "GET", "/status"), client.status)


async def _timed(call: Call, repeats: int) -> Delays:
    seconds = []
    for _ in range(repeats + 1):
        began = time.monotonic()
        await call()
        seconds.append(time.monotonic() - began)
    return Delays(seconds[1:])  # the first warms up
