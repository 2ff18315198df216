"""Where a provider can look a job up, an unknown outcome needs no person and bills once."""

import time

import pytest
from pydantic import BaseModel

from sluicegate import Failed, Handler, Status
from sluicegate.admission.messages import Outcome, Settle
from sluicegate.store.job_record import SubmitReport, Tracking
from sluicegate.store.jobs import scan, shown_job
from sluicegate.store.names import FIND_ACTIVITY
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    events_of,
    nothing_is_held,
    one_at_a_time,
    polled_again,
    reaches,
    status_of,
    submit,
    submit_each,
    waits_for,
)


@pytest.fixture
def provider(make_provider):
    return make_provider(findable=True)


async def test_a_job_that_is_listed_late_is_found_and_keeps_its_slot(deploy, provider):
    provider.job_seconds = 3
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.inject(Fault.error(503))
    provider.on_find.always(Fault.not_listed(2))
    client = await deploy(one_at_a_time(provider))
    lost = await submit(client, "lost", account="main")
    await until(lambda: provider.log.finds)
    following = await submit(client, "next", account="main", params={"seconds": 0})

    await all_succeed([lost, following])

    assert [entry.name for entry in provider.log.submits] == ["lost", "next"]
    assert provider.log.peak_running() == 1
    await nothing_is_held(client)


async def test_none_is_believed_only_twice_and_after_find_wait(deploy, provider):
    provider.on_submit.inject(Fault.error(502))
    client = await deploy(one_at_a_time(provider, handler={"find_wait": "3s"}))
    await client.pause("acme")
    tasks = await submit_each(client, "ab", account="main")
    await client.resume("acme")

    await all_succeed(tasks)

    failed, finds = provider.log.submits[0], provider.log.finds
    assert len(finds) >= 2
    assert finds[-1].at >= failed.at + 3
    assert provider.log.names == ["a", "b"]


async def test_a_job_that_turns_up_beside_the_second_is_cancelled_and_counted(
    deploy, make_provider
):
    provider = make_provider(findable=True, cancellable=True, job_seconds=None)
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.not_listed())
    client = await deploy(acme(provider, {"find_wait": 0, "usage": {"pages": 3}}))
    task = await submit(client, "x")
    await reaches(task, Status.RUNNING)
    await polled_again(provider)
    handle = client.deployment.task("x")
    first = min((await scan(client.deployment, await handle.describe())).received)
    job = Tracking(job_id="j1", submitted=time.time())

    await handle.signal(
        "report", SubmitReport(settle=Settle(first, Outcome.ANSWERED), tracking=job)
    )

    await until(lambda: not provider.log.jobs[0].running)
    provider.finish()
    record = await task.wait()
    assert (record.status, record.job_id, record.usage["pages"]) == (Status.SUCCEEDED, "j2", 6)

    async def both_are_counted():
        return [row.usage["pages"] for row in await client.usage()] == [6]

    await until(both_are_counted)


async def test_a_denial_that_a_retried_task_did_not_live_to_read_leaves_no_estimate(
    deploy, provider
):
    config = acme(provider, {"find_wait": 0, "usage": {"pages": 3}})
    provider.on_submit.inject(Fault.error(500))
    provider.on_find.always(Fault.error(503))
    client = await deploy(config)
    handle = client.deployment.task((await submit(client, "x")).id)

    async def look_up():
        pending = (await handle.describe()).raw_description.pending_activities
        return next((each for each in pending if each.activity_type.name == FIND_ACTIVITY), None)

    await until(look_up)
    await handle.terminate()
    await client.retry("x")
    await until(look_up)
    await deploy.workers.aclose()
    run, pending = await handle.describe(), await look_up()
    await client.deployment.temporal.get_async_activity_handle(
        workflow_id=run.id, run_id=run.run_id, activity_id=pending.activity_id
    ).complete(SubmitReport.no_job((await shown_job(run)).grant))
    await handle.terminate()
    provider.calm()
    client = await deploy(config)

    record = await (await client.retry("x")).wait()

    assert (record.usage, len(provider.log.jobs)) == ({"pages": 3, "tasks": 1}, 1)

    async def is_counted_once():
        return [(row.usage["pages"], row.estimated) for row in await client.usage()] == [(3, {})]

    await until(is_counted_once)


async def test_a_killed_workers_job_is_found(deploy, spawn_worker, provider):
    worker = await spawn_worker(acme(provider))
    client = await deploy(acme(provider), worker=False)
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.jobs)
        worker.kill()

    await deploy(acme(provider))

    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_a_cancel_waits_for_the_look_up_and_stops_the_job(deploy, make_provider):
    provider = make_provider(findable=True, cancellable=True, job_seconds=None)
    provider.on_submit.inject(Fault.dropped())
    client = await deploy(acme(provider))
    with provider.on_find.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.finds)
        await task.cancel()

    record = await task.wait()

    assert (record.status, record.job_id) == (Status.CANCELED, "j1")
    await until(lambda: not provider.log.running)


