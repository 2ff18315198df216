"""Promise 9: at most one job per task."""

import asyncio

import pytest

from sluicegate import Status, TaskConflict
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    settles,
    submit,
    submit_each,
)


async def test_the_same_id_returns_the_first_task_at_every_stage(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    racing = await asyncio.gather(*(submit(client, "x", delay="1s") for _ in range(5)))
    await until(lambda: provider.log.running)
    running = await submit(client, "x")
    provider.finish(error="out of ink")
    record = await running.wait()
    ended = await submit(client, "x")

    assert sum(task.created for task in (*racing, running, ended)) == 1
    assert await ended.wait() == record
    assert (record.error.code, record.error.message) == ("job_failed", "out of ink")
    assert len(provider.log.submits) == 1


async def test_the_same_id_for_something_else_is_an_error(deploy, provider):
    config = acme(provider)
    config["handlers"]["video"] = provider.handler()
    client = await deploy(config, worker=False)
    await client.submit("ocr", {"page": 1}, id="x")

    with pytest.raises(TaskConflict, match="another handler"):
        await client.submit("video", {"page": 1}, id="x")
    with pytest.raises(TaskConflict, match="another tenant"):
        await client.submit("ocr", {"page": 1}, id="x", tenant="t")
    with pytest.raises(TaskConflict, match="another set of parameters"):
        await client.submit("ocr", {"page": 2}, id="x")


async def test_a_submit_that_may_have_created_a_job_is_never_sent_again(deploy, provider):
    client = await deploy(acme(provider, {"submit_timeout": "3s"}))
    faults = {
        "dropped": Fault.dropped(),
        "garbage": Fault.garbage(),
        "500": Fault.error(500, takes_effect=True),
    }
    provider.on_submit.rule = lambda entry: faults.get(entry.name)
    records = [await (await submit(client, name)).wait() for name in faults]
    with provider.on_submit.hold():
        records.append(await (await submit(client, "slow")).wait())

    assert {(r.status, r.error.code) for r in records} == {
        (Status.SUBMIT_UNKNOWN, "submit_unknown")
    }
    assert "no answer within 3 s" in records[-1].error.message
    assert [entry.name for entry in provider.log.submits] == [*faults, "slow"]


async def test_a_rejected_request_fails_without_another_try(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.error(422))

    record = await (await submit(client, "x")).wait()

    assert (record.status, record.error.code) == (Status.FAILED, "rejected")
    assert len(provider.log.submits) == 1
    await nothing_is_held(client)


@pytest.mark.parametrize(
    ("fault", "order"),
    # A refused key is tested with another task, in case the fault is that task's own.
    [(Fault.throttled(3), "aabc"), (Fault.error(401), "abac")],
    ids=["429", "401"],
)
async def test_a_refused_submit_is_sent_again_from_its_place(deploy, provider, fault, order):
    client = await deploy(one_at_a_time(provider))
    await client.pause("acme")
    tasks = await submit_each(client, "abc", account="main")
    await settles(client, waiting=3)
    provider.on_submit.inject(fault)

    await client.resume("acme")
    await all_succeed(tasks)

    assert [entry.name for entry in provider.log.submits] == list(order)
    assert provider.log.names == list(order[1:])


async def test_an_idempotent_submit_is_sent_again_on_its_slot_with_a_new_token(
    deploy, make_provider
):
    provider = make_provider(idempotent=True, job_seconds=0.5)
    client = await deploy(one_at_a_time(provider, rate="1/2s", tenants={"t": {"quota": 1}}))
    provider.on_submit.inject(Fault.dropped())
    first = await submit(client, "first", account="main", tenant="t")
    await until(lambda: provider.log.submits)

    await all_succeed([first, await submit(client, "second", account="main", priority=9)])

    assert [entry.name for entry in provider.log.submits] == ["first", "first", "second"]
    assert provider.log.names == ["first", "second"]
    assert provider.log.peak_rate(2) == 1
    await nothing_is_held(client)


async def test_a_rejected_resend_does_not_rule_out_the_first_job(deploy, make_provider):
    provider = make_provider(idempotent=True)
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.dropped())
    provider.on_submit.inject(Fault.error(422))
    task = await submit(client, "x")
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN

    # The key outlasts a retry that never got to send it.
    await client.pause("acme")
    await (await client.retry("x")).cancel()
    await task.wait()
    await client.resume("acme")
    await all_succeed([await client.retry("x")])

    assert provider.log.names == ["x"]
