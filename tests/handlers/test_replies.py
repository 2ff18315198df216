"""What statuses, error codes and references mean, and what the messages about them say."""

from dataclasses import replace

import httpx
import pytest

from sluicegate import AccountRejected, Failed, Job, NoResult, Running, Submitted, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.model.errors import ConfigError
from sluicegate.testing import SimulatedProvider
from tests.handlers.stub import KEY, Answer, acme, load, redirect, submit


@pytest.fixture
def poll(serve, ctx):
    async def poll(answer, **table):
        return await load(acme(serve({"GET /jobs/j": answer}).url, **table)).poll(Job("j"), ctx)

    return poll


@pytest.fixture
def send(serve, ctx):
    return lambda answer, **table: submit(
        load(acme(serve({"POST /jobs": answer}).url, **table)), {}, ctx
    )


async def test_a_status_is_compared_without_regard_to_case(poll):
    answer = await poll({"state": "DONE", "output": 1}, poll={"succeeded": ["Done"]})
    assert (answer.result, answer.provider_status) == (1, "DONE")


@pytest.mark.parametrize(
    "status", ["expired", "Cancelled", "FAILED", "TimedOut", "timed-out", "JOB_STATE_FAILED"]
)
async def test_an_unlisted_status_that_means_the_end_fails_the_job(status, poll):
    failed = await poll({"state": status, "message": "too old"})
    assert isinstance(failed, Failed)
    assert failed.message.startswith(f"too old; the status {status!r} is not in")
    listed = await poll({"state": status}, poll={"running": [status]})
    assert listed == Running(provider_status=status)


async def test_an_unlisted_success_frees_the_slot_and_names_the_list(poll):
    answer = await poll({"state": "completed", "output": 1})
    assert isinstance(answer, NoResult)
    assert "'completed' is not in poll.succeeded" in answer.message


@pytest.mark.parametrize("status", ["cancelling", "retrying_after_error", "upload_complete", "7"])
async def test_any_other_unlisted_status_is_running_with_a_warning(status, poll):
    assert f"{status!r} is not in" in (await poll({"state": status})).warning


async def test_a_plainly_running_status_is_named_only_if_the_table_lists_others(poll):
    assert (await poll({"state": "queued"})).warning is None
    assert "'queued'" in (await poll({"state": "queued"}, poll={"running": ["busy"]})).warning


ERRORS = {"code": "body.code", "throttled": ["queue_full", 529], "rejected": ["bad", "500"]}


@pytest.mark.parametrize(
    ("answer", "raised"),
    [
        (Answer({"code": "queue_full"}, 503), Throttled),
        (Answer({"code": "queue_full", "id": "j"}), Throttled),
        (Answer(b"<html>", 529), Throttled),
        (Answer({"code": "other"}, 503), UnexpectedReply),
        (Answer(status=500), UnexpectedReply),
    ],
)
async def test_listed_codes_and_statuses(answer, raised, send):
    with pytest.raises(raised):
        await send(answer, errors=ERRORS)


async def test_a_code_wins_over_a_listed_status(send):
    assert isinstance(await send(Answer({"code": "bad"}, 529), errors=ERRORS), Failed)


@pytest.mark.parametrize("errors", [{"code": "status"}, {}])
async def test_statuses_alone_can_be_listed(errors, send):
    with pytest.raises(Throttled):
        await send(Answer(status=503), errors=errors | {"throttled": [503]})


async def test_a_server_error_listed_as_lost_says_nothing_about_a_submit(send, poll):
    assert (await poll(Answer(status=500), errors={"lost": [500]})).code == "job_lost"
    with pytest.raises(UnexpectedReply):
        await send(Answer(status=500), errors={"lost": [500]})


async def test_the_code_of_a_failed_job_does_not_keep_it_polled(poll):
    assert isinstance(await poll({"state": "error", "code": "queue_full"}, errors=ERRORS), Failed)


async def test_retry_after_in_milliseconds(send):
    with pytest.raises(Throttled) as caught:
        await send(Answer(status=429, headers={"retry-after-ms": "1500", "Retry-After": "2"}))
    assert caught.value.retry_after == 1.5


@pytest.mark.parametrize(
    ("answer", "misconfigured"),
    [
        (Answer(status=404), True),
        (Answer(status=405), True),
        (Answer({"error": {"code": "model_not_found"}}, 400), True),
        (Answer({"message": "The model `m` does not exist"}, 400), True),
        (Answer({"message": "the file is too large"}, 400), False),
        (Answer({"code": "bad"}, 404), False),
    ],
)
async def test_a_rejection_that_blames_the_configuration(answer, misconfigured, send):
    assert (await send(answer, errors=ERRORS)).misconfigured is misconfigured


@pytest.mark.parametrize(
    "id",
    [b"NaN", b"1e999", b"true", b"9" * 5000, rb'"\ud800"', b'"' + b"x" * 10**6 + b'"'],
    ids=len,
)
async def test_an_unusable_job_id_is_not_tracked(id, send):
    with pytest.raises(UnexpectedReply, match="job id") as caught:
        await send(Answer(b'{"id": ' + id + b"}"))
    assert len(str(caught.value).encode()) < 1500


