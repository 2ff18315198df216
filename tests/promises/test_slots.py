"""Promises 2 to 4: account concurrency, tenant quota, and tasks that have neither."""

import pytest

from sluicegate import InvalidTask, Status
from sluicegate.testing import until
from tests.tasks import (
    acme,
    all_succeed,
    let_jobs_end,
    nothing_is_held,
    polled_again,
    settles,
    submit,
    submit_each,
    waits_for,
)


def two_providers(a, b, quota, **limits_of_a):
    return {
        "handlers": {"a": a.handler("a"), "b": b.handler("b")},
        "providers": {"a": limits_of_a},
        "tenants": {"*": {"quota": quota}},
    }


async def test_an_account_runs_exactly_its_limit(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    config = acme(provider, accounts={"*": {"concurrency": 2}, "big": {"concurrency": 3}})
    client = await deploy(config)
    await deploy(config)
    tasks = await submit_each(client, range(8), account="main")
    tasks += await submit_each(client, "abcde", account="big")
    await until(lambda: len(provider.log.running) >= 5)

    why = await waits_for(client, tasks[7], "account_concurrency")
    let_jobs_end(provider)
    await all_succeed(tasks)

    assert why.message == "account main runs 2 of 2 jobs"
    assert provider.log.peak_running(account="main") == 2
    assert provider.log.peak_running(account="big") == 3
    await nothing_is_held(client)


async def test_the_provider_wide_cap_counts_all_accounts_and_none(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, concurrency=2))
    tasks = [await submit(client, name, account=name) for name in "abc"]
    await until(lambda: len(provider.log.running) >= 2)
    tasks += await submit_each(client, "de")
    await waits_for(client, tasks[-1], "provider_concurrency")

    let_jobs_end(provider)
    await all_succeed(tasks)

    assert provider.log.peak_running() == 2


async def test_a_tenant_runs_exactly_its_quota_over_two_providers(deploy, make_provider):
    a, b = make_provider(job_seconds=None), make_provider(job_seconds=None)
    client = await deploy(two_providers(a, b, quota=3))
    await deploy(two_providers(a, b, quota=3))
    tasks = [await submit(client, str(n), "ab"[n % 2], tenant="t1") for n in range(7)]
    await until(lambda: len((a.log + b.log).running) >= 3)
    tasks.append(await submit(client, "last", "b", tenant="t1"))

    why = await waits_for(client, tasks[-1], "tenant_quota")
    let_jobs_end(a, b)
    await all_succeed(tasks)

    assert why.message == "tenant t1 uses 3 of 3"
    assert (a.log + b.log).peak_running(tenant="t1") == 3
    await nothing_is_held(client)


@pytest.mark.parametrize("obstacle", ["provider_paused", "provider_concurrency"])
async def test_a_waiting_task_holds_none_of_its_tenants_quota(deploy, make_provider, obstacle):
    a, b = make_provider(job_seconds=None), make_provider()
    client = await deploy(two_providers(a, b, quota=1, concurrency=1))
    if obstacle == "provider_paused":
        await client.pause("a")
    else:
        await submit(client, "other", "a", tenant="u")
        await until(lambda: a.log.running)
    await waits_for(client, await submit(client, "stuck", "a", tenant="t"), obstacle)

    await all_succeed([await submit(client, "free", "b", tenant="t")])

    assert "stuck" not in a.log.names


async def test_every_final_status_frees_the_quota(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, tenants={"t": {"quota": 1}}))
    failed = await submit(client, "failed", tenant="t", params={"seconds": 0, "fail": True})
    assert (await failed.wait()).status == Status.FAILED
    late = await submit(client, "late", tenant="t", timeout=2)
    assert (await late.wait()).status == Status.TRACKING_TIMED_OUT
    cancelled = await submit(client, "cancelled", tenant="t")
    await until(lambda: "cancelled" in provider.log.running)
    await cancelled.cancel()

    await all_succeed([await submit(client, "last", tenant="t", params={"seconds": 0})])


async def test_tasks_without_account_or_tenant_take_no_part(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    config = acme(provider, tenants={"*": {"quota": 0}}, accounts={"*": {"concurrency": 0}})
    client = await deploy(config)
    await submit(client, "tenant", tenant="t")
    await submit(client, "account", account="main")
    await submit_each(client, "abc")

    await settles(client, running=3, waiting=2)
    await until(lambda: len(provider.log.running) >= 3)
    await polled_again(provider)

    assert sorted(provider.log.names) == ["a", "b", "c"]


@pytest.mark.parametrize(("given", "missing"), [("tenant", "account"), ("account", "tenant")])
async def test_required_names_are_required_however_a_task_starts(deploy, provider, given, missing):
    client = await deploy(acme(provider, require_account=True) | {"require_tenant": True})
    with pytest.raises(InvalidTask, match=f"requires an? {missing}"):
        await submit(client, "x", **{given: "x"})

    queue = client.config.task_queue
    request = {"handler": "ocr", given: "x"}
    await client.temporal.start_workflow(
        "SluicegateTask", request, id=f"{queue}/task/plain", task_queue=queue
    )
    record = await client.task("plain").wait()

    assert (record.status, record.error.code) == (Status.FAILED, "invalid_request")
    assert missing in record.error.message
    assert provider.log.submits == []
