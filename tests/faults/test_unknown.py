"""`SUBMIT_UNKNOWN`: its slot, `resolve` and `retry`."""

import asyncio
import time

import httpx
import pytest
from temporalio.api.workflowservice.v1 import (
    PollWorkflowTaskQueueRequest,
    RespondWorkflowTaskFailedRequest,
)

from sluicegate import BadInput, MayPayTwice, Status
from sluicegate.admission.messages import Outcome, Settle
from sluicegate.store.job_record import Ending, SubmitReport, Tracking
from sluicegate.store.jobs import find_job, read_hand_over
from sluicegate.store.shapes import HandOver
from sluicegate.store.slots import hand_over
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    submit,
    waits_for,
)


async def unknown(client, provider, fault, **options):
    provider.on_submit.inject(fault)
    task = await submit(client, "lost", account="main", **options)
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN
    return task


@pytest.mark.parametrize("hold", [{"unknown_hold": "2s"}, {}], ids=["configured", "slowest job"])
async def test_the_slot_is_held_for_a_while(deploy, provider, hold):
    client = await deploy(one_at_a_time(provider, **hold))
    if not hold:
        await all_succeed([await submit(client, "slowest", params={"seconds": 2})])
    await unknown(client, provider, Fault.dropped())

    await all_succeed([await submit(client, "next", account="main")])

    lost, following = provider.log.submits[-2:]
    assert 2 <= following.at - lost.at < 59


async def test_resolve_with_a_job_id_tracks_it_within_the_quota(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider, unknown_hold="1h", tenants={"t": {"quota": 1}}))
    lost = await unknown(client, provider, Fault.dropped(), tenant="t")
    other = await submit(client, "other", tenant="t")
    await reaches(other, Status.RUNNING)
    following = await submit(client, "next", account="main", params={"seconds": 0})

    await client.resolve("lost", job_id="j1")
    await waits_for(client, lost, "tenant_quota")
    provider.finish("other")
    await reaches(lost, Status.RUNNING)
    await polled_again(provider)
    provider.finish("lost")

    await all_succeed([lost, other, following])
    assert provider.log.names == ["lost", "other", "next"]
    assert provider.log.peak_running(account="main") == 1
    await nothing_is_held(client)


async def test_resolve_without_a_job_frees_the_slot_and_buys_nothing(deploy, provider):
    client = await deploy(one_at_a_time(provider, unknown_hold="1h"))
    lost = await unknown(client, provider, Fault.error(500))
    following = await submit(client, "next", account="main")
    await waits_for(client, following, "account_concurrency")

    await client.resolve("lost", job_id=None)

    await all_succeed([following])
    assert (await lost.wait()).error.code == "no_job"
    assert provider.log.names == ["next"]
    await all_succeed([await client.retry("lost")])
    with pytest.raises(BadInput, match="only a SUBMIT_UNKNOWN"):
        await client.resolve("lost", job_id="j1")


async def test_an_unknown_task_is_retried_only_by_one_who_may_pay_twice(deploy, provider):
    client = await deploy(acme(provider))
    lost = await unknown(client, provider, Fault.error(500))
    provider.on_submit.inject(Fault.error(400))
    await (await submit(client, "failed")).wait()
    await until(lambda: client.count(status=Status.FAILED))

    retried = [task async for task in client.retry_many()]
    await all_succeed(retried)
    with pytest.raises(BadInput, match="SUBMIT_UNKNOWN tasks may have jobs"):
        await anext(client.retry_many(status=Status.SUBMIT_UNKNOWN))
    with pytest.raises(MayPayTwice, match="may have a job"):
        await client.retry("lost")
    assert provider.log.names == ["failed"]

    [again] = [t async for t in client.retry_many(status="SUBMIT_UNKNOWN", may_pay_twice=True)]
    await all_succeed([again, lost])


async def test_a_job_that_was_cut_short_does_not_shorten_the_hold(deploy, make_provider):
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(acme(provider))
    cancelled = await submit(client, "cancelled")
    await reaches(cancelled, Status.RUNNING)
    await cancelled.cancel()
    await nothing_is_held(client)
    provider.job_seconds = 0
    assert (await (await client.submit("ocr", {"fail": True})).wait()).status == Status.FAILED
    await nothing_is_held(client)

    provider.on_submit.inject(Fault.dropped())
    unknown = await submit(client, "unknown")

    assert (await unknown.wait()).status == Status.SUBMIT_UNKNOWN
    job = await find_job(client.deployment, await client.deployment.task("unknown").describe())
    assert job.unknown_hold == 60


