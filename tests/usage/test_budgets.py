"""A budget is never overspent, and no reservation outlives its task."""

import asyncio
from collections import Counter
from decimal import Decimal

import pytest

from sluicegate import Status
from sluicegate.model.timings import Timings
from sluicegate.testing import Fault, until
from tests.faults.test_rebuilding import damage, each_damage  # noqa: F401 (a fixture)
from tests.tasks import all_succeed, nothing_is_held, reaches, reset, settles, waits_for
from tests.usage.support import counts, metered, paged, read

ENDLESS = {"seconds": 3600}


def both(provider, pages=1000, handler=None, **limits):
    """The same budget for the provider and for the tenant `t`."""
    budget = f"{pages} pages/month"
    return metered(provider, handler, {"t": {"budget": budget}}, budget=budget, **limits)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("count", "pages", "used", "sent"), [(200, 500, 7, 71), (40, 100, 5, 19)])
async def test_tasks_race_over_two_providers_for_a_budget(
    deploy, make_provider, count, pages, used, sent
):
    one, two = make_provider(), make_provider()
    config = {
        "handlers": {"one": paged(one, "one"), "two": paged(two, "two")},
        "tenants": {"t": {"budget": f"{pages} pages/month"}},
    }
    clients = [await deploy(config), await deploy(config), await deploy(config, worker=False)]

    async def race(number, client):
        return [
            await read(client, f"task-{n}", 7, used=used, handler=("one", "two")[n % 2], tenant="t")
            for n in range(number, count, len(clients))
        ]

    started = await asyncio.gather(*(race(*each) for each in enumerate(clients)))
    records = [await task.wait() for tasks in started for task in tasks]

    assert one.log.jobs
    assert two.log.jobs
    assert len((one.log + two.log).submits) == sent
    ends = Counter(record.error and record.error.code for record in records)
    assert ends == {None: sent, "over_budget": count - sent}
    await counts(clients[0], used=sent * used)


async def test_what_is_counted_after_each_kind_of_end(deploy, spawn_worker, provider):
    config = both(provider, handler={"submit_timeout": "3s"}, unknown_hold="1s")
    worker = await spawn_worker(config)
    client = await deploy(config, worker=False)

    async def start(name, pages, **more):
        return await read(client, name, pages, tenant="t", **more)

    provider.on_submit.inject(Fault.throttled(0.1))
    await all_succeed([await start("reported", 10, used=1)])
    provider.on_submit.inject(Fault.error(400))
    assert (await (await start("rejected", 500)).wait()).usage == {}
    await (await start("failed", 2, params={"fail": True})).wait()
    provider.on_submit.inject(Fault.dropped())
    unknown = await (await start("unknown", 4)).wait()
    assert (unknown.status, unknown.usage["pages"]) == (Status.SUBMIT_UNKNOWN, 4)
    await counts(client, used=1 + 2 + 4)

    cancelled = await start("cancelled", 80, used=8, params=ENDLESS)
    terminated = await start("terminated", 160, used=16, params=ENDLESS)
    for task in (cancelled, terminated):
        await reaches(task, Status.RUNNING)
    with provider.on_submit.hold():
        killed = await start("killed", 32)
        await until(lambda: "killed" in provider.log.names)
        await counts(client, used=7 + 272, reserved=272)
        worker.kill()
    await deploy(config)
    await deploy(config)
    await cancelled.cancel()
    await client.deployment.task(terminated.id).terminate()
    assert (await killed.wait()).status == Status.SUBMIT_UNKNOWN
    await counts(client, used=7 + 272)

    provider.finish()  # The two jobs that outlived their tasks now report.
    await counts(client, used=7 + 32 + 8 + 16)
    await nothing_is_held(client)
    assert [(await task.get()).usage["pages"] for task in (cancelled, terminated)] == [8, 16]

    async def reported():
        return (await client.usage())[0].usage == {"tasks": 6, "pages": 63}

    await until(reported)
    assert len(provider.log.jobs) == 6


async def test_an_unknown_outcome_is_returned_once_there_is_known_to_be_no_job(
    deploy, make_provider
):
    plain, findable = make_provider(), make_provider(findable=True)
    config = both(plain, unknown_hold="1s")
    config["handlers"]["find"] = paged(findable, find_wait=0)
    client = await deploy(config)
    for provider in (plain, findable):
        provider.on_submit.inject(Fault.dropped(takes_effect=False))

    await all_succeed([await read(client, "found none", 3, handler="find", tenant="t")])
    await (await read(client, "resolved", 20, tenant="t")).wait()
    await nothing_is_held(client)
    await counts(client, used=23)
    record = await (await client.resolve("resolved", job_id=None)).wait()

    await counts(client, used=3)
    assert record.usage == {}


