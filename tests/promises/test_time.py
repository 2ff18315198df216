"""Promises 6 and 8: delay, and cancel and deadline before admission."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from sluicegate import InvalidTask, Status
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, reaches, settles, submit, waits_for


async def test_the_provider_is_not_called_before_the_delay_or_the_time(deploy, provider):
    client = await deploy(acme(provider))
    start = time.monotonic()
    at = await submit(client, "at", at=datetime.now(UTC) + timedelta(seconds=2))
    await all_succeed([at, await submit(client, "delay", delay="2s")])

    assert min(entry.at for entry in provider.log.submits) >= start + 2


async def test_a_delay_of_days(time_skipping, provider):
    client = await time_skipping.deploy(acme(provider))
    task = await submit(client, "later", delay="3d")
    await waits_for(client, task, "delayed")

    await time_skipping.skip("71h")
    await all_succeed([await submit(client, "now")])
    assert provider.log.names == ["now"]

    await time_skipping.skip("1h")
    record = await task.wait()
    assert record.status == Status.SUCCEEDED
    assert record.submitted_at - record.created_at >= timedelta(days=3)


async def test_a_deadline_of_days_runs_through_a_pause(time_skipping, provider):
    client = await time_skipping.deploy(acme(provider))
    await client.pause("acme")
    task = await submit(client, "x", delay="1d", timeout="5d")
    patient = await submit(client, "patient")

    await time_skipping.skip("119h")
    assert (await task.get()).status == Status.PENDING_SUBMIT
    await time_skipping.skip("1h")
    record = await task.wait()
    await time_skipping.skip("30d")
    await client.resume("acme")

    assert (record.status, record.error.code) == (Status.TRACKING_TIMED_OUT, "deadline")
    await all_succeed([patient])
    assert provider.log.names == ["patient"]


async def test_a_job_is_tracked_for_a_day_in_a_short_history(time_skipping, make_provider):
    provider = make_provider(job_seconds=None)
    client = await time_skipping.deploy(acme(provider, {"poll_interval": "10m"}))
    task = await submit(client, "endless")
    await reaches(task, Status.SUBMITTED)

    await time_skipping.skip("25h")
    record = await task.wait()

    assert (record.status, record.job_id) == (Status.TRACKING_TIMED_OUT, "j1")
    assert abs(record.ended_at - record.submitted_at - timedelta(hours=24)) < timedelta(minutes=5)
    assert len(provider.log.polls) > 120
    assert len((await client.deployment.task(task.id).fetch_history()).events) < 60


async def test_a_job_is_polled_one_last_time_at_the_deadline(time_skipping, provider):
    client = await time_skipping.deploy(acme(provider, {"poll_interval": "10d"}))
    task = await submit(client, "x", timeout="2d")
    await reaches(task, Status.SUBMITTED)

    await time_skipping.skip("49h")

    await all_succeed([task])
    assert len(provider.log.polls) == 1


@pytest.mark.parametrize("limits", [{"concurrency": 0}, {}], ids=["full", "paused"])
async def test_waiting_tasks_end_at_once_and_spend_no_rate(deploy, provider, limits):
    client = await deploy(acme(provider, rate="1/day", **limits))
    if not limits:
        await client.pause("acme")
    delayed = await submit(client, "delayed", delay="1h")
    waiting = await submit(client, "waiting")
    await settles(client, waiting=1)
    late = await submit(client, "late", timeout="1s")

    for task in (delayed, waiting):
        assert await task.cancel()
        assert (await task.wait()).status == Status.CANCELED
        assert not await task.cancel()
    assert (await late.wait()).status == Status.TRACKING_TIMED_OUT

    await deploy.workers.aclose()
    await deploy(acme(provider, rate="1/day"))
    await client.resume("acme")
    await all_succeed([await submit(client, "alive")])
    assert [entry.name for entry in provider.log.submits] == ["alive"]


async def test_a_task_cancelled_before_any_worker_saw_it(deploy, provider):
    client = await deploy(acme(provider), worker=False)
    task = await submit(client, "x")
    await task.cancel()

    await deploy(acme(provider))

    assert (await task.wait()).status == Status.CANCELED
    assert provider.log.submits == []


async def test_poll_errors_show_in_the_record_and_never_end_the_job(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_poll.inject(Fault.garbage())
    provider.on_poll.rule = lambda _: Fault.error(500)
    task = await submit(client, "x")

    async def shown():
        return (await task.get()).error

    assert (await until(shown)).code == "poll_error"
    await until(lambda: len(provider.log.polls) >= 2)
    provider.on_poll.rule = None
    record = await task.wait()

    assert (record.status, record.error) == (Status.SUCCEEDED, None)
    assert len(provider.log.submits) == 1
    assert provider.log.polls[2].at - provider.log.polls[1].at > 1.5


async def test_a_delay_past_the_timeout_is_refused(deploy, provider):
    client = await deploy(acme(provider), worker=False)
    with pytest.raises(InvalidTask, match="delay of 1h leaves nothing of the timeout of 30m"):
        await submit(client, "x", delay="1h", timeout="30m")
    with pytest.raises(InvalidTask, match="at is more than 3650d away"):
        await submit(client, "x", at=datetime.max.replace(tzinfo=UTC))
