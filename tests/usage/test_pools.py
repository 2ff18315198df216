"""A task that names no account gets one of the pool, and keeps it."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from sluicegate import InvalidTask, Status, Worker
from sluicegate.handlers.moves import fallbacks
from sluicegate.model.records import TaskSpec
from sluicegate.store.names import TASK_WORKFLOW
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    answered,
    polled_again,
    reaches,
    settles,
    submit,
    submit_each,
    waits_for,
)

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


@pytest.mark.parametrize(
    "limits", [{}, {"pool": []}, {"accounts": {"*": {"api_key_env": "KEY_k1"}, "k1": {}}}]
)
async def test_without_a_pool_only_a_task_that_names_an_account_gets_its_key(
    deploy, provider, accounts, limits
):
    client = await deploy(acme(provider, **{"accounts": accounts} | limits))

    with pytest.raises(InvalidTask, match=r"name an account.*`api_key_env`.*`pool`"):
        await submit(client, "unnamed")
    await client.temporal.start_workflow(
        TASK_WORKFLOW,
        {"handler": "ocr", "params": {}},
        id=client.deployment.names.task("plain"),
        task_queue=client.config.task_queue,
    )
    await all_succeed([await submit(client, "named", account="k1")])

    assert "names no account" in (await client.task("plain").wait()).error.message
    assert [(s.name, s.api_key) for s in provider.log.submits] == [("named", KEYS["k1"])]


async def test_no_change_or_fallback_moves_a_task_onto_an_accounts_key(deploy, provider, accounts):
    config = acme(provider, accounts=accounts)
    config["handlers"]["own"] = provider.handler("other", fallback=["ocr"])
    client = await deploy(config)
    await submit(client, "t", "own", delay="1h")

    with pytest.raises(InvalidTask, match="names no account"):
        await client.change("t", handler="ocr")
    spec = TaskSpec.parse(handler="own", params={})
    assert not list(fallbacks(client.catalog, spec, datetime.now(UTC), None, None))


async def test_waiting_tasks_outlast_the_loss_of_their_pool(deploy, provider, accounts):
    """Release 0.2 stored an implicit pool just as this one that is listed."""
    old = await deploy(acme(provider, accounts=accounts, pool=list(KEYS)), worker=False)
    async with Worker(old):
        await old.pause("acme")
        tasks = await submit_each(old, ["in line", "changed", "named"])
    tasks.append(await submit(old, "unchecked"))

    new = await deploy(acme(provider, accounts=accounts), worker=False)
    async with Worker(new):
        await new.resume("acme")
        await new.change("changed", priority=5)
        await new.change("named", account="k2")
        await all_succeed([new.task("named")])
        for id in ("in line", "changed", "unchecked"):
            why = await waits_for(new, new.task(id), "account_concurrency")
            assert "`pool`" in why.message
    assert [submit.api_key for submit in provider.log.submits] == [KEYS["k2"]]

    await deploy(acme(provider, accounts=accounts, pool=["k1"]))
    await all_succeed(tasks)
    assert [submit.api_key for submit in provider.log.submits[1:]] == [KEYS["k1"]] * 3


async def test_a_retry_keeps_its_keys_account_and_waits_while_that_is_out_of_the_pool(
    deploy, make_provider, accounts
):
    provider = make_provider(idempotent=True)
    provider.on_submit.always(Fault.dropped(takes_effect=False))
    config = acme(provider, accounts=accounts, pool=["k1", "k2"])
    old = await deploy(config, worker=False)
    async with Worker(old):
        task = await submit(old, "t")
        await until(lambda: provider.log.submits)
        await task.cancel()
        first = (await task.wait()).account
    provider.calm()
    sent = len(provider.log.submits)

    others = [name for name in ("k1", "k2") if name != first]
    new = await deploy(acme(provider, accounts=accounts, pool=others), worker=False)
    async with Worker(new):
        task = await new.retry("t")
        record = await answered(task.get, lambda record: record.error or record.status.final)
    assert len(provider.log.submits) == sent
    assert f"account {first!r} is not in the pool" in record.error.message

    await deploy(config)
    await all_succeed([task])
    assert {submit.api_key for submit in provider.log.submits} == {KEYS[first]}
