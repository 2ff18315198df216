from dataclasses import replace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from sluicegate.handlers.contract import (
    AccountRejected,
    Job,
    Running,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.fetch import FetchFailed, FetchRefused
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.model.errors import InvalidTask
from tests.handlers.stub import KEY, Answer, acme, load, redirect, submit

DONE = {"state": "done", "output": 42}
BY_URL = {"submit": {"job_id": None, "poll_url": "headers.location"}, "poll": {"path": None}}
UPLOAD = {"encoding": "multipart", "upload": {"file": "{url}"}, "max_upload_bytes": 10}


@pytest.mark.parametrize(
    ("encoding", "sent"),
    [
        ("json", {"text": "é&=", "n": 7, "on": True, "deep": {"a": 1}, "none": None}),
        ("form", {"text": "é&=", "n": "7", "on": "true", "deep": '{"a": 1}'}),
        ("multipart", {"text": "é&=", "n": "7", "on": "true", "deep": '{"a": 1}'}),
    ],
)
async def test_the_parameters_are_the_body(encoding, sent, serve, ctx):
    api = serve({"PUT /v1/jobs": {"id": 17}})
    handler = load(acme(f"{api.url}/v1/", submit={"encoding": encoding, "method": "put"}))
    params = {"text": "é&=", "n": 7, "on": True, "deep": {"a": 1}, "none": None}
    assert await submit(handler, params, ctx) == Submitted("17")
    assert api.requests[0].body == sent
    assert encoding in api.requests[0].headers["Content-Type"]


@pytest.mark.parametrize(
    ("answer", "raised"),
    [
        (Answer(status=429), Throttled),
        *[(Answer(status=status), AccountRejected) for status in (401, 402, 403)],
        *[(Answer({"id": "j"}, status), UnexpectedReply) for status in (408, 499, 500, 503, 504)],
        (redirect("/jobs", 307), UnexpectedReply),
        *[
            (Answer(body), UnexpectedReply)
            for body in ({}, None, [1], {"id": ""}, {"id": {}}, b"{")
        ],
    ],
)
async def test_replies_to_a_submit_that_give_no_job(answer, raised, serve, ctx):
    api = serve({"POST /jobs": answer})
    with pytest.raises(raised, match=f"HTTP {answer.status}"):
        await submit(load(acme(api.url)), {}, ctx)
    assert len(api.requests) == 1


@pytest.mark.parametrize("status", [400, 404, 409, 413, 422])
async def test_other_client_errors_reject_the_task(status, serve, ctx):
    api = serve({"POST /jobs": Answer({"why": "太大"}, status)})
    failed = await submit(load(acme(api.url)), {}, ctx)
    assert failed.message.startswith(f'HTTP {status}: {{"why": "太大"}} (POST {api.url}/jobs)')
    assert (failed.code, failed.misconfigured) == (None, status == 404)


async def test_a_message_is_one_short_line_without_any_part_of_the_key(serve, ctx):
    api = serve({"POST /jobs": Answer(b"\x1b[2J\n" + b"x" * 485 + KEY.encode() * 999, 400)})
    message = (await submit(load(acme(api.url)), {}, ctx)).message
    assert len(message) < 600
    assert message.isprintable()
    assert KEY[:6] not in message


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("2.5", 2.5), ("Tue, 01 Jan 2030 00:01:30 GMT", 90), ("-1", 0), ("soon", None), ("nan", None)],
)
async def test_retry_after(value, seconds, serve, ctx):
    headers = {"Retry-After": value, "Date": "Tue, 01 Jan 2030 00:00:00 GMT"}
    api = serve({"GET /jobs/j": Answer({"state": "busy", "done": 40}, 200, headers)})
    handler = load(acme(api.url, poll={"progress": "body.done", "running": ["busy"]}))
    assert await handler.poll(Job("j"), ctx) == Running(None, 40, seconds, "busy")


async def test_a_result_straight_from_the_submit(serve, ctx):
    api = serve({"POST /jobs": DONE})
    assert await submit(load(acme(api.url)), {}, ctx) == Succeeded(42, "done")


