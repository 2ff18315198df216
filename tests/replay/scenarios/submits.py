"""Submits that are interrupted, or go wrong."""

import asyncio

from sluicegate import Failed, Succeeded, Throttled
from tests.replay.scenarios.common import ONE_EACH, no_reply, scenario


@scenario("cancel", "pause", "deadline")
async def during_submit(stage, how):
    stage.work.submit_timeout = "2min"
    await stage.start()

    async def interrupt(id, call, *then, status):
        gate, timeout = stage.gate(), "12s" if how == "deadline" else None
        task = await stage.submit(id, **{call: [gate, *then]}, timeout=timeout, lasts=True)
        await gate.reached.wait()
        if how != "deadline":
            await getattr(task, how)()
        await stage.sees(task, "activity_task_cancel_requested")
        gate.open()
        await stage.sees(task, "activity_task_completed")
        if how == "pause":
            await task.resume()
            stage.finish(task)
        await stage.ends(task, status)

    status = {"cancel": "CANCELED", "pause": "SUCCEEDED", "deadline": "TRACKING_TIMED_OUT"}[how]
    await asyncio.gather(
        interrupt("unsent", "prepare", status=status),
        interrupt("job", "submit", status=status),
        interrupt("result", "submit", Succeeded("at once"), status="SUCCEEDED"),
        interrupt("unknown", "submit", no_reply(), status="SUBMIT_UNKNOWN"),
    )


@scenario()
async def slow_prepare(stage):
    await stage.start()
    slow = stage.gate()
    task = await stage.submit(prepare=[slow])
    await slow.reached.wait()
    await asyncio.sleep(6)  # This outlasts both the grant and the first heartbeat.
    slow.open()
    await stage.ends(task)


@scenario("succeeds", "cancelled", "paused", "overdue")
async def failing_prepare(stage, how):
    await stage.start()
    failures = [OSError("the file is not there")] * (3 if how == "succeeds" else 9)
    task = await stage.submit(prepare=failures, timeout="10s" if how == "overdue" else None)
    if how in ("cancelled", "paused"):
        await stage.sees(task, "timer_started", 3)
        await (task.cancel() if how == "cancelled" else task.pause())
    if how == "paused":
        await stage.waits(task, "task_paused")
        stage.work.steps.clear()
        await task.resume()
    statuses = {"cancelled": "CANCELED", "overdue": "TRACKING_TIMED_OUT"}
    await stage.ends(task, statuses.get(how, "SUCCEEDED"))


@scenario("succeeds", "result", "rejected", "failed", "throttled", "cancel", "pause", "overdue")
async def resend(stage, how):
    stage.work.idempotent = True
    await stage.start(tenants=ONE_EACH, unknown_hold="2s")
    then, status = {
        "succeeds": ([], "SUCCEEDED"),
        "result": ([Succeeded("at once")], "SUCCEEDED"),
        "rejected": ([Failed("a duplicate")], "SUBMIT_UNKNOWN"),
        "failed": ([Failed("it has failed", job_id="job-x")], "FAILED"),
        "throttled": ([Throttled(retry_after=0.1)], "SUCCEEDED"),
        "cancel": ([no_reply()] * 9, "SUBMIT_UNKNOWN"),
        "pause": ([no_reply()] * 2, "SUCCEEDED"),
        "overdue": ([no_reply()] * 9, "SUBMIT_UNKNOWN"),
    }[how]
    timeout = "10s" if how == "overdue" else None
    task = await stage.submit(submit=[no_reply(), *then], tenant="t", timeout=timeout)
    if how in ("cancel", "pause"):
        await stage.sees(task, "timer_started", 3)
        await getattr(task, how)()
    if how == "pause":
        await stage.waits(task, "task_paused")
        await task.resume()
    await stage.ends(task, status)
    await stage.settles(running=0)


@scenario("cancelled", "open")
async def resend_in_line(stage, how):
    stage.work.idempotent = True
    await stage.start(rate="1/h")
    task = await stage.submit(submit=[no_reply()])
    await stage.sees(task, "timer_fired")
    await stage.waits(task, "in_line")
    if how == "cancelled":
        await task.cancel()
        await stage.ends(task, "SUBMIT_UNKNOWN")
