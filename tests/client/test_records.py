"""A record tells the truth about its task, although the search index is written to sparingly."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowHandle

from sluicegate import Handler, Running, Status, Submitted, Succeeded, TaskNotFound
from sluicegate.model.timings import Timings
from sluicegate.testing import Fault, until
from tests.interceptors import UnheardSubmit, intercepted
from tests.tasks import acme, all_succeed, delete, events_of, reaches, submit


async def writes(client, id):
    """The activities that a task ran, its updates of the search index, and its signals."""
    handle = client.deployment.task(id)
    activities = await events_of(handle, "activity_task_scheduled")
    return (
        [activity.activity_type.name.removeprefix("sluicegate.") for activity in activities],
        len(await events_of(handle, "upsert_workflow_search_attributes")),
        [signal.signal_name for signal in await events_of(handle, "workflow_execution_signaled")],
    )


async def test_a_quick_job_takes_one_activity_and_publishes_only_its_end(deploy, provider):
    client = await deploy(acme(provider), timings=Timings(slow_submit=60, reply_patience=9))

    await all_succeed([await submit(client, "x")])

    assert await writes(client, "x") == (["submit"], 1, [])


class Nothing(BaseModel):
    pass


class Stages(Handler[Nothing]):
    key = "stages"
    poll_interval = "50ms"
    answer = Running(progress=0.1, provider_status="queued")

    async def submit(self, params, ctx):
        return Submitted("j")

    async def poll(self, job, ctx):
        return self.answer


async def test_a_job_that_runs_is_published_once_and_still_shows_its_progress(deploy):
    handler = Stages()
    client = await deploy("", [handler], timings=Timings(slow_submit=60))
    task = await client.submit("stages", id="x")
    await until(lambda: client.count(status=Status.RUNNING))

    handler.answer = Running(progress=0.9, provider_status="rendering")

    async def listed():
        return [(t.provider_status, t.progress) async for t in client.list()] == [
            ("rendering", 0.9)
        ]

    await until(listed)
    running = await task.get()
    handler.answer = Succeeded("done")
    record = await task.wait()

    assert (await writes(client, "x"))[:2] == (["submit", "track"], 2)
    assert record.progress == running.progress == 0.9
    assert record.polls > running.polls > 1
    assert record.deadline is running.deadline is None


async def test_a_submit_in_flight_shows_at_once_in_get_and_soon_in_lists(deploy, provider):
    client = await deploy(acme(provider))
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.submits)

        assert (await task.get()).status == Status.SUBMITTING
        assert not await task.cancel(only=[Status.PENDING_SUBMIT])
        await until(lambda: client.count(status=Status.SUBMITTING))
    await all_succeed([task])


async def test_submitted_at_is_when_the_request_left_and_not_when_it_timed_out(deploy, provider):
    client = await deploy(acme(provider, {"submit_timeout": "3s"}))
    with provider.on_submit.hold():
        task = await submit(client, "x")
        await until(lambda: provider.log.submits)
        arrived_by = datetime.now(UTC)
        record = await task.wait()

    assert record.created_at <= record.submitted_at <= arrived_by


async def test_a_task_keeps_its_creation_and_its_jobs_through_retry_and_resolve(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    task = await submit(client, "x", timeout="1h")
    await reaches(task, Status.RUNNING)
    provider.finish(error="out of ink")
    first = await task.wait()

    provider.job_seconds = 0
    provider.on_submit.inject(Fault.dropped())
    assert (await (await client.retry("x")).wait()).status == Status.SUBMIT_UNKNOWN
    record = await (await client.resolve("x", job_id="j2")).wait()

    assert first.deadline == first.created_at + timedelta(hours=1)
    assert (record.status, record.created_at) == (Status.SUCCEEDED, first.created_at)
    assert [job.id for job in record.jobs] == ["j1", "j2"]
    assert record.jobs[0].submitted_at == first.submitted_at < record.submitted_at
    assert record.jobs[0].polls == sum(poll.job_id == "j1" for poll in provider.log.polls)
    assert record.polls > record.jobs[0].polls

    async def listed():
        return [task.created_at async for task in client.list()] == [first.created_at]

    await until(listed)


async def test_a_task_whose_workflow_has_not_heard_of_its_job_is_not_shown_as_waiting(
    deploy, provider
):
    client = await intercepted(deploy, acme(provider), unheard := UnheardSubmit())

    async def only_the_history_has_the_job():
        run = await client.deployment.task("x").describe()
        return not run.raw_description.pending_activities

    with unheard:
        task = await submit(client, "x")
        await until(lambda: provider.log.jobs)
        await until(only_the_history_has_the_job)

        assert (await task.get()).status == Status.SUBMITTING
        assert [id async for id in client.cancel_many()] == []

    await all_succeed([task])


async def test_a_task_that_is_removed_while_it_is_read_is_not_found(deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    await all_succeed([await submit(client, "x", tenant="t")])
    handle, describe = client.deployment.task("x"), WorkflowHandle.describe

    async def then_removed(self, **options):
        run = await describe(self, **options)
        if self.id == handle.id:
            patch.undo()
            await delete(client, handle)  # as retention does
        return run

    with monkeypatch.context() as patch:
        patch.setattr(WorkflowHandle, "describe", then_removed)
        with pytest.raises(TaskNotFound):
            await client.get("x")
