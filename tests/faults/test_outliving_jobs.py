"""A job that outlives its task keeps its slot until the provider stops it or it ends."""

import asyncio

import pytest

from sluicegate import BadInput, Status
from sluicegate.store.deployment import describe
from sluicegate.testing import Fault, until
from tests.tasks import (
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    submit,
    waits_for,
)


async def cancel(client, task):
    await task.cancel()


async def terminate(client, task):
    await client.deployment.task(task.id).terminate()


async def job_workflow(client):
    async def running():
        for grant in await client.deployment.admission("acme").query("holders"):
            run = await describe(client.deployment.job(grant))
            if run and run.close_time is None:
                return client.deployment.temporal.get_workflow_handle(run.id, run_id=run.run_id)
        return None

    return await until(running)


async def first_and_next(client, **options):
    first = await submit(client, "first", account="main", tenant="t", **options)
    await reaches(first, Status.RUNNING, Status.TRACKING_TIMED_OUT)
    return first, await submit(client, "next", account="main", params={"seconds": 0})


@pytest.mark.parametrize(
    ("end", "status", "code"),
    [
        (cancel, Status.CANCELED, "canceled"),
        (terminate, Status.CANCELED, "terminated"),
        (None, Status.TRACKING_TIMED_OUT, "deadline"),
    ],
)
async def test_a_job_that_cannot_be_cancelled_is_watched(deploy, make_provider, end, status, code):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider, tenants={"t": {"quota": 1}}))
    first, following = await first_and_next(client, timeout=None if end else 5)
    if end:
        await end(client, first)

    record = await first.wait()
    await job_workflow(client)
    await all_succeed([await submit(client, "same tenant", tenant="t", params={"seconds": 0})])
    await polled_again(provider)
    await waits_for(client, following, "account_concurrency")
    provider.finish("first")
    await all_succeed([following])

    assert (record.status, record.error.code, record.job_id) == (status, code, "j1")
    assert provider.log.peak_running(account="main") == 1
    await nothing_is_held(client)


async def test_a_job_is_cancelled_at_the_provider_however_often_that_fails(deploy, make_provider):
    provider = make_provider(job_seconds=None, cancellable=True)
    provider.on_cancel.inject(Fault.error(500), times=2)
    client = await deploy(one_at_a_time(provider))
    first, following = await first_and_next(client)

    await first.cancel()
    await all_succeed([following])

    assert [entry.status for entry in provider.log.cancels] == [500, 500, 200]
    assert provider.log.peak_running() == 1

    provider.job_seconds = 0
    await all_succeed([await client.retry("first")])
    assert provider.log.names == ["first", "next", "first"]


@pytest.mark.parametrize("end", [cancel, terminate])
async def test_a_task_ended_in_mid_submit_keeps_its_job_id(deploy, make_provider, end):
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(one_at_a_time(provider))
    with provider.on_submit.hold():
        first = await submit(client, "first", account="main")
        await until(lambda: provider.log.running)
        await end(client, first)
    following = await submit(client, "next", account="main", params={"seconds": 0})

    await all_succeed([following])

    record = await first.get()
    assert (record.status, record.job_id) == (Status.CANCELED, "j1")
    assert provider.log.peak_running() == 1


async def test_a_terminated_job_workflow_comes_back(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first, following = await first_and_next(client)
    await first.cancel()

    await (await job_workflow(client)).terminate()
    await job_workflow(client)
    await polled_again(provider)
    provider.finish("first")
    await all_succeed([following])

    assert provider.log.peak_running() == 1


async def test_a_terminated_waiter_spends_nothing(deploy, provider):
    client = await deploy(one_at_a_time(provider, rate="1/day"))
    await client.pause("acme")
    dead = await submit(client, "dead", account="main")
    await waits_for(client, dead, "provider_paused")
    await terminate(client, dead)

    await client.resume("acme")

    await all_succeed([await submit(client, "alive", account="main")])
    assert provider.log.names == ["alive"]


@pytest.mark.parametrize("end", [cancel, terminate])
async def test_retry_tracks_a_live_job_instead_of_buying_another(deploy, make_provider, end):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first, following = await first_and_next(client)
    await end(client, first)
    await first.wait()

    attempts = await asyncio.gather(*(client.retry("first") for _ in "ab"), return_exceptions=True)
    await reaches(first, Status.RUNNING)
    await polled_again(provider)
    provider.finish("first")
    await all_succeed([first, following])

    assert sum(isinstance(attempt, BadInput) for attempt in attempts) == 1
    assert provider.log.names == ["first", "next"]
    assert provider.log.peak_running() == 1
    await nothing_is_held(client)


async def test_retry_takes_the_result_of_a_job_that_ended_unwatched(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first, following = await first_and_next(client)
    await first.cancel()
    await first.wait()
    provider.finish("first")
    await all_succeed([following])

    record = await (await client.retry("first")).wait()

    assert (record.status, record.job_id, record.result["name"]) == (
        Status.SUCCEEDED,
        "j1",
        "first",
    )
    assert provider.log.names == ["first", "next"]
    with pytest.raises(BadInput, match="is SUCCEEDED"):
        await client.retry("first")