async def test_the_idempotency_header(serve, ctx):
    api = serve({"POST /jobs": Answer(status=409)})
    handler = load(acme(api.url, idempotency_header="Idempotency-Key"))
    with pytest.raises(UnexpectedReply):
        await submit(handler, {}, ctx)
    assert handler.idempotent
    assert api.requests[0].headers["Idempotency-Key"] == ctx.idempotency_key


@pytest.mark.parametrize(
    ("keys", "header", "value"),
    [
        ({}, "Authorization", f"Bearer {KEY}"),
        ({"auth_prefix": "Key"}, "Authorization", f"Key {KEY}"),
        ({"auth_prefix": ""}, "Authorization", KEY),
        ({"auth_header": "X-Api-Key"}, "X-Api-Key", KEY),
    ],
)
async def test_how_the_key_is_sent(keys, header, value, serve, ctx):
    api = serve({"POST /jobs": {"id": "j"}})
    await submit(load(acme(api.url, **keys)), {}, replace(ctx, api_key=f"{KEY}\n"))
    assert api.requests[0].headers[header] == value


async def test_a_key_that_cannot_be_sent_is_not_shown(serve, ctx):
    api = serve()
    with pytest.raises(AccountRejected) as caught:
        await submit(load(acme(api.url)), {}, replace(ctx, api_key=f"{KEY}\nmore"))
    assert KEY not in str(caught.value)
    assert not api.requests


@pytest.mark.parametrize(
    ("call", "params", "complaint"),
    [
        ({"path": "/{model}/jobs"}, {}, "'model' is required"),
        ({"path": "/{model}/jobs"}, {"model": ""}, "'model' is required"),
        ({"headers": {"X-Label": "{label}"}}, {"label": "a\r\nX-Admin: 1"}, "X-Label"),
        ({"path": "/{model}"}, {"model": "x" * 70_000}, "cannot send"),
        ({"body": {"q": "about {topic}"}}, {}, "'topic' is required"),
        (UPLOAD, {}, "needs {url}"),
    ],
)
def test_a_request_that_cannot_be_built_is_refused_before_a_task_exists(call, params, complaint):
    handler = load(acme(submit=call))
    with pytest.raises(InvalidTask, match=complaint):
        handler.check(handler.params_model(**params))


@pytest.mark.parametrize("text", ["..", ".", "../admin", "a/b?c=d#e", "%2e%2e", "{job_id}", "é +&"])
async def test_parameters_and_job_ids_stay_text(text, serve, ctx):
    api = serve()
    calls = [
        {"path": f"/jobs/{name}/x?v=1", "query": {"q": name}, "headers": {"X-Label": name}}
        for name in ("{name}", "{job_id}")
    ]
    handler = load(acme(api.url, submit=calls[0], poll=calls[1]))
    for call in (submit(handler, {"name": text}, ctx), handler.poll(Job(text), ctx)):
        with pytest.raises(UnexpectedReply, match="no such route"):
            await call
        target = urlsplit(api.requests[-1].target)
        assert [unquote(part) for part in target.path.split("/")] == ["", "jobs", text, "x"]
        assert not {".", ".."} & set(target.path.split("/"))
        assert parse_qs(target.query) == {"v": ["1"], "q": [text]}
        assert api.requests[-1].headers["X-Label"].encode("latin-1").decode() == text


@pytest.mark.parametrize("answer", [Answer(DONE, 500), Answer(DONE, 400), {}, redirect("/jobs/j")])
async def test_an_odd_reply_to_a_poll_never_ends_the_job(answer, serve, ctx):
    api = serve({"GET /jobs/j": answer})
    with pytest.raises(UnexpectedReply):
        await load(acme(api.url)).poll(Job("j"), ctx)


async def test_statuses_need_not_be_strings(serve, ctx):
    api = serve({"GET /jobs/j": {"state": True, "output": 1}, "GET /jobs/k": {"state": False}})
    handler = load(acme(api.url, poll={"succeeded": [True], "running": [False]}))
    assert await handler.poll(Job("j"), ctx) == Succeeded(1, "true")
    assert await handler.poll(Job("k"), ctx) == Running(provider_status="false")


