"""A tenant that asks for too much gets 429, and the others do not notice."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import replace

from sluicegate.model.reports import UsageReport
from sluicegate.testing import until
from sluicegate.web.dashboard.readings import Readings
from tests.tasks import acme
from tests.web.support import AMPLE, by_role, ok, open_to_tenants, refusal

TOO_MANY = (429, "too_many_requests")
TASK = {"handler": "ocr", "delay": "1h"}


def config(provider):
    return acme(provider, open_to_tenants())


def capped(web, client, **caps):
    return web(client, authenticate=by_role, tenant_caps=replace(AMPLE, **caps), prefix="/mounted")


def answers(http, status, method, path, **options):
    async def check():
        return (await http.request(method, path, **options)).status_code == status

    return until(check)


async def test_open_waits_and_streams_are_capped_until_their_clients_leave(web, deploy, provider):
    site = await capped(web, await deploy(config(provider)), open_requests=3)
    http = site.http("tenant:t1")
    ok(await http.post("/v1/tasks", json=TASK | {"id": "a"}), 201)

    async with AsyncExitStack() as streams:
        for _ in range(2):
            await streams.enter_async_context(http.stream("GET", "/v1/tasks/a/events"))
        waits = [asyncio.create_task(http.get("/v1/tasks/a/wait?timeout=1m")) for _ in range(2)]
        [refused], [waiting] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        assert refusal(refused.result()) == TOO_MANY
        assert refused.result().headers["retry-after"] == "1"
        page = await http.get("/tasks")
        assert (page.status_code, page.headers["retry-after"]) == (429, "1")
        assert "3 requests and streams open" in page.text
        for other in ("tenant:t2", "operator:t1"):
            ok(await site.http(other).get("/v1/count"))

        waiting.cancel()
        async with asyncio.timeout(30):  # well before the wait's own timeout
            await answers(http, 200, "GET", "/v1/count")


async def test_tasks_that_no_worker_has_taken_are_capped(web, deploy, provider):
    client = await deploy(config(provider), worker=False)
    site = await capped(web, client, untaken_tasks=3)
    http = site.http("tenant:t1")
    assert refusal(await http.post("/v1/tasks", json={"handler": "none"}))[0] != 429

    replies = await asyncio.gather(*(http.post("/v1/tasks", json=TASK) for _ in range(8)))
    assert sorted(reply.status_code for reply in replies) == [201] * 3 + [429] * 5
    assert refusal(await http.post("/v1/tasks", json=TASK)) == TOO_MANY
    ok(await site.http("tenant:t2").post("/v1/tasks", json=TASK), 201)

    await deploy(config(provider))
    await answers(http, 201, "POST", "/v1/tasks", json=TASK)


async def test_quick_requests_are_capped_by_their_rate(web, deploy, provider):
    client = await deploy(config(provider))
    site = await capped(web, client, requests_per_second=0.01, changes_per_second=0.01)
    http = site.http("tenant:t1")

    ok(await http.get("/v1/count"))
    reply = await http.get("/v1/count")
    assert refusal(reply) == TOO_MANY
    assert 50 < int(reply.headers["retry-after"]) <= 101
    ok(await site.http("tenant:t2").get("/v1/count"))

    http = (await capped(web, client, changes_per_second=0.01)).http("tenant:t1")
    ok(await http.post("/v1/tasks", json=TASK | {"id": "a"}), 201)
    assert refusal(await http.post("/v1/tasks/a/retry")) == TOO_MANY
    ok(await http.get("/v1/tasks/a"))


async def test_a_tenant_that_sends_one_request_at_a_time_is_slowed_but_not_refused(
    web, deploy, provider
):
    http = (await capped(web, await deploy(config(provider)), changes_per_second=4)).http(
        "tenant:t1"
    )
    began = time.monotonic()

    for _ in range(28):
        ok(await http.post("/v1/tasks", json=TASK), 201)

    assert time.monotonic() - began >= (28 - 4 * 5) / 4


async def test_a_tenants_searches_go_one_at_a_time_and_are_charged_by_their_length(
    web, deploy, provider, monkeypatch
):
    client = await deploy(config(provider))
    site, running, most = await capped(web, client, search_share=0.2), set(), 0

    async def slow(**_):
        nonlocal most
        running.add(asyncio.current_task())
        most = max(most, len(running))
        await asyncio.sleep(0.4)
        running.remove(asyncio.current_task())
        return UsageReport()

    monkeypatch.setattr(client, "usage", slow)
    http = site.http("tenant:t1")
    replies = await asyncio.gather(*(http.get("/v1/usage") for _ in range(10)))

    assert (most, {reply.status_code for reply in replies}) == (1, {200, 429})
    ok(await site.http("tenant:t2").get("/v1/usage"))


async def test_a_form_counts_against_its_tenant_before_it_is_read(web, deploy, provider):
    site = await capped(web, await deploy(config(provider)), changes_per_second=0.01)
    http, form = site.http("tenant:t1"), {"value": "1" * 40_000}
    replies = [await http.post("/limits/rate?provider=acme", data=form) for _ in range(2)]
    assert replies[1].status_code == 429


async def test_retries_that_no_worker_has_taken_are_capped(web, deploy, provider):
    client = await deploy(config(provider))
    for id in "ab":
        await (await client.for_tenant("t1").submit("ocr", {"fail": True}, id=id)).wait()
    await deploy.workers.aclose()
    http = (await capped(web, client, untaken_tasks=1)).http("tenant:t1")

    ok(await http.post("/v1/tasks/a/retry"))
    assert refusal(await http.post("/v1/tasks/b/retry")) == TOO_MANY


async def test_a_large_body_counts_as_many_requests(web, deploy, provider):
    site = await capped(web, await deploy(config(provider)), requests_per_second=1)
    http = site.http("tenant:t1")

    reply = await http.post("/v1/tasks/a/cancel", json={"params": ["x" * 50] * 30_000})
    assert "params: unknown key" in reply.text  # It was read to its end, whatever it cost.
    assert refusal(await http.get("/v1/count")) == TOO_MANY


async def test_one_tenants_pages_do_not_crowd_out_anothers_readings():
    readings, asked, never = Readings(), [], asyncio.Event()

    async def ask():
        asked.append("quick")
        return 1

    async def hang():
        asked.append("slow")
        await never.wait()

    await readings.read(("t2", "count"), ask, every=600)
    for number in range(300):
        await readings.read(("t1", number), ask, every=600)
    asked.clear()
    assert (await readings.read(("t2", "count"), ask, every=600)).value == 1
    assert not asked

    pages = [asyncio.create_task(readings.read(("t3", n), hang, every=600)) for n in range(50)]
    await until(lambda: asked)
    await readings.close()
    await asyncio.gather(*pages)
    assert len(asked) == 10
