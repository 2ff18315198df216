"""A filter finds the tasks that it describes and no others, whatever their names and ids."""

import asyncio
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from temporalio.testing import ActivityEnvironment

from sluicegate import Status
from sluicegate.activities.recall import Recaller
from sluicegate.admission.messages import Recall
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import TENANT
from sluicegate.store.purchases import Receipt, read_receipts, write_receipt
from sluicegate.store.queries import with_id, with_name
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, reaches, submit, submit_each

NAMES = ["acme", "acme'", "'acme", "'", "O'Brien", "ACME", 'acme"', "acme\\", "acme\\'", "ac%"]
NAMES += ["ac_e", "ac me", "acme?", "ácme", "ÁCME", "acme🙂"]
SERVICES = ["acme", "acme'", "'acme", "Acme", 'ac"me']


def has_count(client, count, **filters):
    async def check():
        return await client.count(**filters) == count

    return until(check)


def passes(task, filters):
    """What the filters mean, written apart from the code that is tested."""
    tests = {
        "status": lambda status: task.status == status,
        "id_prefix": task.id.startswith,
        "error": lambda code: task.error and task.error.code == code,
        "since": lambda time: task.created_at >= time,
        "until": lambda time: task.created_at < time,
        "ended_since": lambda time: task.ended_at and task.ended_at >= time,
    }
    return all(
        tests[name](value) if name in tests else getattr(task, name) == value
        for name, value in filters.items()
    )


async def test_every_filter_finds_exactly_the_tasks_that_it_describes(deploy, make_provider):
    chance, provider = random.Random(1), make_provider(job_seconds=0)
    handlers = {name: provider.handler() | {"provider": name} for name in SERVICES}
    client = await deploy({"handlers": handlers, "providers": {name: {} for name in SERVICES}})
    provider.on_submit.inject(Fault.error(400), times=4)
    tasks = [
        await client.submit(
            chance.choice(SERVICES),
            id=id,
            tenant=tenant,
            account=chance.choice(NAMES),
            delay="1h" if n % 4 == 0 else None,
        )
        for n, (id, tenant) in enumerate(zip(chance.sample(NAMES, len(NAMES)), NAMES, strict=True))
    ]
    waiting, canceled = tasks[0::8], tasks[4::8]
    await asyncio.gather(*(task.cancel() for task in canceled))
    ended = await asyncio.gather(*(task.wait() for task in tasks if task not in waiting))
    failed = [task.id for task in ended if task.status is Status.FAILED]
    await all_succeed([await client.retry(id) for id in failed[:2]])  # these have two runs
    await has_count(client, len(waiting), status="PENDING_SUBMIT")
    await has_count(client, 10, status="SUCCEEDED")
    await has_count(client, 4, status="FAILED,CANCELED")
    records = [await client.get(id) for id in NAMES]

    values = {
        "tenant": NAMES,
        "account": NAMES,
        "id_prefix": [*NAMES, "a", "ac_", "O'", "%"],
        "provider": SERVICES,
        "handler": SERVICES,
        "status": ["SUCCEEDED", "FAILED", "CANCELED", "PENDING_SUBMIT"],
        "error": ["rejected", "invalid_request", "canceled", "canceled'"],
        "since": [task.created_at for task in records[:2]],
        "until": [task.created_at for task in records[:2]],
        "ended_since": [task.ended_at for task in records if task.ended_at][:3],
    }
    cases = [{name: value} for name, some in values.items() for value in some]
    for _ in range(20):
        cases.append({key: chance.choice(values[key]) for key in chance.sample(list(values), 2)})
    for filters in cases:
        expected = [task for task in records if passes(task, filters)]
        ids = sorted(task.id for task in expected)
        assert sorted([task.id async for task in client.list(**filters)]) == ids, filters
        assert await client.count(**filters) == len(ids), filters
        page = await client.page(limit=3, **filters)
        paged = page.tasks
        while page.next_cursor:
            page = await client.page(limit=3, cursor=page.next_cursor, **filters)
            paged += page.tasks
        assert sorted(task.id for task in paged) == ids, filters
        if filters.keys() <= {"tenant", "provider", "handler"}:
            used = sum(row.usage["tasks"] for row in await client.usage(**filters))
            assert used == sum(task.usage.get("tasks", 0) for task in expected), filters


@pytest.mark.parametrize("name", ["O'Brien", "a?b", 'a"b', "a\\b"])
def test_a_query_has_no_character_that_another_store_would_alter(name):
    for query in with_id(name), with_name(TENANT, name):
        assert query.count("'") == 2
        assert set(query).isdisjoint('"\\?')


async def test_erasing_a_tenant_spares_one_whose_name_lacks_only_a_quote(deploy, provider):
    client = await deploy(acme(provider))
    plain, quoted = client.for_tenant("acme"), client.for_tenant("acme'")
    await all_succeed([await view.submit("ocr", id=id) for view in (plain, quoted) for id in "a'"])
    await has_count(client, 4, status="SUCCEEDED")

    async with asyncio.timeout(60):
        erased = [id async for id in client.erase_many(tenant="acme'")]

    assert sorted(erased) == ["acme'/'", "acme'/a"]
    assert sorted([task.id async for task in client.list()]) == ["acme/'", "acme/a"]


async def test_a_rebuild_recalls_only_the_tasks_of_its_provider(deploy, provider):
    names = ["acme", "acme'", "acme's"]
    handlers = {name: provider.handler() | {"provider": name} for name in names}
    limits = {name: {"concurrency": 0} for name in names}
    client = await deploy({"handlers": handlers, "providers": limits})
    for name in names:
        await submit_each(client, [name], name)
        await has_count(client, 1, provider=name)

    activities = ActivityEnvironment()
    admission = client.deployment.names.admission("acme'")
    activities.info = replace(activities.info, workflow_id=admission)

    async def recalled():
        return (await activities.run(Recaller(client.deployment).recall, Recall(""))).entries

    assert [entry.ticket.task for entry in await until(recalled)] == ["acme'"]


async def test_receipts_are_not_shared_with_a_task_queue_that_differs_in_case(deploy, provider):
    ours = (await deploy(acme(provider))).deployment
    theirs = Deployment(ours.temporal, ours.names.task_queue.upper())
    receipt = Receipt(tenant="t", life_began=1, ended=2, purchases=[])
    await write_receipt(theirs, theirs.names.receipt("run"), receipt)

    assert await until(lambda: read_receipts(theirs, 0)) == [receipt]
    assert await read_receipts(ours, 0) == []


async def test_the_error_of_a_running_task_is_found(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    await reaches(await submit(client, "polled"), Status.RUNNING)
    await has_count(client, 1, status="RUNNING")
    assert await client.count(error="poll_error") == 0

    provider.on_poll.inject(Fault.error(500), times=1000)

    await has_count(client, 1, error="poll_error")
    assert await client.count(ended_since=datetime.fromtimestamp(0, UTC)) == 0
