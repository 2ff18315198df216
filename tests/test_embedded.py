import asyncio
import os
import signal
import socket
import sqlite3
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from unittest.mock import AsyncMock

import httpx
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionStatus

from sluicegate import embedded
from sluicegate.embedded import AlreadyServing, embedded_server, find_program
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.testing import until

COMMAND = """
import asyncio, pathlib, signal, sys
from sluicegate.embedded import embedded_server

async def main():
    async with embedded_server(pathlib.Path(sys.argv[1]), ui=False) as server:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, print, "draining")
        print(server.address, server.pid)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@asynccontextmanager
async def command(directory):
    """A process with an embedded server, in a process group of its own as in a terminal."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-uc", COMMAND, directory, stdout=asyncio.subprocess.PIPE, process_group=0
    )
    try:
        address, pid = (await process.stdout.readline()).decode().split()
        yield process, address, int(pid)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def start(directory, **options):
    async with embedded_server(directory, **options) as server:
        return server


def port_of(address):
    return int(address.rpartition(":")[2])


def refuses(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port_of(address))) != 0


def listening_addresses(pid):
    """The local IP addresses, in the kernel's notation, of the process's listening sockets."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@pytest.mark.slow
async def test_settings_and_web_ui(tmp_path):
    state = tmp_path / "new" / "state"
    async with embedded_server(state) as server:
        await until(lambda: f":{port_of(server.address)}" in (state / "temporal.log").read_text())
        client = await Client.connect(server.address)
        request = DescribeNamespaceRequest(namespace="default")
        namespace = await client.workflow_service.describe_namespace(request)
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:

            async def ui_shows_the_namespace():  # It connects a second after the server starts.
                reply = await http.get(f"{server.ui_url}/api/v1/namespaces/default")
                return namespace.namespace_info.id in reply.text

            await until(ui_shows_the_namespace)

    assert namespace.config.workflow_execution_retention_ttl.ToTimedelta().days == 30
    assert refuses(server.address)
    assert refuses(server.ui_url)
    assert state.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(state / "temporal.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
async def test_every_port_is_on_loopback(tmp_path):
    async with embedded_server(tmp_path) as server:
        assert listening_addresses(server.pid) == {"0100007F"}


@pytest.mark.slow
async def test_it_outlasts_ctrl_c_dies_with_its_command_and_carries_on(tmp_path):
    async with command(tmp_path) as (process, address, pid):
        assert os.getpgid(pid) != process.pid
        os.killpg(process.pid, signal.SIGINT)
        assert await process.stdout.readline() == b"draining\n"
        client = await Client.connect(address)
        await client.start_workflow("Anything", id="kept", task_queue="nobody")
        process.kill()
        await until(lambda: refuses(address))

    async with embedded_server(tmp_path, ui=False) as server:
        client = await Client.connect(server.address)
        kept = await client.get_workflow_handle("kept").describe()
    assert kept.status == WorkflowExecutionStatus.RUNNING


@pytest.mark.slow
async def test_a_directory_serves_one_command_at_a_time(tmp_path):
    (tmp_path / "lock").write_text("127.0.0.1:1")  # left by an earlier server
    async with embedded_server(tmp_path, ui=False) as first:
        with pytest.raises(AlreadyServing, match=f"running Temporal on {tmp_path}") as refusal:
            await start(tmp_path)
        assert refusal.value.address == first.address
        assert not refuses(first.address)


@pytest.mark.parametrize("option", ["port", "ui_port"])
async def test_a_busy_port_is_named(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BadInput, match=f"port {port} for Temporal.*already in use"):
            await start(tmp_path, **{option: port})


async def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match=r"cannot store tasks in .*file"):
        await start(tmp_path / "file")


@pytest.mark.slow
async def test_a_first_start_that_was_cut_short_does_not_spoil_the_directory(tmp_path, monkeypatch):
    crashing = tmp_path / "crashing"
    crashing.write_text("#!/bin/sh\necho half a schema > temporal.db\necho it broke\n")
    crashing.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "find_program", lambda name: str(crashing))
        with pytest.raises(Unavailable, match=r"did not start; .*temporal\.log says why"):
            await start(tmp_path)
    assert "it broke" in (tmp_path / "temporal.log").read_text()

    (backup := tmp_path / "temporal.db.bak").write_text("the user's own")
    async with embedded_server(tmp_path, ui=False) as server:
        assert not refuses(server.address)
    assert backup.exists()


@pytest.mark.slow
async def test_a_damaged_database_is_reported_and_kept(tmp_path):
    (tmp_path / "temporal.db").write_text("damaged" * 100)
    for _ in range(2):
        with pytest.raises(Unavailable, match="did not start"):
            await start(tmp_path, ui=False)
    assert (tmp_path / "temporal.db").read_text() == "damaged" * 100


def test_a_program_is_found_on_path_and_otherwise_beside_python(tmp_path, monkeypatch):
    for place in ("path", "venv"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "temporal").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv" / "python"))
    assert find_program("temporal") == str(tmp_path / "path" / "temporal")
    (tmp_path / "path" / "temporal").unlink()
    assert find_program("temporal") == str(tmp_path / "venv" / "temporal")


@pytest.fixture
def sdk_download(tmp_path, monkeypatch):
    """No `temporal` is installed, and a function stands in for the SDK's download."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(embedded, "find_program", lambda name: None)
    return lambda fake: monkeypatch.setattr(
        "temporalio.testing.WorkflowEnvironment.start_local", fake
    )


async def test_a_failed_download_says_what_to_install(tmp_path, sdk_download):
    sdk_download(AsyncMock(side_effect=RuntimeError("failed to download")))
    with pytest.raises(Unavailable, match="not on PATH and could not be downloaded; install the"):
        await start(tmp_path)


@pytest.mark.slow
async def test_a_downloaded_program_is_kept(tmp_path, sdk_download):
    def download(download_dest_dir, **_):
        Path(download_dest_dir, "temporal-sdk-python").symlink_to(find_program("temporal"))
        return AsyncMock()

    sdk_download(fake := AsyncMock(side_effect=download))
    for _ in range(2):
        await start(tmp_path / "state", ui=False)
    assert fake.await_count == 1
