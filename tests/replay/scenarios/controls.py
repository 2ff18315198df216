"""Pauses and limits that are set at run time, their copy, and the log of changes."""

from sluicegate.store.controls import read_controls
from tests.replay.scenarios.common import no_reply, pages, scenario, start_metered

_COPIES = "controls/admission/acme", "controls/ledger"


async def _copied(stage):
    """Wait until each copy has been saved, and holds no change that its owner has yet to save."""

    async def saved():
        owners = stage.handle("admission/acme"), stage.handle("ledger")
        memos = [await (await owner.describe()).memo() for owner in owners]
        copies = [await read_controls(stage.client.deployment, owner.id) for owner in owners]
        return all(m.get("sluicegate.copied") for m in memos) and all(c for c, _ in copies)

    await stage.until(saved)


@scenario("ending", "lengthened", "endless", singletons=True)
async def pause(stage, how):
    await stage.start()
    await stage.pause(reason="recording", duration=None if how == "endless" else "12s")
    task = await stage.in_line()
    if how == "lengthened":
        await stage.pause(reason="for longer", duration="1h")
    await stage.end_run()
    if how == "ending":
        await stage.ends(task)


@scenario(singletons=True)
async def controls(stage):
    """Every kind of change. The last reaches no worker, so only its note and its entry exist."""
    await start_metered(stage, accounts={"a": {"concurrency": 9}}, unknown_hold="1h")
    client, by = stage.client, {"by": "ann"}
    await stage.ends(await stage.submit(submit=[no_reply()], **pages(7)), "SUBMIT_UNKNOWN")
    await client.resolve("x", job_id=None, **by)
    await client.pause("acme", reason="a moment", duration="1h", **by)
    await client.resume("acme", reason="mended", **by)
    await client.limit_rate("acme", ["5/s", "600 pages/min"], **by)
    await client.limit_account("acme", "a", 2, **by)
    await client.limit_budget("30 pages/day", provider="acme", account="a", **by)
    await client.set_tenants({"t": {"quota": 9, "budget": "50 pages/month"}}, **by)
    await client.limit_tenant("t", 4, **by)
    await client.limit_budget("60 pages/month", tenant="t", **by)
    await client.pause("acme", reason="for good", **by)

    async def carried_out():
        return all(change.before for change in await client.changes())

    await stage.until(carried_out)
    await _copied(stage)
    await stage.end_run("changes", *_COPIES)
    await stage.stop()
    await client.limit_account("acme", "a", 1, by="bob")


@scenario("copied", "lost", singletons=True)
async def controls_restored(stage, how):
    await stage.start()
    await stage.client.set_tenants({"t": {"quota": 9}})
    await stage.client.limit_tenant("t", 4)
    await stage.running("earlier")
    await stage.pause(reason="recording")
    task = await stage.in_line(tenant="t")
    await _copied(stage)
    await stage.stop()
    await stage.client.limit_rate("acme", "7/h")
    await stage.delete("admission/acme", "ledger", *_COPIES if how == "lost" else ())
    await stage.serve()
    await stage.settles(waiting=1, rate_overridden=how == "copied")
    await stage.end_run(*_COPIES)
    await stage.client.resume("acme")
    await stage.ends(task)
