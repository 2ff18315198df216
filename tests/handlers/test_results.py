"""A job has ended well, and its result is late, empty, refused, in pages or unusable."""

import pytest

from sluicegate import AccountRejected, Failed, Job, NoResult, Succeeded, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from tests.handlers.stub import Answer, acme, in_turn, load, submit

DONE = {"state": "done"}
APART = {"result_path": "/result"}
PAGED = {"next_page": "body.next"}


@pytest.fixture
def collect(serve, ctx):
    async def collect(polled, routes=(), poll=(), **keys):
        api = serve({"GET /jobs/j": polled, **dict(routes)})
        return await load(acme(api.url, poll=poll, **keys)).poll(Job("j"), ctx)

    return collect


@pytest.mark.parametrize("output", [None, "", [], {}])
async def test_an_empty_result_is_none_unless_it_is_allowed(output, collect):
    polled = DONE | {"output": output, "message": "filtered"}
    answer = await collect(polled)
    assert (type(answer), answer.cause) == (NoResult, None)
    assert answer.message.startswith("the job ended without a result: filtered")
    assert await collect(polled, poll={"allow_empty": True}) == Succeeded(output, "done")


@pytest.mark.parametrize("output", [0, False, {"matches": []}])
async def test_a_small_result_is_not_an_empty_one(output, collect):
    assert await collect(DONE | {"output": output}) == Succeeded(output, "done")


@pytest.mark.parametrize("request_kind", ["json", "video"])
async def test_a_table_that_the_expression_builds_around_nothing_is_empty(request_kind, collect):
    answer = await collect(DONE, poll={"result": "{files: [body.url][?@]}"}, request=request_kind)
    assert isinstance(answer, NoResult)
    assert "no 'url', only state" in answer.message


@pytest.mark.parametrize("status", [400, 403, 404, 410, 422])
async def test_a_refused_result_carries_the_providers_words(status, collect):
    answer = await collect(DONE, {"GET /result": Answer({"detail": "bad image"}, status)}, APART)
    assert (type(answer), answer.cause) == (NoResult, None)
    assert "bad image" in answer.message


@pytest.mark.parametrize(
    ("status", "cause"), [(503, UnexpectedReply), (429, Throttled), (401, AccountRejected)]
)
async def test_a_passing_error_is_the_cause(status, cause, collect):
    answer = await collect(DONE, {"GET /result": Answer(status=status)}, APART)
    assert isinstance(answer.cause, cause)


async def test_a_result_that_is_cut_short_is_a_passing_error(collect):
    cut = Answer(b"{", headers={"Content-Length": 50})
    assert (await collect(DONE, {"GET /result": cut}, APART)).cause


async def test_a_result_that_is_not_json_names_the_setting(collect):
    answer = await collect(DONE, {"GET /result": Answer(b"# Title")}, APART)
    assert "result_format" in answer.message


async def test_a_new_poll_gives_a_new_link(serve, ctx):
    store = serve({"GET /old": Answer(b"expired", 403), "GET /new": {"output": 1}})
    links = [DONE | {"url": f"{store.url}/{name}"} for name in ("old", "new")]
    api = serve({"GET /jobs/j": in_turn(DONE, *links)})
    handler = load(acme(api.url, poll={"result_url": "body.url"}))
    assert "poll.result_url" in (await handler.poll(Job("j"), ctx)).message
    refused = await handler.poll(Job("j"), ctx)
    assert refused.cause is None
    assert "trusted_origins" in refused.message
    assert (await handler.poll(Job("j"), ctx)).result == 1


async def test_an_empty_result_straight_from_the_submit_is_no_success(serve, ctx):
    api = serve({"POST /jobs": in_turn(DONE | {"output": []}, DONE | {"task": "j"})})
    assert (await submit(load(acme(api.url)), {}, ctx)).code == "no_result"
    # This reply has no place for a result, so it may well have created a job.
    for allowed in (True, False):
        with pytest.raises(UnexpectedReply, match="only state, task"):
            await submit(load(acme(api.url, poll={"allow_empty": allowed})), {}, ctx)