async def test_resolve_keeps_the_job_of_a_task_that_was_terminated_while_submitting(
    deploy, spawn_worker, make_provider
):
    provider = make_provider(job_seconds=None, cancellable=True)
    config = acme(provider, tenants={"t": {"quota": 1}})
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)
    with provider.on_submit.hold():
        task = await submit(client, "x", tenant="t")
        await until(lambda: provider.log.running)
        worker.kill()
    await client.deployment.task("x").terminate()
    await deploy(config)
    query = f"WorkflowType = 'SluicegateJob' AND TaskQueue = '{client.deployment.names.work_queue}'"

    async def audited():
        return (await client.temporal.count_workflows(query)).count

    await until(audited)
    await client.limit_tenant("t", 0)  # so that the job workflow has the job for a while

    await client.resolve("x", job_id="j1")
    await polled_again(provider)
    await client.limit_tenant("t", None)
    await reaches(task, Status.RUNNING)
    provider.finish()

    await all_succeed([task])
    assert provider.log.cancels == []


async def test_resolve_refuses_a_typo_and_another_tasks_job(deploy, provider):
    client = await deploy(acme(provider))
    await all_succeed([await submit(client, "other")])
    lost = await unknown(client, provider, Fault.dropped())
    before = await lost.get()
    await until(lambda: client.count(status=Status.SUCCEEDED))

    with pytest.raises(BadInput, match=r"'j22' is refused.*404"):
        await client.resolve("lost", job_id="j22")
    with pytest.raises(BadInput, match="belongs to task 'other'"):
        await client.resolve("lost", job_id="j1")

    assert await lost.get() == before
    assert (await (await client.resolve("lost", job_id="j2")).wait()).result["name"] == "lost"


@pytest.mark.parametrize("wrong", ["running", "finished", "no job"])
async def test_resolve_can_be_corrected(deploy, make_provider, wrong):
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(acme(provider))
    async with httpx.AsyncClient() as elsewhere:
        await elsewhere.post(f"{provider.url}/jobs", json={"name": "stranger"})
    lost = await unknown(client, provider, Fault.dropped())
    if wrong == "finished":
        provider.finish("stranger")
    await client.resolve("lost", job_id=None if wrong == "no job" else "j1")
    await reaches(lost, Status.RUNNING, Status.SUCCEEDED, Status.FAILED)

    await client.resolve("lost", job_id="j2")
    await reaches(lost, Status.RUNNING)
    provider.finish("lost")

    record = await lost.wait()
    assert (record.result["name"], [job.id for job in record.jobs]) == ("lost", ["j2"])
    assert provider.log.cancels == []
    await nothing_is_held(client)
    assert [row.usage for row in await client.usage()] == [{"tasks": 1}]

    async def counted_once():
        return await client.count() == 1

    await until(counted_once)


async def test_a_result_survives_a_mistaken_correction(deploy, provider):
    client = await deploy(acme(provider))
    lost = await unknown(client, provider, Fault.dropped())
    await all_succeed([await client.resolve("lost", job_id="j1")])
    provider.on_poll.always(Fault.not_found())
    assert (await (await client.resolve("lost", job_id=None)).wait()).result is None

    await client.resolve("lost", job_id="j1")

    record = await lost.wait()
    assert (record.job_id, record.result["name"]) == ("j1", "lost")
    await nothing_is_held(client)


async def test_many_unknown_tasks_are_resolved_by_filter(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.error(503), times=2)
    for name in "ab":
        await (await submit(client, name, tenant=name)).wait()

    async def indexed():
        return await client.count(status=Status.SUBMIT_UNKNOWN) == 2

    await until(indexed)

    [resolved] = [task async for task in client.resolve_many(tenant="a")]

    assert (resolved.id, (await resolved.wait()).error.code) == ("a", "no_job")
    assert (await client.get("b")).status == Status.SUBMIT_UNKNOWN


async def test_a_hold_that_was_cut_short_goes_on_and_does_not_begin_again(deploy, provider):
    client = await deploy(one_at_a_time(provider, unknown_hold="1h"))
    deployment, task = client.deployment, await unknown(client, provider, Fault.dropped())
    watcher = deployment.job((await job_of(client, task.id)).grant)
    await watcher.terminate()
    first = await watcher.describe()

    async def started_again():
        return (run := await watcher.describe()).run_id != first.run_id and run

    second = await until(started_again, interval=0.2)

    before, after = [
        (await read_hand_over(deployment, run)).job.unknown_hold for run in (first, second)
    ]
    assert before - after == pytest.approx((first.close_time - first.start_time).total_seconds())


