"""The fixtures that other tests stand on, with real workers."""

import socket

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until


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


async def test_the_time_skipping_server_listens_on_one_address(time_skipping, loopback_library):
    if not loopback_library:
        pytest.skip("needs Linux and a C compiler")
    port = int(time_skipping.deploy.address.rpartition(":")[2])

    # A server on all interfaces would have this address's port too.
    socket.create_server(("127.0.0.2", port)).close()
