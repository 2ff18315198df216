"""The API over real HTTP, as a front end uses it."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from unittest.mock import AsyncMock
from zoneinfo import ZoneInfo

from sluicegate import Status, Unavailable
from sluicegate.model.segments import segment
from sluicegate.store.tasks import read_request
from sluicegate.testing import Fault, until
from sluicegate.web import Tokens, create_app
from sluicegate.web.server import listen, serving
from tests.tasks import acme, reaches, submit, waits_for
from tests.web.support import TOKEN, by_role, events, ok, refusal


def has_count(http, count, **filters):
    async def check():
        return ok(await http.get("/v1/count", params=filters))["count"] == count

    return until(check)


async def test_a_task_from_its_submit_to_its_result(web, deploy, make_provider):
    provider = make_provider(job_seconds=None)
    http = (await web(await deploy(acme(provider)))).operator
    task = {"handler": "ocr", "params": {"name": "a"}, "id": "a", "metadata": {"k": [1]}}

    record = ok(await http.post("/v1/tasks", json=task | {"timeout": "1h", "priority": 3}), 201)
    assert (record["id"], record["priority"], record["metadata"]) == ("a", 3, {"k": [1]})
    assert record["deadline"]
    assert ok(await http.post("/v1/tasks", json=task), 200)["id"] == "a"
    other = await http.post("/v1/tasks", json=task | {"params": {}})
    assert refusal(other) == (409, "task_conflict")

    async with http.stream("GET", "/v1/tasks/a/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        text, chunks = "", stream.aiter_text()
        while '"RUNNING"' not in text:
            text += await anext(chunks)
        assert ok(await http.get("/v1/tasks/a/wait?timeout=50ms"))["status"] == "RUNNING"
        assert ok(await http.get("/v1/tasks/a/why"))["reason"] == "running"
        waiting = asyncio.create_task(http.get("/v1/tasks/a/wait"))
        provider.finish()
        text += "".join([chunk async for chunk in chunks])

    last, record = events(text)[-1], ok(await waiting)
    assert (record["status"], record["result"]["name"]) == ("SUCCEEDED", "a")
    assert json.loads(last["data"]) == record == ok(await http.get("/v1/tasks/a"))
    ok(await http.get("/v1/tasks/a/events", headers={"Last-Event-ID": last["id"]}), 204)
    assert ok(await http.get("/v1/usage?by=handler&by=provider&since=1h")) == [
        {"group": {"handler": "ocr", "provider": "acme"}, "usage": {"tasks": "1"}, "estimated": {}}
    ]
    assert provider.log.names == ["a"]


async def test_any_id_reaches_its_own_task(web, deploy, provider):
    site = await web(await deploy(acme(provider)), prefix="/ops")
    http = site.operator
    ids = ["a", "a/events", "a/why", "a%2Fwhy", "/", "..", ".", "../count", "?#& +", "\"'\\<日本>"]
    for id in ids:
        ok(await http.post("/v1/tasks", json={"handler": "ocr", "id": id, "delay": "1h"}), 201)

    for id in ids:
        assert ok(await http.get(f"/v1/tasks/{segment(id)}"))["id"] == id
        assert ok(await http.get(f"/v1/tasks/{segment(id)}/why"))["id"] == id
    await has_count(http, 2, id_prefix="a/")
    found, query = [], {"limit": 4, "status": ["PENDING_SUBMIT", "RUNNING"], "since": "1h"}
    await has_count(http, len(ids), status="PENDING_SUBMIT")
    while query.get("cursor", True):
        page = ok(await http.get("/v1/tasks", params=query))
        found.append([task["id"] for task in page["tasks"]])
        query["cursor"] = page["next_cursor"]
    assert found == [ids[:5:-1], ids[5:1:-1], ids[1::-1]]
    assert ok(await http.get("/openapi.json"))["servers"] == [{"url": "/ops"}]


async def test_one_task_is_steered(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator

    await client.pause("acme")
    task = await submit(client, "a")
    ok(await http.post("/v1/tasks/a/pause"), 204)
    await waits_for(client, task, "task_paused")
    ok(await http.post("/v1/tasks/a/resume"), 204)
    await waits_for(client, task, "provider_paused")
    assert ok(await http.post("/v1/tasks/a/change", json={"priority": 7})) == {
        "message": "a: priority 0 → 7"
    }
    assert (await task.get()).priority == 7
    assert ok(await http.post("/v1/tasks/a/cancel", json={"only": ["RUNNING"]})) == {
        "canceled": False
    }
    assert ok(await http.post("/v1/tasks/a/cancel")) == {"canceled": True}
    await reaches(task, Status.CANCELED)

    provider.on_submit.inject(Fault.dropped())
    await client.resume("acme")
    assert ok(await http.post("/v1/tasks/a/retry"))["id"] == "a"
    assert (await task.wait()).status is Status.SUBMIT_UNKNOWN
    assert refusal(await http.post("/v1/tasks/a/retry")) == (409, "may_pay_twice")
    assert refusal(await http.post("/v1/tasks/a/resolve", json={})) == (400, "bad_input")
    ok(await http.post("/v1/tasks/a/resolve", json={"job_id": provider.log.jobs[0].id}))
    assert (await task.wait()).status is Status.SUCCEEDED
    assert provider.log.names == ["a"]
    assert (await client.changes())[0].by == "api@127.0.0.1"


async def test_many_tasks_are_steered(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator

    async def bulk(action, **body):
        return sorted(ok(await http.post(f"/v1/bulk/{action}", json=body))["ids"])

    tasks = [{"handler": "ocr", "id": id, "tenant": id[0], "delay": "1h"} for id in ("x1", "y1")]
    reply = await http.post("/v1/bulk/submit", json={"tasks": [*tasks, {"handler": "orc"}]})
    assert (refusal(reply), reply.json()["done"]) == ((400, "invalid_task"), ["x1", "y1"])
    third = tasks[0] | {"id": "x2", "params": None}  # Null is unset, as for one task.
    assert await bulk("submit", tasks=[*tasks, third]) == ["x1", "x2", "y1"]
    await has_count(http, 3, status="PENDING_SUBMIT")

    for careless in ({}, {"tenant": "x"}, {"filter": {"tennant": "x"}}, {"filter": {"tenant": ""}}):
        assert refusal(await http.post("/v1/bulk/cancel", json=careless)) == (400, "bad_input")
    assert await bulk("change", filter={"tenant": "y"}, to={"priority": 2}) == ["y1"]
    assert (await client.get("y1")).priority == 2
    assert await bulk("cancel", filter={"tenant": "x"}) == ["x1", "x2"]
    await has_count(http, 2, status="CANCELED")
    assert await bulk("retry", filter={"id_prefix": "x2", "status": ["CANCELED"]}) == ["x2"]

    provider.on_submit.inject(Fault.dropped(), times=2)
    for name in ("u1", "u2"):
        await (await submit(client, name)).wait()
    await has_count(http, 2, status="SUBMIT_UNKNOWN")
    first = {"status": ["SUBMIT_UNKNOWN"], "id_prefix": "u1"}
    reply = await http.post("/v1/bulk/retry", json={"filter": first})
    assert refusal(reply) == (409, "may_pay_twice")
    assert await bulk("retry", filter=first, may_pay_twice=True) == ["u1"]
    assert await bulk("resolve", filter={"id_prefix": "u2"}) == ["u2"]
    assert (await client.task("u2").wait()).error.code == "no_job"


async def test_work_on_many_tasks_goes_on_when_its_caller_hangs_up(web, deploy, provider):
    client = await deploy(acme(provider))
    http, tasks = (await web(client)).operator, [{"handler": "ocr", "delay": "1h"}] * 20

    request = asyncio.create_task(http.post("/v1/bulk/submit", json={"tasks": tasks}))
    await until(client.count, interval=0.01)
    request.cancel()

    await has_count(http, 20)


async def test_limits_are_changed_under_the_callers_name(web, deploy, provider):
    name = "acme/eu %"
    client = await deploy({"handlers": {"ocr": provider.handler(name)}})
    http = (await web(client)).operator

    for path, body in {
        f"providers/{segment(name)}/pause": {"reason": "<b>late</b>", "duration": "1h"},
        "limits/rate": {"provider": name, "rate": ["3/s", "9/min"]},
        "limits/account": {"provider": name, "account": "k1", "concurrency": 2},
        "limits/budget": {"provider": name, "budget": "7 tasks/day"},
        "tenants": {"tenants": {"t1": {"quota": 1, "weight": 2, "budget": "4 tasks/day"}}},
        "limits/tenant": {"tenant": "t1", "quota": 5},
    }.items():
        ok(await http.post(f"/v1/{path}", json=body))

    status = ok(await http.get("/v1/status"))
    [seen], [tenant] = status["providers"], [t for t in status["tenants"] if t["name"] == "t1"]
    assert (seen["pause"]["reason"], seen["pause"]["by"]) == ("<b>late</b>", "api@127.0.0.1")
    assert seen["pause"]["until"]
    assert [window["rate"] for window in seen["rate"]] == ["3/s", "9/min"]
    assert [(each["name"], each["concurrency"]) for each in seen["accounts"]] == [("k1", 2)]
    assert [limit["name"] for limit in seen["limits"]] == ["7 tasks/day"]
    assert (tenant["quota"], tenant["weight"], len(tenant["limits"])) == (5, 2, 1)

    ok(await http.post(f"/v1/providers/{segment(name)}/resume"))
    reply = ok(await http.post("/v1/limits/rate", json={"provider": name, "rate": None}))
    assert reply["message"] == f"{name}: rate 3/s, 9/min → no limit"
    ok(await http.post("/v1/tenants", json={"tenants": {"t1": {"weight": 3}}}))
    status = await client.status()
    assert (status.providers[0].pause, status.providers[0].rate) == (None, [])
    assert len(await client.for_tenant("t1").budgets()) == 1
    changes = ok(await http.get("/v1/changes"))
    assert [change["by"] for change in changes] == ["api@127.0.0.1"] * 9


async def test_bad_input_gets_a_code_and_names_its_cause(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator

    def task(fields):
        return f'{{"handler": "ocr", {fields}}}'

    for request, body, status, code, words in [
        ("POST /v1/tasks", "{", 400, "bad_input", "not valid JSON"),
        ("POST /v1/tasks", "[" * 100_000, 400, "bad_input", "body"),
        ("POST /v1/tasks", '{"handler": "orc"}', 400, "invalid_task", "nearest known handler"),
        ("POST /v1/tasks", task('"priorty": 1'), 400, "bad_input", "priorty: unknown key"),
        ("POST /v1/tasks", task('"priority": true'), 400, "bad_input", "priority"),
        ("POST /v1/tasks", task('"id": "\\ud800"'), 400, "bad_input", "id"),
        ("POST /v1/tasks", task('"\\ud800": 1'), 400, "bad_input", "body"),
        ("POST /v1/tasks", task('"at": "2030-01-01T25:00"'), 400, "bad_input", "not a time"),
        ("POST /v1/tasks", task('"params": {"x": NaN}'), 400, "invalid_task", "params.x"),
        ("POST /v1/tasks", task(f'"params": "{"x" * 2**19}"'), 400, "invalid_task", "256 KiB"),
        ("POST /v1/tasks", " " * (4 * 2**20 + 1), 413, "too_large", "4 MiB"),
        ("GET /v1/tasks/b", None, 404, "task_not_found", "'b'"),
        ("GET /v1/tasks/b/events", None, 404, "task_not_found", "'b'"),
        ("GET /v1/tasks/t1/b", None, 404, "not_found", "%2F"),
        ("DELETE /v1/status", None, 405, "method_not_allowed", "Not Allowed"),
        ("GET /v1/tasks?tennant=a", None, 400, "bad_input", "tennant: unknown key"),
        ("GET /v1/tasks?status=done", None, 400, "bad_input", "SUCCEEDED"),
        ("GET /v1/tasks?cursor=5", None, 400, "bad_input", "cursor"),
        ("GET /v1/tasks?limit=1001", None, 400, "bad_input", "1000"),
        ("GET /v1/count?since=2030-01-01T09:00+01:00", None, 400, "bad_input", "%2B"),
        ("GET /v1/tasks/b/wait?timeout=soon", None, 400, "bad_input", "not a duration"),
        ("GET /v1/budgets", None, 400, "bad_input", "tenant"),
        ("POST /v1/providers/acne/pause", None, 400, "bad_input", "'acme'"),
        ("POST /v1/providers/acme/pause", '{"reason": "\\ud800"}', 400, "bad_input", "reason"),
        ("POST /v1/providers/acme/pause", '{"duration": 0}', 400, "bad_input", "longer than 0"),
        ("POST /v1/limits/rate", '{"provider": "acme"}', 400, "bad_input", "rate"),
        ("POST /v1/limits/rate", '{"provider": "acme", "rate": "5 x/s"}', 400, "bad_input", "unit"),
    ]:
        headers = {"Content-Type": "application/json"}
        reply = await http.request(*request.split(), content=body, headers=headers)
        assert refusal(reply) == (status, code), (request, reply.text)
        assert words in reply.json()["error"]["message"]

    # What `curl -d` sends unless it is told otherwise.
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = await http.post("/v1/tasks", content='{"handler": "ocr"}', headers=form)
    assert "Content-Type: application/json" in reply.json()["error"]["message"]

    async def of_unknown_length():
        for _ in range(65):
            yield b" " * 2**16

    assert refusal(await http.post("/v1/tasks", content=of_unknown_length())) == (413, "too_large")
    assert await client.count() == 0


async def test_a_server_that_stops_answers_its_waits_and_ends_its_streams(web, deploy, provider):
    client = await deploy(acme(provider))
    await submit(client, "a", delay="1h")
    http, arrived = (await web(client)).operator, []

    async def authenticate(request):
        arrived.append(request.url.path)
        return await Tokens(TOKEN)(request)

    async with AsyncExitStack() as server:
        app = create_app(client, authenticate=authenticate)
        url = await server.enter_async_context(serving(app, listen("127.0.0.1", 0)))
        paths = ("wait?timeout=1h", "events")
        replies = asyncio.gather(*(http.get(f"{url}/v1/tasks/a/{path}") for path in paths))
        await until(lambda: len(arrived) == 2)
    waited, streamed = await replies

    assert ok(waited)["status"] == "PENDING_SUBMIT"
    assert [event["id"] for event in events(streamed.text)] == ["open"]


async def test_a_stream_says_why_it_ends_early_and_stops_with_its_reader(
    web, deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await submit(client, "a", delay="1h")
    http = (await web(client)).operator

    def watches():
        return [task for task in asyncio.all_tasks() if "anext" in repr(task.get_coro())]

    async with http.stream("GET", "/v1/tasks/a/events"):
        await until(watches)
    await until(lambda: not watches())

    async with http.stream("GET", "/v1/tasks/a/events") as stream:
        gone = AsyncMock(side_effect=Unavailable("Temporal has gone"))
        monkeypatch.setattr("sluicegate.client.task.describe_task", gone)
        last = events((await stream.aread()).decode())[-1]
    assert (last["event"], json.loads(last["data"])["code"]) == ("problem", "unavailable")


async def test_without_a_worker_what_needs_one_is_unavailable(web, deploy, provider):
    config = acme(provider, {"tenants": {}})
    site = await web(await deploy(config, worker=False), authenticate=by_role)
    http = site.http("operator:ann")

    assert refusal(await http.get("/v1/status")) == (503, "unavailable")
    assert ok(await http.post("/v1/tasks", json={"handler": "ocr"}), 201)["handler"] == "ocr"
    for caller, is_told_why in (("operator:ann", True), ("tenant:t1", False)):
        page = await site.http(caller).get("/tasks?handler=ocr")
        assert (page.status_code, "sluicegate worker" in page.text) == (503, is_told_why)


async def test_a_handler_that_does_not_import_is_the_servers_fault(web, deploy):
    client = await deploy({"imports": ["nowhere:Ocr"]}, worker=False)
    site = await web(client, authenticate=by_role)
    for caller, is_told_why in (("operator:ann", True), ("tenant:t1", False)):
        reply = await site.http(caller).post("/v1/tasks", json={"handler": "ocr"})
        assert (refusal(reply), "nowhere" in reply.text) == ((500, "misconfigured"), is_told_why)


def test_replies_are_not_held_back_to_fill_a_packet():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_filters_read_a_time_in_the_files_zone_and_are_bounded(web, deploy, provider):
    client = await deploy(acme(provider) | {"timezone": "Asia/Tokyo"})
    http = (await web(client)).operator
    created = (await (await submit(client, "a", delay="1h")).get()).created_at
    await has_count(http, 1)

    # Read in UTC, this would be nine hours after the task was created.
    since = f"{created.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M}"
    assert ok(await http.get("/v1/count", params={"since": since})) == {"count": 1}
    assert ok(await http.get("/v1/count", params={"ended_since": "1 hour"})) == {"count": 0}
    task = {"handler": "ocr", "at": "2030-01-31 09:00"}
    ok(await http.post("/v1/tasks", json=task | {"id": "b"}), 201)
    ok(await http.post("/v1/bulk/submit", json={"tasks": [task | {"id": "c"}]}))
    for id in "bc":
        assert (await read_request(client.deployment, id)).at == datetime(2030, 1, 31, tzinfo=UTC)
    many = await http.get("/v1/count", params={"status": ["FAILED"] * 1500})
    assert refusal(many) == (400, "bad_input")
