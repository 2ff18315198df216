"""Budgets, rates in units, pools of accounts, and tenants' plans."""

from sluicegate import AccountRejected, Failed, Submitted, Succeeded, Throttled
from tests.replay.scenarios.common import no_reply, pages, scenario, start_metered

_PAGED_BACKLOG = 4010
_POOL = {"pool": ["k1", "k2"], "accounts": {"k1": {"concurrency": 1}, "k2": {"concurrency": 1}}}


@scenario(singletons=True)
async def budgets(stage):
    """Each way in which a reservation ends."""
    await start_metered(stage, unknown_hold="1h")
    await stage.ends(await stage.submit("estimated", **pages(7)))
    await stage.ends(await stage.submit("reported", **pages(7, used=5)))
    await stage.ends(await stage.submit("rejected", submit=[Failed("no")], **pages(7)), "FAILED")
    await stage.ends(
        await stage.submit("throttled", submit=[Throttled(retry_after=0.1)], **pages(1))
    )
    await stage.counts(13)

    await stage.ends(
        await stage.submit("unknown", submit=[no_reply()], **pages(7)), "SUBMIT_UNKNOWN"
    )
    await stage.counts(20)
    await stage.end_run()
    await stage.ends(await stage.client.resolve("unknown", job_id=None), "FAILED")
    await stage.counts(13)

    stage.work.cancellable = False
    outlived = await stage.running("outlived", **pages(7))
    await outlived.cancel()
    await stage.ends(outlived, "CANCELED")
    stage.work.steps["poll", "outlived"] = [Succeeded("late", usage={"pages": 2})]
    await stage.counts(15)

    # The retry asks about the failed job, and then buys a second.
    failures = [Failed("unreadable", usage={"pages": 1})] * 2
    await stage.ends(await stage.submit("retried", poll=failures, **pages(3)), "FAILED")
    stage.work.steps["submit", "retried"] = [Submitted("second")]
    await stage.ends(await stage.client.retry("retried"))
    await stage.counts(19)
    await stage.end_run()


@scenario("provider", "account", "tenant-waits", "tenant-fails", singletons=True)
async def budget_spent(stage, how):
    small = {"budget": "10 pages/month"}
    limits, whose, reason = {
        "provider": (small, {"provider": "acme"}, "budget"),
        "account": ({"accounts": {"a": small}}, {"provider": "acme", "account": "a"}, "budget"),
        "tenant-waits": (
            {"tenants": {"t": small | {"over_budget": "wait"}}},
            {"tenant": "t"},
            "tenant_budget",
        ),
        "tenant-fails": ({"tenants": {"t": small}}, {"tenant": "t"}, "tenant_budget"),
    }[how]
    await start_metered(stage, **limits)
    first = await stage.running("first", account="a", **pages(7))
    second = await stage.submit("second", account="a", **pages(7))
    await stage.held_by(second, reason)
    await stage.end_run()
    stage.finish(first)
    await stage.ends(first)
    if how == "tenant-fails":
        await stage.ends(second, "FAILED", "over_budget")
    await stage.client.limit_budget("20 pages/month", **whose)
    await stage.ends(await stage.client.retry("second") if how == "tenant-fails" else second)
    await stage.client.limit_budget(None, **whose)


@scenario(singletons=True)
async def unit_rates(stage):
    await start_metered(stage, rate=["9/s", "10 pages/2s"], accounts={"a": {"rate": "1/s"}})
    await stage.client.limit_rate("acme", "9 pages/h")
    await stage.ends(await stage.submit("small", **pages(1)))
    await stage.ends(await stage.submit("too-large", **pages(10)), "FAILED", "invalid_request")
    last = await stage.submit("claiming", **pages(9))
    await stage.held_by(last, "rate")
    await stage.end_run()
    await stage.client.limit_rate("acme", None)
    await stage.ends(last)
    sizes = enumerate([7, 7, 1, 1])
    for task in [await stage.submit(f"paced-{n}", account="a", **pages(k)) for n, k in sizes]:
        await stage.ends(task)


@scenario(singletons=True)
async def pool(stage):
    stage.work.idempotent = True
    await stage.start(**_POOL)
    first, second = await stage.running("first"), await stage.running("second")
    waiting, named = await stage.in_line("waiting"), await stage.in_line("named", account="k2")
    await stage.end_run()
    for task in (first, second):
        stage.finish(task)
    for task in (first, second, waiting, named):
        await stage.ends(task)
    await stage.ends(await stage.submit("resent", submit=[no_reply()]))
    await stage.ends(await stage.submit("throttled", submit=[Throttled(retry_after=0.5)]))
    await stage.ends(await stage.submit("key-refused", submit=[AccountRejected("spent")]))
    await stage.end_run()


