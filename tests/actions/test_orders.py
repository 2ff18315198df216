"""An error means that nothing changed. An order that is still to be carried out says so."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.client import WorkflowHandle

from sluicegate import Change, Unavailable, Unconfirmed
from sluicegate.testing import until
from tests.tasks import acme, answered, settles, status_of, submit_each


async def tenant_of(client):
    return next(each for each in (await answered(client.status)).tenants if each.name == "t")


async def test_what_was_refused_for_want_of_a_worker_does_not_happen_later(deploy, provider):
    client = await deploy(config := acme(provider, tenants={"t": {"quota": 3}}))
    await client.limit_budget("5 tasks/day", tenant="t")
    await submit_each(client, "a", delay="1h")
    await deploy.workers.aclose()

    errors = await asyncio.gather(
        client.limit_tenant("t", 0),
        client.limit_budget(None, tenant="t"),
        client.set_tenants({"t": {"weight": 9}}),
        client.change("a", priority=7),
        return_exceptions=True,
    )
    assert all(isinstance(e, Unavailable) and not isinstance(e, Unconfirmed) for e in errors)

    await deploy(config)
    # Updates are taken in their order, so these come after any that had been left behind.
    await client.limit_tenant("other", 1)
    assert (await client.change("a", priority=1)).message == "a: priority 0 → 1"
    tenant = await tenant_of(client)
    assert (tenant.quota, tenant.weight, len(tenant.limits)) == (3, 1, 1)
    assert [change.tenant for change in await client.changes()] == ["other", "t"]


async def test_an_order_whose_worker_stops_as_it_is_sent_says_so_and_is_logged(
    deploy, provider, monkeypatch
):
    client = await deploy(config := acme(provider, tenants={"t": {"quota": 3}}))
    update, stop = WorkflowHandle.execute_update, asyncio.Event()

    async def once_the_worker_has_gone(handle, name, **options):
        if name == "set_tenants":
            stop.set()
            await stopped.wait()
        return await update(handle, name, **options)

    stopped = asyncio.Event()
    monkeypatch.setattr(WorkflowHandle, "execute_update", once_the_worker_has_gone)
    order = asyncio.create_task(client.limit_tenant("t", 0, by="on-call"))
    await stop.wait()
    await deploy.workers.aclose()
    stopped.set()

    with pytest.raises(Unconfirmed, match="may still be carried out"):
        await order
    [entry] = await client.changes()
    assert (entry.by, entry.tenant, entry.after) == ("on-call", "t", "0 (not confirmed)")

    async def carried_out():
        return (await tenant_of(client)).quota == 0

    await deploy(config)
    await until(carried_out)


async def test_an_order_that_needs_no_worker_says_that_it_waits_for_one(deploy, provider):
    client = await deploy(config := acme(provider, rate="5/s"))
    await deploy.workers.aclose()

    change = await client.limit_rate("acme", "7/h")

    assert str(change) == "acme: rate → 7/h; this is logged, and holds once a worker runs"
    await deploy(config)
    await settles(client, rate_overridden=True)


async def test_a_timed_pause_shortens_another_only_if_it_is_told_to(deploy, provider):
    client = await deploy(acme(provider))
    assert str(await client.pause("acme", reason="audit", by="ann")) == "Paused until it is resumed"

    kept = await client.pause("acme", duration="20s", by="bob")
    assert str(kept) == "Still paused until it is resumed, since an earlier pause lasts longer"
    pause = (await status_of(client)).pause
    assert (pause.by, pause.reason, pause.until) == ("ann", "audit", None)

    shortened = await client.pause("acme", duration="1 hour", shorten=True, by="bob")
    assert re.fullmatch(r"Paused until (\S+ )?\d\d:\d\d UTC", str(shortened))
    assert (await client.pause("acme", duration="10 minutes")).until == shortened.until
    longer = await client.pause("acme", duration="2h")
    assert (await status_of(client)).pause.until == longer.until > shortened.until


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(20, "14:10:20 UTC"), (600, "14:20 UTC"), (86400, "2030-02-01 14:10 UTC")],
)
def test_the_end_of_a_pause_is_as_exact_as_it_has_to_be(seconds, words):
    now = datetime(2030, 1, 31, 14, 10, tzinfo=UTC)
    end = now + timedelta(seconds=seconds)
    change = Change(at=now, by="ann", action="pause", before="open", after="paused", until=end)
    assert str(change) == f"Paused until {words}"
