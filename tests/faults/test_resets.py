"""A reset, to whatever point, never buys a second job: the new run takes the first one over."""

import pytest

from sluicegate import Status, Worker
from sluicegate.store.deployment import Deployment
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    delete,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    reset,
    submit,
    waits_for,
)

POINTS = pytest.mark.parametrize("point", [0, 1, -1], ids=["first", "second", "last"])


async def restarted(client, id):
    """Wait until the run that the reset made has given way to a new life."""

    async def continued():
        first = await anext(client.deployment.task(id).fetch_history_events())
        return first.workflow_execution_started_event_attributes.continued_execution_run_id

    await until(continued)


@POINTS
async def test_a_running_job_is_taken_over_and_keeps_its_slot(deploy, make_provider, point):
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(one_at_a_time(provider))
    task = await submit(client, "x", account="main", delay="1ms")
    await until(lambda: client.count(status=Status.RUNNING))
    following = await submit(client, "next", account="main", params={"seconds": 0})
    before = await task.get()

    await reset(client, "x", point)
    await restarted(client, "x")
    await reaches(task, Status.RUNNING)
    await polled_again(provider)
    provider.finish("x")

    await all_succeed([task, following])
    assert provider.log.names == ["x", "next"]
    assert (provider.log.peak_running(), provider.log.cancels) == (1, [])
    assert (await task.get()).created_at == before.created_at
    await nothing_is_held(client)


@pytest.mark.parametrize("point", [0, -1], ids=["first", "last"])
async def test_a_reset_whose_true_past_is_gone_buys_nothing(deploy, provider, point):
    client = await deploy(acme(provider), worker=False)
    async with Worker(client):
        await all_succeed([task := await submit(client, "x", delay="1ms")])
    ended = await client.deployment.task("x").describe()

    await reset(client, "x", point)
    await delete(client, client.deployment.handle(ended))  # as retention does
    async with Worker(client):
        await restarted(client, "x")
        assert (await task.wait()).status is (Status.SUCCEEDED if point else Status.SUBMIT_UNKNOWN)
        if not point:
            await client.resolve("x", job_id=provider.log.jobs[0].id)
        await all_succeed([task])
        await nothing_is_held(client)

    assert provider.log.names == ["x"]


async def test_a_reset_to_before_a_grant_that_comes_again_does_not_give_it_back(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider))
    await client.pause("acme")
    task = await submit(client, "x", account="main")
    await waits_for(client, task, "provider_paused")
    for _ in range(3):  # Each is a workflow task, and only the first wakes the machine.
        await task.pause()
        await waits_for(client, task, "task_paused")
    history = await client.deployment.task("x").fetch_history()
    steps = sum(e.HasField("workflow_task_completed_event_attributes") for e in history.events)
    await task.resume()
    await waits_for(client, task, "provider_paused")
    await client.resume("acme")
    await reaches(task, Status.RUNNING)
    following = await submit(client, "next", account="main", params={"seconds": 0}, priority=1)
    await waits_for(client, following, "account_concurrency")

    await reset(client, "x", steps - 1)
    await restarted(client, "x")
    await reaches(task, Status.RUNNING)
    await polled_again(provider)
    provider.finish("x")

    await all_succeed([task, following])
    assert (provider.log.names, provider.log.peak_running()) == (["x", "next"], 1)


@POINTS
async def test_a_finished_task_keeps_its_result(deploy, provider, point):
    client = await deploy(acme(provider))
    task = await submit(client, "x", tenant="t", params={"result_bytes": 1_500_000})
    before = await task.wait()
    first_run = (await client.deployment.task("x").describe()).run_id

    for _ in range(2):
        await reset(client, "x", point, first_run)
        await restarted(client, "x")
        after = await task.wait()
        assert (after.result, after.jobs) == (before.result, before.jobs)

    assert len(provider.log.submits) == 1
    await nothing_is_held(client)

    async def listed_once():
        return [task.id async for task in client.list()] == ["x"] and await client.count() == 1

    await until(listed_once)


async def test_the_answer_to_a_submit_in_flight_goes_to_the_new_run(deploy, provider):
    client = await deploy(acme(provider))
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: client.count(status=Status.SUBMITTING))
        await reset(client, "x", -1)

        async def looking():
            return "was reset" in (await client.why("x")).message

        await until(looking)

    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_an_unknown_outcome_stays_unknown(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.dropped())
    task = await submit(client, "x")
    await task.wait()

    await reset(client, "x")
    await restarted(client, "x")

    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN
    await all_succeed([await client.resolve("x", job_id="j1")])
    assert len(provider.log.submits) == 1


