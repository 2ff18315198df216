"""`change` and fallbacks move a task only while it certainly has no job."""

import asyncio
from functools import partial

import pytest

from sluicegate import BadInput, ConfigError, InvalidTask, Status
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.provider import Admission
from sluicegate.testing import Fault, until
from tests.interceptors import Signals, intercepted
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    reaches,
    settles,
    submit,
    submit_each,
    waits_for,
)


@pytest.fixture
def spare(make_provider):
    return make_provider()


def with_spare(provider, spare, handler=None, **limits):
    config = acme(provider, handler, **limits)
    config["handlers"]["ocr2"] = spare.handler("spare")
    return config


FALLING_BACK = {"fallback": ["ocr2"], "fallback_after": 0}


async def test_a_changed_task_keeps_its_id_and_age_and_takes_its_new_place(deploy, provider, spare):
    config = with_spare(provider, spare, concurrency=1, accounts={"a": {}, "b": {}})
    client = await deploy(config)
    await client.pause("acme")
    tasks = await submit_each(client, ["first", "second", "urgent", "moved"], account="a")
    created = [(await task.get()).created_at for task in tasks]

    await client.change("urgent", priority=5)
    await client.change("first", account="b")
    await client.change("moved", handler="ocr2")
    await all_succeed(tasks[3:])
    for task in tasks[:3]:
        await waits_for(client, task, "provider_paused")
    await settles(client, waiting=3)
    await client.resume("acme")

    await all_succeed(tasks)
    records = [await task.get() for task in tasks]
    assert (provider.log.names, spare.log.names) == (["urgent", "first", "second"], ["moved"])
    assert [record.created_at for record in records] == created
    assert (records[0].account, records[2].priority, records[3].provider) == ("b", 5, "spare")
    assert records[3].account is None
    assert not (await submit(client, "moved", account="a")).created
    await nothing_is_held(client)


async def test_a_change_that_cannot_be_made_changes_nothing(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, accounts={"main": {}}))
    running = await submit(client, "running")
    await until(lambda: provider.log.running)
    delayed = await submit(client, "delayed", delay="1h")
    before = await delayed.get()

    with pytest.raises(BadInput, match=r"'running' (is|has a job)"):
        await client.change(running.id, priority=1)
    with pytest.raises(InvalidTask, match="unknown account 'mian'"):
        await client.change("delayed", account="mian")
    with pytest.raises(InvalidTask, match="unknown handler 'orc'"):
        await client.change("delayed", handler="orc")

    assert await delayed.get() == before


async def test_tasks_are_changed_by_account_and_by_age(deploy, provider):
    client = await deploy(acme(provider))
    await submit(client, "old", account="a", delay="1h")
    await submit(client, "other", account="b", delay="1h")
    young = await (await submit(client, "young", account="a", delay="1h")).get()

    async def indexed():
        return await client.count() == 3

    await until(indexed)
    picked = {"account": "a", "until": young.created_at}

    changed = [id async for id in client.change_many({"priority": 7}, **picked)]

    async def shown():
        return [task.priority async for task in client.list(**picked)] == [7]

    await until(shown)
    assert changed == ["old"]
    assert [task.id async for task in client.list(since=young.created_at)] == ["young"]
    await waits_for(client, client.task("old"), "delayed")


async def test_a_backlog_finishes_at_the_fallback_but_an_unknown_outcome_stays(
    deploy, provider, spare
):
    client = await deploy(with_spare(provider, spare, FALLING_BACK))
    provider.on_submit.inject(Fault.dropped())
    unknown = await submit(client, "unknown")
    await unknown.wait()
    provider.down()

    tasks = [await submit(client, str(n), tenant=f"t{n % 3}") for n in range(12)]

    await all_succeed(tasks)
    assert sorted(spare.log.names) == sorted(task.id for task in tasks)
    assert (provider.log.names, (await unknown.get()).handler) == (["unknown"], "ocr")


async def test_a_task_that_is_being_looked_up_does_not_move(deploy, make_provider, spare):
    provider = make_provider(findable=True)
    client = await deploy(with_spare(provider, spare, FALLING_BACK))
    provider.on_submit.inject(Fault.dropped())
    with provider.on_find.hold():
        doubtful = await submit(client, "doubtful")
        await until(lambda: provider.log.finds)
        await client.pause("acme")
        await all_succeed([await submit(client, "moves")])

    await all_succeed([doubtful])
    assert (provider.log.names, spare.log.names) == (["doubtful"], ["moves"])


async def test_only_a_fallback_that_is_open_and_accepts_the_task_gets_it(
    deploy, provider, spare, make_provider
):
    paused, picky = make_provider(), make_provider()
    fallback = {"fallback": ["paused", "picky", "ocr2"], "fallback_after": 0}
    config = with_spare(provider, spare, fallback)
    config["handlers"] |= {"paused": paused.handler("paused"), "picky": picky.handler("picky")}
    config["providers"]["picky"] = {"require_account": True, "accounts": {"a": {}}}
    client = await deploy(config)
    await client.pause("paused")
    await client.pause("acme")

    await all_succeed([await submit(client, "plain"), await submit(client, "keyed", account="a")])

    assert (paused.log.names, picky.log.names, spare.log.names) == ([], ["keyed"], ["plain"])


