"""What a tenant may set and see over HTTP, and what a reader is offered of Temporal."""

import re
from typing import ClassVar

from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from sluicegate import Failed, Handler, InvalidTask, Reject, Status, Succeeded, Wait
from sluicegate.testing import Fault, until
from tests.tasks import acme, reaches, waits_for
from tests.web.support import by_role, ok, open_to_tenants, refusal

# Whatever a tenant must not see has this in its name or its text.
SECRET = "s3cr3t"
PRICE = f"{SECRET}_coins"


class Ask(BaseModel):
    do: str = "succeed"
    system: str = ""


class Direct(Handler[Ask]):
    key = "direct"
    provider = f"{SECRET}-lab"
    tenants: ClassVar = {"params": ["do"]}
    units = ("pages",)
    prices: ClassVar = {PRICE: {"pages": 7}}

    def check(self, params):
        if params.do == "misfit":
            raise InvalidTask(f"{SECRET} cannot do that")

    def usage(self, params):
        return {"pages": 99 if params.do == "much" else 2}

    async def submit(self, params, ctx):
        if params.do == "fail":
            return Failed(f"{SECRET} says no", f"{SECRET}_code", SECRET, f"{SECRET}-job")
        return Succeeded({"text": "hello", "raw": SECRET}, SECRET, f"{SECRET}-job")


def policy(task):
    answers = {"reject": Reject("your trial is over"), "hold": Wait("1h", "pay first")}
    return answers.get(task.params.get("do"))


def post(http, handler, id=None, **params):
    return http.post("/v1/tasks", json={"handler": handler, "id": id, "params": params})


async def test_a_tenant_cannot_choose_the_model_or_see_the_reply(web, deploy, make_provider):
    provider = make_provider(direct=True)
    choice = {"finish_reason": "stop", "message": {"content": "hello"}}
    used = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    provider.on_submit.always(Fault.answer({"id": SECRET, "choices": [choice], "usage": used}))
    chat = {
        "preset": "openai-chat",
        "provider": SECRET,
        "base_url": provider.url,
        "call": {"path": "/answer"},
        "defaults": {"model": "cheapest"},
        "prices": {"usd": {"tokens": 0.5}},
    }
    opened = chat | {"tenants": {"params": ["prompt"], "results": ["text"]}}
    client = await deploy({"handlers": {"chat": opened, "chat2": chat}})
    tenant = (await web(client, authenticate=by_role)).http("tenant:t1")

    for name in ("model", "system", "temperature"):
        reply = await post(tenant, "chat", prompt="hi", **{name: "dearest"})
        assert (refusal(reply), f"params.{name}" in reply.text) == ((403, "forbidden"), True)
    closed, unknown = [await post(tenant, name, prompt="hi") for name in ("chat2", "chat3")]
    assert refusal(closed) == refusal(unknown) == (403, "forbidden")
    assert closed.text.replace("chat2", "chat3") == unknown.text

    ok(await post(tenant, "chat", "a", prompt="hi"), 201)
    reply = await tenant.get("/v1/tasks/a/wait")
    assert ok(reply)["result"] == {"text": "hello"}
    assert ok(reply)["usage"].keys() == {"tasks", "tokens", "input_tokens", "output_tokens"}
    assert SECRET not in reply.text
    assert SECRET not in (await post(tenant, "chat", "a", prompt="hi")).text
    assert (await client.for_tenant("t1").get("a")).usage["usd"] == 2


async def test_no_reply_or_page_shows_a_tenant_what_is_ours(web, deploy, make_provider):
    provider = make_provider(job_seconds=None)
    accounts = {f"{SECRET}-key": {"concurrency": 1}}
    client = await deploy(
        {
            "policy": f"{__name__}:policy",
            "handlers": {
                "ocr": provider.handler(SECRET, **open_to_tenants()),
                "closed": provider.handler(f"{SECRET}-full"),
            },
            "providers": {SECRET: {"accounts": accounts}, f"{SECRET}-full": {"max_waiting": 0}},
        },
        [Direct()],
    )
    site = await web(client, authenticate=by_role)
    tenant, own = site.http("tenant:t1"), client.for_tenant("t1")
    await own.submit("direct", {"do": "succeed", "system": SECRET}, id="succeed")
    for do in ("fail", "reject", "hold"):
        await own.submit("direct", {"do": do}, id=do)
    await own.submit("closed", {"x": SECRET}, id="full", metadata={"x": SECRET})
    provider.on_poll.always(Fault.status(SECRET))
    await reaches(await own.submit("ocr", id="running", account=min(accounts)), Status.RUNNING)
    waiting = await own.submit("ocr", id="waiting", account=min(accounts))
    await waits_for(own, waiting, "account_concurrency")
    await waits_for(own, own.task("hold"), "policy")
    codes = {"fail": "handler_error", "reject": "policy_rejected", "full": "backlog_full"}
    for id in ("succeed", *codes):
        await own.task(id).wait()

    async def indexed():
        return await own.count(status=[Status.FAILED, Status.SUCCEEDED]) == 4

    await until(indexed)
    paths = {
        re.sub(r"\{[^}]+\}", id, route.path.replace("{action}", "retry"))
        for route in iter_route_contexts(site.app.routes)
        for id in ("succeed", "hold", "running", "waiting", *codes)
        if "GET" in route.methods
    }
    shown = {path: await _loaded(tenant, path) for path in paths}
    assert [path for path, text in shown.items() if SECRET in text] == []

    # It is told all that is its own.
    for path in ("/v1/tasks/succeed", "/v1/tasks/succeed/events", "/tasks/succeed"):
        assert "hello" in shown[path]
        assert "pages" in shown[path]
    assert all("pages" in shown[path] for path in ("/v1/usage", "/usage", "/usage.csv"))
    for id, code in codes.items():
        assert all(code in shown[path] for path in (f"/v1/tasks/{id}", "/v1/tasks", "/tasks"))
    for id, reason in (("reject", "your trial is over"), ("hold", "pay first")):
        assert reason in shown[f"/v1/tasks/{id}/why"]
        assert reason in shown[f"/tasks/{id}"]
    assert ok(await tenant.get("/v1/tasks/waiting/why"))["reason"] == "in_line"
    assert "Retry the task" in shown["/tasks/fail/retry"]

    assert refusal(await tenant.post("/v1/tasks/full/retry")) == (403, "forbidden")
    assert (await tenant.get("/tasks/full/retry")).status_code == 403
    retried = await tenant.post("/v1/tasks/fail/retry")
    assert (retried.status_code, SECRET in retried.text) == (200, False)
    provider.on_poll.always(None)
    provider.finish()


