"""Unknown outcomes that a look-up, a callback or a person settles, and direct calls."""

from contextlib import suppress

from sluicegate import BadInput, Failed, Submitted, Succeeded, Throttled, Unavailable
from tests.replay.scenarios.common import ONE_EACH, no_reply, pages, scenario, start_metered
from tests.replay.stage import Direct, Findable, Scripted


@scenario("job", "none", "erring", "open")
async def find(stage, how):
    stage.work = Findable("work")
    await start_metered(stage)
    found = Submitted("found")
    answers = {"job": [found], "erring": [no_reply(), Throttled(), found], "open": [stage.gate()]}
    task = await stage.submit(submit=[no_reply()], find=answers.get(how, []), **pages(7))
    await stage.starts(task, "find")
    if how != "open":
        await stage.ends(task)


@scenario("found", "unfindable", "paid-twice")
async def never_found_and_retried(stage, how):
    stage.work = Findable("work")
    await stage.start()
    await stage.ends(await stage.submit(submit=[no_reply()] * 9), "SUBMIT_UNKNOWN")
    if how == "found":
        stage.work.steps["find", "x"] = [Submitted("found")]
    else:
        stage.work = Scripted("work")
        await stage.start()
    task = await stage.client.retry("x", may_pay_twice=how == "paid-twice")
    await stage.ends(task, "SUBMIT_UNKNOWN" if how == "unfindable" else "SUCCEEDED")


@scenario("cancelled", "named")
async def while_finding(stage, how):
    stage.work = Findable("work")
    await stage.start(public_url="https://gate.example", tenants=ONE_EACH)
    asking = stage.gate()
    task = await stage.submit(submit=[no_reply()], find=[asking, Submitted("found")], tenant="t")
    await asking.reached.wait()
    if how == "named":
        await stage.name_job(task, "named")
        await stage.ends(task)
    else:
        await task.cancel()
        await stage.sees(task, "workflow_execution_cancel_requested")
        asking.open()
        await stage.ends(task, "CANCELED")
        await (await stage.job()).result()


@scenario("found", "answered", "turned-up", "named")
async def lost_and_findable(stage, how):
    stage.work = Findable("work")
    await stage.start(public_url="https://gate.example")
    stage.cut_off("x")
    asking = stage.gate()
    task = await stage.submit(find=[asking, Submitted("job-x")] if how == "found" else [asking])
    await asking.reached.wait()
    if how in ("turned-up", "named"):
        # The look-ups find nothing, and the pause keeps the task from buying another job.
        await stage.pause()
        job = await stage.job_record(task)
        asking.open()
        await stage.waits(task, "in_line")
    if how == "named":
        stage.network.cuts.clear()
        await stage.workflow(task).signal("callback", {"mark": job.call.mark, "job_id": "job-x"})
    elif how == "found":
        stage.network.cuts.clear()
        asking.open()
    else:
        stage.reconnect("x")
    if how in ("turned-up", "named"):
        await stage.hears(task, "callback" if how == "named" else "report")
        await stage.client.resume("acme")
    await stage.ends(task)


@scenario("cut-off", "leaving", "in-line", "wrongly")
async def named_while(stage, how):
    await stage.start(public_url="https://gate.example", unknown_hold="1h")
    if how == "cut-off":
        stage.cut_off("x")
        task = await stage.submit()
        await stage.sees(task, "activity_task_timed_out")
        stage.network.cuts.clear()
        await stage.name_job(task, "found")
    elif how == "in-line":
        stage.work.idempotent = True
        await stage.start(public_url="https://gate.example", rate="1/h")
        task = await stage.submit(submit=[no_reply()])
        await stage.sees(task, "timer_fired")
        await stage.waits(task, "in_line")
        await stage.name_job(task, "found")
    else:
        leaving = stage.hold("x", "hand_over")
        polls = [no_reply()] * 9 if how == "wrongly" else []
        task = await stage.submit(submit=[no_reply()], poll=polls)
        await leaving.reached.wait()
        await stage.name_job(task, "found")
        leaving.open()
    await stage.ends(task, "SUBMIT_UNKNOWN" if how == "wrongly" else "SUCCEEDED")


@scenario("refused", "ended", "corrected", "unpolled", "open")
async def resolved(stage, how):
    await start_metered(stage, unknown_hold="1h")
    polls = {"refused": [no_reply()] * 3, "open": [asking := stage.gate()]}.get(how, [])
    task = await stage.submit(submit=[no_reply()], poll=polls, **pages(7))
    await stage.ends(task, "SUBMIT_UNKNOWN")
    if how == "open":
        stage.begin(stage.client.resolve("x", job_id="found"))
        await asking.reached.wait()
        return
    if how in ("refused", "unpolled"):
        await stage.serve(stage.work if how == "refused" else stage.other)
        with suppress(BadInput if how == "refused" else Unavailable):
            await stage.client.resolve("x", job_id="mistyped")
        await stage.ends(task, "SUBMIT_UNKNOWN")
        return
    if how == "corrected":
        await stage.ends(await stage.client.resolve("x", job_id="mistaken"))
        await stage.ends(await stage.client.resolve("x", job_id=None), "FAILED", "no_job")
    record = await stage.ends(await stage.client.resolve("x", job_id="found"))
    assert record.result == {"job": "found"}, record


@scenario()
async def direct(stage):
    stage.work = Direct("work")
    await start_metered(stage)
    answer = Succeeded({"text": "read"}, usage={"pages": 5})
    cut = Failed("too long", code="truncated", partial_result="re", usage={"pages": 7})
    await stage.ends(await stage.submit("answered", submit=[answer], **pages(7)))
    await stage.ends(await stage.submit("truncated", submit=[cut], **pages(7)), "FAILED")
    unknown = await stage.submit("unknown", submit=[no_reply(), answer], **pages(7))
    await stage.ends(unknown, "SUBMIT_UNKNOWN")
    await stage.ends(await stage.client.retry("unknown", may_pay_twice=True))

    gates = {id: stage.gate() for id in ("slow", "cancelled", "open")}
    tasks = [await stage.submit(id, submit=[g, answer], **pages(7)) for id, g in gates.items()]
    slow, cancelled, _ = tasks
    await gates["cancelled"].reached.wait()
    await cancelled.cancel()
    for task in tasks:
        await stage.hears(task, "slow")
    for task in (slow, cancelled):
        gates[task.id].open()
        await stage.ends(task)


@scenario()
async def direct_resent(stage):
    stage.work = Direct("work")
    stage.work.on_unknown = "resend"
    await start_metered(stage)
    await stage.ends(await stage.submit(submit=[no_reply(), Succeeded("read")], **pages(7)))