async def test_without_a_poll_path_the_job_id_is_the_poll_url(serve, ctx):
    link = "/status/j%201?sig=a%2fb+c"
    api = serve({"POST /jobs": redirect(link, 202), "GET /status/j%201": DONE})
    api.routes["DELETE /jobs/j%201"] = {}
    handler = load(acme(api.url, **BY_URL, cancel={"method": "DELETE", "path": "/jobs/{job_id}"}))
    job = Job((await submit(handler, {}, ctx)).job_id)
    assert job.id == api.url + link
    assert (await handler.poll(job, ctx)).result == 42
    assert api.requests[1].target == link
    await handler.cancel(job, ctx)
    assert api.requests[2].route == "DELETE /jobs/j%201"
    with pytest.raises(ValueError, match="whole poll URL"):
        await handler.poll(Job("j 1"), ctx)


@pytest.mark.parametrize("way", ["poll_url", "redirect", "result_url"])
async def test_another_origin_gets_no_credential_and_nothing_from_the_table(way, serve, ctx):
    other = serve({"GET /there": DONE})
    there = f"{other.url}/there"
    api = serve({"GET /jobs/j": redirect(there), "GET /jobs/k": {"state": "done", "url": there}})
    poll = {"headers": {"X-Secret": "hush"}, "query": {"secret": "hush"}}
    if way == "result_url":
        poll["result_url"] = "body.url"
    handler = load(acme(api.url, poll=poll, auth_header="X-Api-Key"))
    job = {"poll_url": Job("j", {"poll_url": there}), "redirect": Job("j"), "result_url": Job("k")}
    assert (await handler.poll(job[way], ctx)).result == 42
    [request] = other.requests
    assert request.target == "/there"
    assert not {"X-Api-Key", "X-Secret", "Authorization"} & set(request.headers)


async def test_a_redirect_within_the_origin_keeps_the_credential(serve, ctx):
    api = serve({"GET /jobs/j": redirect("/moved"), "GET /moved": DONE})
    assert (await load(acme(api.url)).poll(Job("j"), ctx)).result == 42
    assert api.requests[1].headers["Authorization"] == f"Bearer {KEY}"


async def test_a_reply_cannot_send_the_worker_to_another_private_host(serve, ctx):
    other = serve({"GET /there": DONE})
    api = serve({"GET /jobs/j": redirect(f"http://localhost:{other.server_port}/there")})
    with pytest.raises(FetchRefused, match="allow_private_urls"):
        await load(acme(api.url)).poll(Job("j"), ctx)
    assert not other.requests


async def test_a_result_file_over_the_cap_has_its_own_code(serve, ctx):
    other = serve({"GET /big": Answer(headers={"Content-Length": 2**40})})
    api = serve({"GET /jobs/j": {"state": "done", "url": f"{other.url}/big"}})
    handler = load(acme(api.url, poll={"result_url": "body.url"}))
    assert (await handler.poll(Job("j"), ctx)).code == "result_too_large"


async def test_a_cancel_is_repeated_only_if_another_try_could_work(serve, ctx):
    api = serve()
    handler = load(acme(api.url, cancel={"path": "/stop/{job_id}"}))
    for status in (204, 405, 409):
        api.routes["POST /stop/j"] = Answer(status=status)
        await handler.cancel(Job("j"), ctx)
    for status, raised in [
        (429, Throttled),
        (401, AccountRejected),
        (404, UnexpectedReply),
        (503, UnexpectedReply),
    ]:
        api.routes["POST /stop/j"] = Answer(status=status)
        with pytest.raises(raised):
            await handler.cancel(Job("j"), ctx)


@pytest.mark.parametrize(
    ("answer", "allowed", "raised", "complaint"),
    [
        (Answer(b"ok"), False, InvalidTask, "private"),
        (Answer(b"x" * 11), True, InvalidTask, "limit of 10 bytes"),
        (Answer(status=403), True, InvalidTask, "HTTP 403"),
        (Answer(status=503), True, FetchFailed, "HTTP 503"),
    ],
)
async def test_an_upload_is_fetched_in_prepare(answer, allowed, raised, complaint, serve, ctx):
    api, store = serve(), serve({"GET /a.pdf": answer})
    handler = load(acme(api.url, submit=UPLOAD), allow_private_urls=allowed)
    with pytest.raises(raised, match=complaint):
        await handler.prepare(handler.params_model(url=f"{store.url}/a.pdf"), ctx)
    assert not api.requests