async def test_a_full_provider_and_a_short_pause_move_nothing(deploy, make_provider, spare):
    provider = make_provider(job_seconds=None)
    config = with_spare(provider, spare, FALLING_BACK, concurrency=1)
    config["handlers"]["patient"] = provider.handler(
        "other", fallback=["ocr2"], fallback_after="1h"
    )
    config["handlers"]["hasty"] = provider.handler("other", **FALLING_BACK)
    client = await deploy(config)
    running, full = await submit_each(client, ["running", "full"])
    await reaches(running, Status.RUNNING)
    await client.pause("other")
    patient = await submit(client, "patient", "patient")

    await all_succeed([await submit(client, "hasty", "hasty")])

    assert spare.log.names == ["hasty"]
    assert [(await task.get()).handler for task in (full, patient)] == ["ocr", "patient"]


async def test_a_fallback_must_be_another_handler(deploy, provider, spare):
    with pytest.raises(
        ConfigError, match=r"handlers\.ocr\.fallback: unknown handler 'orc2'.*'ocr2'"
    ):
        await deploy(with_spare(provider, spare, {"fallback": ["orc2"]}))


async def test_a_grant_that_crosses_a_move_goes_back_to_its_own_provider(deploy, provider, spare):
    made, moved = asyncio.Event(), asyncio.Event()

    async def delay_the_first(_):
        if not made.is_set():
            made.set()
            await moved.wait()

    config = with_spare(provider, spare, tenants={"t": {"quota": 1}}, concurrency=1)
    client = await intercepted(deploy, config, Signals("grant", delay_the_first))
    await client.pause("acme")
    task = await submit(client, "x", tenant="t")
    await waits_for(client, task, "provider_paused")
    await client.resume("acme")
    await made.wait()

    await client.change("x", handler="ocr2")
    await waits_for(client, task, "tenant_quota")
    moved.set()

    await all_succeed([task])
    await nothing_is_held(client)


async def test_a_retried_task_whose_key_may_have_a_job_stays(deploy, make_provider, spare):
    provider = make_provider(idempotent=True)
    provider.on_submit.always(Fault.dropped())
    client = await deploy(with_spare(provider, spare, FALLING_BACK))
    task = await submit(client, "x")
    await until(lambda: provider.log.jobs)
    await task.cancel()
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN
    await client.pause("acme")

    await client.retry("x")
    await waits_for(client, task, "provider_paused")
    await all_succeed([await submit(client, "behind")])

    with pytest.raises(BadInput, match="cannot be changed"):
        await client.change("x", handler="ocr2")
    assert (provider.log + spare.log).names == ["x", "behind"]


async def test_tasks_whose_fallback_is_closed_hold_up_no_others(deploy, provider, spare):
    config = with_spare(provider, spare, {"fallback": ["ocr3"], "fallback_after": 0})
    config["handlers"] |= {
        "ocr3": spare.handler("third"),
        "other": provider.handler(**FALLING_BACK),
    }
    client = await deploy(config)
    await client.pause("acme")
    await client.pause("third")
    stuck = [await submit(client, str(n)) for n in range(41)]  # more than are moved at a time
    await settles(client, waiting=41)

    await all_succeed([await submit(client, "x", "other")])
    await client.resume("third")

    await all_succeed(stuck)
    assert provider.log.submits == []


async def test_a_task_returns_from_a_closed_fallback_to_its_handler_and_account(
    deploy, provider, spare
):
    config = with_spare(provider, spare, FALLING_BACK, accounts={"main": {}})
    config["handlers"]["ocr2"]["fallback_after"] = 0
    client = await deploy(config)
    spare.down()
    await client.pause("acme")
    task = await submit(client, "x", account="main")

    async def moved():
        return (await task.get()).handler == "ocr2"

    await until(moved)
    await client.resume("acme")

    record = await task.wait()
    assert (record.status, record.handler, record.account) == (Status.SUCCEEDED, "ocr", "main")


async def test_tasks_on_pages_of_the_backlog_fall_back_past_those_that_stay(
    deploy, provider, spare, monkeypatch
):
    small = partial(Admission, sizes=Sizes(front=2, slack=1, page=2))
    monkeypatch.setattr("sluicegate.workflows.admission.Admission", small)
    config = with_spare(provider, spare, FALLING_BACK)
    config["providers"]["spare"] = {"budget": "9 pages/day"}
    for handler in config["handlers"].values():
        handler["usage"] = {"pages": "params.pages"}
    client = await deploy(config)
    await client.pause("acme")
    await client.pause("spare")
    too_large = await submit_each(client, "abcd", params={"pages": 10})
    small_enough = await submit_each(client, "wxyz", params={"pages": 1})
    await settles(client, waiting=8)
    pages = f"WorkflowId STARTS_WITH '{client.config.task_queue}/page/'"

    async def paged():
        return (await client.temporal.count_workflows(pages)).count

    await until(paged)

    await client.resume("spare")

    await all_succeed(small_enough)
    await settles(client, waiting=4)
    await client.resume("acme")
    await all_succeed(too_large)
    assert (sorted(provider.log.names), sorted(spare.log.names)) == ([*"abcd"], [*"wxyz"])
