"""Each feature through each interface that has it: small, and at ten times the size."""

import asyncio
import inspect
import os
import re
import secrets
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx
from cryptography.fernet import Fernet

from benchmarks import features
from benchmarks.features import HELD, Feature
from benchmarks.figures import timed
from benchmarks.processes import ready_child
from benchmarks.report import Row, note
from benchmarks.systems import KEYS, Setup, Sluicegate
from sluicegate import BlockingClient, Client, Status
from sluicegate.embedded import claim_port
from sluicegate.testing import until

Interface = Callable[[Feature], Awaitable[object] | None]
"""It uses a feature, unless it does not have it."""
Times = defaultdict[str, defaultdict[str, list[float]]]
"""By feature and interface, the seconds at each size."""

_PYTHON = "Python"
_OWNERS = 10
"""The tenants that own the ended tasks."""
_RUN = "run 50 and 500 tasks to their end"
_KEEP = "run a task that keeps a file of 10 and 100 MiB"


async def interfaces(quick: bool) -> AsyncIterator[Row]:
    sizes = (1,) if quick else (5, 50)
    times: Times = defaultdict(partial(defaultdict, list))
    os.environ[KEYS] = Fernet.generate_key().decode()
    system = Sluicegate(Setup(workers=1, paused=(HELD,)))
    async with system.running(), _all_interfaces(system) as ways:
        await _sweep(system, ways, sizes, times)
    system = Sluicegate(Setup(workers=1, paused=(HELD,), encrypted=True))
    async with system.running():
        await _sweep(system, {"encrypted": partial(_python, system.client)}, sizes, times)
    system = Sluicegate(Setup(workers=1, webhook_and_file=True))
    async with system.running(), _all_interfaces(system) as ways:
        await _files(system, ways, sizes, times)
    system = Sluicegate(Setup(workers=1, webhook_and_file=True, encrypted=True))
    async with system.running():
        await _files(system, {"encrypted": partial(_python, system.client)}, sizes, times)
    for name, taken in times.items():
        figures = {way: ", ".join(f"{s * 1000:,.0f}" for s in each) for way, each in taken.items()}
        yield Row(f"Milliseconds to {name}", figures.pop(_PYTHON, ""), baselines=figures)


async def _sweep(
    system: Sluicegate, ways: Mapping[str, Interface], sizes: tuple[int, ...], times: Times
) -> None:
    client, folder = system.client, system.server.directory
    use, holds = partial(_use, client, ways, times), partial(_holds, client)

    async def run(tasks: int, tenant: str) -> None:
        """Each interface will erase the tasks of one of their tenants."""
        succeeded = await client.count(status=Status.SUCCEEDED)
        for number, name in enumerate(system.names(tasks)):
            await system.submit(name, tenant=f"{tenant}-{number % _OWNERS}")
        await until(partial(holds, {"status": Status.SUCCEEDED}, succeeded + tasks), interval=0.2)

    for many in sizes:
        times[_RUN][next(iter(ways))].append(await timed(run(_OWNERS * many, f"owner-{many}")))
        result = await client.submit("job", {"result_bytes": many * 2**20 // 5})
        waiting = await client.submit("job", provider=HELD)
        await result.wait()
        looks = features.reads(_OWNERS * many, result.id, waiting.id)
        for feature in looks + features.controls() + features.checks(400 * many, folder):
            for way in ways:
                await use(way, feature)
        for number, way in enumerate(ways):
            tenants = f"new-{many}-{number}", f"owner-{many}-{number}"
            for feature in features.changes(many, *tenants, folder):
                await use(way, feature)


async def _files(
    system: Sluicegate, ways: Mapping[str, Interface], sizes: tuple[int, ...], times: Times
) -> None:
    for size in (2 * many * 2**20 for many in sizes):
        task = await system.client.submit("job", {"file_bytes": size})
        times[_KEEP][next(iter(ways))].append(await timed(task.wait()))
        for feature in features.files(size, task.id, system.server.directory):
            for way in ways:
                await _use(system.client, ways, times, way, feature)


async def _use(
    client: Client, ways: Mapping[str, Interface], times: Times, way: str, feature: Feature
) -> None:
    if call := ways[way](feature):
        times[feature.name][way].append(seconds := await timed(call))
        note(f"{feature.name}, {way}: {seconds:.3f} s")
    elif feature.leaves:  # The next feature may need what this one leaves.
        await _finish(feature.python, client)
    if feature.leaves:
        await until(partial(_holds, client, *feature.leaves), interval=0.2)


async def _holds(client: Client, filters: Mapping[str, Any], tasks: int) -> bool:
    return await client.count(**filters) == tasks


@asynccontextmanager
async def _all_interfaces(system: Sluicegate) -> AsyncIterator[dict[str, Interface]]:
    token = secrets.token_hex(24)
    port = claim_port(None, "the web app")
    serve = sys.executable, "-m", "sluicegate", "serve", f"--port={port}", "--log-level=warning"
    async with (
        ready_child(*serve, SLUICEGATE_TOKEN=token, **system.environment),
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        ) as http,
    ):
        with BlockingClient.connect(system.server.address, config=system.client.config) as blocking:
            yield {
                _PYTHON: partial(_python, system.client),
                "blocking": lambda f: f.python and asyncio.to_thread(_block, f.python, blocking),
                "command": lambda f: system.command(*f.command.split()) if f.command else None,
                "API": lambda f: f.api and _request(http, *f.api),
                "dashboard": lambda f: f.page and _visit(http, *f.page),
            }


def _python(client: Client, feature: Feature) -> Awaitable[object] | None:
    return feature.python and _finish(feature.python, client)


async def _finish(call: Any, client: Client) -> object:
    answer = call(client)
    return await answer if inspect.isawaitable(answer) else [each async for each in answer]


def _block(call: Callable[[Any], object], client: BlockingClient) -> object:
    answer = call(client)
    return list(answer) if isinstance(answer, Iterator) else answer


async def _request(http: httpx.AsyncClient, path: str, body: object) -> None:
    sent: dict[str, Any] = {"content" if isinstance(body, bytes) else "json": body}
    reply = await http.request("GET" if body is None else "POST", f"/v1{path}", **sent)
    assert reply.is_success, reply.text


async def _visit(http: httpx.AsyncClient, path: str, form: Mapping[str, Any] | None) -> None:
    """A page that says that it is loading is asked for again, as its script would."""
    method = "GET" if form is None else "POST"
    if form is not None and path.startswith("/many/"):
        confirmation = re.search(r'name="confirmation" value="(.+?)"', (await http.get(path)).text)
        assert confirmation, f"{path} has nothing to confirm"
        form = {**form, "confirmation": confirmation[1]}
    while "empty loading" in (reply := await http.request(method, path, data=form)).text:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    assert not reply.is_error, reply.text