async def job_of(client, id):
    return await find_job(client.deployment, await client.deployment.task(id).describe())


async def first_answer_comes_during_the_second_call(deploy, make_provider, late, second):
    provider = make_provider(direct=True)
    provider.on_submit.inject(Fault.dropped())
    provider.on_submit.inject(second)
    client = await deploy(acme(provider, {"on_unknown": "resend"}))
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.submits)
        settle = Settle((await job_of(client, "x")).grant, Outcome.ANSWERED, sent=True)
        await client.pause("acme")
    await waits_for(client, task, "provider_paused")
    with provider.on_submit.hold():
        await client.resume("acme")
        await until(lambda: len(provider.log.submits) == 2)
        await client.deployment.task("x").signal("report", SubmitReport(settle=settle, ending=late))
    return client, task


async def test_a_late_rejection_of_the_first_call_says_nothing_of_the_second(deploy, make_provider):
    rejection = Ending.because(Status.FAILED, "rejected", "bad input")
    client, task = await first_answer_comes_during_the_second_call(
        deploy, make_provider, rejection, Fault.dropped()
    )

    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN
    with pytest.raises(MayPayTwice):
        await client.retry("x")


async def test_a_late_answer_stays_the_tasks_job_when_the_second_call_fails(deploy, make_provider):
    paid = Ending(status=Status.SUCCEEDED, result="paid for")
    client, task = await first_answer_comes_during_the_second_call(
        deploy, make_provider, paid, Fault.answer({"id": "j2", "message": "it broke"})
    )

    record = await task.wait()
    assert (record.result, record.usage["tasks"]) == ("paid for", 2)
    assert (await job_of(client, "x")).ending == paid


async def test_a_late_answer_that_is_out_of_reach_is_not_bought_again_by_a_plain_retry(
    deploy, make_provider
):
    paid = Ending.because(Status.FAILED, "result_too_large", "it has 1 GB")
    client, task = await first_answer_comes_during_the_second_call(
        deploy, make_provider, paid, Fault.answer({"id": "j2", "message": "it broke"})
    )

    assert (await task.wait()).error == paid.error
    with pytest.raises(MayPayTwice, match="was paid for"):
        await client.retry("x")


@pytest.mark.parametrize("has_ended", [False, True])
async def test_resolve_heeds_a_late_answer_that_no_worker_has_read(
    deploy, spawn_worker, provider, has_ended
):
    config = one_at_a_time(provider, unknown_hold="1h")
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)
    await unknown(client, provider, Fault.dropped())
    job = await job_of(client, "lost")
    watcher = client.deployment.job(job.grant)

    async def is_idle():
        return not (await watcher.describe()).raw_description.HasField("pending_workflow_task")

    await until(is_idle)
    worker.freeze()
    if has_ended:
        job.ending = Ending(status=Status.SUCCEEDED, result="paid for")
    else:
        job.tracking = Tracking(job_id="j1", submitted=time.time())
    await hand_over(client.deployment, HandOver(job=job, cancel=False))

    with pytest.raises(BadInput, match="has come since"):
        await client.resolve("lost", job_id=None)


async def test_resolve_heeds_a_late_answer_while_a_frozen_worker_has_the_job_workflows_task(
    deploy, provider
):
    client = await deploy(one_at_a_time(provider, unknown_hold="1h"))
    deployment, service = client.deployment, client.temporal.workflow_service
    await unknown(client, provider, Fault.dropped())
    job = await job_of(client, "lost")
    watcher = deployment.job(job.grant)
    await deploy.workers.aclose()
    await watcher.signal("wake")
    namespace, queue = client.temporal.namespace, {"name": (await watcher.describe()).task_queue}
    poll = PollWorkflowTaskQueueRequest(namespace=namespace, task_queue=queue)
    while (
        held := await service.poll_workflow_task_queue(poll)
    ).workflow_execution.workflow_id != watcher.id:
        pass
    job.ending = Ending(status=Status.SUCCEEDED, result="paid for")
    await hand_over(deployment, HandOver(job=job, cancel=False))

    resolving = asyncio.create_task(client.resolve("lost", job_id=None))
    await asyncio.wait([resolving], timeout=0.5)
    await service.respond_workflow_task_failed(
        RespondWorkflowTaskFailedRequest(namespace=namespace, task_token=held.task_token)
    )

    with pytest.raises(BadInput, match="has come since"):
        await resolving
