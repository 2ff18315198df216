"""Workers, the server and admission itself die, stop and come back."""

import asyncio

from temporalio.client import WorkflowExecutionStatus

from sluicegate import Status
from sluicegate.admission.provider import Admission
from sluicegate.testing import until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    settles,
    status_of,
    submit,
    submit_each,
    waits_for,
)


async def test_a_killed_worker_loses_no_job_and_sends_nothing_twice(
    deploy, spawn_worker, make_provider
):
    provider = make_provider(job_seconds=None)
    config = one_at_a_time(provider, handler={"submit_timeout": "5s"})
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)
    polled, waiting = await submit_each(client, ["polled", "waiting"], account="main")
    await reaches(polled, Status.RUNNING)
    with provider.on_submit.hold():
        cut_off = await submit(client, "cut off")
        await until(lambda: "cut off" in provider.log.running)
        worker.kill()

    await deploy(config)
    assert (await cut_off.wait()).status == Status.SUBMIT_UNKNOWN
    await polled_again(provider)
    provider.job_seconds = 0
    provider.finish()
    await all_succeed([polled, waiting])

    assert provider.log.names == ["polled", "cut off", "waiting"]
    assert provider.log.peak_running(account="main") == 1


async def test_a_worker_killed_in_a_direct_call_does_not_freeze_the_tenant(
    deploy, spawn_worker, make_provider
):
    provider = make_provider(direct=True, job_seconds=None)
    config = acme(provider, {"submit_timeout": "1h"}, {"t": {"quota": 1}}, concurrency=1)
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)
    cut_off, behind = await submit_each(client, ["cut off", "behind"], tenant="t")
    await until(lambda: provider.log.running)
    worker.kill()
    provider.job_seconds = 0

    await deploy(config)

    await all_succeed([behind])
    assert (await cut_off.wait()).status == Status.SUBMIT_UNKNOWN


SLOW_DEATH = """
import asyncio, os
async def now(params, ctx):
    await asyncio.sleep(6)  # past the first heartbeat
    os._exit(9)
"""


async def test_a_worker_killed_before_it_sends_leaves_nothing_unknown(
    deploy, spawn_worker, provider, tmp_path
):
    (tmp_path / "dying.py").write_text(SLOW_DEATH)
    worker = await spawn_worker(acme(provider, {"prepare": "dying:now"}))
    task = await submit(await deploy(acme(provider), worker=False), "x")
    await until(lambda: worker.process.poll() == 9)

    await deploy(acme(provider))

    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_a_job_id_that_comes_after_its_task_has_ended_is_kept(
    deploy, spawn_worker, make_provider
):
    provider = make_provider(job_seconds=None)
    config = acme(provider, {"submit_timeout": "1h"})
    await spawn_worker(config)
    client = await deploy(config, worker=False)
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.running)
        await client.deployment.task("x").terminate()
        assert (await task.wait()).job_id is None

    async def job_id():
        return (await task.get()).job_id

    assert await until(job_id) == "j1"
    provider.finish()
    await all_succeed([await client.retry("x")])
    assert len(provider.log.submits) == 1


async def test_job_ids_survive_a_minute_without_temporal(private_server, make_provider):
    provider = make_provider(job_seconds=0)
    client = await private_server.deploy(acme(provider))
    with provider.on_submit.hold():
        tasks = await submit_each(client, range(16))
        await until(lambda: len(provider.log.submits) == 16)
        await private_server.kill()

    await asyncio.sleep(60)  # the outage itself
    await private_server.start()

    await all_succeed(tasks)
    assert len(provider.log.submits) == 16


async def test_a_rolling_deploy_makes_no_outcome_unknown(deploy, spawn_worker, make_provider):
    provider = make_provider(reply_seconds=1, job_seconds=1)
    config = acme(provider, concurrency=4)
    old = await spawn_worker(config)
    client = await deploy(config, worker=False)
    await client.pause("acme")
    tasks = await submit_each(client, range(16))
    await client.resume("acme")

    for _ in range(2):
        new = await spawn_worker(config)
        await until(lambda: provider.log.submits)
        assert await old.stop() == 0
        old = new

    await all_succeed(tasks)
    assert len(provider.log.submits) == 16


