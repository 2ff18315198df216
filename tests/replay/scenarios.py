"""The lives that are recorded: one for each path that has commands of its own.

Whatever is still open when a scenario returns is recorded as open.
"""

import asyncio
import base64
import random
from functools import partial

from sluicegate import (
    AccountRejected,
    Failed,
    InvalidTask,
    NotSent,
    Running,
    Succeeded,
    Throttled,
)
from sluicegate.store.jobs import find_job

SCENARIOS = {}
WITH_SINGLETONS = set()
"""The scenarios whose admission and ledger are kept too. The others would add only bulk."""

_LONG_HISTORY = 400
_PAGED_BACKLOG = 4010
_ONE_EACH = {"*": {"quota": 1}}


def scenario(*variants, singletons=False):
    def register(play):
        name = play.__name__.replace("_", "-")
        plays = {f"{name}-{each}": partial(play, how=each) for each in variants} or {name: play}
        SCENARIOS.update(plays)
        WITH_SINGLETONS.update(plays if singletons else ())
        return play

    return register


def on_final(record):
    pass


def no_reply():
    return ConnectionError("no reply")


# Submits that are lost. These come first, since they wait longest for the server's timeouts.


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


# Submits that are interrupted, or go wrong.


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
    await stage.start(tenants=_ONE_EACH, unknown_hold="2s")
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


# Ordinary lives.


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


@scenario()
async def with_on_final(stage):
    await stage.start(on_final=f"{__name__}:on_final")
    await stage.ends(await stage.submit("done"))
    await stage.workflow(await stage.running("terminated")).terminate()
    await stage.running("open")
    await stage.settles(running=1)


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
    await stage.start(tenants=_ONE_EACH)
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
    await stage.reset(task, event)
    await stage.client.limit_rate("acme", "9/s")
    stage.finish(task)
    await task.wait()


# Jobs that outlive their tasks.


@scenario()
async def interrupted_job(stage):
    await stage.start(tenants=_ONE_EACH)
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
    await stage.start(tenants=_ONE_EACH)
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


@scenario("polled", "outlived", "named")
async def called_back(stage, how):
    await stage.start(public_url="https://gate.example")
    if how == "named":
        sending = stage.gate()
        task = await stage.submit(submit=[sending, no_reply()], lasts=True)
        await sending.reached.wait()
        job = await find_job(stage.client.deployment, await stage.workflow(task).describe())
        await stage.workflow(task).signal("callback", {"mark": job.call.mark, "job_id": "found"})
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


@scenario("job", "no-job", "cancelled", "retried", "dismissed", "expired", "open")
async def unknown(stage, how):
    await stage.start(unknown_hold="1s" if how == "expired" else "1h", tenants=_ONE_EACH)
    task = await stage.submit(submit=[no_reply()], tenant="t", lasts=how != "retried")
    await stage.ends(task, "SUBMIT_UNKNOWN")
    job = await stage.job()
    match how:
        case "no-job":
            await stage.ends(await stage.client.resolve("x", job_id=None), "FAILED")
            await job.result()
        case "retried":
            await stage.ends(await stage.client.retry("x"))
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


# Admission and the ledger.


@scenario(singletons=True)
async def tenants(stage):
    stage.other.provider = "beta"
    await stage.configure(concurrency=2, tenants={"*": {"quota": 1}, "big": {"weight": 3}})
    await stage.serve(stage.work, stage.other)
    await stage.client.set_tenants({"big": {"quota": 2}, "closed": {"quota": 0, "weight": 0.5}})
    first = await stage.running("first", tenant="small")
    tasks = [await stage.in_line("elsewhere", tenant="small", handler="other")]
    await stage.pause(duration="1h", reason="recording")
    for n, tenant in enumerate(["small", "big", "big", "big", "closed"]):
        tasks.append(await stage.in_line(f"{tenant}-{n}", tenant=tenant))
    await stage.roll_over()
    await stage.client.resume("acme")
    stage.finish(first)
    await stage.client.set_tenants({}, replace=True)
    for task in (first, *tasks):
        await stage.ends(task)


@scenario(singletons=True)
async def rates(stage):
    await stage.start(rate=["2/s", "100/h"], accounts={"*": {"concurrency": 2}})
    await stage.pause(duration="4s")
    tasks = [await stage.submit(f"paced-{n}", account="a") for n in range(4)]
    await stage.client.limit_account("acme", "a", 1)
    for task in tasks:
        await stage.ends(task)
    await stage.client.limit_rate("acme", "1/2s")

    # One lapsed grant is renewed, and a pause forbids that for the other.
    for id in ("renewed", "not-renewed"):
        slow = stage.gate()
        task = await stage.submit(id, prepare=[slow])
        await slow.reached.wait()
        await asyncio.sleep(3.5)
        if id == "not-renewed":
            await stage.handle("admission/acme").signal("pause", "by a plain signal")
        await stage.roll_over()
        slow.open()
        await stage.sees(task, "activity_task_completed")
        await stage.handle("admission/acme").signal("resume")
        await stage.ends(task)
    await stage.tell({"kind": "ask"}, "nonsense")
    await stage.client.limit_rate("acme", None)
    await stage.client.limit_account("acme", "a", None)


