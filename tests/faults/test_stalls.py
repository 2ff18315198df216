"""Trouble that must hold up only the tasks that it concerns."""

import asyncio

from pydantic import BaseModel

from sluicegate import Handler, Succeeded
from sluicegate.testing import until
from tests.interceptors import FailingUpdate, intercepted
from tests.tasks import acme, all_succeed, status_of, submit, waits_for


class Named(BaseModel):
    name: str


class Hooked(Handler[Named]):
    key = "ocr"
    provider = "acme"

    def __init__(self):
        self.broken = True
        self.answering = asyncio.Event()
        self.answering.set()
        self.submits = []

    async def prepare(self, params, ctx):
        if self.broken and params.name.startswith("bad"):
            raise RuntimeError("no such file")
        return params

    async def submit(self, params, ctx):
        self.submits.append(params.name)
        await self.answering.wait()
        return Succeeded(params.name)

    async def poll(self, job, ctx):
        raise NotImplementedError


async def test_tasks_whose_hook_fails_hold_up_no_other_and_go_on_once_it_is_fixed(deploy):
    handler = Hooked()
    client = await deploy({"providers": {"acme": {"concurrency": 1}}}, [handler])
    await client.pause("acme")
    bad = [await submit(client, f"bad{n}") for n in range(20)]
    good = [await submit(client, f"good{n}") for n in range(3)]
    await client.resume("acme")

    await all_succeed(good)

    [stop] = (await status_of(client)).stops
    assert "no such file" in stop.reason
    handler.broken = False
    await all_succeed(bad)
    assert len(handler.submits) == 23
    assert not (await status_of(client)).stops


async def test_an_explicit_concurrency_is_used_although_no_submit_has_answered(deploy):
    handler = Hooked()
    handler.answering.clear()
    client = await deploy({"providers": {"acme": {"concurrency": 60}}}, [handler])
    tasks = [await submit(client, str(n)) for n in range(61)]

    try:
        await until(lambda: len(handler.submits) == 60, timeout=25)
        [left] = (task for task in tasks if task.id not in handler.submits)
        await waits_for(client, left, "provider_concurrency")
    finally:
        handler.answering.set()
    await all_succeed(tasks)


async def test_tasks_without_a_tenant_go_on_while_the_ledger_is_silent(deploy, provider):
    silence = FailingUpdate("lend")
    client = await intercepted(deploy, acme(provider), silence)
    await client.status()

    with silence:
        held = await submit(client, "held", tenant="t", priority=1)
        why = await waits_for(client, held, "no_ledger")
        await all_succeed([await submit(client, "free")])

    assert why.estimated_start is None
    await all_succeed([held])
    assert provider.log.names == ["free", "held"]
