"""Tenants' tokens. `test_access` tries one on every route."""

import base64
import json
import time
from datetime import datetime

from sluicegate import Client
from sluicegate.testing import until
from sluicegate.web import Tokens
from tests.tasks import acme
from tests.web.support import TOKEN, by_role, ok, open_to_tenants, refusal


async def mint(site, tenant="t1", **more):
    return ok(await site.operator.post("/v1/tokens", json={"tenant": tenant, **more}), 201)


async def status_with(site, token):
    return (await site.http(token).get("/v1/tasks/a/files")).status_code


async def test_a_token_is_for_one_tenant_of_one_deployment_until_it_ends(web, deploy, provider):
    client = await deploy(acme(provider, open_to_tenants()), worker=False)
    site, copy = await web(client), await web(client)
    name = '<b>"é/..\\,'
    made = await mint(site, name)
    token = made["token"]
    assert 3500 < datetime.fromisoformat(made["expires_at"]).timestamp() - time.time() <= 3600
    task = ok(await copy.http(token).post("/v1/tasks", json={"handler": "ocr", "id": "a"}), 201)
    assert (made["tenant"], task["tenant"], await status_with(site, token)) == (name, name, 200)

    # It signs nobody in, and makes no other token.
    browser = site.http()
    assert (await browser.post("/sign-in", data={"token": token})).status_code == 401
    assert (await site.http(token).get("/sign-in", params={"token": token})).status_code == 401
    assert not browser.cookies
    reply = await site.http(token).post("/v1/tokens", json={"tenant": name})
    assert refusal(reply) == (403, "forbidden")

    # Nothing else passes for it.
    await browser.post("/sign-in", data={"token": TOKEN})
    [cookie] = browser.cookies.values()
    claim = base64.urlsafe_b64encode(json.dumps(["t2", 2**40]).encode()).decode().rstrip("=")
    for forged in (f"sgt_{claim}.{token.rpartition('.')[2]}", token[:-5], f"sgt_{cookie}", "sgt_"):
        assert await status_with(site, forged) == 401
    reply = await site.http(Authorization="Bearer sgt_é.é".encode()).get("/v1/count")
    assert reply.status_code == 401

    changed = await web(client, authenticate=Tokens("another-token-altogether"))
    elsewhere = client.config.model_copy(update={"task_queue": "another"})
    other = await web(Client(client.temporal, elsewhere))
    assert [await status_with(each, token) for each in (changed, other)] == [401, 401]

    brief = await mint(site, name, expires_in="1s")

    async def refused():
        reply = await site.http(brief["token"]).get("/v1/tasks/a")
        return reply.status_code == 401 and reply.json()["error"]["message"]

    assert await until(refused, interval=0.2) == "the token has expired"
    assert time.time() >= datetime.fromisoformat(brief["expires_at"]).timestamp()


async def test_a_token_that_could_not_work_is_not_made(web, deploy):
    site = await web(client := await deploy(worker=False))
    wrong = [{"tenant": name} for name in ("", "*", "a\nb", "a" * 1000, None)]
    wrong += [{"tenant": "t1", "expires_in": time} for time in ("0s", "2000d", "soon", -1)]
    for body in [*wrong, {"tenant": "t1", "role": "operator"}]:
        assert refusal(await site.operator.post("/v1/tokens", json=body)) == (400, "bad_input")

    operator = (await web(client, authenticate=by_role)).http("operator:ann")
    reply = await operator.post("/v1/tokens", json={"tenant": "t1"})
    assert (reply.status_code, "of its own" in reply.text) == (400, True)