async def test_look_ups_that_fail_for_an_hour_leave_it_to_retry(time_skipping, provider):
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.error(503))
    client = await time_skipping.deploy(acme(provider))
    task = await submit(client, "x")
    await until(lambda: provider.log.finds)

    await time_skipping.skip("61m")
    record = await task.wait()
    provider.calm()

    assert (record.status, "simulated 503" in record.error.message) == (Status.SUBMIT_UNKNOWN, True)
    await all_succeed([await client.retry("x")])
    assert len(provider.log.submits) == 1


async def test_a_job_from_before_a_retry_is_not_taken_for_the_new_one(deploy, provider):
    table = provider.handler()
    table["submit"]["headers"] = {"X-Reference": "{task_id}"}
    table["find"]["query"] = {"reference": "{task_id}"}
    client = await deploy({"handlers": {"ocr": table}})
    provider.on_poll.inject(Fault.ended())
    await (await submit(client, "x")).wait()
    provider.on_submit.inject(Fault.dropped())

    await client.retry("x")

    async def doubted():
        return "had before it was retried" in (await client.why("x")).message

    await until(doubted)


async def test_probing_a_stopped_handler_spends_no_task(deploy, make_provider):
    provider = make_provider()
    for faults in (provider.on_submit, provider.on_poll):
        faults.always(Fault.error(503))
    client = await deploy(acme(provider, concurrency=1, unknown_hold=0))
    tasks = await submit_each(client, range(6))
    await waits_for(client, tasks[-1], "stopped")
    await until(lambda: len(provider.log.polls) >= 3)

    assert len(provider.log.submits) == 3
    provider.calm()
    await all_succeed(tasks[3:])
    assert (await status_of(client)).stops == []


async def test_a_cheap_call_is_sent_again_if_its_handler_says_so(deploy, make_provider):
    provider = make_provider()
    provider.on_submit.inject(Fault.dropped())
    client = await deploy(acme(provider, {"on_unknown": "resend"}))

    await all_succeed([await submit(client, "x")])

    assert provider.log.names == ["x", "x"]


async def test_a_listed_503_waits_and_then_succeeds(deploy, make_provider):
    provider = make_provider()
    provider.on_submit.inject(Fault.error(503, code="queue_full"), times=2)
    errors = {"code": "body.code", "throttled": ["queue_full"]}
    client = await deploy(acme(provider, {"errors": errors}))

    await all_succeed(await submit_each(client, "ab"))

    assert sorted(provider.log.names) == ["a", "b"]


async def test_look_ups_that_never_find_anything_do_not_buy_without_end(deploy, provider):
    provider.on_submit.always(Fault.dropped())
    provider.on_find.always(Fault.not_listed())
    client = await deploy(acme(provider, {"find_wait": "1s"}))

    record = await (await submit(client, "x")).wait()

    assert (record.status, provider.log.names) == (Status.SUBMIT_UNKNOWN, ["x"] * 3)
    assert "check that `find` asks for the reference" in record.error.message
    assert (await (await client.resolve("x", job_id="j1")).wait()).status == Status.SUCCEEDED


async def report_late(client):
    """What a submit does whose worker comes back after the activity has timed out."""
    handle = client.deployment.task("x")
    scheduled = await events_of(handle, "activity_task_scheduled")
    [order] = await client.temporal.data_converter.decode(scheduled[0].input.payloads)
    settle = Settle(order["grant"]["id"], Outcome.ANSWERED, sent=True)
    job = Tracking(job_id="j1", submitted=time.time())
    await handle.signal("report", SubmitReport(settle=settle, tracking=job))


async def test_a_late_report_ends_look_ups_that_fail(deploy, provider):
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.error(503))
    client = await deploy(acme(provider))
    task = await submit(client, "x")
    await until(lambda: provider.log.finds)

    await report_late(client)

    await all_succeed([task])
    assert provider.log.names == ["x"]


async def test_a_late_report_outweighs_look_ups_that_found_nothing(deploy, provider):
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.not_listed())
    client = await deploy(acme(provider, {"find_wait": "3s"}))
    task = await submit(client, "x")
    await until(lambda: provider.log.finds)
    await client.pause("acme")
    await waits_for(client, task, "provider_paused")

    assert await client.usage() == []

    await report_late(client)
    await client.resume("acme")

    await all_succeed([task])
    assert provider.log.names == ["x"]
    await nothing_is_held(client)
    assert [row.usage for row in await client.usage()] == [{"tasks": 1}]


class Named(BaseModel):
    name: str


async def test_a_job_that_both_submits_report_is_counted_once_after_a_retry(deploy):
    class Keyed(Handler[Named]):
        key, idempotent, find_wait = "ocr", True, 0
        submits = 0

        async def submit(self, params, ctx):
            self.submits += 1
            if self.submits == 1:
                raise TimeoutError
            if self.submits == 2:
                await report_late(client)
            return Failed("it broke", job_id=f"j{self.submits - 1}")

        async def find(self, params, ctx):
            return None

        async def poll(self, job, ctx):
            return Failed("it broke")

    client = await deploy("", [Keyed()])
    assert (await (await submit(client, "x")).wait()).job_id == "j1"

    record = await (await client.retry("x")).wait()

    assert (record.job_id, record.usage) == ("j2", {"tasks": 2})
    await nothing_is_held(client)
    assert [row.usage for row in await client.usage()] == [{"tasks": 2}]
