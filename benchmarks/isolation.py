"""What one tenant can do to the others through the web app."""

import asyncio
import json
import resource
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import NamedTuple

import httpx

from benchmarks import hostile
from benchmarks.figures import Delays, delay
from benchmarks.processes import peak_mib, ready_child
from benchmarks.report import Row, note
from benchmarks.systems import Setup, Sluicegate
from sluicegate import TaskSpec
from sluicegate.embedded import claim_port
from sluicegate.testing import until

_MEMORY_MIB = 512
_SETUP = Setup(workers=1, quota=2, max_waiting=50)
_SEARCHED = 1000
_WATCHED = 100
"""The flooding tenant's waits and streams are spread over this many tasks."""


class _Site(NamedTuple):
    port: int
    pid: int
    http: httpx.AsyncClient


@asynccontextmanager
async def _served(system: Sluicegate) -> AsyncIterator[_Site]:
    port = claim_port(None, "the web app")
    command = sys.executable, "-m", "benchmarks.tenant_server", str(port)
    async with (
        system.running(),
        ready_child(*command, **system.environment) as server,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (_MEMORY_MIB * 2**20,) * 2)
        yield _Site(port, server.pid, http)


def _as(role: str, name: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {role}:{name}"}


async def flood(quick: bool) -> AsyncIterator[Row]:
    probes, submitters, watchers = (2, 5, 60) if quick else (15, 50, 1000)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    system = Sluicegate(_SETUP)
    async with _served(system) as site:

        async def submit(name: str) -> None:
            task = {"handler": "job", "params": {"name": name}}
            reply = await site.http.post("/v1/tasks", json=task, headers=_as("tenant", "other"))
            reply.raise_for_status()

        async def delays(tasks: int) -> Delays:
            return Delays([await delay(system, name, submit) for name in system.names(tasks)])

        for number in range(_WATCHED):
            await system.client.for_tenant("flood").submit("job", id=str(number), delay="1h")
        await delays(1)  # to warm up, and to let the worker take those tasks
        alone = await delays(probes // 2)
        submits = [_request("POST /v1/tasks", json.dumps({"handler": "job"}))] * submitters
        watches = [
            _request(f"GET /v1/tasks/{number // 2 % _WATCHED}/{('wait', 'events')[number % 2]}")
            for number in range(watchers)
        ]
        searches = [
            _request(f"GET /v1/{path}") for path in ("usage", "count?ended_since=1d", "tasks")
        ] * (submitters // 2)
        # Waits and streams soon fill the tenant's cap, and then keep its own submits out.
        for what, requests in (
            ("submits", submits),
            ("submits, waits, streams", submits + watches),
            ("searches", searches),
        ):
            if requests is searches:
                await _end_tasks(system, _WATCHED if quick else _SEARCHED)
            async with _repeating(site.port, requests) as answers:
                await until(answers.total)
                during = await delays(probes)
            yield Row(
                f"Submit to provider call, beside {len(requests):,} connections of {what}",
                f"{during}; the flood got {dict(sorted(answers.items()))}",
                "worst 1 s",
                max(during.seconds) <= 1,
                {"no flood": alone},
            )


async def _end_tasks(system: Sluicegate, count: int) -> None:
    """Give the flooding tenant ended tasks for its searches to read."""
    specs = (
        TaskSpec.parse(handler="job", id=f"flood/ended-{n}", tenant="flood", delay="1h")
        for n in range(count)
    )
    async for task in system.client.submit_many(specs):
        await task.cancel()
    await task.wait()


def _request(line: str, body: str = "") -> bytes:
    headers = _as("tenant", "flood") | {"Host": "x", "Content-Type": "application/json"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{line} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@asynccontextmanager
async def _repeating(port: int, requests: list[bytes]) -> AsyncIterator[Counter[int]]:
    """Send each request again as soon as it is answered, and count the statuses.

    An HTTP library would take more of the machine than the server that is being measured.
    """
    answers: Counter[int] = Counter()

    async def repeat(request: bytes) -> None:
        while True:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    writer.write(request)
                    head = await reader.readuntil(b"\r\n\r\n")
                    answers[int(head.split()[1])] += 1
                    if length := head.partition(b"content-length: ")[2]:
                        await reader.readexactly(int(length.split()[0]))
                    else:
                        await reader.readuntil(b"\r\n0\r\n\r\n")

    async with asyncio.TaskGroup() as group:
        senders = [group.create_task(repeat(request)) for request in requests]
        yield answers
        for sender in senders:
            sender.cancel()


async def hostile_requests(quick: bool) -> AsyncIterator[Row]:
    system, times, failed = Sluicegate(_SETUP), {}, []
    async with _served(system) as site:
        await site.http.post("/v1/tasks", json={"handler": "job"}, headers=_as("tenant", "first"))
        for number, (name, role, path, body, kind) in enumerate(hostile.requests()):
            # Each is a new tenant's, or its rate would have it refused unread.
            headers, began = _as(role, f"t{number}") | {"Content-Type": kind}, time.monotonic()
            if path.startswith("/tasks/a/"):  # A form is read only for a task that exists.
                await system.client.for_tenant(f"t{number}").submit("job", id="a", delay="1h")
                began = time.monotonic()
            method = "GET" if body is None else "POST"
            reply = await site.http.request(method, path, content=body, headers=headers)
            times[name] = time.monotonic() - began
            note(f"{name}: {reply.status_code} in {times[name]:.2f} s")
            if reply.is_server_error:
                failed.append(name)
        worst, peak = max(times, key=times.__getitem__), peak_mib(site.pid)
        errors = ", ".join(failed) or "none"
        yield Row(
            f"The slowest of {len(times)} hostile requests, and the server's peak memory",
            f"{times[worst]:.2f} s ({worst}), {peak:.0f} MiB; 5xx for: {errors}",
            f"1 s, {_MEMORY_MIB} MiB",
            times[worst] <= 1 and peak <= _MEMORY_MIB and not failed,
        )

        readers, megabytes = (3, 2) if quick else (30, 20)
        params = {"result_bytes": megabytes * 10**6}
        await (await system.client.for_tenant("flood").submit("job", params, id="large")).wait()
        statuses = await _leave_unread(site.port, "/v1/tasks/large", readers)
        peak = peak_mib(site.pid)
        yield Row(
            f"Peak memory, after {readers} unread replies of {megabytes} MB as well",
            f"{peak:.0f} MiB; they got {dict(statuses)}",
            f"{_MEMORY_MIB} MiB",
            peak <= _MEMORY_MIB and statuses.keys() == {200},
        )


async def _leave_unread(port: int, path: str, readers: int) -> Counter[int]:
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(readers)]
    try:
        for _, writer in streams:
            writer.write(_request(f"GET {path}"))
        return Counter([int((await reader.readline()).split()[1]) for reader, _ in streams])
    finally:
        for _, writer in streams:
            writer.close()
