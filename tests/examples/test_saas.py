"""examples/saas as its README runs it, with each program in a process of its own."""

import asyncio
import json
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest

from sluicegate import Status, TaskNotFound
from sluicegate.admission.journal import payer
from sluicegate.cli.demo_web import write_past
from sluicegate.embedded import claim_port
from sluicegate.model.periods import QUARTER
from sluicegate.testing import until
from sluicegate.web import Tokens
from tests.support import PrivateServer, change_server
from tests.web.support import TOKEN, ok, served

EXAMPLE = Path(__file__).parents[2] / "examples" / "saas"
SECRETS = {
    "APP_SECRET": "made-up-app-secret",
    "HOOK_SECRET": "whsec_bWFkZS11cC13ZWJob29rLXNlY3JldA==",
    "SLUICEGATE_TOKEN": TOKEN,
}
RETENTION = 10
"""Seconds. Each step of a document has to be told of the last one's end within it."""
SHORT_RETENTIONS = (
    'system.namespaceMinRetentionLocal="1s"',
    'history.retentionTimerJitterDuration="1ms"',
    'system.namespaceCacheRefreshInterval="1s"',
)


@pytest.fixture
async def forgetful_server(tmp_path, task_queue, monkeypatch):
    """A Temporal that allows a retention of seconds."""
    settings = (f"--dynamic-config-value={each}" for each in SHORT_RETENTIONS)
    change_server(monkeypatch, tmp_path, add=shlex.join(settings))
    async with PrivateServer(tmp_path / "server", task_queue) as server:
        yield server


async def retain(client, seconds):
    """It holds for the tasks that end from now on."""
    request = UpdateNamespaceRequest(namespace=client.temporal.namespace)
    request.config.workflow_execution_retention_ttl.FromSeconds(seconds)
    await client.temporal.workflow_service.update_namespace(request)


@pytest.fixture
async def example(tmp_path, monkeypatch):
    """A copy of the example, with its providers running and its file moved to free ports."""
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    monkeypatch.chdir(tmp_path)
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:
        running = runpy.run_path("providers.py")["running"]
        ocr, model, studio, files = stack.enter_context(running((0, 0, 0, 0)))
        url = f"http://127.0.0.1:{claim_port(None, 'the service')}"
        text = (EXAMPLE / "sluicegate.toml").read_text()
        for port, new in {8000: url, 8100: ocr.url, 8102: studio.url, 8103: files}.items():
            text = text.replace(f"http://127.0.0.1:{port}", new)
        config = tomllib.loads(text)
        del (summary := config["handlers"]["summary"])["base_url"]
        config["handlers"]["summary"] = model.chat_handler(**summary)

        async def spawn(*command, **options):
            process = await asyncio.create_subprocess_exec(*command, **options)
            stack.push_async_callback(process.wait)
            stack.callback(lambda: process.returncode is None and process.kill())
            return process

        http = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)
        yield SimpleNamespace(
            config=config,
            spawn=spawn,
            port=str(http.base_url.port),
            http=await stack.enter_async_context(http),
            studio=studio,
            jobs=lambda: [len(each.log.jobs) for each in (ocr, model, studio)],
        )


async def forged_webhook(http):
    """The status of the answer to an event that would buy a video, once there is one."""
    task = {"id": "ann/x", "tenant": "ann", "handler": "summary", "status": "SUCCEEDED"}
    headers = {
        "webhook-id": "msg_1",
        "webhook-timestamp": str(int(datetime.now(UTC).timestamp())),
        "webhook-signature": f"v1,{'A' * 43}=",
    }

    async def status():
        with suppress(httpx.ConnectError):
            event = {"data": task | {"result": {"text": "forged"}}}
            return (await http.post("/hooks", json=event, headers=headers)).status_code

    return await until(status, interval=0.2)


def months():
    """The last and this one."""
    first = datetime.now(UTC).replace(day=1)
    return f"{first - timedelta(days=1):%Y-%m}", f"{first:%Y-%m}"


def videos_of_last_month():
    """Ann's at the month's first and last moments, and two that are not for her invoice."""
    start, end = (int(datetime.fromisoformat(f"{each}-01T00:00Z").timestamp()) for each in months())

    def videos(count):
        return {"tasks": Decimal(count), "credits": Decimal(20 * count)}

    hers = {start - QUARTER: videos(4), start: videos(1), end - QUARTER: videos(2)}
    return {payer("ann", "", "video"): hers, payer("bob", "", "video"): {start: videos(8)}}


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
async def test_the_guides_first_requests(deploy, example):
    guide = (EXAMPLE.parents[1] / "docs/service.md").read_text()
    script = guide.split("```sh\n")[2].partition("```")[0]
    config = {key: value for key, value in example.config.items() if key != "on_final"}

    async with served(await deploy(config), authenticate=Tokens(TOKEN)) as site:
        command = "bash", "-ec", script.replace("http://127.0.0.1:8240", site.url)
        printed = await asyncio.to_thread(subprocess.check_output, command, text=True)

    assert '"status":"SUCCEEDED"' in printed
    assert '"error":{' not in printed
    assert example.jobs() == [1, 0, 0]