async def test_a_job_counts_once_through_retries_and_resets(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(both(provider, pages=20))
    task = await read(client, "x", 12, used=5, tenant="t")
    await reaches(task, Status.RUNNING)
    await task.cancel()
    await task.wait()

    await reaches(await client.retry("x"), Status.RUNNING)
    await reset(client, "x")
    await counts(client, used=12)
    provider.finish()
    record = await client.task("x").wait()

    await counts(client, used=5)
    assert record.usage == record.jobs[0].usage == {"tasks": 1, "pages": 5}
    assert provider.log.names == ["x"]


async def test_a_retry_that_buys_again_counts_both_jobs_exactly(deploy, provider):
    prices = {"prices": {"usd": {"pages": 0.0015, "tasks": 0.1}}}
    client = await deploy(metered(provider, prices, budget="1 usd/day"))
    await (await read(client, "x", 7, params={"fail": True})).wait()
    record = await (await client.retry("x")).wait()

    assert [job.usage["usd"] for job in record.jobs] == [Decimal("0.1105")] * 2
    assert record.usage == {"tasks": 2, "pages": 14, "usd": Decimal("0.221")}
    await counts(client, used=Decimal("0.221"))


async def test_a_grant_that_a_retried_task_never_used_is_refunded(deploy, provider):
    client = await deploy(metered(provider, budget="100 pages/day"), timings=Timings(second_look=7))
    await (await read(client, "x", 7, params={"fail": True})).wait()
    await client.pause("acme")
    await waits_for(client, await client.retry("x"), "provider_paused")
    await client.deployment.task("x").terminate()

    await client.resume("acme")

    await settles(client, waiting=0, running=0)
    await counts(client, used=7)


async def test_a_tenants_task_waits_only_while_enough_may_come_back(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(metered(provider, tenants={"*": {"budget": "10 pages/month"}}))
    first = await read(client, "first", 8, used=3, tenant="t")
    await reaches(first, Status.RUNNING)
    second = await read(client, "second", 6, tenant="t")
    why = await waits_for(client, second, "tenant_budget")
    assert "8 of 10 pages/month" in why.message

    provider.job_seconds = 0
    provider.finish()
    await all_succeed([first, second])
    await client.pause("acme")
    record = await (await read(client, "third", 2, tenant="t")).wait()

    assert (record.status, record.error.code) == (Status.FAILED, "over_budget")
    assert record.error.message == "tenant t has 1 left of 10 pages/month, and the task needs 2"
    assert [budget.used for budget in await client.for_tenant("t").budgets()] == [9]


async def test_a_budget_in_tasks_set_at_run_time_holds_handlers_without_units(deploy, provider):
    client = await deploy({"handlers": {"ocr": provider.handler()}})
    await client.set_tenants({"t": {"budget": "2 tasks/day", "over_budget": "wait"}})
    await all_succeed([await read(client, name, 0, tenant="t") for name in "ab"])
    third = await read(client, "c", 0, tenant="t")
    await waits_for(client, third, "tenant_budget")

    await client.limit_budget("3/day", tenant="t")
    await all_succeed([third])
    await client.set_tenants({"t": None})
    await client.limit_budget(None, tenant="t")
    await all_succeed([await read(client, "d", 0, tenant="t")])


async def test_tasks_leave_a_spent_provider_for_its_fallback(deploy, make_provider):
    first, second = make_provider(), make_provider()
    falls_back = {"fallback": ["spare"], "fallback_after": 0}
    config = metered(first, falls_back, budget="10 pages/month")
    config["handlers"]["spare"] = paged(second, "spare")
    client = await deploy(config)

    for name in "ab":
        await all_succeed([await read(client, name, 7)])

    assert (first.log.names, second.log.names) == (["a"], ["b"])


@each_damage
@pytest.mark.parametrize("lost", ["admission", "ledger"])
async def test_spending_survives_a_rebuild(deploy, provider, damage, lost):  # noqa: F811
    client = await deploy(both(provider, pages=20))
    await all_succeed([await read(client, "done", 9, used=4, tenant="t")])
    running = await read(client, "running", 10, used=3, tenant="t", params=ENDLESS)
    await reaches(running, Status.RUNNING)

    deployment = client.deployment
    await damage(client, deployment.ledger if lost == "ledger" else deployment.admission("acme"))
    await client.resume("acme")
    waiting = await read(client, "waiting", 7)
    await waits_for(client, waiting, "budget")
    await waiting.cancel()
    provider.finish()
    await all_succeed([running])

    await counts(client, used=7)


async def test_the_grant_for_a_place_that_a_reset_left_behind_costs_nothing(deploy, provider):
    client = await deploy(both(provider))
    await client.pause("acme")
    task = await read(client, "x", 7, used=2, tenant="t")
    await waits_for(client, task, "provider_paused")
    await reset(client, "x")
    await settles(client, waiting=2)

    await client.resume("acme")

    await all_succeed([task])
    await nothing_is_held(client)
    await counts(client, used=2)


async def test_a_plan_refuses_a_task_that_has_no_estimate(deploy, provider):
    table = paged(provider)
    del table["usage"]
    client = await deploy({"handlers": {"ocr": table}})
    await client.set_tenants({"t": {"budget": "50 pages/month"}})

    unknown = await (await read(client, "unknown", 40, used=40, tenant="t")).wait()
    await all_succeed([await read(client, "told", 40, tenant="t", usage={"pages": 40})])

    assert (unknown.error.code, provider.log.names) == ("invalid_request", ["told"])
    assert "has no estimate" in unknown.error.message


async def test_jobs_of_one_id_at_two_providers_both_count(deploy, make_provider):
    one, two = make_provider(), make_provider()
    client = await deploy({"handlers": {"ocr": paged(one, "one"), "two": paged(two, "two")}})
    await (await read(client, "a", 10, params={"fail": True})).wait()
    await client.pause("one")
    task = await client.retry("a")
    await waits_for(client, task, "provider_paused")

    await client.change("a", handler="two")

    assert (await task.wait()).usage["pages"] == 20
