"""Who may call what. The routes come from the app itself, so a new one is tested too."""

import re
import shutil

import pytest
from fastapi.routing import iter_route_contexts

from sluicegate import Client, Status, Task, TenantClient
from sluicegate.model.segments import segment
from sluicegate.testing import Fault, until
from tests.tasks import acme, reaches, submit, waits_for
from tests.web.support import FOR_TENANTS, READ_TOKEN, TOKEN, by_role, ok, open_to_tenants, refusal

OPEN = ("/healthz", "/sign-in", "/sign-out", "/static/", "/callbacks/")
SECRET = "s3cr3t"

BODIES = {
    "submit": {"handler": "ocr"},
    "change": {"priority": 1},
    "resolve": {"job_id": None},
    "submit_many": {"tasks": []},
    "change_many": {"filter": {}, "to": {"priority": 1}},
}
PAGES_FOR_TENANTS = {
    "overview",
    "tasks",
    "task",
    "form_for_one",
    "act_on_one",
    "usage",
    "usage_csv",
}


def routes(app, filler="a"):
    """The name, method and a path of every route that needs a caller."""
    found = [
        (route.name, method, re.sub(r"\{[^}]+\}", filler, route.path.replace("{n}", "0")))
        for route in iter_route_contexts(app.routes)
        if not route.path.startswith(OPEN)
        for method in route.methods - {"HEAD"}
    ]
    assert len(found) > 25
    return found


def is_api(path):
    return path.startswith(("/v1/", "/openapi.json"))


async def test_every_method_of_the_client_has_a_route(web, deploy):
    site = await web(await deploy(worker=False))
    document = ok(await site.reader.get("/openapi.json"))
    operations = {op["operationId"] for path in document["paths"].values() for op in path.values()}

    def methods(kind):
        return {name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))}

    # Three make clients and handles, `page` is `list` over HTTP, and `callback` is for providers.
    # `map` keeps its batch on the caller's disk.
    apart = {"connect", "for_tenant", "task", "list", "callback", "map"}
    wanted = (methods(Client) | methods(TenantClient)) - apart
    wanted |= {f"{name}_task" if name in ("pause", "resume") else name for name in methods(Task)}
    # `apply` and `control` take any action, and over HTTP each action has routes of its own.
    wanted |= {f"preview_{name.removesuffix('_many')}" for name in wanted if "_many" in name}
    # `save` writes to the caller's disk, and only HTTP needs a `token`.
    assert operations == wanted - {"apply", "control", "preview", "preview_submit", "save"} | {
        "token"
    }


@pytest.mark.parametrize("prefix", ["", "/gate"])
async def test_every_route_refuses_a_missing_or_wrong_token(web, deploy, prefix):
    site = await web(await deploy(worker=False), prefix=prefix)
    port = site.operator.base_url.port
    strangers = [
        site.stranger,
        *(site.http(token) for token in (TOKEN[:-1], TOKEN + "x", TOKEN.upper())),
        site.http(Authorization="Bearer"),
        site.http(Authorization=f"Basic {TOKEN}"),
        site.http(Authorization="Bearer é".encode()),
        site.http(Cookie=f"sluicegate_{port}={TOKEN}"),
    ]
    for _, method, path in routes(site.app):
        for http in strangers:
            body = {"content": b"{broken", "headers": {"Content-Type": "application/json"}}
            reply = await http.request(method, path, **body if is_api(path) else {})
            if is_api(path):
                assert refusal(reply) == (401, "unauthenticated"), path
                assert reply.headers["www-authenticate"] == "Bearer"
            else:
                to_sign_in = reply.headers.get("location", "").startswith(f"{prefix}/sign-in")
                assert reply.status_code == 401 or to_sign_in, (method, path, reply.text)


async def test_a_reader_or_another_origin_changes_nothing_and_a_tenant_only_its_tasks(web, deploy):
    site = await web(await deploy(worker=False))
    reader, tenant = site.reader, await site.tenant("t1")
    foreign = site.http(TOKEN, Cookie="a=b", Origin="https://other.example")

    for name, method, path in routes(site.app):
        body = BODIES.get(name, {})
        if method != "GET":
            assert (await reader.request(method, path, json=body)).status_code == 403, path
            assert (await foreign.request(method, path, json=body)).status_code == 403, path
        if name not in (FOR_TENANTS if is_api(path) else PAGES_FOR_TENANTS):
            assert (await tenant.request(method, path, json=body)).status_code == 403, path