@pytest.mark.parametrize(
    ("outputs", "expression", "whole"),
    [
        ([[1], [], [2, 3]], "body.output", [1, 2, 3]),
        (["a", "a", "c"], "body.output", "a\na\nc"),
        (["a", "a", "c"], "{text: body.output}", {"text": "a\na\nc"}),
        ([[1], [2], [3]], "body", {"state": "done", "output": [1, 2, 3], "next": None}),
    ],
)
async def test_pages_are_joined(outputs, expression, whole, collect):
    links = ["/2", "/3", None]
    first, second, third = (
        DONE | {"output": o, "next": n} for o, n in zip(outputs, links, strict=True)
    )
    busy = Answer(status=429, headers={"Retry-After": "0"})
    routes = {"GET /2": in_turn(busy, second), "GET /3": third}
    assert (await collect(first, routes, PAGED | {"result": expression})).result == whole


async def test_pages_by_token_and_by_link_header(collect):
    def page(request):
        token = request.body.get("after") or request.target.partition("after=")[2]
        return DONE | ({"output": [2]} if token == "t2" else {"output": [1], "next": "t2"})

    by_token = PAGED | {"page_param": "after"}
    assert (await collect(page, poll=by_token)).result == [1, 2]
    posted = by_token | {"method": "POST", "body": {"id": "{job_id}"}}
    assert (await collect(None, {"POST /jobs/j": page}, posted)).result == [1, 2]
    assert "page_param" in (await collect(page, poll=PAGED)).message

    linked = Answer(DONE | {"output": [1]}, headers={"Link": '</2>; rel="next"'})
    answer = await collect(linked, {"GET /2": {"output": [2]}}, {"next_page": "links.next"})
    assert answer.result == [1, 2]


async def test_false_is_no_next_page(collect):
    first, last = DONE | {"output": [1], "more": True, "next": "/2"}, {"output": [2], "more": False}
    answer = await collect(first, {"GET /2": last}, {"next_page": "body.more && body.next"})
    assert answer.result == [1, 2]


async def test_a_status_that_is_taken_for_a_failure_keeps_its_report(collect):
    answer = await collect({"state": "expired", "n": 0}, poll={"usage": {"pages": "body.n"}})
    assert (type(answer), answer.usage) == (Failed, {"pages": 0})


@pytest.mark.parametrize(
    ("second", "kind"),
    [
        (Answer(status=404), NoResult),
        (Answer(status=503), NoResult),
        ({"error": "try later"}, NoResult),
        ({"output": [2], "next": "/2"}, Failed),
        ({"output": ["x" * 170]}, Failed),
    ],
)
async def test_some_of_the_pages_are_never_a_success(second, kind, collect):
    first = DONE | {"output": [1], "next": "/2"}
    assert isinstance(await collect(first, {"GET /2": second}, PAGED, max_reply_bytes=200), kind)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (b"[" * 300 + b"]" * 300, "nested"),
        (b"[" * 100_000 + b"]" * 100_000, "nested"),
        (rb'{"\ud800": 1}', "surrogate"),
        (b"[" + b"9" * 5000 + b"]", "digits"),
    ],
    ids=["deep", "deeper", "key", "number"],
)
async def test_a_result_that_cannot_be_stored_ends_the_job_with_the_cause(output, cause, collect):
    answer = await collect(Answer(b'{"state": "done", "output": ' + output + b"}"))
    assert (type(answer), answer.code) == (Failed, "no_result")
    assert cause in answer.message


async def test_a_reply_too_large_to_keep_does_not_cost_a_document_its_text(collect):
    polled = DONE | {"text": "short", "layout": "x" * 65 * 2**20}
    answer = await collect(polled, poll={"result": "{text: body.text}"}, request="ocr")
    assert (answer.result.text, answer.result.raw) == ("short", None)
