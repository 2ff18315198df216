"""The server outlasts clients that do not finish a request, or do not read their reply."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import pytest

from sluicegate.testing import until
from sluicegate.web import TenantCaps, Tokens, create_app
from sluicegate.web.server import listen, serving
from tests.tasks import acme, submit
from tests.web.support import TOKEN, by_role, ok

HEAD = f"HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def send(stack):
    """`await send(url, text)` opens a connection, writes to it, and gives its reader."""

    async def send(url, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
        stack.callback(lambda: writer.transport.abort())  # A writer that is let go closes.
        writer.write(text.encode())
        return reader

    return send


@pytest.fixture
def spawn_serve(stack, config_file, temporal_server, tmp_path):
    """`await spawn_serve(config)` gives a process and its address. It logs to `serve.log`."""

    async def spawn(config, open_files=1024):
        process = await asyncio.create_subprocess_exec(
            *("sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", sys.executable),
            *("-m", "sluicegate", "serve", "--port=0", "-c", config_file(config)),
            env=os.environ
            | {"TEMPORAL_ADDRESS": temporal_server.address, "SLUICEGATE_TOKEN": TOKEN},
            stdout=PIPE,
            stderr=stack.enter_context((tmp_path / "serve.log").open("wb")),
        )
        stack.push_async_callback(process.wait)
        stack.callback(process.kill)
        return process, (await process.stdout.readline()).split()[-1].decode()

    return spawn


async def until_dropped(reader):
    """All that came before the server hung up."""
    data = b""
    with suppress(ConnectionError):
        async with asyncio.timeout(30):
            while piece := await reader.read(2**20):
                data += piece
    return data


async def get(url):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
        return ok(await http.get(url, headers={"Authorization": f"Bearer {TOKEN}"}))


async def test_a_client_that_stalls_is_dropped_and_one_that_waits_is_not(
    deploy, provider, stack, send, caplog
):
    client = await deploy(acme(provider))
    await submit(client, "later", delay="1h")
    await (await submit(client, "large", params={"result_bytes": 12 * 10**6})).wait()
    app = create_app(client, authenticate=Tokens(TOKEN))
    url = await stack.enter_async_context(serving(app, listen("127.0.0.1", 0), patience=0.5))

    unread = await send(url, f"GET /v1/tasks/large {HEAD}\r\n")
    assert b" 200 " in await unread.readline()
    waiting = await send(url, f"GET /v1/tasks/later/wait?timeout=2s {HEAD}\r\n")
    stalled = [
        await send(url, text)
        for text in (
            "",
            f"GET /healthz {HEAD}",
            f"GET /healthz {HEAD}\r\nGET /hea",
            f"POST /v1/tasks {HEAD}Content-Length: 9\r\n\r\n{{",
            f"POST /codec/decode {HEAD}Transfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n",
        )
    ]
    replies = [await until_dropped(reader) for reader in stalled]
    assert [bool(reply) for reply in replies] == [False, False, True, False, False]
    assert b"PENDING_SUBMIT" in await until_dropped(waiting)
    assert len(await until_dropped(unread)) < 12 * 10**6
    assert not [record for record in caplog.records if record.exc_info]


@on_linux
async def test_half_sent_requests_do_not_use_up_the_open_files(
    deploy, provider, spawn_serve, send, tmp_path
):
    await submit(await deploy(acme(provider)), "a", delay="1h")
    _, url = await spawn_serve(acme(provider), open_files=256)
    stream = await send(url, f"GET /v1/tasks/a/events {HEAD}\r\n")
    await stream.readuntil(b"PENDING_SUBMIT")

    stalled = await asyncio.gather(*(send(url, "GET /healthz HT") for _ in range(400)))
    async with asyncio.timeout(20):  # before any of them has run out of time
        assert (await get(f"{url}/v1/tasks/a"))["id"] == "a"
        await until(lambda: sum(bool(r.at_eof() or r.exception()) for r in stalled) >= 400 - 128)

    await send(url, f"POST /v1/tasks/a/cancel {HEAD}\r\n")
    assert await stream.readuntil(b"CANCELED")
    assert "Traceback" not in (tmp_path / "serve.log").read_text()


async def test_a_refused_tenants_connections_make_room_for_others(deploy, provider, stack, send):
    client, arrived = await deploy(acme(provider), worker=False), []

    async def authenticate(request):
        arrived.append(request)
        return await by_role(request)

    caps = TenantCaps(requests_per_second=0.01)
    app = create_app(client, authenticate=authenticate, tenant_caps=caps)
    url = await stack.enter_async_context(serving(app, listen("127.0.0.1", 0), connections=10))
    head = "HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer tenant:"

    slow = await send(url, "GET /healthz HT")
    for number in range(30):
        await send(url, f"GET /v1/tasks/a {head}t1\r\n\r\n")
        await until(lambda number=number: len(arrived) > number, interval=0.001)
    other = await send(url, f"GET /v1/tasks/a {head}t2\r\n\r\n")

    assert b" 404 " in await other.readline()
    assert not slow.at_eof()
    assert not slow.exception()


@on_linux
async def test_unread_replies_are_not_kept_in_memory(deploy, provider, spawn_serve, send):
    client, size = await deploy(acme(provider)), 10 * 10**6
    record = await (await submit(client, "a", params={"result_bytes": size})).wait()
    process, url = await spawn_serve(acme(provider))

    def peak():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    assert (await get(f"{url}/v1/tasks/a"))["result"] == record.result
    before = peak()
    paths = ("a", "a/wait", "a/events") * 12
    for reader in [await send(url, f"GET /v1/tasks/{path} {HEAD}\r\n") for path in paths]:
        await reader.readuntil(b"SUCCEEDED")

    assert peak() - before < len(paths) * size * 2 / 3
    assert (await get(f"{url}/v1/tasks/a/wait"))["result"] == record.result