async def test_sigterm_waits_for_a_submit_in_flight(deploy, spawn_worker, provider):
    worker = await spawn_worker(acme(provider))
    client = await deploy(acme(provider), worker=False)
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.submits)
        stopping = asyncio.create_task(worker.stop())
        await until(lambda: "in flight" in worker.output)
    assert await stopping == 0

    await deploy(acme(provider))
    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_terminated_admission_and_ledger_come_back_whole(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    await client.limit_account("acme", "main", 1)
    await client.limit_tenant("t", 1)
    tasks = await submit_each(client, ["a1", "a2"], account="main")
    tasks += await submit_each(client, ["t1", "t2"], tenant="t")
    await until(lambda: len(provider.log.running) == 2)
    await client.pause("acme", reason="kept")
    tasks.append(await submit(client, "paused"))
    await settles(client, waiting=3)

    admission, ledger = client.deployment.admission("acme"), client.deployment.ledger
    await asyncio.gather(admission.terminate(), ledger.terminate())
    tasks.append(await submit(client, "meanwhile"))

    async def back():
        runs = await asyncio.gather(admission.describe(), ledger.describe())
        return {run.status for run in runs} == {WorkflowExecutionStatus.RUNNING}

    await until(back)
    assert (await settles(client, waiting=4, running=2)).pause.reason == "kept"
    await client.resume("acme")
    await until(lambda: len(provider.log.running) == 4)
    await polled_again(provider)
    provider.job_seconds = 0
    provider.finish()
    await all_succeed(tasks)

    assert provider.log.peak_running(account="main") == provider.log.peak_running(tenant="t") == 1
    await nothing_is_held(client)


async def test_signals_that_terminated_admission_never_read_are_kept(deploy, provider):
    client = await deploy(acme(provider))
    await deploy.workers.aclose()
    await client.limit_rate("acme", "7/min")
    await client.deployment.admission("acme").signal("pause", "unread")
    await client.deployment.admission("acme").terminate()

    await deploy(acme(provider))

    status = await status_of(client)
    assert (status.pause.reason, status.rate[0].rate) == ("unread", "7/min")


async def test_admission_that_kept_failing_comes_back_once_terminated(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await client.limit_rate("acme", "7/min")
    await status_of(client)
    admission = client.deployment.admission("acme")

    async def failing():
        return (await admission.describe()).raw_description.pending_workflow_task.attempt >= 3

    decide = Admission.decide
    with monkeypatch.context() as patch:
        patch.setattr(
            Admission, "decide", lambda s, now: 1 / 0 if s.state.paused else decide(s, now)
        )
        await admission.signal("pause")
        await until(failing)
        await deploy.workers.aclose()
        await admission.terminate()
    await deploy(acme(provider))

    status = await status_of(client)
    assert (status.rate[0].rate, status.pause.by) == ("7/min", "a signal")


async def test_admission_continues_as_new_under_load(deploy, provider):
    client = await deploy(acme(provider, concurrency=3, tenants={"*": {"quota": 2}}))
    admission = client.deployment.admission("acme")
    first_run = (await admission.describe()).run_id
    tasks = []
    for n in range(12):
        tasks.append(await submit(client, str(n), tenant=f"t{n % 2}", params={"seconds": 0.2}))
        if n % 3 == 0:
            await admission.signal("end_run")
            await client.deployment.ledger.signal("end_run")
    await admission.signal("receive", [{"kind": "join"}, "nonsense"])
    await admission.signal("resume", args=["one argument", "too many"])

    await all_succeed(tasks)

    assert (await admission.describe()).run_id != first_run
    assert len(provider.log.submits) == 12
    assert provider.log.peak_running() <= 3
    assert max(provider.log.peak_running(tenant=t) for t in ("t0", "t1")) <= 2
    await nothing_is_held(client)


async def test_a_task_waits_for_a_worker_that_has_its_handler(deploy, provider):
    newer = acme(provider)
    newer["handlers"]["video"] = provider.handler()
    await deploy(acme(provider))
    client = await deploy(newer, worker=False)
    task = await submit(client, "x", "video")

    why = await waits_for(client, task, "no_worker")
    await deploy(newer)

    assert "a worker that has its handler" in why.message
    await all_succeed([task, *await submit_each(client, "abc", "video")])
