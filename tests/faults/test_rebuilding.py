"""Admission, the ledger and pages that are deleted, reset, or cannot be replayed."""

import asyncio
import uuid
from functools import partial
from unittest.mock import AsyncMock, patch

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import (
    ResetWorkflowExecutionRequest,
)
from temporalio.worker import Replayer

from sluicegate import Status, Unavailable
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.messages import Withdraw
from sluicegate.admission.provider import Admission
from sluicegate.recovery.restart import Restarter
from sluicegate.store.missing import describe
from sluicegate.store.shapes import Waiting
from sluicegate.testing import Fault, until
from sluicegate.workflows import admission as admission_workflow
from sluicegate.workflows.singleton import SingletonRun
from tests.tasks import (
    acme,
    all_succeed,
    delete,
    nothing_is_held,
    polled_again,
    reaches,
    settles,
    status_of,
    submit,
    waits_for,
)


async def reset(client, handle):
    events = (await handle.fetch_history()).events
    first = next(e for e in events if e.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)
    await client.temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=first.event_id,
            request_id=str(uuid.uuid4()),
            reason="a test",
        )
    )


@pytest.fixture
def damage(request, monkeypatch):
    """Does to a workflow what the test's parameter says, and waits until it is back."""

    async def does_not_replay(*_):
        raise RuntimeError("nondeterminism")

    async def do(client, handle):
        before = (await handle.describe()).run_id
        if request.param == "deleted":
            await delete(client, handle)
        elif request.param == "reset":
            await reset(client, handle)
        else:
            monkeypatch.setattr(Replayer, "replay_workflow", does_not_replay)
            await handle.terminate()

        async def started_anew():
            run = await describe(handle)
            return run and run.raw_info.first_run_id == run.run_id != before

        await until(started_anew)

    return do


each_damage = pytest.mark.parametrize("damage", ["deleted", "reset", "no replay"], indirect=True)


async def let_finish(provider, tasks):
    await polled_again(provider)
    provider.job_seconds = 0
    provider.finish()
    await all_succeed(tasks)


@each_damage
async def test_admission_counts_its_jobs_and_gets_its_line_back(deploy, make_provider, damage):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, concurrency=3, tenants={"t": {"quota": 2}}))
    await client.limit_rate("acme", "50/h")
    tasks = [await submit(client, str(n), tenant="t" if n % 2 else None) for n in range(7)]
    await settles(client, running=3, waiting=4)
    await until(lambda: len(provider.log.running) == 3)

    await damage(client, client.deployment.admission("acme"))

    status = await settles(client, running=3, waiting=4)
    assert (status.pause, status.rate[0].limit) == (None, 50)
    assert status.rate[0].used >= 3
    await let_finish(provider, tasks)
    assert len(provider.log.submits) == 7
    assert provider.log.peak_running() == 3
    assert provider.log.peak_running(tenant="t") <= 2
    await nothing_is_held(client)


async def test_a_retried_task_that_waits_holds_no_slot_of_its_old_job(deploy, provider):
    client = await deploy(acme(provider, concurrency=1, tenants={"t": {"quota": 1}}))
    provider.on_poll.inject(Fault.ended())
    await (await submit(client, "x", tenant="t")).wait()
    await client.pause("acme")
    await waits_for(client, task := await client.retry("x"), "provider_paused")

    await delete(client, admission := client.deployment.admission("acme"))
    await until(partial(describe, admission))
    await settles(client, waiting=1)
    await client.resume("acme")

    await all_succeed([task])
    await nothing_is_held(client)


async def test_earlier_runs_and_ended_tasks_tell_a_deleted_admission_its_limits_and_their_use(
    deploy, make_provider
):
    provider = make_provider(job_seconds=0)
    client = await deploy(acme(provider))
    admission = client.deployment.admission("acme")
    await client.limit_rate("acme", "3/h")
    await all_succeed([await submit(client, "before")])
    await admission.signal("end_run")
    await all_succeed([await submit(client, "after")])
    provider.job_seconds = None
    orphaning = await submit(client, "orphaning")
    await until(lambda: provider.log.running)
    await client.deployment.task(orphaning.id).terminate()

    await delete(client, admission)
    await until(partial(describe, admission))

    status = await status_of(client)
    assert (status.rate[0].rate, status.rate[0].used) == ("3/h", 3)
    assert status.running >= len(provider.log.running)


@each_damage
async def test_the_ledger_counts_tenants_slots_before_it_lends(deploy, make_provider, damage):
    provider = make_provider(job_seconds=None)
    config = acme(provider, tenants={"t": {"quota": 2}})
    config["handlers"]["other"] = provider.handler(provider="other")
    client = await deploy(config)
    await client.set_tenants({"vip": {"quota": 9}})
    tasks = [await submit(client, str(n), tenant="t") for n in range(3)]
    await settles(client, running=2, waiting=1)

    await damage(client, client.deployment.ledger)

    assert {t.name: t.quota for t in (await client.status()).tenants}["vip"] == 9

    async def knows_its_handlers():
        return (await client.deployment.directory()).handlers == ["ocr", "other"]

    await until(knows_its_handlers)
    tasks.append(await submit(client, "elsewhere", "other", tenant="t"))
    await waits_for(client, tasks[-1], "tenant_quota")
    await let_finish(provider, tasks)
    assert provider.log.peak_running(tenant="t") == 2
    await nothing_is_held(client)


