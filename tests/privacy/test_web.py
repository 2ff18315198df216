"""Decoding for Temporal's own tools, and erasing over HTTP."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import expect

from sluicegate.embedded import embedded_server, find_program
from sluicegate.testing import until
from sluicegate.testing.deployment import Deploy
from tests.tasks import acme, all_succeed, submit
from tests.web.browser import chromium, signed_in
from tests.web.support import TOKEN, by_role, ok, refusal, served

PRIVATE = "for-operators-only"


async def test_temporals_cli_reads_and_writes_with_an_operators_token(
    deploy, provider, keys, temporal_server
):
    client = await deploy(keys(acme(provider), "a"))
    queue, id = client.config.task_queue, client.deployment.names.task("x")

    async with served(client) as site:

        async def temporal(*args):
            process = await asyncio.create_subprocess_exec(
                *(find_program("temporal"), "workflow", *args, f"--workflow-id={id}"),
                f"--address={temporal_server.address}",
                *(f"--codec-endpoint={site.url}/codec", f"--codec-auth=Bearer {TOKEN}"),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            return (await process.communicate())[0].decode()

        request = json.dumps({"handler": "ocr", "params": {"name": PRIVATE}})
        await temporal(
            "start", "--type=SluicegateTask", f"--task-queue={queue}", f"--input={request}"
        )
        await all_succeed([client.task("x")])

        assert PRIVATE in await temporal("result")
        assert refusal(await site.reader.post("/codec/decode", json={})) == (403, "forbidden")
        for body in (b"", b"[1]", b"\xff", b'{"payloads": [{"data": 5}]}'):
            reply = await site.operator.post("/codec/decode", content=body)
            assert refusal(reply) == (400, "bad_input")
    history = await client.deployment.task("x").fetch_history()
    assert PRIVATE.encode() not in b"".join(each.SerializeToString() for each in history.events)


@pytest.mark.slow
async def test_temporals_ui_shows_payloads_to_a_signed_in_operator(
    tmp_path, task_queue, provider, keys
):
    async with AsyncExitStack() as stack:
        browser = await stack.enter_async_context(chromium())
        server = await stack.enter_async_context(embedded_server(tmp_path / "server"))
        deploy = Deploy(server.address, task_queue, stack)
        client = await deploy(keys(acme(provider), "a") | {"temporal_ui_url": server.ui_url})
        site = await stack.enter_async_context(served(client))
        await all_succeed([await submit(client, "x", params={"text": PRIVATE})])
        run = await client.deployment.task("x").describe()

        async with signed_in(browser, site) as dashboard:
            page = await dashboard.context.new_page()
            # What the UI's dialog for a codec server stores.
            settings = {
                "endpoint": f"{site.url}/codec",
                "includeCredentials": True,
                "overrideRemoteCodecConfiguration": True,
            }
            for name, value in settings.items():
                await page.add_init_script(f"localStorage.{name} = {json.dumps(value)!r}")
            path = f"{run.id.replace('/', '%2F')}/{run.run_id}/history"
            await page.goto(f"{server.ui_url}/namespaces/default/workflows/{path}")
            await expect(page.locator("body")).to_contain_text(PRIVATE, timeout=120_000)

        ui = site.http(TOKEN, Cookie="a=b", Origin=server.ui_url)
        assert refusal(await ui.post("/v1/tasks/x/erase")) == (403, "cross_site")


async def test_erasing_over_http(deploy, provider):
    client = await deploy(acme(provider))
    await all_succeed([await client.for_tenant(t).submit("ocr", id="x") for t in ("one", "two")])
    await client.for_tenant("one").submit("ocr", id="waiting", delay="1h")

    async with served(client, authenticate=by_role) as site:
        one, other, operator = map(site.http, ("tenant:one", "tenant:other", "operator:ann"))
        assert refusal(await other.post("/v1/tasks/x/erase")) == (404, "task_not_found")
        assert refusal(await one.post("/v1/tasks/waiting/erase")) == (400, "bad_input")

        ok(await one.post("/v1/tasks/x/erase"), 204)

        assert refusal(await one.get("/v1/tasks/x")) == (404, "task_not_found")
        await until(lambda: client.count(status="SUCCEEDED"))
        assert ok(await operator.post("/v1/bulk/erase", json={"filter": {}}))["ids"] == ["two/x"]
