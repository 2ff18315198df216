"""Keys from a `credential` function."""

import asyncio
import sys
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from sluicegate import AccountRejected, Config, Handler, Job, NotSent, Running, Succeeded
from sluicegate.handlers.catalog import Catalog
from tests.handlers.stub import KEY, acme, submit


@pytest.fixture
def catalog(monkeypatch):
    def build(function, table, handlers=()):
        monkeypatch.setitem(sys.modules, "keys", SimpleNamespace(token=function))
        tables = {"x": table | {"credential": "keys:token"}}
        return Catalog(Config.parse({"handlers": tables}), handlers)

    return build


async def test_a_key_is_kept_until_it_is_refused_and_then_renewed_once(catalog, provider, ctx):
    issued = []

    def token():
        issued.append(provider.issue_key())
        return issued[-1]

    built = catalog(token, provider.handler())
    handler = built.handlers["x"]
    job = Job((await submit(handler, {"n": 1}, ctx)).job_id)
    await handler.poll(job, ctx)
    assert len(issued) == 1
    provider.expire_keys()
    answers = await asyncio.gather(*(handler.poll(job, ctx) for _ in range(5)))
    assert answers == [Succeeded({"n": 1}, "done")] * 5
    assert len(issued) == 2
    assert built.credentials.scrub_message(" ".join(issued)) == "[redacted] [redacted]"


async def test_a_submit_with_an_expired_key_goes_back_in_line(catalog, provider, ctx):
    handler = catalog(provider.issue_key, provider.handler()).handlers["x"]
    await submit(handler, {}, ctx)
    provider.expire_keys()
    with pytest.raises(NotSent, match="renewed") as caught:
        await submit(handler, {}, ctx)
    assert not isinstance(caught.value, AccountRejected)
    await submit(handler, {}, ctx)
    assert [entry.status for entry in provider.log.submits] == [200, 401, 200]


async def test_a_new_key_that_is_refused_is_the_accounts_problem(catalog, make_provider, ctx):
    provider = make_provider(api_keys=["another"])
    handler = catalog(lambda: "revoked-key", provider.handler()).handlers["x"]
    for call in (submit(handler, {}, ctx), handler.poll(Job("j1"), ctx)):
        with pytest.raises(AccountRejected):
            await call
    assert len(provider.log.polls) == 2


async def test_a_python_handler_gets_a_key_for_each_account(catalog, provider, ctx):
    submitting, asked = ContextVar("submitting", default=False), []

    class Own(Handler[BaseModel]):
        key = "x"

        async def submit(self, params, ctx):
            raise NotImplementedError

        async def poll(self, job, ctx):
            headers = {"Authorization": f"Bearer {ctx.api_key}"}
            (await ctx.http.get(f"{provider.url}/jobs", headers=headers)).raise_for_status()
            return Running()

    async def token(ctx):
        asked.append((ctx.account, ctx.api_key, submitting.get()))
        return (await ctx.http.post(f"{provider.url}/keys")).json()["key"]

    provider.findable = True
    submitting.set(True)
    handler = catalog(token, {}, [Own()]).handlers["x"]
    for account in "aab":
        await handler.poll(Job("j"), replace(ctx, account=account))
    provider.expire_keys()
    assert await handler.poll(Job("j"), replace(ctx, account="a")) == Running()
    assert asked == [(account, KEY, False) for account in "aba"]


@pytest.mark.parametrize("function", [lambda: None, lambda: 1 / 0])
async def test_a_function_that_gives_no_key_sends_nothing(function, catalog, provider, ctx):
    with pytest.raises(NotSent, match="credential function"):
        await submit(catalog(function, provider.handler()).handlers["x"], {}, ctx)
    assert not provider.log.submits


async def test_an_issued_key_in_a_poll_url_is_not_stored(catalog, serve, ctx):
    api = serve({"POST /jobs": {"url": "/s?t=issued-key"}, "GET /s": {"state": "running"}})
    table = acme(api.url, {"job_id": None, "poll_url": "body.url"}, {"path": None})
    handler = catalog(lambda: "issued-key", table).handlers["x"]
    job = await submit(handler, {}, ctx)
    assert "issued-key" not in repr(job)
    await handler.poll(Job(job.job_id, job.state), ctx)
    assert api.requests[1].target == "/s?t=issued-key"