@scenario(singletons=True)
async def plans(stage):
    await start_metered(stage, tenants={"*": {"quota": 1}})
    plan = {"quota": 2, "weight": 3, "budget": "50 pages/month", "timezone": "Asia/Tokyo"}
    await stage.client.set_tenants({"t": plan, "u": {"budget": "5/day", "over_budget": "wait"}})
    await stage.client.limit_tenant("t", 0)
    task = await stage.submit(**pages(7))
    await stage.held_by(task, "tenant_quota")
    await stage.end_run()
    await stage.client.limit_tenant("t", None)
    await stage.ends(task)
    await stage.client.set_tenants({"t": {"budget": None}, "u": None})
    await stage.client.set_tenants({"v": {"weight": 2}}, replace=True)


@scenario(singletons=True)
async def metered_later(stage):
    """A deployment gets its first budget while it has work under way."""
    await stage.start()
    early = await stage.running("early", tenant="t")
    await stage.client.limit_budget("9/month", provider="acme")
    await stage.client.limit_budget("9/month", tenant="t")
    await stage.ends(await stage.submit("later", tenant="t"))
    stage.finish(early)
    await stage.ends(early)


@scenario()
async def metered_before_any_worker(stage):
    stage.work.units = ["pages"]
    await stage.configure(**_POOL)
    await stage.submit(**pages(7))


@scenario(singletons=True)
async def metered_and_open(stage):
    """The last states have budgets, windows, a pool, a parked lane, pages and a pause."""
    stage.work.prices = {"usd": {"pages": "0.0015"}}
    accounts = {
        "k1": {"concurrency": 1, "budget": "40 pages/month"},
        "k2": {"concurrency": 1, "rate": "90 pages/h"},
        "closed": {"concurrency": 0},
        "other": {},
    }
    await start_metered(
        stage,
        tenants={"*": {"quota": 5}},
        pool=["k1", "k2"],
        accounts=accounts,
        rate=["99/h", "600 pages/h"],
        timezone="America/Los_Angeles",
    )
    plan = {"quota": 4, "budget": "50 pages/month", "timezone": "Asia/Tokyo"}
    spent = {"budget": "10 pages/month", "over_budget": "wait"}
    await stage.client.set_tenants({"t": plan, "spent": spent})
    await stage.client.limit_tenant("t", 3)
    await stage.client.limit_budget(["200 pages/month", "2 usd/month"], provider="acme")
    await stage.ends(await stage.submit("done", account="k1", **pages(7, used=5)))
    await stage.ends(await stage.submit("all", account="k2", **pages(9, tenant="spent")))
    await stage.running("named", account="k1", **pages(3))
    await stage.running("pooled", **pages(11))
    await stage.in_line("waiting", **pages(2))
    parked = await stage.submit("parked", account="other", **pages(4, tenant="spent"))
    await stage.held_by(parked, "tenant_budget")

    # These tickets are for an account that admits nothing, so they need no tasks.
    lane = ["", "closed", "work", "submit"]
    tickets = ([0, n, n, str(n), 0, "pages=2,tasks=1"] for n in range(_PAGED_BACKLOG))
    await stage.tell(*({"kind": "join", "entry": [lane, ticket]} for ticket in tickets))
    await stage.settles(waiting=_PAGED_BACKLOG + 2)
    await stage.newest("Page")
    await stage.pause(reason="recording", duration="1h")
    await stage.end_run()


@scenario("deleted", "reset", singletons=True)
async def metered_and_rebuilt(stage, how):
    await start_metered(stage, **_POOL)
    await stage.ends(await stage.submit("done", **pages(7, used=5)))
    first, second = [await stage.running(id, **pages(3)) for id in ("first", "second")]
    waiting = await stage.in_line("waiting", **pages(1))
    if how == "deleted":
        await stage.stop()
        await stage.delete("admission/acme", "ledger")
        await stage.serve()
    else:
        for handle in (stage.handle("admission/acme"), stage.handle("ledger")):
            steps = await stage.events(handle, "workflow_task_completed", 2)
            await stage.reset(handle, steps[1].event_id)
    await stage.counts(11)  # A rebuild counts the estimates of running jobs as spent.
    for task in (first, second):
        stage.finish(task)
    for task in (first, second, waiting):
        await stage.ends(task)
    await stage.counts(12)