async def test_a_reader_sees_nothing_that_can_hold_a_payload(web, deploy, make_provider):
    provider, refusing = make_provider(job_seconds=None), make_provider()
    config = acme(provider)
    config["handlers"]["refused"] = refusing.handler("other")
    client = await deploy(config)
    site = await web(client)

    async def start(name, fault=None, handler="ocr"):
        if fault:
            provider.on_submit.inject(fault)
        return await submit(client, name, handler, params={"x": SECRET}, metadata={"x": SECRET})

    done = await start("done")
    await reaches(done, Status.RUNNING)
    provider.finish()
    await done.wait()
    await (await start("rejected", Fault.answer({"message": f"bad {SECRET}"}, 400))).wait()
    await (await start("unknown", Fault.answer({"message": SECRET}, 500))).wait()
    provider.on_poll.always(Fault.answer({"state": "busy"}))
    await client.resolve("unknown", job_id=f"https://files.example/{SECRET}")
    provider.on_poll.always(Fault.answer({"message": SECRET}, 500))
    refusing.on_submit.always(Fault.answer({"message": SECRET}, 401))
    await waits_for(client, await start("stopped", handler="refused"), "stopped")

    async def troubled():
        return any(each.problems for each in (await client.status()).providers)

    await until(troubled)
    ids, shown = ["done", "rejected", "unknown", "stopped"], set()
    await until(lambda: _listed(client, len(ids)))
    for name, path in {(n, p) for id in ids for n, m, p in routes(site.app, id) if m == "GET"}:
        assert SECRET not in await _first_part(site.reader, name, path), path
        if is_api(path) and SECRET in await _first_part(site.operator, name, path):
            shown.add(name)
    assert shown == {"get", "wait", "watch", "why", "page", "status", "changes"}

    record = ok(await site.http(READ_TOKEN).get("/v1/tasks/rejected"))
    assert (record["status"], record["error"]["code"]) == ("FAILED", "rejected")


async def _listed(client, count):
    return await client.count() == count


async def _first_part(http, name, path):
    async with http.stream("GET", path, params={"timeout": 0} if name == "wait" else {}) as reply:
        if name == "watch":
            return await anext(line async for line in reply.aiter_lines() if "data: " in line)
        return (await reply.aread()).decode()


async def test_a_tenant_has_its_own_view(web, deploy, provider):
    client = await deploy(
        acme(provider, open_to_tenants(), tenants={"t1": {"budget": "5 tasks/day"}})
    )
    site = await web(client)
    t1, t2, operator = await site.tenant("t1"), await site.tenant("t2"), site.operator

    for http, id in ((t1, "same"), (t2, "same"), (t1, "private")):
        record = ok(await http.post("/v1/tasks", json={"handler": "ocr", "id": id}), 201)
        assert record["id"] == id
        assert ok(await http.get(f"/v1/tasks/{id}/wait"))["status"] == "SUCCEEDED"
    # An id that looks like the tenant's is not enough.
    await client.submit("ocr", {}, id="t2/lookalike", tenant="t1", delay="1h")
    await until(lambda: _listed(client, 4))

    assert ok(await operator.get("/v1/tasks/t1%2Fprivate"))["tenant"] == "t1"
    for id in ("private", "t1/private", "../t1/private", "lookalike"):
        for name, method, path in routes(site.app, segment(id)):
            if path.startswith("/v1/tasks/") and name in FOR_TENANTS:
                assert refusal(await t2.request(method, path)) == (404, "task_not_found"), path
    assert [task["id"] for task in ok(await t2.get("/v1/tasks"))["tasks"]] == ["same"]
    assert ok(await t2.get("/v1/count")) == {"count": 1}
    assert ok(await t2.get("/v1/usage?by=tenant&handler=ocr")) == [
        {"group": {"tenant": "t2"}, "usage": {"tasks": "1"}, "estimated": {}}
    ]
    assert ok(await t2.get("/v1/budgets")) == []
    [budget] = ok(await t1.get("/v1/budgets"))
    assert (budget["limit"], budget["used"]) == ("5", "2")
    assert ok(await operator.get("/v1/budgets?tenant=t1")) == [budget]
    for path in ("tasks", "count", "usage", "budgets"):
        assert refusal(await t2.get(f"/v1/{path}?tenant=t1")) == (400, "bad_input")

    def submit_as_t2(**options):
        return t2.post("/v1/tasks", json={"handler": "ocr", "delay": "1h", **options})

    assert refusal(await submit_as_t2(tenant="t1")) == (400, "bad_input")
    for option in ({"priority": 1}, {"account": "a"}, {"provider": "acme"}, {"usage": {"p": 0}}):
        assert refusal(await submit_as_t2(**option)) == (403, "forbidden")
    assert ok(await submit_as_t2(priority=-1), 201)["tenant"] == "t2"


async def test_a_tenant_is_not_told_where_the_servers_files_are(web, deploy, provider, tmp_path):
    (own := tmp_path / SECRET / "t1").mkdir(parents=True)
    (own / "gone.png").write_text("a scan")
    config = acme(provider, open_to_tenants("scan", file_params=["scan"])) | {
        "files": str(own.parent)
    }
    config["handlers"]["ocr"]["submit"]["inline_files"] = "data_url"
    client = await deploy(config)
    # The web server has the workers' folder at another path.
    shutil.copytree(own.parent, copy := tmp_path / f"{SECRET}-of-the-web")
    web_client = await deploy(config | {"files": str(copy)}, worker=False)
    tenant = (await web(web_client, authenticate=by_role)).http("tenant:t1")

    def send(path):
        task = {"handler": "ocr", "id": "a", "params": {"scan": path}}
        return tenant.post("/v1/tasks", json=task)

    for path in ("missing.png", "../other.png", "file:a.png"):
        reply = await send(path)
        assert (refusal(reply), SECRET in reply.text) == ((400, "invalid_task"), False)
        assert path in reply.text
    await client.pause("acme")
    ok(await send("gone.png"), 201)
    (own / "gone.png").unlink()
    await client.resume("acme")
    await client.task("t1/a").wait()
    await until(lambda: client.count(status=Status.FAILED))

    for path in ("", "/a", "/a/why", "/a/wait", "/a/events"):
        text = (await tenant.get(f"/v1/tasks{path}")).text
        assert ("cannot be run" in text, SECRET in text) == (True, False), path
