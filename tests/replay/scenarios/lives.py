"""Ordinary lives, and resets."""

import asyncio
import base64
import random

from sluicegate import Failed, InvalidTask, Running, Succeeded, Throttled
from tests.replay.scenarios.common import ONE_EACH, no_reply, scenario

_LONG_HISTORY = 400


@scenario(singletons=True)
async def plain(stage):
    await stage.start()
    for id, status, options in [
        ("quick", "SUCCEEDED", {}),
        ("seen-running", "SUCCEEDED", {"poll": [Running(progress=0.5)] * 2}),
        ("options", "SUCCEEDED", {"tenant": "t", "account": "a", "priority": 3, "timeout": "1h"}),
        ("metadata", "SUCCEEDED", {"metadata": {"row": 1}}),
        ("at-once", "SUCCEEDED", {"submit": [Succeeded("at once", job_id="j")]}),
        ("at-once-tenant", "SUCCEEDED", {"submit": [Succeeded("at once")], "tenant": "t"}),
        ("rejected", "FAILED", {"submit": [Failed("too many pages")]}),
        ("unpreparable", "FAILED", {"prepare": [InvalidTask("not a document")]}),
        ("failed", "FAILED", {"poll": [Failed("unreadable", provider_status="error")]}),
        ("poll-errors", "SUCCEEDED", {"poll": [no_reply(), Running(), Throttled(), Running()]}),
        ("changes", "SUCCEEDED", {"poll": [Running(provider_status=str(n)) for n in range(12)]}),
        ("state", "SUCCEEDED", {"poll": [Running({"step": n}) for n in range(2)]}),
    ]:
        await stage.ends(await stage.submit(id, **options), status)
    await stage.ends(await stage.client.retry("failed"))


@scenario()
async def large_result(stage):
    await stage.start()
    # Both are too large for a payload, and yet their pages are small.
    text = base64.b64encode(random.Random(0).randbytes(30)).decode() * 30_000
    await stage.ends(await stage.submit("polled", poll=[Succeeded(text)]))
    await stage.ends(await stage.submit("at-once", submit=[Succeeded([text])]))


@scenario()
async def plain_temporal(stage):
    await stage.start()
    await stage.ends(await stage.start_plainly("valid", {"handler": "work", "tenant": "t"}))
    for id, args in {
        "no-input": [],
        "typo": [{"handler": "wrok"}],
        "unknown-key": [{"handler": "work", "colour": "red"}],
        "two-inputs": [{"handler": "work"}, "more"],
        "bad-times": [{"handler": "work", "delay": 9, "timeout": 1}],
    }.items():
        await stage.ends(await stage.start_plainly(id, *args), "FAILED")


@scenario(singletons=True)
async def queueing(stage):
    await stage.start(concurrency=1, max_waiting=5, tenants={"none": {"max_waiting": 0}})
    first = await stage.running("first")
    await stage.ends(await stage.submit("tenant-full", tenant="none"), "FAILED")
    await stage.ends(await stage.submit("overdue", timeout="3s"), "TRACKING_TIMED_OUT")
    names = "served", "cancelled", "paused", "blinked"
    served, cancelled, paused, blinked = [await stage.in_line(name) for name in names]
    urgent = await stage.in_line("urgent", priority=9, timeout="1h")
    await stage.ends(await stage.submit("provider-full"), "FAILED")
    await cancelled.cancel()
    await paused.pause()
    await stage.waits(paused, "task_paused")
    await paused.resume()
    await stage.stop()
    await blinked.pause()
    await blinked.resume()
    await stage.serve()
    stage.finish(first)
    await stage.ends(cancelled, "CANCELED")
    for task in (first, served, paused, blinked, urgent):
        await stage.ends(task)


@scenario()
async def delay(stage):
    await stage.start()
    served = await stage.submit("served", delay="2s")
    paused = await stage.submit("paused", delay="8s", timeout="1h")
    overdue = await stage.submit("overdue", delay="5s", timeout="8s")
    cancelled = await stage.submit("cancelled", delay="1h")
    await overdue.pause()
    await paused.pause()
    await stage.waits(paused, "task_paused")
    await paused.resume()
    await stage.waits(cancelled, "delayed")
    await cancelled.cancel()
    await stage.ends(served)
    await stage.ends(paused)
    await stage.ends(overdue, "TRACKING_TIMED_OUT")
    await stage.ends(cancelled, "CANCELED")


@scenario()
async def before_any_worker(stage):
    names = "cancelled", "paused", "blinked", "stray", "paused-cancelled"
    cancelled, paused, blinked, stray, both = [await stage.submit(name) for name in names]
    overdue = await stage.submit("overdue", timeout="1ms")
    await cancelled.cancel()
    for task in (paused, blinked, both):
        await task.pause()
    await blinked.resume()
    await stage.grant(stray, "early")
    await stage.serve()
    await stage.waits(paused, "task_paused")
    await paused.resume()
    await stage.waits(both, "task_paused")
    await both.cancel()
    for task in (paused, blinked, stray):
        await stage.ends(task)
    for task in (cancelled, both):
        await stage.ends(task, "CANCELED")
    await stage.ends(overdue, "TRACKING_TIMED_OUT")


@scenario()
async def during_check(stage):
    await stage.start()

    async def interrupt(how, event, status):
        checking = stage.hold(how, "check")
        task = await stage.submit(how)
        await checking.reached.wait()
        await getattr(task, how)()
        await stage.sees(task, event)
        checking.open()
        if how == "pause":
            await stage.waits(task, "task_paused")
            await task.resume()
        await stage.ends(task, status)

    await asyncio.gather(
        interrupt("cancel", "workflow_execution_cancel_requested", "CANCELED"),
        interrupt("pause", "workflow_execution_signaled", "SUCCEEDED"),
    )


