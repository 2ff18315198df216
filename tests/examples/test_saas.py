"""examples/saas as its README runs it: the service, the worker and the script are processes."""

import asyncio
import runpy
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from sluicegate.testing import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "saas"
KEYS = {"ACME_KEY_1": "made-up-key-1", "ACME_KEY_2": "made-up-key-2"}


@pytest.fixture
def providers():
    """The example's own, by handler. Acme's jobs last until the test ends them."""
    kinds = runpy.run_path(str(EXAMPLE / "providers.py"))
    with (
        kinds["Ocr"](job_seconds=None, api_keys=KEYS.values()) as acme,
        kinds["Ocr"]() as spare,
        kinds["Model"]() as model,
    ):
        yield {"ocr": acme, "spare-ocr": spare, "summary": model}


@pytest.fixture
async def service(providers, spawn_worker, temporal_server, tmp_path, monkeypatch):
    """A client of the service, which runs from a copy so that it has a database of its own."""
    shutil.copytree(
        EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.db")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
    config = tomllib.loads((EXAMPLE / "sluicegate.toml").read_text())
    for key, provider in providers.items():
        config["handlers"][key]["base_url"] = provider.url
    config["handlers"]["ocr"]["fallback_after"] = "1s"
    await spawn_worker(config, env=KEYS)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        uvicorn = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "uvicorn", "app:app", f"--fd={listener.fileno()}"),
            pass_fds=[listener.fileno()],
        )
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            yield client
    finally:
        uvicorn.kill()
        await uvicorn.wait()


async def set_plan(customer, plan):
    command = [sys.executable, "set_plan.py", customer, plan]
    token = await asyncio.to_thread(subprocess.check_output, command, text=True)
    return {"Authorization": f"Bearer {token.strip()}"}


async def test_the_service(service, providers):
    acme, spare, model = providers.values()
    first, second = await set_plan("first", "free"), await set_plan("second", "free")

    async def put(caller, id, file, pages=7, **fields):
        body = {"url": f"https://files.example/{file}", "pages": pages, **fields}
        return (await service.put(f"/documents/{id}", json=body, headers=caller)).status_code

    async def get(caller, path):
        return (await service.get(path, headers=caller)).json()

    async def shows(caller, path, **expected):
        async def matches():
            return expected.items() <= (await get(caller, path)).items()

        await until(matches, interval=0.25)

    def jobs(owner):
        return [job for job in acme.log.jobs if f"/{owner}-" in job.params["url"]]

    # The token alone names the tenant, and each tenant has ids of its own.
    assert await put({"Authorization": "Bearer wrong"}, 0, "nobody-0") == 401
    assert await put(first, 0, "first-0", tenant="second") == 422
    for id in range(6):
        assert await put(first, id, f"first-{id}") == 202
    assert await put(first, 0, "first-0") == 202
    assert await put(first, 0, "first-changed") == 409
    assert await put(second, 0, "second-0", pages=30) == 202
    for method in ("GET", "DELETE"):
        assert (await service.request(method, "/documents/1", headers=second)).status_code == 404
    await shows(second, "/documents/0", status="RUNNING")
    assert await get(second, "/documents") == ["0"]

    # The free plan runs one at a time. After an upgrade, the pool's two keys are the limit.
    await until(lambda: jobs("first"))
    assert len(jobs("first")) == 1
    await set_plan("first", "team")
    await until(lambda: len(acme.log.jobs) >= 4)
    assert (await service.delete("/documents/5", headers=first)).status_code == 202
    await shows(first, "/documents/5", status="CANCELED")

    acme.job_seconds = 0
    acme.finish()
    for id in range(5):
        await shows(first, f"/documents/{id}", status="SUCCEEDED")
    assert [acme.log.peak_running(api_key=key) for key in KEYS.values()] == [2, 2]
    await shows(first, "/usage", pages=35, of=2000)

    # The free plan has 20 pages left.
    await shows(second, "/documents/0", summary="In short: https://files.example/second-0")
    assert await put(second, 1, "second-1", pages=21) == 202
    await shows(second, "/documents/1", status="FAILED", error="over_budget")

    # While Acme is down, the spare provider reads, and its pages count against the same plan.
    acme.down()
    assert await put(second, 2, "second-2", pages=20) == 202
    await shows(second, "/documents/2", summary="In short: https://files.example/second-2")
    await shows(second, "/usage", pages=50, of=50)
    assert [len(each.log.jobs) for each in (acme, spare, model)] == [6, 1, 7]
