"""A release's `dev` is stopped with budgets, a pool, plans and encrypted tasks in its database."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest
import temporalio.client
from pydantic_core import to_jsonable_python

from sluicegate import Status
from sluicegate.testing import until
from tests.replay import keys
from tests.replay.recordings import cut_to
from tests.support import PrivateServer, write_config
from tests.tasks import all_succeed, answered, nothing_is_held, waits_for
from tests.upgrade.releases import only_from, since
from tests.usage.support import paged, read

SECRET = "for nobody's eyes"
LASTING = {"seconds": None, "note": SECRET}
API_KEYS = {"POOL_KEY_1": "first-key-of-the-pool", "POOL_KEY_2": "second-key-of-the-pool"}
ROWS = "name,pages,used\nrow-1,9,6\nrow-2,3,3\nrow-3,3,3\n"
BY = ["tenant", "account"]


def configuration(ocr, bulk, encryption):
    """Each budget is set at run time, so today's code knows it only from the database."""
    accounts = {f"k{n}": {"concurrency": 1, "api_key_env": f"POOL_KEY_{n}"} for n in (1, 2)}
    return {
        "encryption_keys_env": encryption,
        "handlers": {"ocr": paged(ocr), "bulk": paged(bulk, "beta")},
        "providers": {"acme": {"accounts": accounts, "pool": list(accounts)}, "beta": {}},
    }


@only_from(*since("0.2.0"))
@pytest.mark.timeout(300)
async def test_todays_code_goes_on_from_the_releases_database(
    release, make_provider, task_queue, tmp_path, monkeypatch
):
    for name, value in (keys.VARIABLES | API_KEYS).items():
        monkeypatch.setenv(name, value)
    ocr, bulk = make_provider(api_keys=API_KEYS.values()), make_provider()
    (rows := tmp_path / "rows.csv").write_text(ROWS)
    run_batch = "run", "bulk", "--file", rows, "--out", tmp_path / "out.jsonl"

    config = configuration(ocr, bulk, keys.OLD)
    dev = await release.dev(config, tmp_path / "data")
    old = await release.client(config)
    batch = await release.command(config, *run_batch, "--limit", "1")
    ids = await leave_tasks(old)
    assert await batch.wait() == 0
    await leave_a_pause(old)
    before = await read_all(old.call, [*ids, "paused"])
    dev.terminate()
    assert await dev.wait() == 0

    # The upgrade also brings a new key, so that old and new payloads meet in one history.
    config = configuration(ocr, bulk, keys.ROTATED)
    async with PrivateServer(tmp_path / "data", task_queue) as server:
        client = await server.deploy(config)
        await nothing_has_changed(client, before)
        assert sorted(ocr.log.names) == ["done", "erased", "running-1", "running-2"]
        await finish_tasks(client, ocr)
        await client.resume("beta", by="bob")
        file = write_config(tmp_path / "sluicegate.toml", config, task_queue)
        await finish_the_batch(server.address, *run_batch, "-c", file)
        await all_succeed([client.task(id) for id in [*ids, "paused"]])
        await nothing_is_held(client)

        changes = await client.changes()
        assert [(change.by, change.action) for change in changes] == [
            *[("bob", action) for action in ("resume", "budget")],
            *[("ann", action) for action in ("pause", "quota", "plan", "budget")],
        ]
        await nothing_is_in_plain_text(server.address)

    assert ocr.log.jobs_per_name() == dict.fromkeys([*ids, "erased"], 1)
    assert bulk.log.jobs_per_name() == dict.fromkeys(["row-1", "row-2", "paused"], 1)
    assert [ocr.log.peak_running(api_key=key) for key in API_KEYS.values()] == [1, 1]
    # Each job is polled with the key that bought it.
    assert {(poll.job_id, poll.api_key) for poll in ocr.log.polls} == {
        (job.id, job.api_key) for job in ocr.log.jobs
    }


async def read_all(call, ids):
    """What either version's client says, without what changes by the second."""
    status = await call("status")
    providers = {
        each["name"]: [each[key] for key in ("limits", "accounts", "pause", "running", "waiting")]
        for each in status["providers"]
    }
    records = {id: await call("get", id) | {"polls": None, "jobs": None} for id in ids}
    reports = {"usage": await call("usage", by=BY), "changes": await call("changes")}
    return {"providers": providers, "tenants": status["tenants"], "records": records, **reports}


