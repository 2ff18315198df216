"""What a handler does wrong costs no second job and holds up no other task."""

import asyncio

import httpx
import pytest
from pydantic import BaseModel

from sluicegate import Handler, Running, Status, Submitted, Succeeded
from sluicegate.testing import until
from tests.tasks import acme, nothing_is_held, reaches, submit


class Params(BaseModel):
    name: str


class Scripted(Handler[Params]):
    key = "ocr"

    def __init__(self, script):
        self._script = script

    async def submit(self, params, ctx):
        return await self._script(ctx)

    async def poll(self, job, ctx):
        return Running()


async def test_a_job_made_with_the_handlers_own_client_is_not_bought_again(deploy, make_provider):
    provider, unreachable = make_provider(), make_provider()
    unreachable.down()

    async def create_then_fail(ctx):
        async with httpx.AsyncClient() as own:
            await own.post(f"{provider.url}/jobs", json={"name": "x"})
        await ctx.http.get(unreachable.url)

    client = await deploy("", [Scripted(create_then_fail)])

    record = await (await submit(client, "x")).wait()

    assert (record.status, provider.log.names) == (Status.SUBMIT_UNKNOWN, ["x"])
    assert "ConnectError" in record.error.message


async def test_a_pause_in_the_middle_of_such_a_submit_does_not_repeat_it(deploy, provider):
    async def create_then_ask(ctx):
        async with httpx.AsyncClient() as own:
            await own.post(f"{provider.url}/jobs", json={"name": "x"})
        await client.pause("ocr")  # it returns once the grant has lapsed
        await ctx.http.get(f"{provider.url}/jobs/j1")
        return Submitted("j1")

    client = await deploy("", [Scripted(create_then_ask)])

    record = await reaches(await submit(client, "x"), Status.RUNNING)

    assert (record.job_id, provider.log.names) == ("j1", ["x"])


@pytest.mark.parametrize(
    ("job_id", "cause"),
    [("j" * 10_000_000, "has 10,000,000 characters"), ("j\ud800", "not valid Unicode")],
    ids=["huge", "lone surrogate"],
)
async def test_a_job_id_that_cannot_be_stored_ends_the_task_with_that_cause(deploy, job_id, cause):
    async def answer(ctx):
        return Submitted(job_id)

    client = await deploy("", [Scripted(answer)])

    record = await (await submit(client, "x")).wait()

    assert record.status == Status.SUBMIT_UNKNOWN
    assert cause in record.error.message


async def test_deadlines_pass_although_no_worker_has_the_handler(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    config = acme(provider, {"job_timeout": "8s"})
    client = await deploy(config)
    tasks = [await submit(client, "timeout", timeout="8s"), await submit(client, "job_timeout")]
    await until(lambda: len({poll.name for poll in provider.log.polls}) == 2)
    await deploy.workers.aclose()

    await deploy(config | {"handlers": {"other": provider.handler()}})

    for task in tasks:
        record = await task.wait()
        assert record.status == Status.TRACKING_TIMED_OUT
        assert "no worker has the handler 'ocr'" in record.error.message
    await nothing_is_held(client)


async def test_a_deadline_that_passed_with_every_worker_down_still_gets_its_last_poll(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    task = await submit(client, "x", timeout="6s")
    await until(lambda: client.count(status=Status.RUNNING))
    await deploy.workers.aclose()
    provider.finish()

    async def polling_timed_out():
        return not (await client.deployment.task("x").describe()).raw_description.pending_activities

    await until(polling_timed_out)
    await deploy(acme(provider))

    assert (await task.wait()).status == Status.SUCCEEDED


class Polled(Scripted):
    def __init__(self, poll):
        self._poll = poll

    async def submit(self, params, ctx):
        return Submitted("job")

    async def poll(self, job, ctx):
        return await self._poll()


async def test_a_first_poll_that_never_answers_does_not_outlast_the_deadline(deploy):
    over = asyncio.Event()
    client = await deploy("", [Polled(over.wait)])

    try:
        record = await (await submit(client, "x", timeout="4s")).wait(timeout="60s")
    finally:
        over.set()  # or the job workflow's poll would keep the worker from stopping

    assert (record.status, record.job_id) == (Status.TRACKING_TIMED_OUT, "job")


async def test_a_poll_that_raises_a_cancellation_loses_no_job(deploy):
    answers = [Succeeded("done")]

    async def poll():
        if len(answers) == 1:
            answers.append(None)
            raise asyncio.CancelledError
        return answers[0]

    client = await deploy("", [Polled(poll)])

    record = await (await submit(client, "x")).wait()

    assert (record.status, record.job_id, record.result) == (Status.SUCCEEDED, "job", "done")
