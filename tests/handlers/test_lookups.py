import httpx
import pytest

from sluicegate import AccountRejected, ConfigError, InvalidTask, Submitted, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.testing import Fault, SimulatedProvider
from tests.handlers.stub import KEY, Answer, acme, load, submit

SUBMIT = {"headers": {"X-Reference": "{idempotency_key}"}}
FIND = {"path": "/jobs", "query": {"ref": "{idempotency_key}"}, "job_id": "body.jobs[0].id"}


@pytest.fixture
def find(serve, ctx):
    async def find(answer, errors=(), **call):
        api = serve({"GET /jobs": answer, "GET /by/once-1": answer})
        handler = load(acme(api.url, SUBMIT, find=FIND | call, errors=dict(errors)))
        return await handler.find(handler.params_model(), ctx)

    return find


async def test_the_job_of_a_dropped_submit_is_found(ctx):
    with SimulatedProvider(findable=True) as provider:
        handler = load(provider.handler())
        assert handler.can_find
        assert await handler.find(handler.params_model(), ctx) is None
        provider.on_submit.inject(Fault.dropped())
        with pytest.raises(httpx.TransportError):
            await submit(handler, {}, ctx)
        assert await handler.find(handler.params_model(), ctx) == Submitted("j1")
    assert [entry.reference for entry in provider.log.finds] == [ctx.idempotency_key] * 2


@pytest.mark.parametrize(
    ("answer", "call"),
    [
        ({"jobs": []}, {}),
        ({"jobs": None, "code": 0}, {}),
        (Answer(status=204), {}),
        ({"job": None}, {"job_id": "body.job.id"}),
        ({}, {"job_id": "(body.jobs || `[]`)[0].id"}),
        (Answer(status=404), {"path": "/by/{idempotency_key}"}),
        (Answer(status=404), {"errors": {"lost": [404]}}),
    ],
)
async def test_a_clear_no(answer, call, find):
    assert await find(answer, **call) is None


@pytest.mark.parametrize(
    "answer",
    [
        {},
        {"data": []},
        {"jobs": {"id": "j"}},
        {"jobs": [{"uuid": "j"}]},
        {"jobs": [{"id": None}]},
        {"jobs": [], "error": "the index is unavailable"},
        {"jobs": None, "success": False},
        Answer(b"<html>"),
        Answer(b""),
        *[Answer({"jobs": []}, status) for status in (202, 400, 404, 503)],
    ],
)
async def test_any_doubt_raises(answer, find):
    with pytest.raises(UnexpectedReply):
        await find(answer)


@pytest.mark.parametrize(("status", "raised"), [(401, AccountRejected), (429, Throttled)])
async def test_a_refused_look_up(status, raised, find):
    with pytest.raises(raised):
        await find(Answer(status=status))


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (acme(find=FIND), "which submit does not send"),
        (acme(submit=SUBMIT, find=FIND | {"query": {}}), "by our reference"),
    ],
)
def test_a_look_up_that_cannot_match_its_job_is_refused(table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(table)


def test_a_task_must_have_the_parameter_that_its_job_is_looked_up_by():
    handler = load(acme(find=FIND | {"query": {"name": "{name}"}}))
    handler.check(handler.params_model(name="a"))
    with pytest.raises(InvalidTask, match="find needs"):
        handler.check(handler.params_model())


@pytest.mark.parametrize("findable", [True, False])
async def test_a_probe_tells_an_outage_and_buys_nothing(findable, ctx):
    with SimulatedProvider(findable=findable, api_keys=[KEY]) as provider:
        handler = load(provider.handler())
        await handler.probe(ctx)
        (provider.on_find if findable else provider.on_poll).inject(Fault.error(503))
        with pytest.raises(UnexpectedReply, match="still down"):
            await handler.probe(ctx)
        provider.api_keys = []
        with pytest.raises(AccountRejected):
            await handler.probe(ctx)
        provider.down()
        with pytest.raises(httpx.TransportError):
            await handler.probe(ctx)
    assert not provider.log.submits
