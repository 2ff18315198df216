"""Every job is counted once, whatever Temporal has forgotten."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

import pytest
from temporalio.api.workflowservice.v1 import (
    PollWorkflowTaskQueueRequest,
    RespondWorkflowTaskFailedRequest,
)
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment as Environment

from sluicegate import MayPayTwice, Status, Worker
from sluicegate.activities.journal import JournalActivities
from sluicegate.admission.journal import BATCH, HEALTH, Batch, Book, payer
from sluicegate.admission.spending import RECOUNT, Calendar, Recount
from sluicegate.cli.demo_web import write_past
from sluicegate.model.periods import QUARTER, quarter_of
from sluicegate.model.timings import Timings
from sluicegate.model.units import utc
from sluicegate.store.blobs import PIECE
from sluicegate.store.job_record import SubmitReport
from sluicegate.store.jobs import find_job
from sluicegate.store.journal import Journal, into_pages, read_book
from sluicegate.store.missing import describe
from sluicegate.store.shapes import HandOver
from sluicegate.store.slots import hand_over
from sluicegate.testing import Fault, until
from tests.admission.rig import START, Rig
from tests.faults.test_rebuilding import damage  # noqa: F401 (a fixture)
from tests.interceptors import FailingActivity, intercepted
from tests.tasks import all_succeed, delete, nothing_is_held, reaches, waits_for
from tests.usage.support import counts, metered, read
from tests.web.support import served


async def pages_used(client, **filters):
    return sum(row.usage["pages"] for row in await client.usage(**filters))


async def open_estimates(client):
    return (await read_book(client.deployment, "acme")).estimates


async def is_written(client, pages):
    book = await read_book(client.deployment, "acme")
    return sum(amounts["pages"] for _, _, amounts in Journal(book, {}).spent(0, 1e10)) == pages


@pytest.mark.parametrize("damage", ["deleted"], indirect=True)
@pytest.mark.parametrize("lost", ["admission", "ledger"])
async def test_usage_and_budgets_outlast_the_records_and_a_rebuild(deploy, provider, damage, lost):  # noqa: F811
    budget = {"budget": "50 pages/month"}
    tenants = {"t": budget} if lost == "ledger" else {}
    client = await deploy(metered(provider, tenants=tenants, **({} if tenants else budget)))
    deployment = client.deployment
    await all_succeed([await read(client, name, 25, tenant="t") for name in "ab"])
    await until(lambda: is_written(client, 50), interval=0.2)

    await delete(client, *map(deployment.task, "ab"))  # as retention does
    assert await pages_used(client, tenant="t") == 50
    await damage(client, deployment.ledger if lost == "ledger" else deployment.admission("acme"))
    await client.resume("acme")

    await counts(client, used=50)
    third = await read(client, "c", 1, tenant="t")
    if lost == "ledger":
        assert (await third.wait()).error.code == "over_budget"
    else:
        await waits_for(client, third, "budget")
    assert (await pages_used(client), provider.log.names.count("c")) == (50, 0)


@pytest.mark.parametrize("damage", ["deleted"], indirect=True)
async def test_a_rebuild_finds_the_lost_report_of_a_job_that_outlived_its_task(
    deploy,
    make_provider,
    damage,  # noqa: F811
    monkeypatch,
):
    provider = make_provider(job_seconds=None)
    no_writes = FailingActivity("sluicegate.write_journal")
    client = await intercepted(deploy, metered(provider, {"job_timeout": "10m"}), no_writes)
    await reaches(task := await read(client, "x", 9, used=4), Status.RUNNING)
    await client.deployment.task("x").terminate()
    await task.wait()
    await until(lambda: is_written(client, 9), interval=0.2)
    [grant] = (await read_book(client.deployment, "acme")).estimates
    await until(lambda: describe(client.deployment.job(grant)), interval=0.2)
    await delete(client, client.deployment.task("x"))  # as retention does

    with no_writes:
        provider.finish()
        await client.deployment.job(grant).result()
        await until(lambda: no_writes.run_id)
        assert await is_written(client, 9)
        await damage(client, client.deployment.admission("acme"))

    (row,) = await client.usage()
    assert (row.usage["pages"], row.estimated) == (4, {})


@pytest.mark.parametrize("damage", ["deleted"], indirect=True)
async def test_a_rebuild_counts_no_job_for_a_submit_that_has_said_late_that_it_made_none(
    deploy,
    provider,
    damage,  # noqa: F811
):
    provider.on_submit.inject(Fault.dropped(takes_effect=False))
    no_writes = FailingActivity("sluicegate.write_journal")
    client = await intercepted(deploy, metered(provider, unknown_hold="1h"), no_writes)
    deployment = client.deployment
    await (await read(client, "x", 9)).wait()
    await until(lambda: is_written(client, 9), interval=0.2)
    job = await find_job(deployment, await deployment.task("x").describe())

    with no_writes:
        late = job.after_end(SubmitReport.no_job(job.grant))
        await hand_over(deployment, HandOver(job=late, cancel=False))
        await deployment.job(job.grant).result()
        await until(lambda: no_writes.run_id)
        await damage(client, deployment.admission("acme"))

    assert await client.usage() == []


async def test_a_budget_counts_what_was_used_before_it_was_set(deploy, provider):
    client = await deploy(metered(provider))

    async def set_budgets(budget):
        await client.limit_budget(budget, provider="acme", replace=True)
        await client.limit_budget(budget, tenant="t", replace=True)

    await all_succeed([await read(client, "before", 9, used=7, tenant="t")])
    await set_budgets("20 pages/month")
    await counts(client, used=7)

    await set_budgets("20 pages/week")
    await all_succeed([await read(client, "meanwhile", 12, tenant="t")])
    await set_budgets("20 pages/month")

    refused = await (await read(client, "too much", 2, tenant="t")).wait()
    assert refused.error.code == "over_budget"
    await counts(client, used=19)


async def test_a_running_job_is_an_estimate_until_it_reports(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(metered(provider))
    await reaches(task := await read(client, "x", 9, used=4), Status.RUNNING)

    (row,) = report = await client.usage()
    assert (row.usage["pages"], row.estimated["pages"], report.whole_since) == (9, 9, None)

    provider.finish()
    await all_succeed([task])
    (row,) = await client.usage()
    assert (row.usage, row.estimated) == ({"pages": 4, "tasks": 1}, {})


async def test_estimates_that_there_is_no_room_to_correct_are_still_called_estimates(
    deploy, provider
):
    rig = Rig()
    for n in range(400):
        rig.ask(f"t{n}", account="a" * 200, cost="pages=2,tasks=1")
        [grant] = rig.grants()
        rig.finish(grant)
    for batch in rig.core.state.journal.batches:
        rig.book.add(batch)
    given_up = 400 - len(rig.core.state.uncorrected)
    client = await deploy(metered(provider), worker=False)
    await write_past(client.deployment, "past", [rig.book.spent])
    await deploy(metered(provider))

    (row,) = await client.usage(since=utc(START - QUARTER), until=utc(START + QUARTER))

    assert given_up > 0
    assert row.usage == {"pages": 800, "tasks": 400}
    assert row.estimated == {"pages": 2 * given_up, "tasks": given_up}


async def test_a_batch_is_read_although_a_frozen_worker_has_the_journals_task(deploy, provider):
    client = await deploy(metered(provider), worker=False)
    deployment, service = client.deployment, client.temporal.workflow_service
    await write_past(deployment, "acme", [])
    namespace, queue = client.temporal.namespace, {"name": deployment.names.admission_queue}
    held = await service.poll_workflow_task_queue(
        PollWorkflowTaskQueueRequest(namespace=namespace, task_queue=queue)
    )
    journal = deployment.temporal.get_workflow_handle(deployment.names.journal("acme"))
    await journal.signal("add", BATCH.pack(Batch("epoch")))

    reading = asyncio.create_task(read_book(deployment, "acme"))
    await asyncio.wait([reading], timeout=0.5)
    assert (await read_book(deployment, "acme", at_once=True)).batches == {}
    await service.respond_workflow_task_failed(
        RespondWorkflowTaskFailedRequest(namespace=namespace, task_token=held.task_token)
    )

    assert (await reading).batches == {"epoch": 1}


async def test_a_job_whose_result_is_late_reports_although_its_task_was_terminated(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    client = await deploy(metered(provider), timings=Timings(between_rounds=3600))  # no audit
    await reaches(await read(client, "x", 9, used=4), Status.RUNNING)
    [grant] = await until(lambda: open_estimates(client), interval=0.2)
    await client.deployment.task("x").terminate()
    provider.on_poll.always(Fault.empty_result())
    provider.finish()

    await until(lambda: describe(client.deployment.job(grant)), interval=0.2)
    provider.calm()

    await client.deployment.job(grant).result()
    (row,) = await client.usage()
    assert (row.usage["pages"], row.estimated) == (4, {})


async def test_a_grant_for_a_task_that_is_gone_buys_nothing(deploy, provider):
    client = await deploy(metered(provider))
    await client.pause("acme")
    gone, following = await read(client, "gone", 20), await read(client, "following", 3)
    await waits_for(client, gone, "provider_paused")
    await delete(client, client.deployment.task("gone"))  # Its ticket is still in line.

    await client.resume("acme")
    await all_succeed([following])
    await nothing_is_held(client)

    [row] = await client.usage()
    assert (row.usage, row.estimated) == ({"tasks": 1, "pages": 3}, {})


async def test_a_terminated_journal_goes_on_and_a_deleted_one_says_what_it_lacks(deploy, provider):
    client = await deploy(metered(provider))
    journal = client.temporal.get_workflow_handle(client.deployment.names.journal("acme"))
    await all_succeed([await read(client, "a", 1)])
    await until(lambda: is_written(client, 1), interval=0.2)

    await journal.terminate()

    async def is_open():
        return not (await journal.describe()).close_time

    await until(is_open, interval=0.2)  # with no purchase that would start it
    await journal.terminate()
    await all_succeed([await read(client, "b", 2)])
    await until(lambda: is_written(client, 3), interval=0.2)

    async with served(client) as site:
        assert "Sluicegate-Whole-Since" not in (await site.operator.get("/v1/usage")).headers
        await delete(client, journal)
        assert (await client.usage()).whole_since
        assert (await site.operator.get("/v1/usage")).headers["Sluicegate-Whole-Since"]
    await all_succeed([await read(client, "c", 4)])
    await until(lambda: is_written(client, 4), interval=0.2)
    assert (await client.usage()).whole_since


async def test_a_recount_waits_for_an_admission_that_has_closed(deploy, provider):
    client = await deploy(metered(provider), worker=False)
    async with Worker(client):
        await all_succeed([await read(client, "a", 1, tenant="t")])
    await client.deployment.admission("acme").terminate()

    activities, environment = JournalActivities(client.deployment, client.config), Environment()
    asker, timeout = client.deployment.names.ledger, timedelta(seconds=10)
    environment.info = replace(environment.info, workflow_id=asker, heartbeat_timeout=timeout)
    order = Recount(1, quarter_of(time.time()), ["t"], {}, Calendar((("month", "pages"),)))
    with pytest.raises(ApplicationError, match="has closed"):
        await environment.run(activities.recount, RECOUNT.pack(order))


async def lose_the_reply_and_cancel(client, provider):
    """The task is cancelled while it waits to send again."""
    with provider.on_submit.hold():
        provider.on_submit.inject(Fault.dropped())
        task = await read(client, "x", 7, tenant="t")
        await until(lambda: provider.log.submits)
        await task.pause()
    await waits_for(client, task, "task_paused")
    await task.cancel()
    assert (await task.wait()).status is Status.SUBMIT_UNKNOWN


async def test_a_retry_with_the_same_key_is_the_same_purchase(deploy, make_provider):
    provider, budget = make_provider(idempotent=True), {"budget": "10 pages/month"}
    client = await deploy(metered(provider, tenants={"t": budget}, **budget))
    await lose_the_reply_and_cancel(client, provider)

    record = await (await client.retry("x")).wait()

    assert (record.status, record.usage) == (Status.SUCCEEDED, {"pages": 7, "tasks": 1})
    assert (len(provider.log.submits), len(provider.log.jobs)) == (2, 1)
    await nothing_is_held(client)
    await counts(client, used=7)
    assert [(row.usage, row.estimated) for row in await client.usage()] == [(record.usage, {})]


async def test_a_key_that_the_provider_may_have_forgotten_needs_consent(deploy, make_provider):
    provider = make_provider(idempotent=True)
    client = await deploy(metered(provider, {"idempotent_for": "1ms"}))
    provider.on_submit.inject(Fault.dropped())

    assert (await (await read(client, "x", 7)).wait()).status is Status.SUBMIT_UNKNOWN
    with pytest.raises(MayPayTwice, match="forgotten"):
        await client.retry("x")
    assert len(provider.log.submits) == 1

    await all_succeed([await client.retry("x", may_pay_twice=True)])


async def test_days_go_to_pages_and_leave_after_the_retention(time_skipping, provider):
    client = await time_skipping.deploy(metered(provider) | {"usage_retention": "40d"})

    async def by_day():
        report = await client.usage(by="day", since=None)
        return [row.usage["pages"] for row in report], report.whole_since

    now = await time_skipping.now()
    await time_skipping.skip((now + timedelta(days=1)).replace(hour=12) - now)
    await all_succeed([await read(client, "first", 1)])
    await time_skipping.skip("10s")
    await until(lambda: is_written(client, 1), interval=0.2)
    await time_skipping.skip("20d")
    await all_succeed([await read(client, "second", 2)])
    await time_skipping.skip("10s")
    assert await by_day() == ([1, 2], None)

    await time_skipping.skip("30d")
    await all_succeed([await read(client, "third", 4)])
    await time_skipping.skip("10s")

    async def forgotten():
        days, whole_since = await by_day()
        return days == [2, 4] and whole_since > now

    await until(forgotten, interval=0.2)

    # A run that gets no batch has only its book to tell it the retention.
    journal = client.temporal.get_workflow_handle(client.deployment.names.journal("acme"))
    await until(lambda: is_written(client, 4), interval=0.2)
    await journal.signal("end_run")
    await time_skipping.skip("15d")
    await journal.signal("end_run")

    async def forgotten_at_rest():
        return (await by_day())[0] == [4]

    await until(forgotten_at_rest, interval=0.2)
    await time_skipping.skip("30d")
    await journal.signal("end_run")

    async def all_forgotten():
        return (await by_day())[0] == []

    await until(all_forgotten, interval=0.2)


async def test_the_run_of_a_journal_at_rest_is_ended_so_that_its_days_expire(deploy, provider):
    client = await deploy(metered(provider), timings=Timings(longest_run=0))
    await all_succeed([await read(client, "x", 1)])
    journal = client.temporal.get_workflow_handle(client.deployment.names.journal("acme"))
    first = await until(lambda: describe(journal), interval=0.2)

    async def renewed():
        return (await journal.describe()).run_id != first.run_id

    await until(renewed, interval=0.2)
    assert await pages_used(client) == 1


async def test_two_reports_that_meet_within_a_quarter_count_no_job_twice(deploy, provider):
    client = await deploy(metered(provider))
    await all_succeed([await read(client, "a", 3)])
    await until(lambda: pages_used(client))
    cut = datetime.now(UTC)

    assert await pages_used(client, until=cut) + await pages_used(client, since=cut) == 3


@pytest.mark.parametrize("timezone", [None, "Asia/Kathmandu"])
def test_pages_give_the_same_sums_for_any_stretch_of_time(timezone):
    quarters = range(1_800_000_000, 1_800_000_000 + 300 * QUARTER, 7 * QUARTER)
    sums = {
        payer(tenant, "", "h"): {q: {"usd": Decimal(q % 13) / 1000 + 1} for q in quarters}
        for tenant in "ab"
    }
    journal = Journal(Book(), dict(into_pages("id", sums, timezone)))

    assert len(journal.pages) == 4
    for start in quarters[::5]:
        for end in quarters[::4]:
            found = sum(amounts["usd"] for _, _, amounts in journal.spent(start, end))
            inside = (q for q in quarters if start <= q < end)
            assert found == 2 * sum(Decimal(q % 13) / 1000 + 1 for q in inside)


@pytest.mark.parametrize("whole_days", [True, False])
def test_a_page_has_the_sums_of_all_tenants_together(whole_days):
    first, second = 1_800_000_000, 1_800_000_000 + QUARTER
    one = {"usd": Decimal("0.1")}
    sums = {
        payer("a", "key", "h"): {first: one, second: one},
        payer("b", "key", "h"): {second: one},
        payer("b", "", "other"): {first: one},
        f"{HEALTH}\th": {first: {"succeeded": Decimal(3)}},
    }
    journal = Journal(Book(), dict(into_pages("id", sums, None)))

    rows = journal.rows(0, 1e10, lambda *_: whole_days, lambda _: True, by_tenant=False)

    shared = {first: "0.3"} if whole_days else {first: "0.1", second: "0.2"}
    assert list(rows) == [
        *((payer("", "key", "h"), at, {"usd": Decimal(usd)}) for at, usd in shared.items()),
        (payer("", "", "other"), first, one),
        (f"{HEALTH}\th", first, {"succeeded": 3}),
    ]


def test_a_day_that_is_too_large_for_one_page_is_split_and_read_back_whole():
    random, quarter = Random(0), 1_800_000_000
    sums = {
        payer(random.randbytes(100).hex(), "", "h"): {quarter: {"usd": Decimal(n + 1) / 100}}
        for n in range(6001)
    }

    journal = Journal(Book(), dict(into_pages("id", sums, None)))

    assert len(journal.pages) > 1
    assert max(map(len, journal.pages.values())) <= PIECE
    rows = list(journal.spent(0, 1e10))
    assert len(rows) == len(sums)
    assert {who: {at: amounts} for who, at, amounts in rows} == sums