async def test_the_tasks_of_a_deleted_page_come_back(deploy, provider, monkeypatch):
    small = partial(Admission, sizes=Sizes(front=2, slack=2, page=4))
    monkeypatch.setattr(admission_workflow, "Admission", small)
    client = await deploy(acme(provider, concurrency=1, max_waiting=12))
    await client.pause("acme")
    tasks = [await submit(client, str(n)) for n in range(12)]
    await settles(client, waiting=12)
    queue = client.deployment.names.task_queue
    query = f"TaskQueue = '{queue}' AND WorkflowType = 'SluicegatePage' AND CloseTime IS NULL"

    async def pages():
        return [run.id async for run in client.temporal.list_workflows(query)]

    for page in await until(pages):
        await delete(client, client.temporal.get_workflow_handle(page))
    await client.resume("acme")

    await all_succeed(tasks)
    assert len(provider.log.submits) == 12
    await settles(client, waiting=0, running=0)


async def test_why_promises_no_start_to_a_task_that_is_in_no_line(deploy, provider):
    client = await deploy(acme(provider, rate="1/h"))
    await all_succeed([await submit(client, "first")])
    task = await submit(client, "lost")
    assert (await waits_for(client, task, "rate")).estimated_start
    waiting = await client.deployment.task("lost").query("waiting", result_type=Waiting)

    await client.deployment.tell("acme", [Withdraw(waiting.entry)])

    why = await waits_for(client, task, "not_in_line")
    assert (why.place, why.estimated_start) == (None, None)


async def test_a_provider_that_cannot_be_restarted_stops_no_other(deploy, provider, caplog):
    config = acme(provider)
    config["handlers"]["other"] = provider.handler(provider="other")
    client = await deploy(config, worker=False)
    names = client.deployment.names
    broken = await client.temporal.start_workflow(
        "SluicegateAdmission",
        b"no state",
        id=names.admission("other"),
        task_queue=names.admission_queue,
    )
    await broken.terminate()

    await deploy(config)

    await all_succeed([await submit(client, "a")])
    assert "cannot check provider other" in caplog.text


async def test_a_deleted_ledger_waits_for_an_admission_that_was_deleted_with_it(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    config = acme(provider, tenants={"t": {"quota": 1}})
    config["handlers"]["other"] = provider.handler(provider="other")
    client = await deploy(config)
    tasks = [await submit(client, "first", tenant="t")]
    await until(lambda: provider.log.running)
    tasks.append(await submit(client, "elsewhere", "other", tenant="t"))
    await waits_for(client, tasks[-1], "tenant_quota")
    admission, ledger = client.deployment.admission("acme"), client.deployment.ledger

    with patch.object(Restarter, "start_admission", AsyncMock()) as postponed:
        await delete(client, admission, ledger)
        await until(lambda: postponed.call_count > 2)
        assert await describe(ledger) is None

    await until(partial(describe, ledger))
    await let_finish(provider, tasks)
    assert provider.log.peak_running(tenant="t") == 1


async def test_status_says_that_an_admission_which_was_reset_is_unavailable(deploy, provider):
    client = await deploy(acme(provider))
    await all_succeed([await submit(client, "a")])
    admission = client.deployment.admission("acme")

    with patch.object(Restarter, "start_admission", AsyncMock()) as postponed:
        await reset(client, admission)
        await until(lambda: postponed.called)
        with pytest.raises(Unavailable, match="cannot answer now"):
            await client.status()


async def test_an_admission_with_a_budget_that_closes_as_it_starts_comes_back(
    deploy, provider, monkeypatch
):
    start, struck = Restarter.start_admission, []

    async def start_and_strike_once(self, name, last):
        await start(self, name, last)
        if not struck:
            struck.append(await client.deployment.admission(name).terminate())

    config = acme(provider, budget="9 tasks/month")
    client = await deploy(config, worker=False)
    monkeypatch.setattr(Restarter, "start_admission", start_and_strike_once)
    await deploy(config)

    await reaches(await submit(client, "a"), Status.SUCCEEDED)


async def test_an_admission_whose_history_does_not_replay_needs_no_person(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await client.pause("acme")
    task = await submit(client, "a")
    await settles(client, waiting=1)
    await deploy.workers.aclose()
    broken = (await client.deployment.admission("acme").describe()).run_id
    begin_pass = SingletonRun.begin_pass

    def differently(self, state):
        if workflow.info().run_id == broken:
            asyncio.ensure_future(workflow.sleep(3600))  # noqa: RUF006 (the SDK keeps it)
        begin_pass(self, state)

    monkeypatch.setattr(SingletonRun, "begin_pass", differently)
    await client.resume("acme")
    await deploy(acme(provider))

    await reaches(task, Status.SUCCEEDED)
