"""Processes whose keys do not fit are kept out, and changing keys loses nothing."""

import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from sluicegate import ConfigError, Status, Worker
from sluicegate.admission.journal import payer
from sluicegate.model.timings import Timings
from sluicegate.recovery import old_runs
from sluicegate.store.addresses import read_secret
from sluicegate.store.blobs import read_page
from sluicegate.store.journal import into_pages, write_segment
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, reaches, submit

COMMANDS = [
    ["submit", "ocr", '{"name": "y"}', "--id", "y"],
    ["pause", "acme"],
    ["limit", "tenant", "t", "3"],
    ["cancel", "x"],
    ["erase", "x"],
    ["get", "x"],
    ["list"],
    ["status"],
    ["worker"],
]


@pytest.mark.parametrize(
    ("own", "message"),
    [((), "this process cannot read it"), (("b",), "add that key")],
    ids=["no key", "another key"],
)
async def test_every_command_refuses_a_deployment_that_it_cannot_read(
    cli, serve, config_file, provider, keys, own, message
):
    client = await serve(keys(acme(provider), "a"))
    task = await submit(client, "x", delay="1h")
    config_file(keys(acme(provider), *own) if own else acme(provider))

    for command in COMMANDS:
        outcome = await cli(*command)
        assert (outcome.status, outcome.out) == (2, ""), command
        assert message in outcome.err
        assert len(outcome.err.splitlines()) == 1

    assert (await task.get()).status is Status.PENDING_SUBMIT
    assert (await client.status()).providers[0].pause is None
    assert await client.changes() == []
    assert await client.count() <= 1


async def test_a_client_is_refused_before_it_writes(deploy, provider, keys):
    config = acme(provider)
    client = await deploy(keys(config, "a"))
    refusals = {
        "cannot read it": config,
        "would write plain text": keys(config, "none", "a"),
        "the workers lack key": keys(config, "b", "a"),
    }

    for message, other in refusals.items():
        stranger = await deploy(other, worker=False)
        with pytest.raises(ConfigError, match=message):
            await submit(stranger, "x")
        with pytest.raises(ConfigError, match=message):
            await stranger.pause("acme")

    assert (await submit(client, "x")).created
    assert (await client.status()).providers[0].pause is None


async def test_a_key_that_running_workers_lack_is_refused(deploy, provider, keys):
    plain = await deploy(acme(provider))
    encrypting = await deploy(keys(acme(provider), "a"), worker=False)

    with pytest.raises(ConfigError, match="the workers lack key"):
        await encrypting.pause("acme")
    with pytest.raises(ConfigError, match="the workers lack key"):
        await Worker(encrypting).__aenter__()

    await all_succeed([await submit(plain, "x")])


async def test_a_key_that_only_clients_have_written_with_cannot_go(deploy, provider, keys):
    config = acme(provider)
    await deploy(keys(config, "a", "b"))
    await submit(await deploy(keys(config, "b", "a"), worker=False), "x", delay="1h")
    await deploy(keys(config, "a", "b"))

    with pytest.raises(ConfigError, match="key"):
        await deploy(keys(config, "a"))


async def test_a_task_from_before_the_first_worker_keeps_out_one_without_its_key(
    deploy, provider, keys
):
    config = keys(acme(provider), "a")
    task = await submit(await deploy(config, worker=False), "x")

    with pytest.raises(ConfigError, match="cannot read it"):
        await deploy(acme(provider))
    await deploy(config)

    await all_succeed([task])


async def test_with_every_worker_stopped_one_step_turns_it_on(deploy, provider, keys):
    old = await deploy(acme(provider), worker=False, timings=Timings(keys_trusted=0))
    async with Worker(old):
        await reaches(await submit(old, "x", params={"seconds": None}), Status.RUNNING)

    new = await deploy(keys(acme(provider), "a"))
    provider.finish()

    await all_succeed([new.task("x"), await submit(new, "y")])
    with pytest.raises(ConfigError, match="cannot read it"):
        await submit(old, "z")  # it was connected all along
    assert provider.log.names == ["x", "y"]


async def test_rolling_restarts_turn_it_on_and_rotate_with_tasks_in_flight(
    deploy, make_provider, keys
):
    provider = make_provider(job_seconds=None)
    config = acme(provider, concurrency=3)
    steps = [("none", "a"), ("a",), ("a", "b"), ("b", "a")]
    async with AsyncExitStack() as stack:

        async def start(settings):
            client = await deploy(settings, worker=False)
            running = await stack.enter_async_context(AsyncExitStack())
            await running.enter_async_context(Worker(client))
            return client, running

        client, old = await start(config)
        await client.limit_tenant("t", 5)
        ids = ["first"]
        await reaches(await submit(client, "first", tenant="t"), Status.RUNNING)
        for step in steps:
            client, new = await start(keys(config, *step))
            ids.append(id := "-".join(step))
            await submit(client, id, tenant="t")  # while workers with both settings run
            await until(lambda: len(provider.log.jobs) == min(len(ids), 3))
            await old.aclose()
            old = new

        provider.job_seconds = 0
        provider.finish()
        records = [await client.task(id).wait() for id in ids]

        assert [record.result["name"] for record in records] == ids
        assert sorted(provider.log.names) == sorted(ids)
        assert {t.name: t.quota for t in (await client.status()).tenants}["t"] == 5
        with pytest.raises(ConfigError, match="has data that needs key"):
            await start(keys(config, "b"))


async def test_an_old_key_can_go_once_nothing_needs_it(deploy, provider, keys):
    config = acme(provider) | {"public_url": "https://gate.example"}
    sums = {payer("t", "", "h"): {0: {"tasks": Decimal(1)}}}
    [(segment, day)], [(late, _)] = into_pages("id", sums, None), into_pages("late", sums, None)
    [(plain, _)] = into_pages("from before encryption", sums, None)
    await write_segment((await deploy(config, worker=False)).deployment, plain.page, day)
    old = await deploy(keys(config, "a", "b"), worker=False)
    async with Worker(old):
        await old.pause("acme", reason="set under the old key")
        await until(lambda: old.changes())
        await write_segment(old.deployment, segment.page, day)
    secret = await read_secret(old.deployment)

    new = await deploy(keys(config, "b", "a"), worker=False)
    async with Worker(new):
        rotated = datetime.now(UTC)
        # A worker that has not been restarted yet goes on writing with the old key.
        await write_segment(old.deployment, late.page, day)
        await old_runs.renew_old_runs(old.deployment)

        async def retention_has_passed():
            query = f"WorkflowId STARTS_WITH '{new.config.task_queue}/'"
            runs = [r async for r in new.temporal.list_workflows(query) if r.start_time < rotated]
            runs = [run for run in runs if run.close_time or run.id != new.deployment.names.keys]
            new.deployment.timings = Timings(longest_run=time.time() - rotated.timestamp())
            await old_runs.renew_old_runs(new.deployment)
            for run in runs:
                if run.close_time:
                    await new.deployment.delete(run.id, run.run_id)
            return not runs

        await until(retention_has_passed, interval=0.5)

    last = await deploy(keys(config, "b"))

    assert (await last.status()).providers[0].pause.reason == "set under the old key"
    assert len(await last.changes()) == 1
    assert await read_secret(last.deployment) == secret
    assert await read_page(last.deployment, segment.page) == day
    assert await read_page(last.deployment, late.page) == day
    assert await read_page(last.deployment, plain.page) == day
    await last.resume("acme")
    await all_succeed([await submit(last, "x")])
