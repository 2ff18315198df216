"""Routes that stay open while a task runs: a wait, and a stream of events."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from contextlib import suppress
from typing import Annotated, TypeVar

from fastapi import Depends, Header, HTTPException, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from sluicegate.model.errors import SluicegateError, WaitTimeout
from sluicegate.model.records import Record
from sluicegate.model.units import parse_duration
from sluicegate.web.api.common import View, new_router
from sluicegate.web.auth import Anyone
from sluicegate.web.errors import describe
from sluicegate.web.hiding import seen_by

T = TypeVar("T")

router = new_router("tasks")

_TASK = "/tasks/{id:segment}"
_LONGEST_WAIT = 60
_LAST_EVENT = "final"
_ERROR_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}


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
    return await seen_by(request, record or await view.get(id))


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
            yield ServerSentEvent(data=await seen_by(request, record), id=id)
            record = await _unless_closing(request, anext(later, None))
    except SluicegateError as error:
        yield ServerSentEvent(event="problem", data=describe(error, request)[1])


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
