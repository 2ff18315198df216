"""A task that names no account gets one of the pool, and keeps it."""

from collections import Counter

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, polled_again, reaches, settles, submit, submit_each

KEYS = {name: f"secret-of-{name}" for name in ("k1", "k2", "k3")}


@pytest.fixture
def accounts(monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(f"KEY_{name}", key)
    return {name: {"api_key_env": f"KEY_{name}", "concurrency": 2} for name in KEYS}


def key_of_each_job(log):
    return {submit.job_id: submit.api_key for submit in log.submits if submit.job_id}


def peak_on_one_key(log):
    keys = key_of_each_job(log)
    return max(
        sum(keys[o.id] == keys[job.id] and o.start <= job.start < o.end for o in log.jobs)
        for job in log.jobs
    )


async def test_three_keys_run_six_jobs_and_two_take_the_backlog(deploy, make_provider, accounts):
    provider = make_provider(job_seconds=None, api_keys=set(KEYS.values()))
    config = acme(provider, accounts=accounts, pool=list(KEYS))
    await deploy(config)
    client = await deploy(config)
    tasks = await submit_each(client, range(14))
    await settles(client, running=6, waiting=8)
    await until(lambda: len(provider.log.running) == 6)
    await polled_again(provider)
    assert Counter(key_of_each_job(provider.log).values()) == dict.fromkeys(KEYS.values(), 2)

    await client.pause("acme")
    provider.job_seconds = 0.2
    provider.finish()
    await all_succeed(tasks[:6])
    provider.api_keys.remove(KEYS["k2"])
    await client.resume("acme")
    await all_succeed(tasks)

    log, keys = provider.log, key_of_each_job(provider.log)
    assert set(log.jobs_per_name().values()) == {1}
    assert peak_on_one_key(log) == 2
    assert {keys[job.id] for job in log.jobs[6:]} == {KEYS["k1"], KEYS["k3"]}
    assert all(poll.api_key == keys[poll.job_id] for poll in log.polls if poll.job_id in keys)
    for task in tasks:
        record = await task.get()
        assert KEYS[record.account] == keys[record.job_id]


async def test_accounts_with_keys_are_the_pool_of_a_handler_without(
    deploy, make_provider, accounts
):
    provider = make_provider(api_keys=set(KEYS.values()))
    client = await deploy(acme(provider, accounts=accounts))

    for n in range(3):
        await all_succeed([await submit(client, str(n))])

    assert sorted(submit.api_key for submit in provider.log.submits) == sorted(KEYS.values())


async def test_resends_look_ups_cancels_and_retries_stay_with_the_account(
    deploy, make_provider, accounts
):
    resending = make_provider(job_seconds=None, idempotent=True, cancellable=True)
    finding = make_provider(job_seconds=None, findable=True)
    config = acme(resending, accounts=accounts, pool=list(accounts))
    config["handlers"]["find"] = finding.handler()
    client = await deploy(config)

    for provider, handler in ((resending, "ocr"), (finding, "find")):
        provider.on_submit.inject(Fault.dropped())
        task = await submit(client, handler, handler)
        await reaches(task, Status.RUNNING)
        await task.cancel()
        await task.wait()
    await until(lambda: resending.log.cancels)
    retried = await client.retry("find")
    await reaches(retried, Status.RUNNING)
    finding.finish()
    await all_succeed([retried])

    assert (len(resending.log.submits), bool(finding.log.finds)) == (2, True)
    for log, id in ((resending.log, "ocr"), (finding.log, "find")):
        calls = log.submits + log.polls + log.cancels + log.finds
        assert {call.api_key for call in calls} == {KEYS[(await client.get(id)).account]}


async def test_no_pool_is_implied_where_a_key_would_reach_another_host(
    deploy, make_provider, monkeypatch
):
    vendor, other = make_provider(), make_provider()
    monkeypatch.setenv("VENDOR_KEY", "a-key-for-the-vendor")
    config = acme(vendor, accounts={"k1": {"api_key_env": "VENDOR_KEY"}})
    config["handlers"]["local"] = other.handler("acme")
    client = await deploy(config)

    await all_succeed([await submit(client, "x", "local")])

    assert [request.api_key for request in other.log.submits] == [None]
