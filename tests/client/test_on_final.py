"""`on_final` hears of every task that ends, however it ends, and only once that has closed."""

import asyncio
import json
import threading
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowHandle

from sluicegate import BadInput, Status
from sluicegate.activities.webhooks import task_ended
from sluicegate.model.timings import Timings
from sluicegate.recovery.terminated import Terminated
from sluicegate.store.missing import describe
from sluicegate.testing import Fault, until
from tests.support import record_calls
from tests.tasks import (
    acme,
    alerts,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    reset,
    submit,
    waits_for,
)

HOOK = {"on_final": f"{__name__}:notify"}
app = None


async def notify(record, ctx):
    app.client = ctx.client
    app.calls[record.id] += 1
    if record.id in app.broken:
        raise ConnectionError("the application is down")
    await app.then(record)
    app.delivered[record.id] = record


@pytest.fixture(autouse=True)
def _application(monkeypatch):
    fresh = SimpleNamespace(calls=Counter(), delivered={}, broken=set())
    fresh.then = lambda _: asyncio.sleep(0)
    monkeypatch.setitem(globals(), "app", fresh)


async def waiting(client, id):
    task = await submit(client, id, delay="1h")
    await waits_for(client, task, "delayed")
    return task


async def workflows(client, kind):
    query = f"WorkflowType = '{kind}' AND TaskQueue = '{client.deployment.names.work_queue}'"
    return (await client.temporal.count_workflows(query)).count


async def test_it_gets_every_record_and_holds_no_slot(deploy, provider):
    app.broken.update("abcd")
    client = await deploy(one_at_a_time(provider) | HOOK)
    await all_succeed([await submit(client, name, account="main") for name in "ab"])
    await (await waiting(client, "c")).cancel()
    await client.deployment.task((await waiting(client, "d")).id).terminate()
    await until(lambda: len(app.calls) == 4)
    await nothing_is_held(client)

    app.broken.clear()
    await until(lambda: len(app.delivered) == 4)

    assert app.delivered == {id: await client.get(id) for id in "abcd"}


async def test_a_slow_call_needs_attention_and_is_not_repeated(deploy, provider):
    go = asyncio.Event()
    app.then = lambda _: go.wait()
    client = await deploy(acme(provider) | HOOK, timings=Timings(slow_on_final=0))
    await all_succeed([await submit(client, "slow")])

    try:
        await alerts(client, "delivery")
    finally:
        go.set()

    await alerts(client)
    assert (app.calls, list(app.delivered)) == ({"slow": 1}, ["slow"])


def blocks(record):
    app.calls[record.id] += 1
    app.over.wait()


def allows(task):
    return None


async def test_plain_calls_that_block_hold_up_no_policy(deploy, provider):
    app.over = threading.Event()
    hooks = {"on_final": f"{__name__}:blocks", "policy": f"{__name__}:allows"}
    client = await deploy(acme(provider) | hooks)
    try:
        await all_succeed([await submit(client, str(n)) for n in range(32)])
        await until(lambda: len(app.calls) == 32)
        await all_succeed([await submit(client, "next")])
    finally:
        app.over.set()


async def test_it_hears_of_a_task_whose_request_is_no_json(deploy, provider):
    client = await deploy(acme(provider) | HOOK)
    names = client.deployment.names
    await client.temporal.start_workflow(
        "SluicegateTask", b"\xff", id=names.task("x"), task_queue=names.task_queue
    )
    await until(lambda: app.delivered)
    assert json.loads(task_ended(app.delivered["x"]))["data"]["params"] == r"b'\xff'"


async def test_tasks_share_workflows_and_one_failing_call_repeats_no_other(deploy, provider):
    app.broken.add("7")
    client = await deploy(acme(provider) | HOOK)
    await client.pause("acme")
    tasks = [await submit(client, str(n)) for n in range(20)]
    await client.resume("acme")

    await all_succeed(tasks)
    await until(lambda: len(app.delivered) == 19 and app.calls["7"] >= 3)

    assert {app.calls[id] for id in app.delivered} == {1}
    assert await workflows(client, "SluicegateEvent") == 1
    assert await workflows(client, "SluicegateOnFinalBatch") < 20