async def _loaded(http, path):
    """A page once it has loaded, or the first event of a stream."""

    async def text():
        query = {"timeout": "0s"} if path.endswith("/wait") else {}
        async with http.stream("GET", path, params=query) as reply:
            assert reply.status_code < 500, path
            if path.endswith("/events"):
                return await anext(line async for line in reply.aiter_lines() if "data: " in line)
            body = (await reply.aread()).decode()
            return 'class="empty loading"' not in body and f"{reply.status_code} {body}"

    return await until(text)


async def test_a_tenant_learns_nothing_from_filters_or_refusals(web, deploy, provider):
    handlers = {
        "ocr": provider.handler(SECRET, **open_to_tenants()),
        SECRET: provider.handler(SECRET),
    }
    limits = {SECRET: {"require_account": True}, Direct.provider: {"budget": "50 pages/day"}}
    client = await deploy({"handlers": handlers, "providers": limits}, [Direct()])
    # This server's file has a handler that the workers' file does not have yet.
    newer = {"handlers": handlers | {"new": handlers["ocr"]}, "providers": limits}
    site = await web(await deploy(newer, [Direct()], worker=False), authenticate=by_role)
    tenant, operator = site.http("tenant:t1"), site.http("operator:ann")
    await client.status()

    for handler, params in (("ocr", {}), ("direct", {"do": "misfit"}), ("direct", {"do": "much"})):
        for http in (tenant, operator):
            reply = await post(http, handler, **params)
            assert refusal(reply) == (400, "invalid_task")
            assert (SECRET in reply.text) == (http is operator)
    assert "params.do: Input should be" in (await post(tenant, "direct", do=1)).text

    lists = ("/v1/tasks", "/v1/count", "/tasks")
    refused = [f"{path}?{name}=x" for path in lists for name in ("provider", "account", "handler")]
    refused += [f"{path}?error=vendor_17" for path in lists]
    refused += [f"{path}?provider=x" for path in ("/v1/usage", "/usage", "/usage.csv")]
    refused += ["/v1/usage?by=day&by=provider", "/v1/usage?by=account", "/v1/usage?handler=x"]
    for path in refused:
        reply = await tenant.get(path)
        assert (reply.status_code, SECRET in reply.text) == (403, False), path
    for path in (*lists, "/v1/usage"):
        reply = await tenant.get(f"{path}?handler=new")
        assert (reply.status_code, SECRET in reply.text) == (400, False), path
        assert (await tenant.get(f"{path}?handler=ocr")).status_code == 200
    for path in lists:
        assert (await tenant.get(f"{path}?error=rejected&ended_since=1h")).status_code == 200


async def test_a_priced_unit_shows_only_to_a_tenant_with_a_budget_in_it(web, deploy):
    budgets = {"t1": {"budget": f"100 {PRICE}/day"}, "t2": {"budget": "100 pages/day"}}
    client = await deploy({"tenants": budgets}, [Direct()])
    site = await web(client, authenticate=by_role)

    for name in budgets:
        tenant = site.http(f"tenant:{name}")
        ok(await post(tenant, "direct", "a"), 201)
        usage = ok(await tenant.get("/v1/tasks/a/wait"))["usage"]
        assert usage == {"tasks": "1", "pages": "2"} | ({PRICE: "14"} if name == "t1" else {})
        await until(lambda: client.count(tenant=name, status=Status.SUCCEEDED))  # noqa: B023
        for path in ("/v1/usage", "/v1/budgets", "/tasks/a", "/usage", "/usage.csv"):
            assert (PRICE in await _loaded(tenant, path)) == (name == "t1"), path


async def test_only_an_operator_is_pointed_to_temporal(web, deploy, provider):
    for ui in ({"temporal_ui_url": "https://temporal.example"}, {}):
        client = await deploy(acme(provider) | ui)
        site = await web(client, authenticate=by_role)
        await (await client.for_tenant("t1").submit("ocr", id="a")).wait()
        pointer = "temporal.example" if ui else client.deployment.names.task("t1/a")

        assert pointer in (await site.http("operator:ann").get("/tasks/t1%2Fa")).text
        for caller, id in (("reader:bob", "t1%2Fa"), ("tenant:t1", "a")):
            page = await site.http(caller).get(f"/tasks/{id}")
            assert (page.status_code, "temporal" in page.text.lower()) == (200, False)
            decoded = await site.http(caller).post("/codec/decode", json={"payloads": []})
            assert refusal(decoded) == (403, "forbidden")