async def test_a_job_id_is_kept_whatever_else_its_reply_holds(send):
    odd = b'{"id": "j", "a": NaN, "b": ' + b"9" * 5000 + rb', "\ud800": 1}'
    assert await send(Answer(odd)) == Submitted("j")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"task_id": "j", "eta": 3}, "submit.job_id = 'body.id' .* no 'id', only task_id, eta"),
        ([{"id": "j"}], "a list in place of a table"),
        (redirect("/status/7?sig=hush", 202), r"location header points to /status/7 \(POST"),
        (redirect("https://new.test/jobs", 301), "check base_url.* points to https://new.test"),
        (Answer(b"<style>p{}</style><h1>Sign in</h1>"), r"not JSON\): HTTP 200: Sign in \(POST"),
    ],
)
async def test_a_message_shows_what_to_correct(answer, said, send):
    with pytest.raises(UnexpectedReply, match=said):
        await send(answer)


async def test_a_wrong_status_expression_is_named_with_the_keys_that_exist(poll):
    with pytest.raises(UnexpectedReply, match=r"^poll.status .*only phase.*\(GET http.*/jobs/j\)"):
        await poll({"phase": "done"})


async def test_a_connection_error_keeps_its_type_and_names_the_request(ctx):
    with SimulatedProvider() as provider:
        provider.down()
        with pytest.raises(httpx.ConnectError, match=f"POST {provider.url}/jobs"):
            await submit(load(provider.handler()), {}, ctx)


async def test_a_refused_key_stops_the_account_only_if_it_was_sent(serve, ctx):
    other = serve({"GET /there": Answer(status=401)})
    api = serve({"GET /jobs/j": Answer(status=401)})
    handler = load(acme(api.url))
    with pytest.raises(AccountRejected, match=r"^the provider refuses the key"):
        await handler.poll(Job("j"), ctx)
    with pytest.raises(UnexpectedReply, match="api_key_env"):
        await handler.poll(Job("j"), replace(ctx, api_key=None))
    with pytest.raises(UnexpectedReply, match=f"withheld from {other.url}.*trusted_origins"):
        await handler.poll(Job("j", {"poll_url": f"{other.url}/there"}), ctx)


async def test_a_trusted_origin_gets_the_key(serve, ctx):
    other = serve({"GET /there": {"state": "done", "output": 1}})
    api = serve({"GET /jobs/j": redirect(f"{other.url}/there")})
    assert (await load(acme(api.url, trusted_origins=[other.url])).poll(Job("j"), ctx)).result == 1
    assert other.requests[0].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("origin", ["a.test", "https://a.test/v1", "https://*.a.test"])
def test_a_trusted_origin_is_exactly_one_origin(origin):
    with pytest.raises(ConfigError, match="trusted_origins"):
        load(acme(trusted_origins=[origin]))


async def test_a_job_id_can_keep_its_slashes_but_cannot_climb(serve, ctx):
    api = serve({"GET /v1/models/m%3F/operations/7": {"state": "running"}})
    handler = load(acme(api.url, poll={"path": "/v1/{+job_id}"}))
    assert isinstance(await handler.poll(Job("models/m?/operations/7"), ctx), Running)
    for id in ("../admin", "a/../../admin", "a\\..\\b"):
        with pytest.raises(ValueError, match="cannot be part of a path"):
            await handler.poll(Job(id), ctx)
    assert len(api.requests) == 1


async def test_any_call_can_use_the_tasks_own_placeholders(serve, ctx):
    api = serve({"POST /jobs": {"id": "j"}, "GET /jobs/j": {"state": "running"}})
    query = {"task": "{task_id}", "key": "{idempotency_key}", "hook": "{callback_url}"}
    handler = load(acme(api.url, submit={"query": query}, poll={"query": query}))
    await submit(handler, {"n": 1}, ctx)
    await submit(handler, {"task_id": "mine"}, ctx)
    await handler.poll(Job("j"), ctx)
    assert api.requests[0].body == {"n": 1}
    queries = [request.target.partition("?")[2] for request in api.requests]
    assert queries == [f"task={id}&key=once-1" for id in ("t1", "mine", "t1")]


async def test_a_cancel_that_polls_first_fetches_no_result_and_waits_for_a_late_job(serve, ctx):
    api = serve({"GET /jobs/j": Answer(status=404), "POST /stop/j": {}})
    cancel = {"path": "/stop/{job_id}", "when": ["queued"]}
    handler = load(acme(api.url, cancel=cancel, poll={"result_path": "/results/{job_id}"}))
    with pytest.raises(UnexpectedReply):
        await handler.cancel(Job("j"), ctx)
    for state in ("done", "QUEUED"):
        api.routes["GET /jobs/j"] = {"state": state}
        await handler.cancel(Job("j"), ctx)
    assert [request.route for request in api.requests] == ["GET /jobs/j"] * 3 + ["POST /stop/j"]


@pytest.mark.parametrize(("path", "params"), [("/jobs", {"model": "m"}), ("/{to}", {"to": "jobs"})])
async def test_a_model_or_path_that_the_task_chose_says_nothing_of_the_configuration(
    path, params, serve, ctx
):
    url = serve({"POST /jobs": Answer({"message": "no such model"}, 404)}).url

    failed = await submit(load(acme(url, submit={"path": path})), params, ctx)

    assert "no such model" in failed.message
    assert not failed.misconfigured
