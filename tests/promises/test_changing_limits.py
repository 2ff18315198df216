"""Promise 10: limits change at run time."""

import pytest

from sluicegate import BadInput
from sluicegate.testing import until
from tests.tasks import (
    acme,
    all_succeed,
    let_jobs_end,
    polled_again,
    settles,
    status_of,
    submit,
    submit_each,
    waits_for,
)


@pytest.mark.parametrize("kind", ["account", "tenant"])
async def test_raising_wakes_and_lowering_kills_nothing(deploy, make_provider, kind):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))

    async def limit(value):
        if kind == "account":
            await client.limit_account("acme", "x", value)
        else:
            await client.limit_tenant("x", value)

    tasks = await submit_each(client, "ab", **{kind: "x"})
    await until(lambda: len(provider.log.running) == 2)
    await limit(2)  # a new limit counts what is running
    tasks += await submit_each(client, "cde", **{kind: "x"})
    await settles(client, waiting=3)
    await polled_again(provider)
    assert len(provider.log.jobs) == 2

    await limit(3)
    await until(lambda: len(provider.log.running) == 3)
    await limit(0)
    provider.finish("a")
    await all_succeed(tasks[:1])
    await polled_again(provider)
    assert sorted(provider.log.running) == ["b", "c"]

    await limit(None)
    await until(lambda: len(provider.log.running) == 4)
    provider.finish()
    await all_succeed(tasks)


async def test_a_new_rate_counts_earlier_submits_and_can_be_raised(deploy, provider):
    client = await deploy(acme(provider))
    await all_succeed(await submit_each(client, "ab"))

    await client.limit_rate("acme", "2/h")
    task = await submit(client, "c")
    await waits_for(client, task, "rate")
    assert len(provider.log.submits) == 2

    await client.limit_rate("acme", "3/h")
    await all_succeed([task])


async def test_run_time_values_override_the_workers_files_until_reset(deploy, provider):
    async def limits():
        status = await client.status()
        return [w.rate for w in status.providers[0].rate], status.tenants[0].quota

    client = await deploy(acme(provider, rate="2/s", tenants={"t": {"quota": 2}}))
    assert await limits() == (["2/s"], 2)

    await client.limit_rate("acme", ["9/s", "99/min"])
    await client.limit_tenant("t", 9)
    await deploy(acme(provider, rate="1/s", tenants={"t": {"quota": 1}}))
    assert await limits() == (["9/s", "99/min"], 9)

    await client.limit_rate("acme", None)
    await client.limit_tenant("t", None)
    assert await limits() == (["1/s"], 1)


async def test_thousands_of_tenants_are_set_in_one_idempotent_call(deploy, provider):
    client = await deploy(acme(provider, tenants={"*": {"quota": 1}}))
    plans = {f"customer-{n}": {"quota": n % 20, "weight": 1 + n % 3} for n in range(3000)}

    async def overridden():
        tenants = (await client.status()).tenants
        return {t.name: {"quota": t.quota, "weight": t.weight} for t in tenants if t.overridden}

    for _ in range(2):
        await client.set_tenants(plans)
    await client.deployment.ledger.signal("end_run")
    assert await overridden() == plans

    await client.set_tenants({"new": {"weight": 4}}, replace=True)
    assert await overridden() == {"new": {"quota": 1, "weight": 4}}


async def test_bad_limits_change_nothing(deploy, provider):
    client = await deploy(acme(provider, rate="5/s", accounts={"main": {"concurrency": 1}}))
    before = await status_of(client)

    with pytest.raises(BadInput, match="admits nothing"):
        await client.limit_rate("acme", "0/s")
    with pytest.raises(BadInput, match=r"unknown account 'mian'.*'main'"):
        await client.limit_account("acme", "mian", 2)
    with pytest.raises(BadInput, match="from 0 up"):
        await client.limit_account("acme", "main", -1)
    with pytest.raises(BadInput, match=r"b\.qouta: unknown key"):
        await client.set_tenants({"a": {"quota": 1}, "b": {"qouta": 1}})

    assert await status_of(client) == before
    assert (await client.status()).tenants == []


async def test_a_providers_concurrency_is_changed_in_jobs_and_in_other_units(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    config = acme(provider, {"usage": {"pages": 7}}, concurrency=[9, "10 pages"])
    client = await deploy(config)
    tasks = await submit_each(client, range(5))
    assert (
        "runs 7 of 10 pages" in (await waits_for(client, tasks[1], "provider_concurrency")).message
    )

    change = await client.limit_concurrency("acme", "21 pages", by="ada")
    status = await settles(client, running=3)
    assert str(change) == "acme: concurrency 9, 10 pages → 21 pages, 9"
    assert [(each.name, str(each.source)) for each in status.limits] == [
        ("21 pages at once", "set at run time by ada, over 10 pages")
    ]
    await client.limit_concurrency("acme", 4, replace=True)
    await until(lambda: len(provider.log.running) == 4)
    await client.limit_concurrency("acme", None)
    await settles(client, concurrency=9)

    let_jobs_end(provider)
    await all_succeed(tasks)
    assert provider.log.peak_running() == 4
