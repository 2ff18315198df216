"""Promise 1: no sliding window at the provider holds more submits than its limit."""

import asyncio
import time

from pydantic import BaseModel

from sluicegate import Handler, Succeeded
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, settles, submit, submit_each, waits_for


async def test_two_worker_processes_share_one_rate(deploy, spawn_worker, provider):
    config = acme(provider, rate="10/s")
    workers = await asyncio.gather(spawn_worker(config), spawn_worker(config))
    client = await deploy(config, worker=False)
    await client.pause("acme")  # A busy machine would create them more slowly than the rate.
    tasks = [await submit(client, str(n)) for n in range(50)]
    await settles(client, waiting=50)

    await client.resume("acme")
    await all_succeed(tasks)

    assert len(provider.log.submits) == 50
    assert provider.log.peak_rate() <= 10
    assert [await worker.stop() for worker in workers] == [0, 0]


async def test_a_backlog_starts_evenly_and_keeps_every_window(deploy, provider):
    client = await deploy(acme(provider, rate=["4/s", "6/3s"]))
    await client.pause("acme")
    tasks = await submit_each(client, range(9))
    await settles(client, waiting=9)
    resumed = time.monotonic()
    await client.resume("acme")
    await all_succeed(tasks)

    assert provider.log.peak_rate(1) <= 4
    assert provider.log.peak_rate(3) <= 6
    # Lateness only adds to this, so it holds on any machine; a burst would not.
    assert provider.log.submits[3].at - resumed > 3 * 0.25 * 0.85


async def test_grants_that_piled_up_in_a_stall_do_not_burst(deploy, spawn_worker, provider):
    config = acme(provider, rate="5/s")
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)
    tasks = await submit_each(client, range(20))
    await until(lambda: len(provider.log.submits) >= 5)

    worker.freeze()
    await asyncio.sleep(3)  # the stall itself
    worker.thaw()
    await all_succeed(tasks)

    assert provider.log.peak_rate() <= 5


async def test_polls_spend_no_rate(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, rate="2/day"))
    await submit(client, "first")
    await until(lambda: len(provider.log.polls) > 3)

    _, third = await submit_each(client, ["second", "third"])

    await until(lambda: provider.log.names == ["first", "second"])
    assert "2/day" in (await waits_for(client, third, "rate")).message


async def test_a_token_returns_while_a_slow_reply_is_awaited(deploy, provider):
    client = await deploy(acme(provider, rate="2/s", rate_margin="500ms"))
    with provider.on_submit.hold():
        tasks = await submit_each(client, range(4))
        await until(lambda: len(provider.log.submits) == 4)

    await all_succeed(tasks)
    assert provider.log.peak_rate() <= 2


async def test_a_handler_of_several_requests_is_counted_at_its_last(deploy, make_provider):
    uploads, provider = make_provider(), make_provider()

    class Params(BaseModel):
        name: str

    class UploadThenCreate(Handler[Params]):
        key = "ocr"

        async def submit(self, params, ctx):
            await ctx.http.post(f"{uploads.url}/jobs", json={})
            await asyncio.sleep(1.5 if params.name == "slow" else 0)
            await ctx.http.post(f"{provider.url}/jobs", json={})
            return Succeeded()

        async def poll(self, job, ctx):
            raise AssertionError

    client = await deploy({"providers": {"ocr": {"rate": "1/s"}}}, [UploadThenCreate()])
    await all_succeed(await submit_each(client, ["slow", "quick"]))

    assert provider.log.peak_rate() == 1


async def test_tasks_that_are_slow_to_prepare_hold_up_nobodys_rate(deploy):
    ready, prepared, sent = asyncio.Event(), [], []

    class Params(BaseModel):
        name: str

    class Preparing(Handler[Params]):
        key, default_rate = "ocr", "2/s"

        async def prepare(self, params, ctx):
            prepared.append(params.name)
            if params.name.startswith("slow"):
                await ready.wait()
            return params

        async def submit(self, params, ctx):
            sent.append(time.monotonic())
            if len(sent) == 4:
                ready.set()
            return Succeeded(None)

    client = await deploy("", [Preparing()])
    tasks = await submit_each(client, ["slow-1", "slow-2"])
    await until(lambda: len(prepared) == 2)
    tasks += await submit_each(client, range(10))

    await all_succeed(tasks)

    assert (prepared.count("slow-1"), prepared.count("slow-2")) == (1, 1)
    assert all(third - first >= 1 for first, third in zip(sent, sent[2:], strict=False))