@scenario(singletons=True)
async def breakers(stage):
    await stage.start(unknown_hold="1s")
    await stage.ends(await stage.submit("key", submit=[AccountRejected("spent")], account="a"))
    await stage.ends(await stage.submit("only-key", submit=[AccountRejected("spent")]))
    for n in range(3):
        await stage.ends(await stage.submit(f"unknown-{n}", submit=[no_reply()]), "SUBMIT_UNKNOWN")
    await stage.roll_over()
    await stage.ends(await stage.submit("probe", submit=[NotSent("down")]))


@scenario(singletons=True)
async def throttles(stage):
    await stage.start()
    await stage.ends(await stage.submit("once", submit=[Throttled()], tenant="t"))
    await stage.ends(await stage.submit("often", submit=[Throttled(retry_after=0.1)] * 7))
    task = await stage.submit("account", submit=[Throttled(retry_after=3600)], account="a")
    await stage.sees(task, "activity_task_completed")
    await stage.waits(task, "in_line")
    await stage.roll_over()
    await stage.client.resume("acme")
    await stage.ends(task)


@scenario(singletons=True)
async def pages(stage):
    await stage.start(accounts={"closed": {"concurrency": 0}})
    # These tickets are for an account that admits nothing, so they need no tasks.
    lane = ["", "closed", "work", "submit"]
    entries = [[lane, [0, n, n, str(n), 0]] for n in range(_PAGED_BACKLOG)]
    await stage.tell(*({"kind": "ask", "entry": entry} for entry in entries))
    task = await stage.in_line(account="closed")
    await stage.settles(waiting=len(entries) + 1)
    await stage.roll_over()
    await stage.tell(*({"kind": "withdraw", "entry": entry} for entry in entries))
    await stage.client.limit_account("acme", "closed", 1)
    await stage.ends(task)


@scenario(singletons=True)
async def terminated_singletons(stage):
    await stage.start(tenants=_ONE_EACH)
    first = await stage.running("first", tenant="t")
    second = await stage.in_line("second", tenant="t")
    await stage.workflow(await stage.in_line("gone", tenant="t")).terminate()
    await stage.handle("admission/acme").terminate()
    await stage.handle("ledger").terminate()
    stage.finish(first)
    await stage.ends(first)
    await stage.ends(second)
    await stage.settles(running=0, waiting=0)


@scenario(singletons=True)
async def still_open(stage):
    stage.work.submit_timeout, stage.work.cancellable = "2min", False
    await stage.start(tenants=_ONE_EACH, rate="99/h", accounts={"*": {"concurrency": 1}})
    await stage.client.limit_account("acme", "closed", 0)
    await stage.client.limit_rate("acme", ["20/s", "99/h"])
    await stage.client.limit_tenant("u", 2)
    await stage.ends(await stage.submit("done"))
    await stage.running("running", tenant="t", account="a", timeout="1h")
    await stage.running("changed", poll=[Running(provider_status=str(n)) for n in range(12)])
    await stage.reaches(await stage.submit("submitted", poll=[stage.gate()]), "SUBMITTED")
    await (await stage.running("orphaned")).cancel()
    await stage.job()
    await stage.in_line("tenant", tenant="t")
    await stage.in_line("account", account="closed", timeout="1h")
    await stage.waits(await stage.submit("delayed", delay="1h"), "delayed")
    await stage.waits(await stage.submit("no-worker", handler="other"), "no_worker")
    paused = await stage.in_line("paused", account="a")
    await paused.pause()
    await stage.waits(paused, "task_paused")
    for id in ("submitting", "withdrawing"):
        sending = stage.gate()
        task = await stage.submit(id, submit=[sending])
        await sending.reached.wait()
    await task.cancel()
    await stage.sees(task, "activity_task_cancel_requested")
    leaving = stage.hold("leaving", "hand_over")
    await (await stage.running("leaving")).cancel()
    await leaving.reached.wait()
    await stage.pause(reason="recording")
    await stage.roll_over()


@scenario()
async def still_backing_off(stage):
    await stage.start()
    await stage.pause()
    task = await stage.in_line()
    await stage.refuse(task)
    await stage.waits(task, "backing_off")
