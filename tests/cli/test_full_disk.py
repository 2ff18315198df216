"""The embedded server on a small filesystem that really fills."""

import os
import signal
import subprocess
from contextlib import suppress

import pytest
from temporalio.service import RPCError, RPCStatusCode

from sluicegate import Client, Config, Unavailable
from sluicegate.embedded import embedded_server
from sluicegate.store.retries import cause
from sluicegate.testing import until


class Disk:
    def __init__(self, path):
        self.path = path
        self.is_named = f"the disk that holds {path} is full"

    def fill(self):
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    def clear(self):
        (self.path / "filler").unlink()


@pytest.fixture
def disk(tmp_path):
    """A filesystem of 32 MiB, mounted where commands store their tasks."""
    path = tmp_path / ".sluicegate"
    path.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path], check=False)
    if mount.returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def config(config_file, provider):
    return config_file({"handlers": {"ocr": provider.handler()}})


def large(name):
    """Parameters that soon outgrow the space that the database has already taken."""
    return {"name": name, "text": os.urandom(100_000).hex()}


async def test_dev_and_run_do_not_start(disk, cli, config, tmp_path, free_port):
    disk.fill()
    (tmp_path / "rows.jsonl").write_text('{"name": "a"}')
    for command in (
        ("dev", "--port", free_port(), "--ui-port", free_port()),
        ("run", "ocr", "--file", "rows.jsonl", "--out", "out.jsonl"),
    ):
        outcome = await cli(*command)
        assert outcome.status == 1
        assert disk.is_named in outcome.err


@pytest.mark.slow
async def test_a_disk_that_fills_under_dev_is_named_and_the_tasks_go_on_once_it_has_room(
    disk, cli, spawn, config, free_port, monkeypatch
):
    port = free_port()
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")
    command = ("dev", "--port", port, "--ui-port", free_port())
    dev = spawn(*command)
    await dev.prints("Worker ready")
    client = await Client.connect(config=Config.load(config))
    early = await client.submit("ocr", {"name": "early"}, delay="2s")
    disk.fill()
    await until(lambda: disk.is_named in dev.err)

    async def submit_until_refused():
        for n in range(200):
            await client.submit("ocr", large(str(n)), id=str(n))

    with pytest.raises(Unavailable, match=disk.is_named) as refusal:
        await submit_until_refused()
    assert disk.is_named in cause(refusal.value.__cause__)  # as a worker logs it
    submitted = await cli("submit", "ocr", f'{{"name": "a", "text": "{"x" * 200_000}"}}')
    assert submitted.status == 1
    assert disk.is_named in submitted.err

    dev.popen.kill()
    disk.clear()
    await spawn(*command).prints("Worker ready")
    assert (await early.wait()).status == "SUCCEEDED"


def test_a_failed_write_points_to_the_disk_where_the_directory_is_not_known(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    failed_write = RPCError("shard status unknown", RPCStatusCode.UNAVAILABLE, b"")
    assert "its disk is probably full. shard status unknown" in cause(failed_write)
    assert "disk" not in cause(RPCError("tcp connect error", RPCStatusCode.UNAVAILABLE, b""))


@pytest.mark.slow
async def test_a_server_that_ends_on_a_full_disk_is_reported(disk, caplog):
    async with embedded_server(disk.path, ui=False) as server:
        disk.fill()
        os.kill(server.pid, signal.SIGKILL)
        await until(lambda: f"server has ended; {disk.is_named}" in caplog.text)
        with pytest.raises(Unavailable, match=f"cannot reach Temporal.*{disk.is_named}"):
            await Client.connect(server.address)
