"""A job or a result that is missing may only be late, and is never bought again by accident."""

import httpx
import pytest

from sluicegate import Status
from sluicegate.activities.calls import Calls
from sluicegate.activities.poll import Poll
from sluicegate.store.job_record import Call, Tracking
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    charted,
    nothing_is_held,
    one_at_a_time,
    settles,
    status_of,
    submit,
    submit_each,
)

IMPATIENT = {"lost_after": "1s", "result_wait": "1s"}


async def test_a_job_that_is_not_known_at_first_keeps_its_slot_and_its_result(
    deploy, make_provider
):
    provider = make_provider(job_seconds=1.5)
    provider.on_poll.always(Fault.not_found(2.5))
    client = await deploy(one_at_a_time(provider))

    await all_succeed(await submit_each(client, "ab", account="main"))

    assert (provider.log.names, provider.log.peak_running()) == (["a", "b"], 1)


async def test_a_job_that_one_replica_lacks_is_never_lost(deploy, make_provider):
    provider = make_provider(job_seconds=3)
    replies = iter([Fault.not_found(), Fault.not_found(), None] * 1000)
    provider.on_poll.rule = lambda _: next(replies)
    client = await deploy(acme(provider, {"lost_after": 0}))

    await all_succeed([await submit(client, "x")])


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        (Fault.not_found(), "job_lost", "no such job"),
        (Fault.empty_result(message="stopped by a filter"), "no_result", "stopped by a filter"),
    ],
)
async def test_what_stays_missing_fails_and_is_replaced_only_on_request(
    deploy, provider, fault, code, words
):
    provider.on_poll.rule = lambda poll: fault if poll.job_id == "j1" else None
    client = await deploy(acme(provider, IMPATIENT))
    task = await submit(client, "x")

    first = await task.wait()
    polls = provider.log.polls
    assert (first.status, first.error.code) == (Status.FAILED, code)
    assert words in first.error.message
    assert polls[-1].at - polls[0].at >= 0.9

    assert (await (await client.retry("x")).wait()).error.code == code
    assert len(provider.log.jobs) == 1

    record = await (await client.retry("x", may_pay_twice=True)).wait()
    assert (record.status, [job.id for job in record.jobs]) == (Status.SUCCEEDED, ["j1", "j2"])
    await nothing_is_held(client)


@pytest.mark.parametrize("fault", [Fault.not_found(), Fault.empty_result(), Fault.status("error")])
async def test_retry_takes_up_a_job_that_has_turned_up_after_all(deploy, provider, fault):
    provider.on_poll.always(fault)
    client = await deploy(acme(provider, IMPATIENT))
    assert (await (await submit(client, "x")).wait()).status == Status.FAILED
    provider.calm()

    await all_succeed([await client.retry("x", may_pay_twice=True)])

    assert len(provider.log.jobs) == 1


async def test_retry_replaces_a_failed_job_although_the_provider_honours_its_key(
    deploy, make_provider
):
    provider = make_provider(idempotent=True)
    provider.on_poll.inject(Fault.ended("expired"))
    client = await deploy(acme(provider))
    assert (await (await submit(client, "x")).wait()).error.code == "job_failed"

    await all_succeed([await client.retry("x")])

    assert provider.log.names == ["x", "x"]


@pytest.mark.parametrize("status", [422, 503])
async def test_a_finished_job_holds_no_slot_while_its_result_is_refused(
    deploy, make_provider, status
):
    provider = make_provider(separate_result=True)
    provider.on_result.rule = lambda entry: Fault.error(status) if entry.name == "a" else None
    client = await deploy(one_at_a_time(provider, handler={"result_wait": "1h"}))
    first, second = await submit_each(client, "ab", account="main")

    await all_succeed([second])

    async def explained():
        return f"simulated {status}" in (await client.why("a")).message

    await until(explained)
    provider.calm()
    await all_succeed([first])


async def test_passing_errors_on_a_result_outlast_result_wait(deploy, make_provider):
    provider = make_provider(separate_result=True)
    provider.on_result.inject(Fault.error(503), times=3)
    client = await deploy(acme(provider, {"result_wait": 0}))

    await all_succeed([await submit(client, "x")])

    await charted(client, succeeded=1)
    assert [(row.usage, row.estimated) for row in await client.usage()] == [({"tasks": 1}, {})]


async def test_a_status_that_is_not_listed_is_named(deploy, make_provider, caplog):
    provider = make_provider(job_seconds=None)
    provider.on_poll.always(Fault.status("moderating"))
    client = await deploy(acme(provider))
    await submit_each(client, "ab")

    async def named():
        problems = (await status_of(client)).problems
        return len(problems) == 2 and "moderating" in (await client.why("a")).message

    await until(named)
    assert sum("moderating" in record.getMessage() for record in caplog.records) == 1
    provider.calm()
    await settles(client, problems={})


async def test_an_answer_that_was_long_on_its_way_is_no_lasting_evidence(deploy, provider):
    client = await deploy(acme(provider, handler={"lost_after": "1h"}), worker=False)
    calls = Calls(client.deployment, client.catalog)
    calls.clock.stamped(0)
    who = {"provider": "acme", "account": None, "tenant": None, "idempotency_key": "k"}
    call, tracking = Call(task_id="a", handler="ocr", **who), Tracking(job_id="none", submitted=0)

    async with httpx.AsyncClient(trust_env=False) as http:
        for _ in range(2):
            await Poll(calls, http, call, tracking).run()
        provider.on_poll.rule = lambda _: calls.clock.stamped(7200)
        assert await Poll(calls, http, call, tracking).run() is None
        assert (await Poll(calls, http, call, tracking).run()).error.code == "job_lost"


async def test_a_failed_job_that_can_no_longer_be_polled_is_retried(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_poll.inject(Fault.ended())
    assert (await (await submit(client, "x")).wait()).error.code == "job_failed"
    provider.on_poll.rule = lambda request: Fault.error(400) if request.job_id == "j1" else None

    record = await (await client.retry("x")).wait()

    assert (record.status, record.job_id) == (Status.SUCCEEDED, "j2")
