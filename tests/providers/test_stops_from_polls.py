"""What polls show to be wrong stops further submits, and keeps the backlog."""

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    one_at_a_time,
    outcomes,
    reaches,
    settles,
    status_of,
    submit,
    submit_each,
    waits_for,
)


async def test_a_key_that_polls_find_revoked_stops_its_full_account(
    deploy, make_provider, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "a-key-for-tests")
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider, handler={"api_key_env": "ACME_KEY"}))
    running = await submit(client, "running", account="main")
    await reaches(running, Status.RUNNING)
    waiting = await submit(client, "waiting", account="main", params={"seconds": 0})

    provider.on_poll.always(Fault.error(401))
    why = await waits_for(client, waiting, "stopped")
    [stop] = (await status_of(client)).stops

    async def names_the_cause_first():
        message = (await client.why(running.id)).message
        return message.startswith("last error: the provider refuses the key: HTTP 401")

    await until(names_the_cause_first)
    provider.calm()
    await settles(client, stops=[])
    provider.finish()

    assert (stop.scope, stop.name, why.estimated_start) == ("account", "main", None)
    await all_succeed([running, waiting])


@pytest.mark.parametrize("request_kind", ["on_poll", "on_submit"])
async def test_three_jobs_that_were_never_shown_stop_the_handler(deploy, provider, request_kind):
    getattr(provider, request_kind).always(Fault.error(404))
    client = await deploy(acme(provider, {"lost_after": 0}, concurrency=1))
    tasks = await submit_each(client, range(6))

    assert await outcomes(tasks[:3]) == [Status.FAILED] * 3
    why = await waits_for(client, tasks[3], "stopped")
    assert "configuration is probably wrong" in why.message
    assert len(provider.log.submits) == 3

    provider.calm()
    await deploy(acme(provider, concurrency=1))  # a restart with the file fixed needs no `resume`
    await all_succeed(tasks[3:])


async def test_a_tenants_stop_ends_although_anothers_jobs_were_shown_just_before(deploy, provider):
    provider.on_poll.always(Fault.error(404))
    client = await deploy(acme(provider, {"lost_after": 0}, concurrency=1))
    tasks = await submit_each(client, range(5), tenant="stopped")
    await waits_for(client, tasks[3], "stopped")
    for task in tasks[3:]:
        await task.pause()

    provider.calm()
    await deploy(acme(provider, concurrency=1))
    await all_succeed(await submit_each(client, "abcdef", tenant="busy"))
    for task in tasks[3:]:
        await task.resume()

    await all_succeed(tasks[3:])


async def test_polls_that_keep_failing_show_in_status(deploy, provider):
    provider.on_poll.always(Fault.error(500))
    client = await deploy(acme(provider))
    task = await submit(client, "x")

    async def problem():
        return (await status_of(client)).problems.get("x")

    assert "500" in await until(problem)
    provider.calm()
    await all_succeed([task])
    await settles(client, problems={}, stops=[])


async def test_a_key_that_is_still_refused_stops_its_account_again_after_resume(
    deploy, make_provider, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "a-key-for-tests")
    provider = make_provider(job_seconds=None)
    client = await deploy(one_at_a_time(provider, handler={"api_key_env": "ACME_KEY"}))
    await submit(client, "x", account="main")
    provider.on_poll.always(Fault.error(401))

    async def stops():
        return (await status_of(client)).stops

    await until(stops)
    await client.resume("acme")

    assert [stop.scope for stop in await until(stops)] == ["account"]
