"""Waits and streams share their readings, and take no long poll."""

import asyncio
import json
from contextlib import AsyncExitStack

from temporalio.service import WorkflowService

from sluicegate import Status
from sluicegate.testing import until
from sluicegate.web import Tokens
from tests.support import record_calls
from tests.tasks import acme, reaches, submit
from tests.web.support import TOKEN, events, ok


def long_polls(calls):
    return [request for _, request in calls if request.wait_new_event]


async def test_many_waiters_of_one_task_cost_one_reading(
    web, deploy, spawn_worker, make_provider, monkeypatch
):
    provider, arrived = make_provider(job_seconds=None), []
    await spawn_worker(acme(provider))  # so that this process makes only the server's calls
    client = await deploy(acme(provider), worker=False)
    await reaches(await submit(client, "a"), Status.RUNNING)

    async def authenticate(request):
        arrived.append(request)
        return await Tokens(TOKEN)(request)

    http = (await web(client, authenticate=authenticate)).operator
    calls = record_calls(monkeypatch, WorkflowService, "get_workflow_execution_history")
    async with AsyncExitStack() as stack:
        waits = asyncio.gather(*(http.get("/v1/tasks/a/wait?timeout=1m") for _ in range(40)))
        await until(lambda: len(arrived) == 40)
        opening = (http.stream("GET", "/v1/tasks/a/events") for _ in range(20))
        streams = await asyncio.gather(*map(stack.enter_async_context, opening))
        assert not long_polls(calls)
        calls.clear()
        provider.finish()
        records = [ok(reply) for reply in await waits]
        for stream in streams:
            records.append(json.loads(events((await stream.aread()).decode())[-1]["data"]))

    assert [record["result"]["name"] for record in records] == ["a"] * 60
    assert not long_polls(calls)
    assert 0 < len(calls) < 20

    calls.clear()
    task = client.task("a")
    assert (await task.wait()).result == (await task.get()).result == records[0]["result"]
    assert [record.status async for record in task.watch()] == [Status.SUCCEEDED]
    assert ok(await http.get("/v1/tasks/a")) == records[0]
    assert calls
    assert not long_polls(calls)


async def test_a_wait_after_a_retry_is_not_given_the_old_ending(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await client.pause("acme")
    await (await submit(client, "a")).cancel()
    assert ok(await http.get("/v1/tasks/a/wait"))["status"] == "CANCELED"

    await client.resume("acme")
    await client.retry("a")
    assert ok(await http.get("/v1/tasks/a/wait"))["status"] == "SUCCEEDED"
