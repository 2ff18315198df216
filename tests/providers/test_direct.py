"""Providers that answer in one long request."""

import asyncio

import pytest
from pydantic import BaseModel

from sluicegate import BadInput, Handler, MayPayTwice, Status, Submitted, Succeeded
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    outcomes,
    reaches,
    settles,
    submit,
    submit_each,
    waits_for,
)


@pytest.fixture
def provider(make_provider):
    return make_provider(direct=True, job_seconds=None)


def answer_at_once(provider):
    provider.job_seconds = 0
    provider.finish()


async def test_concurrency_counts_open_requests(provider, deploy):
    await deploy(acme(provider, concurrency=2))
    client = await deploy(acme(provider, concurrency=2))
    tasks = [await submit(client, f"t{n}") for n in range(6)]
    await settles(client, running=2, waiting=4)
    await until(lambda: len(provider.log.running) == 2)
    provider.finish(provider.log.running[0])
    await until(lambda: len(provider.log.jobs) == 3)
    answer_at_once(provider)

    await all_succeed(tasks)
    assert provider.log.peak_running() == 2
    assert (await tasks[0].get()).result == {"name": "t0"}
    assert not provider.log.polls


async def test_a_call_that_is_cancelled_before_it_is_sent_costs_nothing(provider, deploy):
    class Slow(Handler[Params]):
        key, provider = "slow", "acme"

        async def prepare(self, params, ctx):
            preparing.set()
            await asyncio.Future()

        async def submit(self, params, ctx):
            await ctx.http.post(f"{provider.url}/answer", json={"name": "granted"})

    preparing = asyncio.Event()
    client = await deploy(acme(provider, concurrency=1), [Slow()])
    granted = await submit(client, "granted", "slow")
    await preparing.wait()
    in_line = await submit(client, "in line")
    await waits_for(client, in_line, "provider_concurrency")

    for task in (in_line, granted):
        await task.cancel()
        record = await task.wait()
        assert (record.status, record.usage) == (Status.CANCELED, {})

    answer_at_once(provider)
    await all_succeed([await submit(client, "next")])
    assert [request.name for request in provider.log.submits] == ["next"]


async def test_an_open_call_outlasts_a_cancel_and_keeps_its_answer(provider, deploy):
    client = await deploy(acme(provider, concurrency=1))
    task = await submit(client, "open")
    await until(lambda: provider.log.running)
    await task.cancel()
    await waits_for(client, await submit(client, "next"), "provider_concurrency")
    answer_at_once(provider)

    assert (await task.wait()).result == {"name": "open"}
    assert provider.log.peak_running() == 1


async def test_a_hundred_calls_are_open_on_one_worker_and_a_drain_lets_them_finish(
    provider, deploy, spawn_worker
):
    config = acme(provider, concurrency=100)
    worker, client = await spawn_worker(config), await deploy(config, worker=False)
    tasks = [await submit(client, f"t{n}") for n in range(100)]
    await until(lambda: len(provider.log.running) == 100, timeout=120)
    unsent = await submit(client, "unsent")
    await waits_for(client, unsent, "provider_concurrency")
    await unsent.cancel()
    assert await outcomes([unsent]) == [Status.CANCELED]

    stopping = asyncio.create_task(worker.stop())
    await until(lambda: "Stopping" in worker.output)
    provider.finish()
    assert await stopping == 0

    await spawn_worker(config)
    await all_succeed(tasks)
    assert len(provider.log.submits) == 100


async def test_a_call_without_an_answer_is_unknown_and_frees_its_slot(provider, deploy):
    client = await deploy(acme(provider, {"submit_timeout": "1s"}, concurrency=1))
    assert client.catalog.limits("acme").unknown_hold == 0
    task = await submit(client, "slow")
    record = await task.wait()
    assert record.status is Status.SUBMIT_UNKNOWN
    assert "no answer within 1 s" in record.error.message
    await nothing_is_held(client)

    with pytest.raises(BadInput, match="makes direct calls"):
        await client.resolve("slow", job_id="j1")
    with pytest.raises(MayPayTwice):
        await client.retry("slow")
    assert len(provider.log.submits) == 1


async def test_a_throttled_call_is_sent_again_and_an_empty_answer_is_not(provider, deploy):
    provider.on_submit.inject(Fault.throttled(retry_after=0))
    provider.on_submit.inject(Fault.answer({"output": ""}))
    client = await deploy(acme(provider, {"usage": {"tokens": 9}}))
    record = await (await submit(client, "empty")).wait()
    assert (record.status, record.error.code, record.usage["tokens"]) == ("FAILED", "no_result", 9)
    with pytest.raises(MayPayTwice):
        await client.retry("empty")
    assert len(provider.log.submits) == 2


async def test_a_budget_is_corrected_to_what_the_calls_report(make_provider, deploy):
    provider = make_provider(direct=True, usage={"tokens": lambda params: 10})
    client = await deploy(acme(provider, {"usage": {"tokens": 60}}, budget="100 tokens/month"))
    tasks = await submit_each(client, range(7))
    await until(lambda: len(provider.log.jobs) == 5)
    await settles(client, running=0, waiting=2)
    await waits_for(client, tasks[-1], "budget")
    assert provider.log.used("tokens") == 50


async def test_a_wrong_expression_stops_the_handler_and_keeps_the_backlog(provider, deploy):
    answer_at_once(provider)
    wrong = {"call": {"path": "/answer", "result": "body.text"}}
    client = await deploy(acme(provider, wrong, concurrency=1))
    await client.pause("acme")
    tasks = await submit_each(client, range(12))
    await client.resume("acme")

    await waits_for(client, tasks[-1], "stopped")
    failed = await reaches(tasks[0], Status.FAILED)
    assert "there is no 'text', only id, state, output" in failed.error.message


class Params(BaseModel):
    name: str


class NoPoll(Handler[Params]):
    key = "python"

    async def submit(self, params, ctx):
        return Submitted("j7") if params.name == "job" else Succeeded(params.name)


async def test_a_python_handler_needs_no_poll_unless_it_creates_a_job(deploy):
    client = await deploy("", [NoPoll()])
    tasks = [await submit(client, name, "python") for name in ("answer", "job")]
    assert await outcomes(tasks) == [Status.SUCCEEDED, Status.SUBMIT_UNKNOWN]
    assert "'j7', but handler 'python' has no poll" in (await tasks[1].get()).error.message
