"""Promise 7: once `pause` has returned, no submit starts until `resume`."""

import asyncio
import time

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowHandle

from sluicegate import BadInput, Handler, Status, Succeeded
from sluicegate.activities.outbox import Outbox
from sluicegate.testing import until
from tests.support import record_calls
from tests.tasks import acme, all_succeed, polled_again, settles, submit, submit_each, waits_for


async def test_pause_stops_a_stream_of_submits_and_nothing_else(deploy, make_provider):
    provider, other = make_provider(), make_provider()
    config = acme(provider, rate="5/s")
    config["handlers"]["video"] = other.handler("other")
    client = await deploy(config)
    running = await submit(client, "running", params={"seconds": None})
    await until(lambda: provider.log.running)
    await client.pause("acme")
    tasks = await submit_each(client, range(20))
    await client.resume("acme")
    await until(lambda: len(provider.log.submits) >= 3)

    await client.pause("acme", reason="maintenance", by="on-call")
    paused = time.monotonic()
    tasks.append(await submit(client, "accepted"))
    await all_succeed([await submit(client, "elsewhere", "video")])
    await polled_again(provider, 15)
    why = await waits_for(client, tasks[-1], "provider_paused")
    provider.finish("running")
    await all_succeed([running])

    assert max(entry.at for entry in provider.log.submits) < paused
    assert "paused by on-call (maintenance), until it is resumed" in why.message
    await client.limit_rate("acme", [])
    await client.resume("acme")
    await all_succeed(tasks)


async def test_a_grant_that_lapses_in_prepare_is_not_used_after_pause(deploy):
    prepared, submitted = asyncio.Event(), []

    class Params(BaseModel):
        pass

    class SlowToPrepare(Handler[Params]):
        key = "ocr"

        async def prepare(self, params, ctx):
            await prepared.wait()
            return params

        async def submit(self, params, ctx):
            submitted.append(ctx.task_id)
            return Succeeded()

        async def poll(self, job, ctx):
            raise AssertionError

    client = await deploy("", [SlowToPrepare()])
    task = await client.submit("ocr")
    await waits_for(client, task, "submitting")

    await client.pause("ocr")
    prepared.set()
    await waits_for(client, task, "provider_paused")

    assert submitted == []
    await client.resume("ocr")
    await all_succeed([task])


async def test_a_pause_ends_by_itself(deploy, provider):
    client = await deploy(acme(provider))
    start = time.monotonic()
    await client.pause("acme", duration="2s")

    await all_succeed([await submit(client, "x")])

    assert provider.log.submits[0].at >= start + 2


async def test_a_pause_needs_no_worker_and_survives_restarts(deploy, spawn_worker, provider):
    await (await spawn_worker(acme(provider))).stop()
    client = await deploy(acme(provider), worker=False)
    task = await submit(client, "x")
    await client.pause("acme")

    await deploy(acme(provider))
    await client.deployment.admission("acme").signal("end_run")

    await waits_for(client, task, "provider_paused")
    assert provider.log.submits == []


async def test_one_task_can_be_paused_and_keeps_its_place(deploy, provider):
    client = await deploy(acme(provider, concurrency=1))
    await client.pause("acme")
    held, free = await submit_each(client, ["held", "free"])
    await settles(client, waiting=2)
    await held.pause()
    await client.resume("acme")

    await all_succeed([free])
    await waits_for(client, held, "task_paused")
    assert (await held.get()).status == Status.PENDING_SUBMIT

    await client.pause("acme")
    newer = await submit(client, "newer")
    await held.resume()
    await settles(client, waiting=2)
    await client.resume("acme")
    await all_succeed([held, newer])
    assert provider.log.names == ["free", "held", "newer"]


async def test_a_tasks_pause_waits_for_a_step_that_cannot_see_it(deploy, provider, monkeypatch):
    asking, answering, ask = asyncio.Event(), asyncio.Event(), Outbox.ask

    async def ask_slowly(*args):
        asking.set()
        await answering.wait()
        return await ask(*args)

    monkeypatch.setattr(Outbox, "ask", ask_slowly)
    client = await deploy(acme(provider))
    task = await submit(client, "x")
    await until(asking.is_set)
    looks = record_calls(monkeypatch, WorkflowHandle, "describe")

    pausing = asyncio.create_task(task.pause())
    try:
        await until(lambda: pausing.done() or sum(h.id.endswith("/task/x") for h, *_ in looks) > 3)
        assert not pausing.done()
    finally:
        answering.set()
    await pausing

    await task.resume()
    await all_succeed([task])
    assert provider.log.names == ["x"]


async def test_a_typo_pauses_nothing_and_says_so(deploy, provider):
    client = await deploy(acme(provider))
    with pytest.raises(BadInput, match=r"unknown provider 'acne'.*'acme'"):
        await client.pause("acne")


async def test_a_tenant_ends_its_own_pause_and_not_an_operators(deploy, provider):
    client = await deploy(acme(provider))
    view = client.for_tenant("t")
    held, own = [await view.submit("ocr", {"name": id}, id=id, delay="1h") for id in "ab"]
    await client.task("t/a").pause()
    for task in (held, own):
        await task.pause()
        await client.change(f"t/{task.id}", priority=1)  # which goes on in a new run
        await waits_for(view, task, "task_paused")
        await task.resume()

    await waits_for(view, own, "delayed")
    assert (await view.why("a")).reason == "task_paused"
    await client.task("t/a").resume()
    await waits_for(view, held, "delayed")
