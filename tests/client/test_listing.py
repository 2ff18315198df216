"""Reading, listing and changing tasks by filter, and a tenant's view of them."""

from datetime import UTC, datetime, timedelta

import pytest

from sluicegate import BadInput, Status, TaskNotFound
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, outcomes, reaches, settles, submit, submit_each

AWKWARD = "o'Neil\\\" OR 1=1 %_ `x`"


async def lists(client, expected, **filters):
    async def matches():
        return sorted([task.id async for task in client.list(**filters)]) == sorted(expected)

    await until(matches)
    assert await client.count(**filters) == len(expected)


async def test_records_and_lists_need_no_worker(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.error(400))
    await (await submit(client, "retried")).wait()
    done = await submit(client, "done", tenant=AWKWARD, metadata={"row": 7}, priority=3)
    await all_succeed([done, await client.retry("retried")])
    await reaches(await submit(client, "running", params={"seconds": None}), Status.RUNNING)
    await submit_each(client, ["delayed", "terminated"], delay="1h")
    await client.deployment.task("terminated").terminate()
    await deploy.workers.aclose()

    record = await client.get("done")
    assert (record.provider, record.tenant, record.priority) == ("acme", AWKWARD, 3)
    assert record.result == record.params == {"name": "done", "tenant": AWKWARD}
    assert (record.metadata, record.provider_status) == ({"row": 7}, "done")
    assert record.created_at <= record.submitted_at <= record.ended_at
    everything = ["retried", "done", "running", "delayed", "terminated"]
    await lists(client, everything, provider="acme", handler="ocr", since="1h")
    await lists(client, ["done"], tenant=AWKWARD)
    await lists(client, ["delayed"], status=Status.PENDING_SUBMIT)
    await lists(client, ["terminated", "running"], status=["CANCELED", "RUNNING"])
    await lists(client, [], status=Status.FAILED)
    await lists(client, [], since=datetime.now(UTC) + timedelta(hours=1))
    for limit, length in (0, 0), (2, 2), (9, 5):
        assert len([task async for task in client.list(limit=limit)]) == length
    with pytest.raises(BadInput, match="unknown provider 'acne'"):
        await client.count(provider="acne")


async def test_a_count_is_exact_although_the_index_has_every_run(deploy, provider):
    client = await deploy(acme(provider))
    ids = ["Ab", "aB", "ab", "abé", 'ab"', "moved"]
    for id in ids:
        await client.submit("ocr", id=id, account="one", delay="1h")
    # Like a task of release 0.1, it starts without the newer search attributes.
    await client.temporal.start_workflow(
        "SluicegateTask",
        {"handler": "ocr", "account": "one", "delay": 3600},
        id=client.deployment.names.task("plain"),
        task_queue=client.config.task_queue,
    )
    ids.append("plain")
    await lists(client, ids, account="one")
    middle = (await client.get("ab")).created_at

    await client.change("moved", account="two")
    ended = [id async for id in client.cancel_many(id_prefix="ab")]
    await lists(client, ended, status="CANCELED")
    await lists(client, ids)
    await client.retry('ab"')
    await (await client.retry("ab")).cancel()
    await client.task("ab").wait()
    now = datetime.now(UTC)

    await lists(client, ids)
    await lists(client, ["ab", "abé"], status="CANCELED")
    await lists(client, ["ab", "abé", 'ab"'], id_prefix="ab")
    await lists(client, ["Ab"], id_prefix="A")
    await lists(client, ['ab"'], id_prefix='ab"')
    await lists(client, ["moved"], account="two")
    await lists(client, set(ids) - {"moved"}, account="one")
    await lists(client, ids[:2], until=middle)
    await lists(client, ids[2:], since=middle, until=now)
    await lists(
        client, [], since=(await client.get("plain")).created_at + timedelta(microseconds=1)
    )
    # The earlier run of "ab" matches too, and must not retry it a second time.
    assert [task.id async for task in client.retry_many(status="CANCELED")] == ["abé", "ab"]


async def test_a_count_reads_no_task_that_has_run_once(deploy, provider, monkeypatch):
    client = await deploy(acme(provider, pool=["k"], accounts={"k": {"concurrency": 5}}))
    ids = ["a", *map(str, range(50))]  # So many are counted in another way than a few.
    provider.on_submit.inject(Fault.error(400), times=len(ids))
    assert set(await outcomes([await submit(client, id) for id in ids])) == {Status.FAILED}
    filters = {"status": "FAILED", "account": "k", "since": "1h", "until": "0s"}
    await lists(client, ids, status="FAILED")

    with monkeypatch.context() as patch:
        patch.delattr("sluicegate.client.listing.read_summary")
        patch.delattr("sluicegate.client.counting.list_runs")
        assert await client.count() == await client.count(**filters) == len(ids)

    await all_succeed([await client.retry("a")])
    await lists(client, ids)
    await lists(client, ids[1:], status="FAILED")


async def test_cancelling_by_filter_takes_waiting_tasks(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, concurrency=1))
    running = await submit(client, "running", tenant="t")
    await reaches(running, Status.RUNNING)
    waiting = await submit_each(client, range(22), tenant="t")
    await submit(client, "other", tenant="u")
    await lists(client, [task.id for task in waiting], status="PENDING_SUBMIT", tenant="t")

    cancelled = [id async for id in client.cancel_many(tenant="t")]
    assert not await running.cancel(only=[Status.PENDING_SUBMIT])

    assert cancelled == [task.id for task in waiting]
    assert set(await outcomes(waiting)) == {Status.CANCELED}
    await settles(client, waiting=1, running=1)


async def test_a_tenants_view_has_its_own_ids_and_sees_no_others(deploy, provider):
    client = await deploy(acme(provider))
    mine, theirs = client.for_tenant("a"), client.for_tenant("a/b")
    tasks = [
        await mine.submit("ocr", {"name": "mine"}, id="b/1"),
        await theirs.submit("ocr", {"name": "theirs"}, id="1"),
        await client.submit("ocr", {"name": "planted"}, id="a/2", tenant="b"),
    ]
    await all_succeed(tasks)

    record = await mine.get("b/1")
    assert (record.id, record.tenant, record.result) == ("b/1", "a", {"name": "mine"})
    await lists(mine, ["b/1"])
    await lists(theirs, ["1"])
    await client.for_tenant(AWKWARD).submit("ocr", id="1")
    await lists(client.for_tenant(AWKWARD), ["1"])
    for method in (mine.get, mine.cancel, mine.retry, mine.why):
        for id in ("1", "2"):
            with pytest.raises(TaskNotFound):
                await method(id)
    with pytest.raises(BadInput, match="for tenant 'a' alone"):
        await mine.submit("ocr", tenant="b")


async def test_cancelling_by_filter_finds_a_task_that_the_index_lacked_for_a_moment(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await submit_each(client, "ab", delay="1h")
    await client.change("a", priority=1)
    first, temporal = client.deployment.names.task("a"), client.deployment.temporal
    list_workflows = temporal.list_workflows

    async def continued():
        return len(await client.deployment.runs_of(first)) == 2

    async def lacking_its_new_run(query, **options):
        async for run in list_workflows(query, **options):
            if run.id != first or run.close_time:
                yield run

    await until(continued)
    await lists(client, "ab")
    monkeypatch.setattr(temporal, "list_workflows", lacking_its_new_run)

    assert sorted([id async for id in client.cancel_many()]) == ["a", "b"]