# What the release leaves.


async def leave_tasks(old):
    """The tenant has spent 9 of its 30 pages and reserved 14, and both accounts are busy."""
    await old.call("limit_budget", "100 pages/month", provider="acme", by="ann")
    plan = {"quota": 5, "budget": "30 pages/month", "over_budget": "wait"}
    await old.call("set_tenants", {"t": plan}, by="ann")
    await old.call("limit_tenant", "t", 4, by="ann")
    await read(old, "done", 7, used=5, tenant="t", params={"note": SECRET})
    await read(old, "erased", 4, tenant="t")
    for id in ("done", "erased"):
        await old.reaches(id, Status.SUCCEEDED)
    for id in ("running-1", "running-2"):
        await read(old, id, 7, used=6, tenant="t", params=LASTING, metadata={"note": SECRET})
    await old.call("erase", "erased")
    for id in ("running-1", "running-2"):
        await old.reaches(id, Status.RUNNING)
    await read(old, "over-budget", 10, tenant="t")
    await read(old, "pooled", 3)
    for id in ("over-budget", "pooled"):
        await waits(old, id, "account_concurrency")
    return ["done", "running-1", "running-2", "over-budget", "pooled"]


async def leave_a_pause(old):
    await old.call("pause", "beta", reason=SECRET, duration="1h", by="ann")
    await read(old, "paused", 1, handler="bulk")
    await waits(old, "paused", "provider_paused")

    async def settled():
        """The log has the values before, and lists have caught up with all five jobs."""
        rows, changes = await old.call("usage"), await old.call("changes")
        return rows[0]["usage"]["pages"] == "29" and all(change["before"] for change in changes)

    await until(settled, interval=0.2)


async def waits(old, id, reason):
    async def said():
        return (await old.call("why", id))["reason"] == reason

    await until(said, interval=0.2)


# What today's code makes of it.


async def nothing_has_changed(client, before):
    async def call(method, *args, **options):
        return to_jsonable_python(await answered(lambda: getattr(client, method)(*args, **options)))

    async def now():
        return cut_to(await read_all(call, before["records"]), before)

    # The counts are there at once, and the waiting tasks once each has been started again.
    assert await budgets(client) == [(23, 14), (23, 14)]
    with suppress(AssertionError):
        await answered(now, lambda shown: shown == before)
    assert await now() == before
    assert await budgets(client) == [(23, 14), (23, 14)]


async def budgets(client):
    """What the provider and the tenant have used, and how much of that is reserved."""
    status = await answered(client.status)
    owners = [*status.providers, *status.tenants]
    return [(each.used, each.reserved) for owner in owners for each in owner.limits]


async def finish_tasks(client, provider):
    async def shows(*amounts):
        return await budgets(client) == list(amounts)

    # Their reports return two pages, which is one too few for the next task of the tenant.
    provider.finish()
    await all_succeed([client.task(id) for id in ("running-1", "running-2", "pooled")])
    await until(lambda: shows((24, 0), (21, 0)), interval=0.2)
    await waits_for(client, client.task("over-budget"), "tenant_budget")
    await client.limit_budget("31 pages/month", tenant="t", by="bob")
    await all_succeed([client.task("over-budget")])
    await until(lambda: shows((34, 0), (31, 0)), interval=0.2)


async def finish_the_batch(address, *arguments):
    """Its first row has used 6 pages, so only one more row fits."""
    finished = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "sluicegate", *arguments, "--max-usage", "10 pages", "--json"],
        env=os.environ | {"TEMPORAL_ADDRESS": address},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        timeout=120,
    )

    report = json.loads(finished.stdout)
    assert report["statuses"] == {"SUCCEEDED": 2, "NOT_STARTED": 1}
    assert (report["used"]["pages"], report["stopped_at_maximum"]) == ("9", True)


async def nothing_is_in_plain_text(address):
    temporal = await temporalio.client.Client.connect(address)
    histories = [history async for history in temporal.list_workflows().map_histories()]
    stored = b"".join(event.SerializeToString() for each in histories for event in each.events)

    assert b"binary/fernet" in stored
    assert SECRET.encode() not in stored
