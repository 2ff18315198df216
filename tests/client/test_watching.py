"""`watch`, and `wait` with a timeout."""

import asyncio

import pytest
from pydantic import BaseModel

from sluicegate import (
    BlockingClient,
    Handler,
    Running,
    Status,
    Submitted,
    Succeeded,
    TaskNotFound,
    WaitTimeout,
)
from sluicegate.model.timings import Timings
from sluicegate.testing import until
from tests.tasks import acme, reaches, submit


class Nothing(BaseModel):
    pass


class Steered(Handler[Nothing]):
    key = "steered"
    poll_interval = 0.2
    answer = Running(progress=0.1)

    async def submit(self, params, ctx):
        return Submitted("j1")

    async def poll(self, job, ctx):
        return self.answer


async def test_watch_gives_each_change_once_and_ends_with_the_result(deploy):
    # Without the regular heartbeats, which come too late, progress has only the prompt way.
    # Looking all the time also meets the moments between an activity's end and its record.
    handler = Steered()
    client = await deploy(
        handlers=[handler], timings=Timings(heartbeat_gap=3600, watch_interval=0.01)
    )
    task = await client.for_tenant("t1").submit("steered", {}, id="a")
    answers = {0.1: Running(progress=0.5), 0.5: Running(progress=0.9), 0.9: Succeeded({"n": 1})}

    seen = []
    async with asyncio.timeout(60):
        async for record in task.watch():
            seen.append(record)
            handler.answer = answers.get(record.progress, handler.answer)

    statuses = [record.status for record in seen]
    assert statuses == sorted(statuses, key=list(Status).index)
    running = [record.progress for record in seen if record.status is Status.RUNNING]
    assert running == [0.1, 0.5, 0.9]
    assert (seen[-1].id, seen[-1].status, seen[-1].result) == ("a", Status.SUCCEEDED, {"n": 1})
    assert [record.status async for record in task.watch()] == [Status.SUCCEEDED]
    with pytest.raises(TaskNotFound):
        await anext(client.for_tenant("t2").task("a").watch())


async def test_a_wait_that_times_out_leaves_the_task_alone(deploy, make_provider, temporal_server):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    task = await submit(client, "a")
    await reaches(task, Status.RUNNING)

    with pytest.raises(WaitTimeout, match=r"'a' is still RUNNING after 0\.2s"):
        await task.wait(timeout="200ms")

    def without_a_loop():
        with BlockingClient.connect(temporal_server.address, config=client.config) as blocking:
            with pytest.raises(TimeoutError):
                blocking.task("a").wait(0)
            provider.finish()
            return [record.status for record in blocking.task("a").watch()]

    await until(lambda: provider.log.polls)
    assert (await asyncio.to_thread(without_a_loop))[-1] is Status.SUCCEEDED
    assert (await task.wait(timeout=0)).status is Status.SUCCEEDED
    with pytest.raises(TaskNotFound):
        await client.task("b").wait(timeout=0)
