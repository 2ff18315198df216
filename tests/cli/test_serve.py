import signal
import socket

import httpx
import pytest

from sluicegate.testing import until


@pytest.mark.slow
async def test_dev_serves_and_carries_on_after_a_restart(
    cli, spawn, config_file, make_provider, free_port, monkeypatch
):
    provider = make_provider(job_seconds=None)
    config_file({"handlers": {"ocr": provider.handler()}})
    port, ui_port, metrics_port = free_port(), free_port(), free_port()
    command = ("dev", "--port", port, "--ui-port", ui_port, "--metrics-port", metrics_port)
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{port}")

    dev = spawn(*command)
    await dev.prints("Worker ready")
    await cli("submit", "ocr", '{"name": "a"}', "--id", "a")
    await until(lambda: provider.log.polls)
    async with httpx.AsyncClient(trust_env=False) as http:
        assert (await http.get(f"http://127.0.0.1:{ui_port}/")).is_success
        assert "sluicegate_" in (await http.get(f"http://127.0.0.1:{metrics_port}/metrics")).text
    assert await dev.stop(signal.SIGINT) == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))

    provider.finish()
    await spawn(*command).prints("Worker ready")
    assert (await cli("get", "a", "--wait")).status == 0
    assert provider.log.names == ["a"]


async def test_sigterm_lets_a_submit_in_flight_finish(serve, spawn, provider, deploy):
    config = {"handlers": {"ocr": provider.handler()}}
    client = await serve(config, worker=False)
    worker = spawn("worker")
    await worker.prints("Worker ready")
    with provider.on_submit.hold():
        task = await client.submit("ocr", {"name": "a"})
        await until(lambda: provider.log.submits)
        worker.popen.terminate()
        await until(lambda: "Stopping" in worker.err)
    assert await worker.ended() == 0

    await deploy(config)
    assert (await task.wait()).status == "SUCCEEDED"
    assert provider.log.names == ["a"]


async def test_a_worker_stores_a_large_result_without_a_warning(serve, spawn, provider):
    client = await serve({"handlers": {"ocr": provider.handler()}}, worker=False)
    worker = spawn("worker")
    await worker.prints("Worker ready")
    task = await client.submit("ocr", {"result_bytes": 1_500_000})
    assert (await task.wait()).status == "SUCCEEDED"
    assert await worker.stop() == 0
    assert "WARNING" not in worker.err
