"""The log of changes says who changed what, and outlives everything that it is about."""

from datetime import UTC, datetime

from sluicegate import Change, Status
from sluicegate.store.changes import KEPT, with_ids, write_changes
from sluicegate.testing import Fault, until
from tests.tasks import acme, delete, outcomes, submit


async def logged(client, count):
    """Oldest first, once admission has said what each replaced."""

    async def complete():
        changes = await client.changes()
        return len(changes) >= count and all(c.before for c in changes) and changes

    return [(c.by, c.action, c.subject, c.before, c.after) for c in reversed(await until(complete))]


async def test_every_control_is_logged_with_the_values_in_force(deploy, provider):
    config = acme(provider, rate="5/s", accounts={"main": {"concurrency": 2}})
    client = await deploy(config | {"tenants": {"*": {"quota": 3}}})
    assert await client.changes() == []

    await client.pause("acme", reason="billing", duration="10m", by="on-call")
    await client.resume("acme", by="bo")
    await client.limit_rate("acme", "9/s", by="on-call")
    await client.deployment.admission("acme").signal("end_run")
    await client.limit_rate("acme", None, by="on-call")
    await client.limit_account("acme", "main", 0, by="on-call")
    await client.limit_budget("7 tasks/day", provider="acme", by="on-call")
    await client.limit_tenant("t", 4, by="on-call")
    await client.limit_budget("6 tasks/month", tenant="t", by="on-call")
    for _ in range(2):
        await client.set_tenants({"t": {"quota": 9, "weight": 2}}, by="billing")
    await client.set_tenants({}, replace=True, by="billing")
    await client.deployment.admission("acme").signal("pause", "by hand")

    assert await logged(client, 11) == [
        ("on-call", "pause", "provider acme", "open", "paused for 10m"),
        ("bo", "resume", "provider acme", "paused", "open"),
        ("on-call", "rate", "provider acme", "5/s", "9/s"),
        ("on-call", "rate", "provider acme", "9/s", "5/s"),
        ("on-call", "concurrency", "account main at acme", "2", "0"),
        ("on-call", "budget", "provider acme", "no limit", "7 tasks/day"),
        ("on-call", "quota", "tenant t", "3", "4"),
        ("on-call", "budget", "tenant t", "no limit", "6 tasks/month"),
        ("billing", "plan", "tenant t", "no plan", "quota 9; weight 2"),
        ("billing", "plan", "tenant t", "quota 9; weight 2", "no plan"),
        ("a signal", "pause", "provider acme", "open", "paused"),
    ]
    assert [c.reason for c in await client.changes() if c.reason] == ["by hand", "billing"]

    await client.set_tenants({f"t{n}": {"quota": 1} for n in range(1200)})
    latest, *earlier = await client.changes()
    assert (latest.after, len(earlier)) == ("new plans for 1,200 tenants", 11)


async def test_the_log_needs_no_worker_and_outlives_admission(deploy, provider):
    client = await deploy(config := acme(provider, rate="5/s"))
    await deploy.workers.aclose()

    await client.limit_rate("acme", "7/h", by="on-call", replace=True)
    [alone] = await client.changes()
    assert (alone.by, alone.before, alone.after) == ("on-call", None, "7/h")

    await deploy(config)
    assert await logged(client, 1) == [("on-call", "rate", "provider acme", "5/s", "7/h")]
    await deploy.workers.aclose()
    await client.deployment.admission("acme").terminate()
    await delete(client, client.deployment.admission("acme"))
    assert [change.at for change in await client.changes()] == [alone.at]


async def test_resolves_are_logged_and_a_filter_makes_one_entry(deploy, provider):
    provider.on_submit.inject(Fault.dropped(), times=3)
    client = await deploy(acme(provider))
    tasks = [await submit(client, name) for name in "abc"]
    assert await outcomes(tasks) == [Status.SUBMIT_UNKNOWN] * 3

    await client.resolve("a", job_id=None, by="on-call")

    async def indexed():
        return {task.id async for task in client.list(status="SUBMIT_UNKNOWN")} == {"b", "c"}

    await until(indexed)
    assert len([task async for task in client.resolve_many(provider="acme", by="bo")]) == 2

    assert await logged(client, 2) == [
        ("on-call", "resolve", "task a", "SUBMIT_UNKNOWN", "no job"),
        ("bo", "resolve", "provider acme", "2 SUBMIT_UNKNOWN", "no job"),
    ]


async def test_the_latest_thousand_survive_continuing_as_new(deploy, provider):
    client = await deploy(acme(provider))
    handle = client.temporal.get_workflow_handle(client.deployment.names.changes)
    change = Change(at=datetime.now(UTC), by="on-call", action="rate", after="")
    changes = [change.model_copy(update={"after": str(n)}) for n in range(KEPT + 5)]
    await write_changes(client.deployment, with_ids(changes))
    first = (await handle.describe()).run_id

    async def continued():
        for _ in range(20):
            await handle.signal("add", "not a change")
        return (await handle.describe()).run_id != first

    await until(continued, interval=0)
    assert await client.changes() == changes[:4:-1]
