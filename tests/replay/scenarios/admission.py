"""Admission and the ledger."""

import asyncio

from sluicegate import AccountRejected, NotSent, Running, Throttled
from tests.replay.scenarios.common import ONE_EACH, no_reply, scenario

_PAGED_BACKLOG = 4010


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
    await stage.end_run()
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
        await stage.end_run()
        slow.open()
        await stage.sees(task, "activity_task_completed")
        await stage.handle("admission/acme").signal("resume")
        await stage.ends(task)
    await stage.tell({"kind": "join"}, "nonsense")
    await stage.client.limit_rate("acme", None)
    await stage.client.limit_account("acme", "a", None)


@scenario(singletons=True)
async def breakers(stage):
    await stage.start(unknown_hold="1s")
    await stage.ends(await stage.submit("key", submit=[AccountRejected("spent")], account="a"))
    await stage.ends(await stage.submit("only-key", submit=[AccountRejected("spent")]))
    for n in range(3):
        await stage.ends(await stage.submit(f"unknown-{n}", submit=[no_reply()]), "SUBMIT_UNKNOWN")
    await stage.end_run()
    await stage.ends(await stage.submit("probe", submit=[NotSent("down")]))


@scenario(singletons=True)
async def throttles(stage):
    await stage.start()
    await stage.ends(await stage.submit("once", submit=[Throttled()], tenant="t"))
    await stage.ends(await stage.submit("often", submit=[Throttled(retry_after=0.1)] * 7))
    task = await stage.submit("account", submit=[Throttled(retry_after=3600)], account="a")
    await stage.sees(task, "activity_task_completed")
    await stage.waits(task, "in_line")
    await stage.end_run()
    await stage.client.resume("acme")
    await stage.ends(task)


@scenario(singletons=True)
async def pages(stage):
    await stage.start(accounts={"closed": {"concurrency": 0}})
    # These tickets are for an account that admits nothing, so they need no tasks.
    lane = ["", "closed", "work", "submit"]
    entries = [[lane, [0, n, n, str(n), 0]] for n in range(_PAGED_BACKLOG)]
    await stage.tell(*({"kind": "join", "entry": entry} for entry in entries))
    task = await stage.in_line(account="closed")
    await stage.settles(waiting=len(entries) + 1)
    await stage.end_run()
    await stage.tell(*({"kind": "withdraw", "entry": entry} for entry in entries))
    await stage.client.limit_account("acme", "closed", 1)
    await stage.ends(task)


@scenario(singletons=True)
async def terminated_singletons(stage):
    await stage.start(tenants=ONE_EACH)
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
    await stage.start(tenants=ONE_EACH, rate="99/h", accounts={"*": {"concurrency": 1}})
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
    await stage.end_run()


@scenario()
async def still_submitted(stage):
    stage.work.poll_interval = "1h"
    await stage.start()
    await stage.starts(await stage.submit(), "track")


@scenario()
async def still_backing_off(stage):
    await stage.start()
    await stage.pause()
    task = await stage.in_line()
    await stage.refuse(task)
    await stage.waits(task, "backing_off")
