"""`retry` polls a failed job once more before it buys another, and needs no slot for that."""

from functools import partial

import pytest

from sluicegate import Status
from sluicegate.model.timings import Timings
from sluicegate.store.jobs import find_job
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    one_at_a_time,
    reaches,
    submit,
    waits_for,
)


@pytest.fixture
def deploy(deploy):
    """A busy machine must not make the look seem slow."""
    return partial(deploy, timings=Timings(second_look=7))


async def failed(client, provider, fault, **options):
    provider.on_poll.inject(fault)
    record = await (await submit(client, "x", account="main", **options)).wait()
    assert record.error.code == "job_failed"


def polls_of(provider, job):
    return [poll for poll in provider.log.polls if poll.job_id == job]


async def test_a_job_that_still_fails_is_polled_once_while_every_slot_is_taken(deploy, provider):
    client = await deploy(one_at_a_time(provider))
    await failed(client, provider, Fault.ended(), tenant="t")
    other = await submit(client, "other", account="main", params={"seconds": None})
    await reaches(other, Status.RUNNING)

    task = await client.retry("x")
    await until(lambda: len(polls_of(provider, "j1")) == 2)
    await until(lambda: stands_in_line(client))
    old_job = await find_job(client.deployment, await client.deployment.task("x").describe())
    provider.finish("other")

    await all_succeed([other, task])
    assert old_job.ending.failed_for_good
    assert [(job.id, job.polls) for job in (await task.get()).jobs] == [("j1", 2), ("j3", 1)]
    assert provider.log.peak_running() == 1
    await nothing_is_held(client)


async def stands_in_line(client):
    return (await client.why("x")).place


async def test_a_job_that_runs_after_all_gets_a_slot_and_is_not_bought_again(deploy, provider):
    client = await deploy(one_at_a_time(provider))
    await failed(client, provider, Fault.status("error"), params={"seconds": None})

    task = await client.retry("x")
    await reaches(task, Status.RUNNING)
    following = await submit(client, "next", account="main")
    await waits_for(client, following, "account_concurrency")
    provider.finish("x")

    await all_succeed([task, following])
    assert (provider.log.names, provider.log.peak_running()) == (["x", "next"], 1)
    await nothing_is_held(client)


async def test_a_slow_answer_is_waited_for_outside_the_check(deploy, provider):
    client = await deploy(one_at_a_time(provider), timings=Timings(second_look=0.2))
    await failed(client, provider, Fault.status("error"))

    with provider.on_poll.hold():
        task = await client.retry("x")
        await until(lambda: client.count(status=[Status.SUBMITTED, Status.RUNNING]))

    await all_succeed([task])
    assert provider.log.names == ["x"]
    await nothing_is_held(client)


async def test_a_retry_after_in_that_answer_is_kept(deploy, provider):
    client = await deploy(one_at_a_time(provider))
    await failed(client, provider, Fault.ended())
    provider.on_poll.inject(Fault.throttled(2))

    await all_succeed([await client.retry("x")])

    _, throttled, following = polls_of(provider, "j1")
    assert following.at - throttled.at >= 2


async def test_a_job_that_has_not_failed_after_all_is_not_replaced_for_lacking_a_result(
    deploy, provider
):
    client = await deploy(acme(provider, {"result_wait": 0}))
    await failed(client, provider, Fault.status("error"))
    provider.on_poll.always(Fault.empty_result())

    record = await (await client.retry("x")).wait()

    assert (record.error.code, provider.log.names) == ("no_result", ["x"])


async def test_nor_is_it_replaced_for_a_result_that_is_too_large(deploy, provider):
    client = await deploy(acme(provider))
    await failed(client, provider, Fault.status("error"))
    provider.on_poll.always(Fault.gzip_bomb())

    record = await (await client.retry("x")).wait()

    assert (record.error.code, provider.log.names) == ("result_too_large", ["x"])


async def test_a_failed_job_that_its_provider_has_forgotten_is_replaced(deploy, provider):
    client = await deploy(acme(provider, {"lost_after": 0}))
    await failed(client, provider, Fault.ended())
    provider.on_poll.rule = lambda poll: Fault.not_found() if poll.job_id == "j1" else None

    await all_succeed([await client.retry("x")])

    assert provider.log.names == ["x", "x"]
