"""Requests that buy nothing: looking a job up by our reference, and probing the provider."""

from uuid import uuid4

from sluicegate.handlers.contract import Context, Submitted
from sluicegate.handlers.http.endpoint import Endpoint
from sluicegate.handlers.http.expressions import mismatch, reaches_an_item, search
from sluicegate.handlers.http.jobs import named_job, why_no_job
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import Call, EndpointTable, Find, HttpTable
from sluicegate.handlers.http.templates import Values, placeholders


def check_reference(call: Find, values: Values) -> None:
    """A look-up that left its reference out would list other tasks' jobs."""
    needed = call.placeholders - {"callback_url"} or call.placeholders
    if missing := [name for name in needed if values.get(name) in (None, "")]:
        raise ValueError(f"find needs a value for {{{min(missing)}}}")


async def find(
    table: HttpTable, endpoint: Endpoint, values: Values, ctx: Context
) -> Submitted | None:
    call, errors = table.find, table.errors
    assert call
    check_reference(call, values)
    reply = await endpoint.follow(endpoint.build(call, values), ctx)
    refusal = reply.refusal(errors)
    if refusal == "lost":
        # Where the reference is not in the path, a 404 more likely means that the path is wrong.
        if reply.trusted and (reply.listed(errors) or placeholders(call.path)):
            return None
        raise UnexpectedReply(
            "find.path seems to be wrong; if this is how the provider says that there is no such "
            f"job, list its code or status in errors.lost: {reply}"
        )
    if refusal or not reply.response.is_success:
        raise reply.error("the look-up failed", errors)
    if job := named_job(reply, call, table.poll):
        return job
    if _says_none(reply, call):
        return None
    reason = why_no_job(reply, "find", call, table.poll)
    raise UnexpectedReply(f"the look-up gave neither a job nor a clear no, since {reason}: {reply}")


def _says_none(reply: Reply, call: Find) -> bool:
    """Whether the reply has the expected shape, with an empty list or null in a job's place."""
    if reply.response.status_code == 204:
        return True
    if reply.response.status_code != 200 or "body" not in reply.document:
        return False
    document = reply.document
    return not _reports_an_error(document["body"]) and all(
        not mismatch(expression, document)
        and search(expression, document) in (None, [])
        and not reaches_an_item(expression, document)
        for expression in (call.job_id, call.poll_url)
        if expression
    )


def _reports_an_error(body: object) -> bool:
    """Many providers answer an error with HTTP 200 and `"data": null`."""
    if not isinstance(body, dict):
        return False
    return False in (body.get("success", True), body.get("ok", True)) or any(
        body.get(key) and str(body[key]).lower() not in ("0", "200", "ok", "success")
        for key in ("error", "errors", "code", "error_code")
    )


async def probe(call: Call | None, table: EndpointTable, endpoint: Endpoint, ctx: Context) -> None:
    """Ask about a job that does not exist, or without a `call` for `base_url` itself.

    Any answer will do that shows the provider at work.
    """
    made_up = dict.fromkeys(call.placeholders, str(uuid4())) if call else {}
    request = endpoint.build(call or Call(method="GET"), {**made_up, **table.defaults})
    reply = await endpoint.send(request, ctx)
    listed, status = reply.listed(table.errors), reply.response.status_code
    # A server that only takes POST may answer 501, and always will.
    down = reply.response.is_server_error and status != 501 and listed != "lost"
    # A 403 may only mean that the made-up job is not ours, and `base_url` may refuse everybody.
    refused = call and reply.key_sent and (listed == "account_rejected" or status in (401, 402))
    if down or refused:
        raise reply.error("the provider is still down", table.errors)
