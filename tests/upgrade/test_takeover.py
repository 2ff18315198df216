"""What a task keeps when it is started again, and an upgrade that is cut short."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from sluicegate import Status, Unavailable
from sluicegate.model.timings import Timings
from sluicegate.store.missing import describe
from sluicegate.testing import until
from sluicegate.upgrade import others
from sluicegate.upgrade import tasks as upgrade
from sluicegate.upgrade.earlier import first_old_step
from sluicegate.workflows import run_task
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    reaches,
    settles,
    submit,
    submit_each,
)

LASTING = {"seconds": None}


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, task_queue: str) -> list[str]:
        record = await run_task(
            "ocr", {"name": "child", **LASTING}, id="child", task_queue=task_queue
        )
        return [record.status, record.result["name"]]


async def is_old(client, id):
    history = await client.deployment.task(id).fetch_history()
    return first_old_step(history.events) is not None


@pytest.mark.timeout(240)
async def test_places_deadlines_cancels_and_those_who_wait_are_kept(
    release, deploy, provider, task_queue, tmp_path, monkeypatch
):
    shutil.copy(Path(__file__).with_name("hooks.py"), tmp_path / "upgrade_hooks.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CALLS_FILE", str(calls := tmp_path / "calls"))
    calls.with_suffix(".broken").touch()
    config = one_at_a_time(provider) | {"on_final": "upgrade_hooks:on_final"}
    old_worker, old = await release.worker(config), await release.client(config)
    client = await deploy(config, worker=False)
    parents = Worker(
        client.temporal,
        task_queue=f"{task_queue}-app",
        workflows=[Parent],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )

    async with parents:
        parent = await client.temporal.start_workflow(
            Parent.run, task_queue, id=f"{task_queue}-parent", task_queue=parents.task_queue
        )
        await all_succeed([await submit(client, "owed")])
        for name in ("first", "unwanted"):
            account = "main" if name == "first" else None
            await submit(old, name, params=LASTING, account=account)
            await old.reaches(name, Status.RUNNING)
        line = await submit_each(client, ["a", "b", "dropped", "c"], account="main")
        line += await submit_each(client, ["urgent"], account="main", priority=1)
        await submit_each(client, ["due"], delay="5s", timeout="30s")
        await client.task("due").pause()
        await until(lambda: "child" in provider.log.names)
        before = await client.get("due")
        assert await old_worker.stop() == 0

        # No worker runs, so only the histories have these.
        await client.cancel("dropped")
        await client.cancel("unwanted")
        waiting = asyncio.gather(client.task("first").wait(), old.call("task.wait", "first"))
        calls.with_suffix(".broken").unlink()
        await deploy(config)
        await settles(client, waiting=4)
        await reaches(client.task("unwanted"), Status.CANCELED)
        provider.finish()

        ours, theirs = await waiting
        assert (ours.status, theirs["status"]) == (Status.SUCCEEDED, "SUCCEEDED")
        assert await parent.result() == ["SUCCEEDED", "child"]

    records = [await task.wait() for task in (*line, client.task("due"))]
    late = records[-1]
    assert (late.created_at, late.deadline) == (before.created_at, before.deadline)
    assert (late.status, late.ended_at >= late.deadline) == (Status.TRACKING_TIMED_OUT, True)
    in_line = [job.name for job in provider.log.jobs if job.account == "main"]
    assert in_line == ["first", "urgent", "a", "b", "c"]
    assert provider.log.peak_running(account="main") == 1
    assert set(provider.log.jobs_per_name().values()) == {1}
    assert (await client.get("unwanted")).job_id
    ended = [await client.get(id) for id in {*provider.log.names, "dropped", "due"}]
    expected = {f"{record.id} {record.status}" for record in ended}
    await until(lambda: calls.exists() and set(calls.read_text().splitlines()) == expected)
    await nothing_is_held(client)

    async def counted():
        return [await client.count(), await client.count(status="CANCELED")] == [len(ended), 2]

    await until(counted, interval=0.5)


@pytest.mark.timeout(240)
async def test_a_submit_that_a_stopping_worker_finishes_is_not_sent_again(
    release, deploy, provider
):
    config = acme(provider, concurrency=2)
    old_worker, client = await release.worker(config), await deploy(config, worker=False)
    with provider.on_submit.hold():
        slow = await submit(client, "slow")
        await until(lambda: provider.log.submits)
        await deploy(config)
        stopping = asyncio.create_task(old_worker.stop())
        await until(lambda: is_taken_over(client))
        assert await is_old(client, "slow")

    assert await stopping == 0
    await all_succeed([slow])
    assert provider.log.names == ["slow"]
    await nothing_is_held(client)


@pytest.mark.timeout(240)
async def test_a_cancel_and_a_job_are_kept_when_an_old_worker_takes_the_upgrades_reset(
    release, deploy, provider
):
    config, hasty = acme(provider, concurrency=1), Timings(restart_patience=0.1)
    old_worker = await release.worker(config)
    client = await deploy(config, worker=False, timings=hasty)
    provider.job_seconds = None
    first = await submit(client, "first")
    await reaches(first, Status.RUNNING)
    cancelled = await submit(client, "cancelled")
    await until(lambda: is_old(client, "cancelled"))
    assert await old_worker.stop() == 0
    await client.deployment.task("cancelled").cancel()
    # As in every upgrade, admission goes first, so that no old worker can let a task be sent.
    names = client.deployment.names
    owners = names.admission("acme"), names.ledger
    for id in (*map(names.controls, owners), *owners):
        if run := await describe(client.temporal.get_workflow_handle(id)):
            await others.restart(client.deployment, run)
    copies = {}
    for id in ("first", "cancelled"):
        assert await upgrade.restart(client.deployment, await client.deployment.task(id).describe())
        copies[id] = (await client.deployment.task(id).describe()).run_id

    async def taken(id):
        """0.1.0 runs the copy as the task. Later releases go on from it in a new run."""
        moved_on = (await client.deployment.task(id).describe()).run_id != copies[id]
        return (moved_on or release.version == "0.1.0") and await is_old(client, id)

    late_worker = await release.worker(config)
    await until(lambda: taken("first"))
    await until(lambda: taken("cancelled"))
    assert await late_worker.stop() == 0
    await deploy(config)

    assert (await cancelled.wait()).status is Status.CANCELED
    provider.finish()
    await all_succeed([first])
    assert provider.log.names == ["first"]


@pytest.mark.timeout(240)
async def test_each_job_of_a_stream_is_counted_once_and_is_no_estimate(release, deploy, provider):
    config = acme(provider, concurrency=10)
    old_worker, client = await release.worker(config), await deploy(config, worker=False)
    provider.job_seconds = 0
    with provider.on_submit.hold():
        tasks = await submit_each(client, [f"task-{n}" for n in range(24)])
    await until(lambda: len(provider.log.submits) >= 14, interval=0.005)
    assert await old_worker.stop() == 0
    await deploy(config)
    await all_succeed(tasks)
    await nothing_is_held(client)

    async def counted():
        with suppress(Unavailable):
            return [(row.usage, row.estimated) for row in await client.usage()]
        return None

    assert await until(counted, interval=0.2) == [({"tasks": 24}, {})]
    assert len(provider.log.jobs) == 24


async def is_taken_over(client):
    ledger = await client.deployment.ledger.describe()
    return ledger.task_queue == client.deployment.names.admission_queue


@pytest.mark.timeout(240)
async def test_an_upgrade_that_is_killed_midway_carries_on(release, deploy, spawn_worker, provider):
    config = acme(provider, concurrency=3, tenants={"t": {"quota": 2}})
    old_worker, client = await release.worker(config), await deploy(config, worker=False)
    provider.job_seconds = None
    names = [f"task-{n}" for n in range(40)]
    tasks = await submit_each(client, names, tenant="t")
    await until(lambda: len(provider.log.jobs) == 2)
    doomed = await spawn_worker(config)
    assert await old_worker.stop() == 0

    async def begun():
        return not await is_old(client, names[2])

    await until(begun, interval=0.02)
    doomed.kill()
    assert await is_old(client, names[-1])

    await spawn_worker(config)
    await settles(client, running=2, waiting=38)
    provider.job_seconds = 0
    provider.finish()
    await all_succeed(tasks)

    assert provider.log.jobs_per_name() == dict.fromkeys(names, 1)
    assert provider.log.peak_running() == 2
    await nothing_is_held(client)
