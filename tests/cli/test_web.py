import re
import signal
import socket

import httpx
import pytest

TOKEN = "a-token-that-is-long-enough"


async def address(process):
    await process.prints("Dashboard and API: ")
    return re.search(r"Dashboard and API: (http://127\.0\.0\.1:\d+)(.*)", process.out).groups()


async def post_task(url, token):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        headers = {"Authorization": f"Bearer {token}"}
        reply = await http.post(f"{url}/v1/tasks", json={"handler": "ocr"}, headers=headers)
        return reply.status_code


async def test_serve_makes_up_a_token_and_needs_no_providers_key(serve, spawn, provider):
    await serve({"handlers": {"ocr": provider.handler(api_key_env="UNSET_KEY")}}, worker=False)
    server = spawn("serve", "--port", 0)
    url, link = await address(server)

    assert await post_task(url, link.removeprefix("/sign-in?token=")) == 201
    assert await post_task(url, TOKEN) == 401
    assert await server.stop() == 0
    assert "Traceback" not in server.err


@pytest.mark.slow
async def test_dev_serves_on_another_port_if_its_own_is_taken(
    spawn, config_file, provider, free_port, monkeypatch
):
    config_file({"handlers": {"ocr": provider.handler()}})
    monkeypatch.setenv("SLUICEGATE_TOKEN", TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ("--port", free_port(), "--ui-port", free_port())
        dev = spawn("dev", *ports, "--web-port", taken.getsockname()[1])
        url, _ = await address(dev)

    await dev.prints("Worker ready")
    assert await post_task(url, TOKEN) == 201
    assert await dev.stop(signal.SIGINT) == 0
    assert "Address already in use" in dev.err
    assert TOKEN not in dev.out + dev.err


async def test_serve_names_what_keeps_it_from_starting(cli, no_server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = await cli("serve", "--port", taken.getsockname()[1])
    assert (outcome.status, "Address already in use" in outcome.err) == (2, True)

    outcome = await cli("serve", "--port", 0)
    assert (outcome.status, "cannot reach Temporal" in outcome.err) == (1, True)

    monkeypatch.setenv("SLUICEGATE_TOKEN", "short")
    outcome = await cli("serve", "--port", 0)
    assert (outcome.status, "16 or more" in outcome.err) == (2, True)


@pytest.fixture
def without_the_extra(tmp_path):
    """Commands run in this directory, so its modules hide the installed ones."""
    (tmp_path / "fastapi.py").write_text("raise ModuleNotFoundError('no fastapi')")


@pytest.mark.usefixtures("without_the_extra")
@pytest.mark.slow
async def test_without_the_extra_dev_runs_and_serve_says_what_to_install(
    spawn, config_file, provider, free_port
):
    config_file({"handlers": {"ocr": provider.handler()}})
    server = spawn("serve", "--port", 0)
    dev = spawn("dev", "--port", free_port(), "--ui-port", free_port())

    assert await server.ended() == 2
    await dev.prints("Worker ready")
    assert "sluicegate[web]" in server.err
    assert "sluicegate[web]" in dev.err
    assert await dev.stop() == 0
