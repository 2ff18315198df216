"""Routes that stay open while a task runs: a wait, and a stream of events."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from typing import Annotated, TypeVar

from fastapi import Depends, Header, HTTPException, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from sluicegate.client.task import news
from sluicegate.model.errors import SluicegateError
from sluicegate.model.records import Record
from sluicegate.model.units import parse_duration
from sluicegate.web.api.common import View, new_router
from sluicegate.web.auth import Anyone
from sluicegate.web.errors import describe
from sluicegate.web.hiding import seen_by
from sluicegate.web.watches import Watches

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
    watches: Watches = request.app.state.watches
    seconds = min(parse_duration(timeout), _LONGEST_WAIT)

    async def ended() -> Record | None:
        async for record in watches.watch(view, id):
            if record.status.final:
                return record
        return None

    record = await _unless_closing(request, ended(), _hung_up(request), asyncio.sleep(seconds))
    return await seen_by(request, record or await watches.get(view, id))


async def _hung_up(request: Request) -> None:
    """A wait that nobody reads would go on counting against its tenant."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _begin_watch(
    id: str,
    request: Request,
    view: View,
    last_event_id: Annotated[str, Header(include_in_schema=False)] = "",
) -> tuple[Record, AsyncIterator[Record]]:
    """Take the first record before the reply begins, while an error can still be its status."""
    records = request.app.state.watches.watch(view, id)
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
    (record, later), last = begun, None
    try:
        while record:
            id = _LAST_EVENT if record.status.final else "open"
            # A change in a field that the caller does not see is no news to it.
            if news(shown := await seen_by(request, record)) != last:
                last = news(shown)
                yield ServerSentEvent(data=shown, id=id)
            record = await _unless_closing(request, anext(later, None))
    except SluicegateError as error:
        yield ServerSentEvent(event="problem", data=describe(error, request)[1])


async def _unless_closing(request: Request, work: Awaitable[T], *ends: Awaitable[None]) -> T | None:
    """None if the server stops first, or one of `ends` comes. The caller then asks again."""
    working = asyncio.ensure_future(work)
    others = [asyncio.ensure_future(end) for end in (request.app.state.closing.wait(), *ends)]
    try:
        await asyncio.wait([working, *others], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        for task in (working, *others):
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it as never looked at
