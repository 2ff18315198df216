"""The fixtures that other tests stand on, with real workers."""

import platform
from pathlib import Path

import pytest

from sluicegate import Status, Unavailable
from sluicegate.testing import Fault, until
from sluicegate.testing.time_skipping import time_skipping_server


async def test_the_handler_table_carries_the_key_idempotency_and_cancel(
    make_provider, deploy, task_queue, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "secret")
    provider = make_provider(
        job_seconds=None, api_keys=["secret"], idempotent=True, cancellable=True
    )
    provider.on_submit.inject(Fault.dropped())
    handlers = {"ocr": provider.handler(api_key_env="ACME_KEY")}
    client = await deploy({"task_queue": "production", "handlers": handlers})

    task = await client.submit("ocr", {"name": "a"})
    await until(lambda: provider.log.polls)
    await task.cancel()
    await until(lambda: not provider.log.running)

    assert [submit.status for submit in provider.log.submits] == [None, 200]
    assert [job.error for job in provider.log.jobs] == ["canceled"]
    assert client.config.task_queue == task_queue


async def test_tasks_carry_on_when_server_and_worker_are_restarted(
    make_provider, private_server, spawn_worker
):
    provider = make_provider(job_seconds=None)
    config = {"handlers": {"ocr": provider.handler()}, "providers": {"acme": {"concurrency": 1}}}
    worker = await spawn_worker(config, address=private_server.address)
    client = await private_server.deploy(config, worker=False)
    running = await client.submit("ocr", {"name": "running"})
    await until(lambda: provider.log.polls)
    waiting = await client.submit("ocr", {"name": "waiting", "seconds": 0})

    assert await worker.stop() == 0
    await private_server.kill()
    provider.finish("running")
    await private_server.start()
    await private_server.deploy(config)

    assert [(await task.wait()).status for task in (running, waiting)] == [Status.SUCCEEDED] * 2
    assert provider.log.names == ["running", "waiting"]


async def test_the_time_skipping_server_listens_on_loopback_only(time_skipping):
    port = int(time_skipping.deploy.address.rpartition(":")[2])
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    sockets = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]

    listening = [s[1] for s in sockets if s[1].endswith(f":{port:04X}") and s[3] == "0A"]

    assert listening == [f"0100007F:{port:04X}"]


async def test_time_skipping_is_refused_where_it_cannot_stay_on_loopback(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")  # as on a Mac
    with pytest.raises(Unavailable, match="sluicegate_allow_all_interfaces = true"):
        async with time_skipping_server():
            pass


async def test_a_time_skipping_server_that_does_not_start_says_why(tmp_path, monkeypatch):
    program = tmp_path / "temporal-test-server"
    program.write_text("#!/bin/sh\necho out of order\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="out of order"):
        async with time_skipping_server():
            pass
