"""Promise 5: priority, then tenants' turns by weight, then due time."""

from functools import partial

from sluicegate import Status, TaskSpec
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.provider import Admission
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, outcomes, settles, submit, submit_each, waits_for


async def paused(deploy, provider, **options):
    client = await deploy(acme(provider, {"poll_interval": "10ms"}, concurrency=1, **options))
    await client.pause("acme")
    return client


async def test_priority_goes_first_then_due_time(deploy, provider):
    client = await paused(deploy, provider)
    tasks = [
        await submit(client, "low", priority=-5),
        await submit(client, "due later", delay="3s"),
        await submit(client, "first", priority=0),
        await submit(client, "urgent", priority=2**40),
        await submit(client, "high", priority=7),
    ]
    await settles(client, waiting=5)
    places = [(await client.why(task.id)).place for task in tasks]

    await client.resume("acme")
    await all_succeed(tasks)

    assert provider.log.names == ["urgent", "high", "first", "due later", "low"]
    assert places == [5, 4, 3, 1, 2]


async def test_tenants_take_turns_by_weight(deploy, provider):
    client = await paused(deploy, provider, tenants={"b": {"weight": 2}})
    tasks = await submit_each(client, [f"a{n}" for n in range(5)], tenant="a")
    tasks += await submit_each(client, [f"b{n}" for n in range(6)], tenant="b")
    tasks += await submit_each(client, ["n0", "n1"])
    await settles(client, waiting=13)

    await client.resume("acme")
    await all_succeed(tasks)

    rounds = ["a0 b0 n0 b1", "a1 b2 n1 b3", "a2 b4 b5", "a3 a4"]
    assert provider.log.names == " ".join(rounds).split()


async def test_a_blocked_task_blocks_nobody_whatever_its_priority(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    config = acme(provider, tenants={"full": {"quota": 1}}, accounts={"*": {"concurrency": 1}})
    client = await deploy(config)
    await submit(client, "holder", tenant="full", account="busy")
    await until(lambda: provider.log.running)
    await waits_for(client, await submit(client, "a", tenant="full", priority=9), "tenant_quota")
    blocked = await submit(client, "b", account="busy", priority=9)
    await waits_for(client, blocked, "account_concurrency")

    await all_succeed([await submit(client, "fits", params={"seconds": 0}, priority=-9)])

    assert provider.log.names == ["holder", "fits"]


async def test_order_and_cancellation_are_exact_across_pages(deploy, provider, monkeypatch):
    small = partial(Admission, sizes=Sizes(front=4, slack=2, page=5))
    monkeypatch.setattr("sluicegate.workflows.admission.Admission", small)
    client = await paused(deploy, provider)
    specs = [
        TaskSpec(handler="ocr", params={"name": n}, id=f"{n:02}", priority=n % 3) for n in range(30)
    ]
    tasks = [task async for task in client.submit_many(specs)]
    await settles(client, waiting=30)
    pages = f"WorkflowId STARTS_WITH '{client.config.task_queue}/page/'"
    assert (await client.temporal.count_workflows(pages)).count > 0
    for task in tasks[::4]:
        await task.cancel()
    assert set(await outcomes(tasks[::4])) == {Status.CANCELED}
    await client.deployment.admission("acme").signal("end_run")
    await settles(client, waiting=22)

    await client.resume("acme")
    await outcomes(tasks)

    assert provider.log.names == sorted((n for n in range(30) if n % 4), key=lambda n: -(n % 3))

    async def all_discarded():
        running = await client.temporal.count_workflows(f"{pages} AND ExecutionStatus = 'Running'")
        return running.count == 0

    await until(all_discarded)


async def test_max_waiting_refuses_further_tasks(deploy, provider):
    client = await paused(deploy, provider, max_waiting=3, tenants={"t": {"max_waiting": 1}})
    kept = [await submit(client, "t1", tenant="t")]
    await settles(client, waiting=1)
    by_tenant = await (await submit(client, "t2", tenant="t")).wait()
    kept += await submit_each(client, "ab")
    await settles(client, waiting=3)
    by_provider = await (await submit(client, "c")).wait()

    assert by_tenant.error.code == by_provider.error.code == "backlog_full"
    assert "tenant t allows 1" in by_tenant.error.message
    assert "provider acme allows 3" in by_provider.error.message
    await client.resume("acme")
    await all_succeed(kept)