@scenario("served", "invalid")
async def no_worker(stage, how):
    await stage.serve(stage.other)
    tasks = [await stage.submit(name) for name in ("x", "stray", "paused", "cancelled")]
    overdue = await stage.submit("overdue", timeout="3s")
    for task in tasks:
        await stage.waits(task, "no_worker")
    _, stray, paused, cancelled = tasks
    await stage.grant(stray, "stray")
    await paused.pause()
    await cancelled.cancel()
    await stage.ends(cancelled, "CANCELED")
    await stage.ends(overdue, "TRACKING_TIMED_OUT")
    stage.work.accepts = how == "served"
    await stage.serve()
    if how == "served":
        await stage.waits(paused, "task_paused")
        await paused.resume()
    for task in tasks[:3]:
        await stage.ends(task, "SUCCEEDED" if how == "served" else "FAILED")


@scenario()
async def stray_grants(stage):
    await stage.start()
    running = await stage.running("running")
    await stage.grant(running, "again")
    await stage.grant(running, "again")
    await stage.grant(running, "of-an-earlier-life", earlier_by=1000)
    await stage.pause()
    names = "paused", "ahead", "lapsed", "cancelled", "blinked", "refused"
    paused, ahead, lapsed, cancelled, blinked, refused = [await stage.in_line(n) for n in names]
    await paused.pause()
    await stage.waits(paused, "task_paused")
    await stage.grant(paused, "withdrawn")
    await stage.grant(paused, "not-asked-for", attempt=1)
    await stage.grant(ahead, "for-the-next-ticket", attempt=1)
    await stage.grant(lapsed, "lapsed")
    await stage.sees(lapsed, "activity_task_completed")

    # Without a worker, the answer and the cause to leave reach the task at once.
    await stage.stop()
    await stage.grant(cancelled, "too-late")
    await cancelled.cancel()
    await stage.grant(blinked, "too-late")
    await blinked.pause()
    await blinked.resume()
    await stage.refuse(refused)
    await refused.cancel()
    await stage.serve()
    await paused.resume()
    await stage.client.resume("acme")
    stage.finish(running)
    for task in (running, paused, ahead, lapsed, blinked):
        await stage.ends(task)
    for task in (cancelled, refused):
        await stage.ends(task, "CANCELED")


@scenario("served", "cancelled", "retried")
async def long_history(stage, how):
    await stage.start(tenants=ONE_EACH)
    if how == "retried":
        stage.work.cancellable = False
        task = await stage.running(tenant="t")
        await task.cancel()
        await stage.ends(task, "CANCELED")
        await stage.client.limit_tenant("t", 0)
        await stage.client.retry("x")
    else:
        await stage.client.limit_tenant("t", 0)
        task = await stage.submit(tenant="t", timeout="1h", metadata={"row": 1})
    await stage.waits(task, "in_line")
    first = (await stage.workflow(task).describe()).run_id
    await stage.stop()
    await task.pause()
    for _ in range(_LONG_HISTORY):
        await stage.workflow(task).signal("resume")
    if how == "cancelled":
        withdrawing = stage.hold("x", "post")
        await stage.serve()
        await withdrawing.reached.wait()
        await task.cancel()
        await stage.sees(task, "workflow_execution_cancel_requested")
        withdrawing.open()
        return await stage.ends(task, "CANCELED")

    async def continued():
        return (await stage.workflow(task).describe()).run_id != first

    await stage.serve()
    await stage.until(continued)
    await stage.client.limit_tenant("t", 1)
    stage.finish(task)
    return await stage.ends(task)


@scenario("start", "submit", "polling", "line", "ended")
async def reset_to(stage, how):
    await stage.start(rate="1/h" if how == "line" else [])
    task = await stage.running()
    if how == "line":
        task = await stage.in_line("waiting")
    if how == "ended":
        stage.finish(task)
        await stage.ends(task)
    steps = await stage.sees(task, "workflow_task_completed")
    event = steps[0 if how in ("start", "ended") else -1].event_id
    if how == "submit":
        submit, *_ = await stage.sees(task, "activity_task_scheduled")
        event = submit.activity_task_scheduled_event_attributes.workflow_task_completed_event_id
    await stage.reset(stage.workflow(task), event)
    await stage.client.limit_rate("acme", "9/s")
    stage.finish(task)
    await task.wait()


@scenario()
async def reset_and_cancelled(stage):
    await stage.start()
    task = await stage.running()
    inheriting = stage.hold("x", "inherit")
    steps = await stage.sees(task, "workflow_task_completed")
    await stage.reset(stage.workflow(task), steps[0].event_id)
    await inheriting.reached.wait()
    await task.cancel()
    await stage.sees(task, "workflow_execution_cancel_requested")
    inheriting.open()
    await stage.ends(task, "CANCELED")


@scenario()
async def started_again(stage):
    """A plain Temporal client starts a task that has ended, which must not buy a second job."""
    await stage.start()
    first = await stage.ends(await stage.submit())

    async def listed():
        return await stage.client.count(status="SUCCEEDED")

    await stage.until(listed)
    stage.work.steps["submit", "x"] = [Failed("a second job")]
    second = await stage.ends(await stage.start_plainly("x", {"handler": "work"}))
    assert second.job_id == first.job_id
