"""A job that outlives its task keeps its slot until the provider stops it or it ends."""

import asyncio

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from sluicegate import BadInput, Status
from sluicegate.store.holders import read_holders
from sluicegate.store.missing import describe
from sluicegate.store.slots import reconcile
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    settles,
    submit,
    waits_for,
)


async def cancel(client, task):
    await task.cancel()


async def terminate(client, task):
    await client.deployment.task(task.id).terminate()


async def job_workflow(client):
    async def running():
        for grant in await read_holders(client.deployment, "acme"):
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


async def test_a_retry_that_no_worker_ever_saw_does_not_forget_the_job(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first = await submit(client, "first", account="main")
    await reaches(first, Status.RUNNING)
    await first.cancel()
    await first.wait()
    await deploy.workers.aclose()

    await terminate(client, await client.retry("first"))
    await client.retry("first")
    provider.finish()
    await deploy(one_at_a_time(provider))

    await all_succeed([first])
    assert provider.log.names == ["first"]


async def test_retry_does_not_cancel_the_job_of_a_terminated_task(deploy, make_provider):
    provider = make_provider(job_seconds=None, cancellable=True)
    config = one_at_a_time(provider)
    client = await deploy(config)
    first = await submit(client, "first", account="main")
    await reaches(first, Status.RUNNING)
    await deploy.workers.aclose()

    await terminate(client, first)
    await client.retry("first")
    await deploy(config)
    await polled_again(provider)
    provider.finish()

    await all_succeed([first])
    assert (provider.log.names, provider.log.cancels) == (["first"], [])


async def test_a_watched_job_needs_no_word_to_admission(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first = await submit(client, "first", account="main", tenant="t")
    await reaches(first, Status.RUNNING)
    await first.cancel()
    await first.wait()

    [(grant, holder)] = (await read_holders(client.deployment, "acme")).items()

    assert (holder.job, holder.tenant) == (True, False)
    assert await reconcile(client.deployment, "acme", grant, holder) == []


@pytest.mark.parametrize("deleted", ["task", "job workflow"])
async def test_a_job_keeps_its_slot_when_its_workflow_is_deleted(deploy, make_provider, deleted):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    first, following = await first_and_next(client)
    await until(lambda: client.count(status=Status.RUNNING))
    handle = client.deployment.task("first")
    if deleted == "job workflow":
        await first.cancel()
        handle = await job_workflow(client)

    execution = WorkflowExecution(workflow_id=handle.id)
    request = DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=execution)
    await client.temporal.workflow_service.delete_workflow_execution(request)

    async def watched_anew():
        watcher = await job_workflow(client)
        polling = (await watcher.describe()).raw_description.pending_activities
        return polling and watcher.run_id != handle.run_id

    await until(watched_anew)
    await waits_for(client, following, "account_concurrency")
    provider.finish("first")
    await all_succeed([following])
    assert provider.log.peak_running() == 1


async def test_cancel_stops_the_job_of_a_task_that_waits_to_take_it_back(deploy, make_provider):
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(acme(provider, tenants={"t": {"quota": 1}}))
    provider.on_submit.inject(Fault.dropped())
    task = await submit(client, "x", tenant="t")
    await task.wait()
    await reaches(await submit(client, "other", tenant="t"), Status.RUNNING)
    await client.resolve("x", job_id="j1")
    await waits_for(client, task, "tenant_quota")

    await task.cancel()

    assert (await task.wait()).status == Status.CANCELED
    await until(lambda: provider.log.running == ["other"])
    await settles(client, running=1)