async def test_a_waiting_task_is_sent_once(deploy, provider):
    client = await deploy(acme(provider))
    await client.pause("acme")
    task = await submit(client, "x")
    await waits_for(client, task, "provider_paused")

    await reset(client, "x")
    await restarted(client, "x")
    await client.resume("acme")

    await all_succeed([task])
    assert len(provider.log.submits) == 1
    await nothing_is_held(client)


async def test_on_final_hears_of_a_task_that_is_cancelled_just_after_its_reset(
    deploy, provider, tmp_path, monkeypatch
):
    (tmp_path / "reset_hook.py").write_text("records = []\nnotify = records.append\n")
    monkeypatch.syspath_prepend(tmp_path)
    records = __import__("reset_hook").records
    config = acme(provider) | {"on_final": "reset_hook:notify"}
    client = await deploy(config)
    task = await submit(client, "x", delay="1h")
    await waits_for(client, task, "delayed")
    await deploy.workers.aclose()

    await reset(client, "x")
    await task.cancel()
    await deploy(config)

    await until(lambda: records)
    assert [record.error.code for record in records] == ["canceled"]


async def test_a_reset_to_after_a_cancel_cancels_again_and_retry_has_the_result(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await client.pause("acme")
    task = await submit(client, "x")
    await waits_for(client, task, "provider_paused")
    await task.cancel()
    await task.wait()
    cancelled_run = (await client.deployment.task("x").describe()).run_id
    await client.resume("acme")
    await all_succeed([await client.retry("x")])
    runs_of, lagging = Deployment.runs_of, [True]

    async def not_yet_indexed(deployment, id):
        return [] if lagging and lagging.pop() else await runs_of(deployment, id)

    monkeypatch.setattr(Deployment, "runs_of", not_yet_indexed)

    await reset(client, "x", -1, cancelled_run)

    assert (await task.wait()).status is Status.CANCELED
    assert not lagging
    assert (await (await client.retry("x")).wait()).result == {"name": "x"}
    assert len(provider.log.submits) == 1


async def test_a_reset_of_a_reset_does_not_trust_what_the_first_one_found(deploy, provider):
    client = await deploy(acme(provider))
    await client.pause("acme")
    task = await submit(client, "x")
    await waits_for(client, task, "provider_paused")
    await reset(client, "x")
    await restarted(client, "x")
    first = await anext(client.deployment.task("x").fetch_history_events())
    reset_run = first.workflow_execution_started_event_attributes.continued_execution_run_id
    await client.resume("acme")
    await all_succeed([task])

    await reset(client, "x", -1, reset_run)
    await restarted(client, "x")

    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_a_reset_to_before_a_move_keeps_the_job_at_its_provider(
    deploy, provider, make_provider
):
    spare = make_provider(job_seconds=None)
    config = acme(provider)
    config["handlers"]["ocr2"] = spare.handler("spare")
    client = await deploy(config)
    await (await submit(client, "another's")).wait()  # both providers call their first job j1
    await client.pause("acme")
    task = await submit(client, "x")
    await waits_for(client, task, "provider_paused")
    first = (await client.deployment.task("x").describe()).run_id
    await client.change("x", handler="ocr2")
    await reaches(task, Status.RUNNING)

    await reset(client, "x", 0, first)
    await restarted(client, "x")
    spare.finish("x")

    record = await task.wait()
    assert (record.handler, record.result["name"], spare.log.names) == ("ocr2", "x", ["x"])


async def test_resolve_frees_the_slot_of_an_unknown_outcome_that_was_reset(deploy, provider):
    client = await deploy(acme(provider, concurrency=1, unknown_hold="1h"))
    provider.on_submit.inject(Fault.dropped(takes_effect=False))
    task = await submit(client, "x")
    await task.wait()
    await reset(client, "x")
    await restarted(client, "x")
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN

    await (await client.resolve("x", job_id=None)).wait()

    await nothing_is_held(client)


async def test_a_reset_gives_back_no_grant_that_its_job_still_needs(deploy, provider):
    client = await deploy(acme(provider, concurrency=1))
    await client.pause("acme")  # so that the grant is a signal, which a reset delivers again
    first = await submit(client, "first", params={"seconds": None})
    await waits_for(client, first, "provider_paused")
    second = await submit(client, "second", params={"seconds": 0.5})
    await client.resume("acme")
    await reaches(first, Status.RUNNING)

    await reset(client, "first")
    await restarted(client, "first")
    await polled_again(provider, 10)
    provider.finish("first")

    await all_succeed([first, second])
    assert provider.log.peak_running() == 1
