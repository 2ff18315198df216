"""Signing out ends every copy of the cookie."""

from datetime import timedelta

from fastapi import Depends

from sluicegate.store.encryption import new_key
from sluicegate.testing import until
from sluicegate.web.auth import identify
from tests.tasks import acme
from tests.web.support import TOKEN, served

HOST = {"Host": "gate.example"}
"""Copies of the server share an address, which the cookie's name depends on."""
PAUSE = "/v1/providers/acme/pause"


async def sign_in(site, **headers):
    """The headers of a browser that has signed in."""
    reply = await site.http(**HOST, **headers).post("/sign-in", data={"token": TOKEN})
    return {"Cookie": reply.headers["set-cookie"].partition(";")[0]}


async def status(site, cookie, method="GET", path="/changes"):
    return (await site.http(**HOST, **cookie).request(method, path)).status_code


async def test_a_copy_of_the_cookie_ends_on_every_server_and_others_go_on(web, deploy, provider):
    client = await deploy(acme(provider), worker=False)
    first, second = await web(client), await web(client)
    earlier, colleagues = await sign_in(first), await sign_in(first)
    cookie = await sign_in(first, **earlier)
    assert await status(second, cookie) == 200

    assert await status(first, cookie, "POST", "/sign-out") == 303

    restarted = await web(await deploy(acme(provider), worker=False))
    for site in (first, second, restarted):
        for copy in (cookie, earlier):
            assert await status(site, copy) == 401
            assert await status(site, copy, "POST", PAUSE) == 401
        assert await status(site, colleagues) == 200
    assert await status(second, await sign_in(first, **cookie)) == 200


async def test_a_sign_out_expires_and_needs_no_key(web, deploy, provider, task_queue, monkeypatch):
    monkeypatch.setenv("OLD_KEY", new_key())
    monkeypatch.setenv("NEW_KEY", new_key())
    old = await web(await deploy({"encryption_keys_env": "OLD_KEY"}, worker=False))
    cookie = await sign_in(old)
    await status(old, cookie, "POST", "/sign-out")

    new = await deploy(acme(provider) | {"encryption_keys_env": "NEW_KEY"})

    assert await status(await web(new), cookie) == 401

    async def stored():
        query = f"WorkflowId STARTS_WITH '{task_queue}:'"
        return [run async for run in new.temporal.list_workflows(query)]

    [run] = await until(stored)
    settings = (await new.deployment.handle(run).describe()).raw_description.execution_config
    assert settings.workflow_execution_timeout.ToTimedelta() == timedelta(days=8)


async def test_without_temporal_a_cookie_changes_nothing(private_server, provider):
    client = await private_server.deploy(acme(provider), worker=False)
    async with served(client) as first, served(client) as second:
        revoked, valid = await sign_in(first), await sign_in(first)
        await status(second, revoked, "POST", "/sign-out")

        await private_server.kill()

        # The API's description needs no Temporal, so its status shows only who is let in.
        assert await status(first, valid, path="/openapi.json") == 200
        assert await status(second, revoked, path="/openapi.json") == 503
        page = await second.http(**HOST, **valid).get("/")
        assert (page.status_code, page.headers["content-type"][:9]) == (503, "text/html")
        changes = []
        first.app.post("/change")(lambda caller=Depends(identify): changes.append(caller))  # noqa: B008
        assert (await status(first, revoked, "POST", "/change"), changes) == (503, [])
