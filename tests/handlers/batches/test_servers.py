"""Servers that we did not write: `ogx`, a real one, and `llmock`, a mock of both vendors.

Each runs only if OGX or LLMOCK names its program. `ogx` needs Python 3.12.
"""

import json
import os
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from sluicegate.embedded import claim_port
from sluicegate.testing import Fault, until
from tests.handlers.batches.rig import OPENAI, replies


def program(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} does not name the program")


@pytest.fixture
def spawn(tmp_path):
    with ExitStack() as stack:

        async def spawn(*command):
            port = claim_port(None, "a test")
            url = f"http://127.0.0.1:{port}"
            environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
            process = start([*command, "--port", str(port)], environment)

            def is_up():
                assert process.poll() is None
                with suppress(httpx.TransportError):
                    return httpx.get(url, trust_env=False)

            await until(is_up, timeout=150)
            return url

        def start(command, environment):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment))
            stack.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
async def ogx(spawn, provider, tmp_path):
    """Its model is the simulated one."""

    def only(kind, **config):
        return [{"provider_id": kind.partition("::")[2], "provider_type": kind, "config": config}]

    def table(name):
        return {"table_name": name, "backend": "sql_default"}

    settings = {
        "version": 2,
        "distro_name": "test",
        "apis": ["batches", "files", "inference"],
        "providers": {
            "inference": only("remote::vllm", base_url=provider.url, api_token="none"),
            "files": only("inline::localfs", storage_dir="files", metadata_store=table("files")),
            "batches": only("inline::reference", sqlstore=table("batches")),
        },
        "storage": {
            "backends": {
                "kv_default": {"type": "kv_sqlite", "db_path": str(tmp_path / "kv.db")},
                "sql_default": {"type": "sql_sqlite", "db_path": str(tmp_path / "sql.db")},
            }
        },
        "registered_resources": {"models": [{"model_id": "simulated", "provider_id": "vllm"}]},
        "server": {"host": "127.0.0.1"},
    }
    (tmp_path / "ogx.yaml").write_text(json.dumps(settings))
    return await spawn(program("OGX"), "run", "ogx.yaml", "--insecure") + "/v1"


async def test_ogx(ogx, make_rig, provider):
    rig = make_rig(OPENAI, base_url=ogx, defaults={"model": "vllm/simulated"})
    job = await rig.submit(50)
    assert (await rig.find()).id == job.id
    assert await rig.find("other") is None
    ended = await rig.follow(job)
    assert (rig.fates(), ended.warning) == (replies(50), None)
    assert ended.usage["usd"] * 2 == provider.log.used("usd")

    await rig.run([{"prompt": "row 0"}, {"prompt": "p", "model": "other"}], "invalid")
    assert rig.fates("invalid") == ["unused", "rejected"]

    provider.on_submit.inject(Fault.error(400))
    await rig.run(1, "refused")
    assert rig.fates("refused") == ["rejected"]

    # It keeps no output of a cancelled batch, so what it has finished is paid for and lost.
    provider.job_seconds = 0.2
    job = await rig.submit(200, "cancelled")
    await until(lambda: progress_of(rig, job))
    await rig.handler.cancel(job, rig.ctx)
    await rig.follow(job)
    assert rig.fates("cancelled") == ["unknown"] * 200
    assert (await rig.ctx.http.get(f"{ogx}/files")).json()["data"] == []


async def test_a_whole_batch_through_ogx(ogx, provider, deploy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    provider.chat.answer = lambda body: f"Re: {body['messages'][-1]['content']}"
    table = provider.chat_handler(base_url=ogx, defaults={"model": "vllm/simulated"})
    client = await deploy({"handlers": {"ask": table}})

    rows = await client.map("ask", ({"prompt": f"row {n}"} for n in range(200)), batch_api=True)

    assert [row["text"] for row in rows] == replies(200)
    assert len({row["task_id"] for row in rows[3:]}) == 1
    assert len(provider.log.jobs) == 200
    assert httpx.get(f"{ogx}/files", trust_env=False).json()["data"] == []  # noqa: ASYNC210


async def progress_of(rig, job):
    return (await rig.poll(job)).progress


async def test_llmock(spawn, make_rig, preset):
    url = await spawn(program("LLMOCK"), "serve", "--host", "127.0.0.1", "--response-style", "echo")
    rig = make_rig(preset, base_url=f"{url}/v1" if preset == OPENAI else f"{url}/anthropic/v1")
    await rig.submit(5, "other")
    await rig.submit(5)
    ended = await rig.follow(await rig.find())
    # It cannot delete a batch of Anthropic's.
    assert (ended.result, ended.warning is None) == ({"succeeded": 5}, preset == OPENAI)
    assert all(f"row {n}" in text for n, text in enumerate(rig.fates()))
    rig.write(3, "never")
    assert await rig.find("never") is None

    job = await rig.submit(2, "cancelled")
    await rig.handler.cancel(job, rig.ctx)
    await rig.follow(job)
    assert rig.fates("cancelled") == ["unused"] * 2
