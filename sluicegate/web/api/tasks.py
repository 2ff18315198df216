"""Routes for one task, and for finding tasks."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from contextlib import suppress
from typing import Annotated, TypeVar

from fastapi import Depends, Header, HTTPException, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from sluicegate.model.errors import SluicegateError, WaitTimeout
from sluicegate.model.records import Record, TaskPage
from sluicegate.model.reports import Explanation
from sluicegate.model.units import parse_duration
from sluicegate.web.api import shapes
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import Anyone, Operator, OperatorOrTenant
from sluicegate.web.errors import Forbidden, describe
from sluicegate.web.hiding import seen_by

T = TypeVar("T")

router = new_router("tasks")

_TASK = "/tasks/{id:segment}"
_LONGEST_WAIT = 60
_LAST_EVENT = "final"
_ERROR_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}


@router.post(
    "/tasks",
    status_code=201,
    responses={200: {"model": Record, "description": "The id was known: this is its task"}},
)
async def submit(
    body: shapes.NewTask, response: Response, view: View, caller: OperatorOrTenant
) -> Record:
    """Create a task. With an `id`, the request is safe to repeat."""
    # With these a tenant could jump the line, use another's key, or get round a limit or budget.
    if caller.role == "tenant" and (
        body.priority > 0 or body.account or body.provider or body.usage
    ):
        raise Forbidden("a tenant may not set account, provider, usage or a priority above 0")
    task = await view.submit(body.handler, body.params, **body.arguments("handler", "params"))
    response.status_code = 201 if task.created else 200
    return await task.get()


@router.get("/tasks")
async def page(query: Annotated[shapes.PageQuery, Query()], view: View, caller: Anyone) -> TaskPage:
    """List tasks: the unfinished first, then the latest to end."""
    found = await view.page(**query.arguments())
    found.tasks = [seen_by(caller, task) for task in found.tasks]
    return found


@router.get("/count")
async def count(query: Annotated[shapes.Filter, Query()], view: View) -> shapes.Counted:
    """Count tasks."""
    return shapes.Counted(count=await view.count(**query.arguments()))


@router.get(_TASK)
async def get(id: str, view: View, caller: Anyone) -> Record:
    """The task's record as it is now."""
    return seen_by(caller, await view.get(id))


@router.get(f"{_TASK}/wait")
async def wait(
    id: str,
    request: Request,
    view: View,
    caller: Anyone,
    timeout: Annotated[str, Query(description="A duration. Over 60 s counts as 60 s.")] = "30s",
) -> Record:
    """The record once the task has ended, or as it is after `timeout`. Look at its status."""
    record, seconds = None, min(parse_duration(timeout), _LONGEST_WAIT)
    with suppress(WaitTimeout):
        record = await _unless_closing(request, view.task(id).wait(seconds))
    return seen_by(caller, record or await view.get(id))


async def _begin_watch(
    id: str, view: View, last_event_id: Annotated[str, Header(include_in_schema=False)] = ""
) -> tuple[Record, AsyncIterator[Record]]:
    """Take the first record before the reply begins, while an error can still be its status."""
    records = view.task(id).watch()
    first = await anext(records)
    if first.status.final and last_event_id == _LAST_EVENT:
        raise HTTPException(204)  # the only answer that stops an EventSource from reconnecting
    return first, records


@router.get(
    f"{_TASK}/events",
    response_class=EventSourceResponse,
    responses={
        kind: {"description": "An error", "content": _ERROR_CONTENT} for kind in ("4XX", "5XX")
    },
)
async def watch(
    begun: Annotated[tuple[Record, AsyncIterator[Record]], Depends(_begin_watch)],
    request: Request,
    caller: Anyone,
) -> AsyncIterable[ServerSentEvent]:
    """Server-sent events, each a `Record`: as it is now, and at each change up to the final one.

    An error ends the stream with an event of the type `problem`, which holds a `Problem`.
    """
    record: Record | None
    record, later = begun
    try:
        while record:
            id = _LAST_EVENT if record.status.final else "open"
            yield ServerSentEvent(data=seen_by(caller, record), id=id)
            record = await _unless_closing(request, anext(later, None))
    except SluicegateError as error:
        yield ServerSentEvent(event="problem", data=describe(error, request)[1])


@router.get(f"{_TASK}/why")
async def why(id: str, view: View, caller: Anyone) -> Explanation:
    """What the task waits for, its place in line and an estimated start."""
    return seen_by(caller, await view.why(id))


@router.post(f"{_TASK}/cancel")
async def cancel(
    id: str, view: View, caller: OperatorOrTenant, body: shapes.Cancel | None = None
) -> shapes.Canceled:
    """Ask the task to end."""
    only = (body or shapes.Cancel()).only
    return shapes.Canceled(canceled=await view.task(id).cancel(only=only))


@router.post(f"{_TASK}/pause", status_code=204)
async def pause_task(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Hold the task before its submit. One that is past that goes on."""
    await view.task(id).pause()


@router.post(f"{_TASK}/resume", status_code=204)
async def resume_task(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Let a paused task go on."""
    await view.task(id).resume()


@router.post(f"{_TASK}/change", status_code=204)
async def change(id: str, body: shapes.NewTerms, client: WholeClient, caller: Operator) -> None:
    """Give a waiting task another priority, account or handler."""
    await client.change(id, **body.arguments())


@router.post(f"{_TASK}/retry")
async def retry(
    id: str, view: View, caller: OperatorOrTenant, body: shapes.Retry | None = None
) -> Record:
    """Run an unsuccessful task again. It buys a job only if its last has failed for good."""
    return await (await view.retry(id, **(body or shapes.Retry()).arguments())).get()


@router.post(f"{_TASK}/resolve")
async def resolve(id: str, body: shapes.Resolve, client: WholeClient, caller: Operator) -> Record:
    """Settle a `SUBMIT_UNKNOWN`: track its job, or fail it as having none."""
    return await (await client.resolve(id, job_id=body.job_id, by=caller.name)).get()


@router.post(f"{_TASK}/erase", status_code=204)
async def erase(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Delete an ended task for good, which takes some seconds. Its id can then buy a new job."""
    await view.erase(id)


async def _unless_closing(request: Request, work: Awaitable[T]) -> T | None:
    """None if the server stops first. The caller then asks another copy, or this one later."""
    working = asyncio.ensure_future(work)
    closing = asyncio.create_task(request.app.state.closing.wait())
    try:
        await asyncio.wait([working, closing], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        closing.cancel()
