"""Submits that are lost, with their worker or on the way to one."""

import asyncio

from sluicegate import NotSent, Succeeded, Throttled
from tests.replay.scenarios.common import scenario


@scenario()
async def refused_for_now(stage):
    await stage.start()
    await stage.pause()
    names = "served", "cancelled", "paused"
    served, cancelled, paused = tasks = [await stage.in_line(name) for name in names]
    for task in tasks:
        await stage.refuse(task)
        await stage.waits(task, "backing_off")
    await cancelled.cancel()
    await paused.pause()
    await stage.waits(paused, "task_paused")
    await stage.client.resume("acme")
    await stage.ends(cancelled, "CANCELED")
    await stage.ends(served)


@scenario("succeeds", "given-up")
async def lost_and_resent(stage, how):
    stage.work.idempotent = True
    await stage.start()
    stage.cut_off("x")
    refusals = [Throttled(retry_after=0.01)] * (20 if how == "given-up" else 0)
    task = await stage.submit(submit=[None, *refusals])
    await stage.sees(task, "activity_task_timed_out")
    # The first answer stays behind its gate, as if its worker had died.
    stage.network.cuts.clear()
    await stage.ends(task, "SUBMIT_UNKNOWN" if refusals else "SUCCEEDED")


@scenario("marked", "sending", "open", "cancelled", "overdue")
async def lost(stage, how):
    await stage.start(unknown_hold="2s")
    stage.network.loses_marks = how == "sending"
    stage.cut_off("x")
    slow = stage.gate()
    task = await stage.submit(prepare=[slow], timeout="20s" if how == "overdue" else None)
    await slow.reached.wait()
    if how == "sending":
        await asyncio.sleep(6)  # A submit says `sending` only after its first heartbeat.
    slow.open()
    await stage.sees(task, "activity_task_timed_out")
    if how == "open":
        await stage.sees(task, "timer_started")
        return
    if how == "cancelled":
        await task.cancel()
    await stage.ends(task, "SUBMIT_UNKNOWN")
    await (await stage.job()).result()


@scenario()
async def lost_with_its_job_saved(stage):
    await stage.start()
    stage.network.loses_jobs = False
    stage.cut_off("x")
    task = await stage.submit(lasts=True)
    await stage.sees(task, "activity_task_timed_out")
    stage.network.cuts.clear()
    stage.finish(task)
    await stage.ends(task)


@scenario()
async def lost_while_withdrawing(stage):
    stage.work.submit_timeout = "2min"
    await stage.start()
    stage.cut_off("x")
    sending = stage.gate()
    task = await stage.submit(submit=[sending])
    await sending.reached.wait()
    await task.cancel()
    await stage.sees(task, "activity_task_timed_out")
    stage.reconnect("x")
    sending.open()
    await stage.ends(task, "CANCELED")


@scenario()
async def lost_unmarked(stage):
    await stage.start()
    stage.cut_off("x")
    slow = stage.gate()
    task = await stage.submit(prepare=[slow], lasts=True)
    await stage.sees(task, "activity_task_timed_out")
    stage.reconnect("x")
    await stage.reaches(task, "RUNNING")
    slow.open()
    await stage.hears(task, "report")
    stage.finish(task)
    await stage.ends(task)


_LATE_ANSWERS = {"job": None, "result": Succeeded("at once"), "refusal": NotSent("closed")}


@scenario(*_LATE_ANSWERS)
async def report_in_time(stage, how):
    await stage.start()
    stage.cut_off("x")
    task = await stage.submit(submit=[_LATE_ANSWERS[how]])
    await stage.sees(task, "activity_task_timed_out")
    await stage.sees(task, "timer_started")
    stage.reconnect("x")
    await stage.ends(task)


@scenario(*_LATE_ANSWERS)
async def report_while_leaving(stage, how):
    await stage.start(unknown_hold="1h")
    stage.cut_off("x")
    leaving = stage.hold("x", "hand_over")
    task = await stage.submit(submit=[_LATE_ANSWERS[how]], tenant="t")
    await leaving.reached.wait()
    stage.reconnect("x")
    await stage.hears(task, "report")
    leaving.open()
    await stage.ends(task, "SUBMIT_UNKNOWN")
    await stage.settles(running=0)


@scenario(*_LATE_ANSWERS)
async def report_after_the_end(stage, how):
    await stage.start(unknown_hold="1h")
    stage.cut_off("x")
    task = await stage.submit(submit=[_LATE_ANSWERS[how]])
    await stage.ends(task, "SUBMIT_UNKNOWN")
    job = await stage.job()
    stage.reconnect("x")
    await job.result()
    await stage.ends(await stage.client.retry("x"))


@scenario()
async def submit_not_taken(stage):
    await stage.start()
    await stage.pause()
    served, cancelled, paused = [await stage.in_line(id) for id in ("served", "cancel", "pause")]
    await stage.serve(stage.other)
    await stage.client.resume("acme")
    for task in (served, cancelled, paused):
        await stage.waits(task, "submitting")
    await cancelled.cancel()
    await paused.pause()
    await stage.ends(cancelled, "CANCELED")
    await stage.waits(paused, "task_paused")
    await stage.sees(served, "activity_task_timed_out")
    await stage.serve()
    await paused.resume()
    await stage.ends(served)
    await stage.ends(paused)


@scenario()
async def submit_not_taken_overdue(stage):
    await stage.start()
    await stage.pause()
    task = await stage.in_line(timeout="25s")
    await stage.serve(stage.other)
    await stage.client.resume("acme")
    await stage.ends(task, "TRACKING_TIMED_OUT")