async def test_it_may_wait_for_its_task_and_retry_it(deploy, provider):
    client = await deploy(acme(provider) | HOOK)

    async def retry_once(record):
        assert await app.client.task(record.id).wait() == record
        if record.status is Status.FAILED:
            await app.client.retry(record.id)

    app.then = retry_once
    provider.on_poll.inject(Fault.ended())
    await submit(client, "x")

    await until(lambda: "x" in app.delivered and app.delivered["x"].status is Status.SUCCEEDED)
    assert app.calls == {"x": 2}


async def test_it_hears_of_tasks_that_were_cut_short_while_no_worker_ran(deploy, provider):
    client = await deploy(acme(provider))
    await waiting(client, "from-before")
    await deploy.workers.aclose()
    await deploy(acme(provider) | HOOK)
    await waiting(client, "terminated")
    await client.temporal.start_workflow(
        "SluicegateTask",
        {"handler": "ocr", "delay": 3600},
        id=client.deployment.names.task("timed-out"),
        task_queue=client.config.task_queue,
        execution_timeout=timedelta(seconds=8),
    )
    await waits_for(client, client.task("timed-out"), "delayed")
    await deploy.workers.aclose()
    for id in ("from-before", "terminated"):
        await client.deployment.task(id).terminate()

    await deploy(acme(provider) | HOOK)

    await until(lambda: len(app.delivered) >= 2)
    assert {id: record.status for id, record in app.delivered.items()} == {
        "terminated": Status.CANCELED,
        "timed-out": Status.TRACKING_TIMED_OUT,
    }


async def test_a_new_worker_looks_only_past_the_bookmark(deploy, provider, monkeypatch):
    client = await deploy(acme(provider) | HOOK, timings=Timings(index_lag=0, between_rounds=0.3))
    await client.deployment.task((await waiting(client, "old")).id).terminate()
    await until(lambda: describe(client.deployment.page("terminated")))
    await until(lambda: app.delivered)
    await waiting(client, "new")
    await deploy.workers.aclose()
    await client.deployment.task("new").terminate()
    await until(lambda: is_counted(client, 2))
    runs = {id: (await client.deployment.task(id).describe()).run_id for id in ("old", "new")}
    looks = record_calls(monkeypatch, WorkflowHandle, "describe")

    await Terminated(client.deployment).round()

    assert [id for id, run in runs.items() if any(run in each.id for (each,) in looks)] == ["new"]


async def is_counted(client, ended):
    return await client.count(status=Status.CANCELED) == ended


async def test_erase_waits_for_a_call_that_is_under_way_or_not_yet_begun(deploy, provider):
    go = asyncio.Event()
    app.then = lambda _: go.wait()
    client = await deploy(acme(provider) | HOOK, timings=Timings(winding_up=0))
    await all_succeed([await submit(client, "done")])
    await client.deployment.task((await waiting(client, "terminated")).id).terminate()

    try:
        for id in ("terminated", "done"):
            with pytest.raises(BadInput, match="on_final has not yet taken"):
                await client.erase(id)
    finally:
        go.set()

    await until(lambda: len(app.delivered) == 2)


async def test_a_reset_to_an_earlier_run_is_no_end(deploy, provider):
    client = await deploy(acme(provider) | HOOK)
    task = await waiting(client, "x")
    first = (await client.deployment.task("x").describe()).run_id
    await client.change("x", priority=1)
    await waits_for(client, task, "delayed")
    second = (await client.deployment.task("x").describe()).run_id

    await reset(client, "x", 0, first)
    told = client.temporal.get_workflow_handle(client.deployment.names.ends(second))
    await until(lambda: describe(told))
    await told.result()

    assert (second != first, app.calls) == (True, {})
