"""A request has a stated size, and one past it is refused before a route looks at it."""

import json

import pytest
from pydantic import ValidationError

from sluicegate.client.actions.controls import SetTenants
from sluicegate.client.actions.tasks import Cancel
from sluicegate.web.api.actions import body_of
from sluicegate.web.api.bulk import SubmitMany
from tests.tasks import acme
from tests.web.support import by_role, ok, refusal

JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture
async def site(web, deploy, provider):
    return await web(await deploy(acme(provider)), authenticate=by_role, prefix="/mounted")


def keys(count, value=0):
    return {f"{number:x}": value for number in range(count)}


async def test_a_huge_list_is_refused_without_being_parsed(site, monkeypatch):
    http, loads, parsed = site.http("tenant:t1"), json.loads, []

    def recording(text, **options):
        parsed.append(len(text))
        return loads(text, **options)

    # Stopping `tracemalloc` beside a worker's native threads can crash Python 3.11.
    monkeypatch.setattr(json, "loads", recording)
    for item in (b"0", b"[]", b'""'):
        body = b'{"only": [%s]}' % b",".join([item] * 1_300_000)
        reply = await http.post("/v1/tasks/a/cancel", content=body, headers=JSON)
        assert refusal(reply) == (400, "bad_input")
        assert "more than 350,000 keys and values" in reply.text
        assert max(parsed) < len(body)


async def test_each_limit_is_named_when_a_body_is_past_it(site):
    http, task = site.http("operator:ann"), {"handler": "ocr"}
    deep = json.loads("[" * 101 + "]" * 101)
    for path, body, words in [
        ("/v1/tasks/a/cancel", {"only": [0] * 1001}, "body.only: a list may have at most 1,000"),
        ("/v1/bulk/cancel", {"filter": {"status": ["FAILED"] * 1500}}, "at most 100 items"),
        ("/v1/tasks", keys(300_000), "350,000 keys and values"),
        ("/v1/tasks", keys(10_001), "at most 10,000 keys"),
        ("/v1/tenants", {"tenants": {"params": keys(10_001)}}, "at most 10,000 keys"),
        ("/v1/tenants", {"tenants": keys(10_000, keys(10))}, "more than 100,000 values"),
        ("/v1/tasks", task | {"timeout": "1" * 40_000}, "body.timeout: a text may have"),
        ("/v1/tasks", task | {"timeout": 10**400}, "body.timeout: the number is too large"),
        ("/v1/tasks", task | {"params": deep}, "100 levels"),
        ("/v1/tasks", task | {"usage": deep}, "100 levels"),
        ("/v1/tasks", task | {"metadata": {"\ud800": 1}}, "body.metadata: has text that is not"),
        ("/v1/tasks", task | {"params": [{"a": ["\udc00"]}]}, "not valid Unicode"),
        ("/v1/tenants", {"tenants": {"\ud800": None}}, "not valid Unicode"),
        ("/codec/decode", {"payloads": [{}] * 1001}, "at most 1,000 items"),
        ("/codec/decode", {"payloads": [{"metadata": keys(21, "")}]}, "20 keys"),
    ]:
        reply = await http.post(path, content=json.dumps(body), headers=JSON)
        assert refusal(reply) == (400, "bad_input"), reply.text
        assert words in reply.text

    unescaped = '{"handler": "ocr", "metadata": {"\ud800": 1}}'
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be"):
        body = unescaped.encode(encoding, "surrogatepass")
        assert refusal(await http.post("/v1/tasks", content=body, headers=JSON))[0] == 400
    assert await site.client.count() == 0


async def test_queries_and_forms_have_limits_too(site):
    http = site.http("tenant:t1")
    for path in ("/v1/tasks?", "/v1/count?", "/tasks?"):
        assert refusal(await http.get(path + "status=FAILED&" * 1500)) == (400, "bad_input")
    assert refusal(await http.get("/v1/tasks/" + "a" * 40_000)) == (400, "bad_input")
    ok(await http.get("/v1/tasks?" + "&".join(["status=FAILED"] * 50)))

    await site.client.for_tenant("t1").submit("ocr", id="a", delay="1h")
    for form, words in [
        ("a=1&" * 100, "more than 100 fields"),
        ("confirmation=" + "%" * 400_000, "escaped characters"),
        ("priority=" + "1" * 40_000, "longer than 32 KiB"),
    ]:
        page = await http.post("/tasks/a/cancel", content=form, headers=FORM)
        assert (page.status_code, words in page.text) == (400, True)
    page = await http.post("/tasks/a/cancel", files={"a": b"1"})
    assert (page.status_code, "multipart" in page.text) == (400, True)

    large = {"confirmation": "x" * 100_000}
    assert (await site.stranger.post("/sign-in", data=large)).status_code == 401


async def test_the_largest_requests_that_are_documented_fit(site):
    http = site.http("operator:ann")
    dense = {"params": {"x": [0] * 131_000}, "metadata": keys(20_000), "delay": "1h"}
    ok(await http.post("/v1/tasks", json={"handler": "ocr", "id": "a"} | dense), 201)

    # These two are wrong only in their last item, so that they start no long work.
    plan = {"quota": 1, "weight": 1, "budget": ["1 a/day", "1 b/day"], "over_budget": "wait"}
    plans = keys(9999, plan | {"timezone": "UTC"}) | {"last": {"quota": "x"}}
    assert "tenants.last.quota" in (await http.post("/v1/tenants", json={"tenants": plans})).text
    tasks = [{"handler": "ocr", "params": keys(100)}] * 999 + [{}]
    assert "tasks.999.handler" in (await http.post("/v1/bulk/submit", json={"tasks": tasks})).text

    confirmation = {"confirmation": ('{[",\\' + "x" * 95) * 35_000}
    reply = await http.post("/v1/bulk/cancel", json=confirmation)
    assert "not one that a preview of cancel gave" in reply.text
    page = await http.post("/many/cancel", data={"confirmation": "x" * 3_500_000})
    assert "not one that a preview of cancel gave" in page.text


def test_validation_stops_at_the_first_faulty_item():
    for model, body in [
        (body_of(Cancel, "Cancel"), {"only": [0] * 50}),
        (body_of(SetTenants, "Plans"), {"tenants": keys(50, {"quota": "x"})}),
        (SubmitMany, {"tasks": [{}] * 50}),
    ]:
        with pytest.raises(ValidationError) as raised:
            model.model_validate(body)
        assert raised.value.error_count() == 1