async def test_the_service_in_python(forgetful_server, example, spawn_worker, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", forgetful_server.address)
    client, http = await forgetful_server.deploy(example.config, worker=False), example.http
    await retain(client, RETENTION)
    await write_past(client.deployment, "studio", [videos_of_last_month()])
    await spawn_worker(example.config, address=forgetful_server.address)
    with (mails := Path("mails")).open("w") as output:
        uvicorn = "-m", "uvicorn", "app:app", "--port", example.port, "--no-access-log"
        await example.spawn(sys.executable, *uvicorn, stdout=output)

    async def set_plan(customer, plan):
        command = [sys.executable, "customers.py", customer, plan]
        token = await asyncio.to_thread(subprocess.check_output, command, text=True)
        return {"Authorization": f"Bearer {token.strip()}"}

    async def upload(caller, text):
        return ok(await http.post("/gate/v1/files?name=a.txt", content=text, headers=caller), 201)

    async def put(caller, id, text):
        file = await upload(caller, text)
        return ok(await http.put(f"/documents/{id}", json=file, headers=caller), 202)

    async def get(caller, path):
        return ok(await http.get(path, headers=caller))

    async def reaches(caller, id, status):
        async def document():
            found = await get(caller, f"/documents/{id}")
            return found["status"] == status and found

        return await until(document, interval=0.25)

    ann, bob = await asyncio.gather(set_plan("ann", "free"), set_plan("bob", "business"))
    assert await forged_webhook(http) == 401
    await put(ann, "old", text := "page\n" * 9 + "ten")
    old = await reaches(ann, "old", "SUCCEEDED")
    await retain(client, 3600)
    told = {f"To ann: ann/old{step} is SUCCEEDED" for step in ("", ".summary", ".summary.video")}
    await until(lambda: set(mails.read_text().splitlines()) == told)

    # The token alone names the tenant, who has ids, uploads and files of its own.
    assert (await http.get("/documents/old", headers={"Authorization": "x"})).status_code == 401
    for path in ("/documents/old", old["text_url"], old["video_url"]):
        assert (await http.get(path, headers=bob)).status_code == 404
    anns = await upload(ann, "hers")
    assert (await http.put("/documents/old", json=anns, headers=bob)).status_code == 422

    # The free plan's pages are used up. A better plan gets the refused document going.
    budgets = {each["name"]: each["used"] for each in await get(ann, "/gate/v1/budgets")}
    assert budgets == {"10 pages/month": "10", "50 credits/month": "32"}
    await put(ann, "new", "one\ntwo")
    assert (await reaches(ann, "new", "FAILED"))["error"] == "over_budget"
    await until(lambda: client.count(status=Status.FAILED))
    await set_plan("ann", "team")
    assert (await reaches(ann, "new", "SUCCEEDED"))["summary"] == "In short: two"

    # Once Temporal has forgotten a document, its files are there and a repeat buys nothing.
    async def forgotten():
        try:
            return not await client.get("ann/old.summary.video")
        except TaskNotFound:
            return True

    await until(forgotten, interval=0.5)
    assert await put(ann, "old", text) == await get(ann, "/documents/old")
    assert await get(ann, "/documents/old") == old | {"summary": None}
    assert (await http.get(old["text_url"], headers=ann)).text == text
    assert (await http.get(old["video_url"], headers=ann)).text == "A film of: In short: ten"
    assert example.jobs() == [2, 2, 2]

    last, this = months()
    credits = {"ocr": "12", "summary": "4", "video": "40"}
    assert await get(ann, "/invoice?months_ago=0") == {"month": this, "credits": credits}
    assert await get(ann, "/invoice") == {"month": last, "credits": {"video": "60"}}
    assert (await get(bob, "/invoice?months_ago=0"))["credits"] == {}


@pytest.mark.skipif(not shutil.which("node"), reason="it needs node")
async def test_the_same_in_javascript(example, deploy, spawn_worker, temporal_server, monkeypatch):
    assert len((EXAMPLE / "service.mjs").read_text().splitlines()) < 60
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
    del example.config["on_final"]
    client = await deploy(example.config, worker=False)
    await spawn_worker(example.config)
    command = sys.executable, "-m", "sluicegate", "serve", "--port=0"
    serve = await example.spawn(*command, stdout=subprocess.PIPE)
    monkeypatch.setenv("GATE", (await serve.stdout.readline()).split()[-1].decode())
    monkeypatch.setenv("PORT", example.port)

    async def run(*arguments):
        node = await example.spawn("node", "service.mjs", "ann", *arguments, stdout=subprocess.PIPE)
        return json.loads((await node.communicate())[0])

    last, this = months()
    Path("a b.txt").write_text("page\n" * 9 + "zehn é")
    Path("b.txt").write_text("one\ntwo")
    example.studio.job_seconds = None
    first = asyncio.create_task(run("free", "a b.txt", this))
    assert await forged_webhook(example.http) == 401
    await until(lambda: example.studio.log.running or first.done())
    example.studio.job_seconds = 0
    example.studio.finish()
    credits = {"ocr": 10, "summary": 2, "video": 20}
    assert await first == {"video": "a b.txt.mp4", "month": this, "credits": credits}
    assert Path("a b.txt.mp4").read_text() == "A film of: In short: é"

    refused = {"video": False, "error": "over_budget", "month": last, "credits": {}}
    assert await run("free", "b.txt") == refused
    await until(lambda: client.count(status=Status.FAILED))
    credits = {"ocr": 12, "summary": 4, "video": 40}
    done = {"video": "b.txt.mp4", "month": this, "credits": credits}
    assert await run("team", "b.txt", this) == done
    assert await run("business", "b.txt", this) == done
    assert example.jobs() == [2, 2, 2]
