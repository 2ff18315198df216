"""The simulated provider's misbehaviours, as a table handler sees them."""

import pickle

import pytest

from sluicegate import Context, Failed, Job, NoResult, Running, Succeeded, Throttled
from sluicegate.handlers.connections import http_client
from sluicegate.testing import Fault, until
from tests.handlers.stub import load, submit


@pytest.fixture
async def ctx():
    async with http_client(verify=False, trust_env=False) as http:
        yield Context(task_id="t1", idempotency_key="once-1", http=http)


@pytest.fixture
def start(ctx):
    """Creates a job, and gives a function that polls it."""

    async def start(provider):
        handler = load(provider.handler())
        job = Job((await submit(handler, {}, ctx)).job_id)
        return lambda: handler.poll(job, ctx)

    return start


@pytest.mark.parametrize(
    ("route", "fault", "kind"),
    [
        ("on_poll", Fault.not_found(), Failed),
        ("on_poll", Fault.status("reviewing"), Running),
        ("on_poll", Fault.empty_result(), NoResult),
        ("on_poll", Fault.answer({"state": "queued"}, retry_after_ms="5"), Running),
        ("on_result", Fault.refused_result(), NoResult),
    ],
)
async def test_a_passing_fault_leaves_the_job_its_result(route, fault, kind, make_provider, start):
    provider = make_provider(separate_result=route == "on_result")
    getattr(provider, route).inject(pickle.loads(pickle.dumps(fault)))
    poll = await start(provider)
    assert isinstance(await poll(), kind)
    assert await poll() == Succeeded({"job": "j1"}, "done")


async def test_a_fault_of_results_waits_for_a_job_to_succeed(make_provider, start):
    provider = make_provider(job_seconds=None)
    provider.on_poll.inject(Fault.empty_result())
    poll = await start(provider)
    assert isinstance(await poll(), Running)
    provider.finish()
    assert isinstance(await poll(), NoResult)


async def test_a_job_that_is_late_appears_by_itself(provider, start):
    provider.on_poll.always(Fault.not_found(seconds=0.2))
    poll = await start(provider)

    async def succeeded():
        return isinstance(await poll(), Succeeded)

    await until(succeeded)


async def test_a_share_of_requests_meets_a_fault_until_the_provider_is_calm(provider, start):
    provider.on_poll.always(Fault.not_found(), share=0.5)
    poll = await start(provider)
    assert {type(await poll()) for _ in range(20)} == {Failed, Succeeded}
    provider.calm()
    assert {type(await poll()) for _ in range(20)} == {Succeeded}


async def test_a_job_that_has_ended_as_expired_stays_so(make_provider, start):
    provider = make_provider(job_seconds=None)
    provider.on_poll.inject(Fault.ended("expired"))
    poll = await start(provider)
    assert [(await poll()).provider_status for _ in range(2)] == ["expired"] * 2
    assert provider.log.jobs[0].error
    assert not provider.log.running


async def test_an_error_with_a_code_and_a_look_up_that_lags(make_provider, ctx):
    provider = make_provider(findable=True)
    handler = load(provider.handler(errors={"code": "body.code", "throttled": ["queue_full"]}))
    provider.on_submit.inject(Fault.error(503, code="queue_full"))
    provider.on_find.inject(Fault.not_listed())
    with pytest.raises(Throttled):
        await submit(handler, {}, ctx)
    job = await submit(handler, {}, ctx)
    assert [await handler.find(handler.params_model(), ctx) for _ in range(2)] == [None, job]
