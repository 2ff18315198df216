"""Jobs that outlive their tasks."""

import asyncio

from sluicegate import Failed
from tests.replay.scenarios.common import ONE_EACH, no_reply, scenario


@scenario()
async def interrupted_job(stage):
    await stage.start(tenants=ONE_EACH)
    overdue = await stage.submit("overdue", lasts=True, timeout="6s")
    erring = await stage.submit("erring", poll=[no_reply()] * 9, timeout="6s")
    paused = await stage.running("paused")
    await paused.pause()
    for task in (await stage.running("cancelled"), await stage.running("tenant", tenant="t")):
        await task.cancel()
        await stage.ends(task, "CANCELED")
    stage.finish(paused)
    await stage.ends(paused)
    await stage.ends(overdue, "TRACKING_TIMED_OUT")
    await stage.ends(erring, "TRACKING_TIMED_OUT")
    await stage.settles(running=0)
    stage.work.lasting.clear()
    await stage.ends(await stage.client.retry("cancelled"))


@scenario()
async def job_timeout(stage):
    stage.work.job_timeout, stage.work.cancellable = "2s", False
    await stage.start()
    await stage.ends(await stage.submit(lasts=True), "TRACKING_TIMED_OUT")
    await (await stage.job()).result()


@scenario()
async def end_seen_by_a_stopping_worker(stage):
    await stage.start()
    polling = stage.gate()
    task = await stage.submit(poll=[polling])
    await polling.reached.wait()
    stopping = asyncio.create_task(stage.stop())
    await asyncio.sleep(2)  # Nothing shows that a worker has begun to stop.
    polling.open()
    await stopping
    await stage.serve()
    await stage.ends(task)


@scenario("running", "ended", "queued", "cancelled", "taking", "terminated", "open")
async def retry(stage, how):
    stage.work.cancellable = False
    await stage.start(tenants=ONE_EACH)
    task = await stage.running(tenant="t")
    await (stage.workflow(task).terminate() if how == "terminated" else task.cancel())
    await stage.ends(task, "CANCELED")
    job = await stage.job()
    if how == "ended":
        stage.finish(task)
        await job.result()
    if how in ("queued", "cancelled", "open"):
        await stage.client.limit_tenant("t", 0)
    if how == "taking":
        taking = stage.hold("x", "take_back")
    await stage.client.retry("x")
    if how in ("queued", "cancelled", "open"):
        await stage.waits(task, "in_line")
        if how == "open":
            return
    if how == "taking":
        await taking.reached.wait()
    if how in ("cancelled", "taking"):
        await task.cancel()
        if how == "taking":
            taking.open()
        await stage.ends(task, "CANCELED")
        await stage.client.retry("x")
    await stage.client.limit_tenant("t", 1)
    await job.result()
    stage.finish(task)
    await stage.ends(task)


@scenario("failing", "no-worker")
async def retry_of_a_job(stage, how):
    stage.work.cancellable = False
    await stage.start()
    task = await stage.running()
    await task.cancel()
    await stage.ends(task, "CANCELED")
    job = await stage.job()
    if how == "failing":
        await stage.reaches(await stage.client.retry("x"), "RUNNING")
        await job.result()
        stage.work.steps["poll", "x"] = [Failed("unreadable")] * 2
        await stage.starts(task, "submit")
        stage.work.steps.clear()
        stage.finish(task)
    else:
        stage.finish(task)
        await job.result()
        await stage.serve(stage.other)
        await stage.waits(await stage.client.retry("x"), "no_worker")
        await stage.serve()
    await task.wait()


@scenario("polled", "outlived", "named")
async def called_back(stage, how):
    await stage.start(public_url="https://gate.example")
    if how == "named":
        sending = stage.gate()
        task = await stage.submit(submit=[sending, no_reply()], lasts=True)
        await sending.reached.wait()
        await stage.name_job(task, "found")
        sending.open()
        await stage.reaches(task, "RUNNING")
    else:
        task = await stage.running()
    owner = stage.workflow(task)
    if how == "outlived":
        stage.work.cancellable = False
        await task.cancel()
        await stage.ends(task, "CANCELED")
        owner = await stage.job()
    await stage.client.callback(stage.work.callback_url.rpartition("/")[2])
    await stage.events(owner, "activity_task_cancel_requested")
    stage.finish(task)
    await owner.result()


@scenario()
async def callback_address(stage):
    """A second task's metadata has the first one's address, which no result would show."""
    await stage.start(public_url="https://gate.example")
    await stage.running()
    await stage.ends(await stage.submit("note", metadata={"address": stage.work.callback_url}))


@scenario("job", "no-job", "cancelled", "retried", "dismissed", "expired", "open")
async def unknown(stage, how):
    await stage.start(unknown_hold="1s" if how == "expired" else "1h", tenants=ONE_EACH)
    task = await stage.submit(submit=[no_reply()], tenant="t", lasts=how != "retried")
    await stage.ends(task, "SUBMIT_UNKNOWN")
    job = await stage.job()
    match how:
        case "no-job":
            await stage.ends(await stage.client.resolve("x", job_id=None), "FAILED")
            await job.result()
        case "retried":
            await stage.ends(await stage.client.retry("x", may_pay_twice=True))
        case "dismissed":
            await job.signal("dismiss")
            await job.result()
        case "cancelled":
            await stage.client.limit_tenant("t", 0)
            await stage.waits(await stage.client.resolve("x", job_id="found"), "in_line")
            await task.cancel()
            await stage.ends(task, "CANCELED")
            stage.finish(task)
            await job.result()
        case "job" | "expired":
            if how == "expired":
                await job.result()
            await stage.reaches(await stage.client.resolve("x", job_id="found"), "RUNNING")
            stage.finish(task)
            await stage.ends(task)


@scenario("cancel", "terminate")
async def job_workflow(stage, how):
    stage.work.cancellable = False
    await stage.start()
    task = await stage.running()
    await task.cancel()
    await getattr(await stage.job(), how)()
    stage.finish(task)
    await stage.settles(running=0)


@scenario()
async def terminated_while_sending(stage):
    stage.work.submit_timeout = "2min"
    await stage.start()
    sending = stage.gate()
    task = await stage.submit(submit=[sending], lasts=True)
    await sending.reached.wait()
    await stage.workflow(task).terminate()
    job = await stage.job()
    sending.open()
    await job.result()
