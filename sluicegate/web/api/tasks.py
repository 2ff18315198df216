"""Routes that create, find and read tasks."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from sluicegate.client.starting import in_doubt
from sluicegate.model.records import Record, TaskPage
from sluicegate.model.reports import Explanation
from sluicegate.store import traces
from sluicegate.web.api import queries, shapes
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import Anyone, OperatorOrTenant
from sluicegate.web.caps import search_in_turn, starting_task
from sluicegate.web.hiding import seen_by
from sluicegate.web.tenants import check_query, submitting

router = new_router("tasks")

_TASK = "/tasks/{id:segment}"


@router.post(
    "/tasks",
    status_code=201,
    responses={200: {"model": Record, "description": "The id was known: this is its task"}},
)
async def submit(
    body: shapes.NewTask,
    request: Request,
    response: Response,
    client: WholeClient,
    view: View,
    caller: OperatorOrTenant,
) -> Record:
    """Create a task. With an `id`, the request is safe to repeat."""
    with submitting(client, caller, body):
        async with starting_task(request) as untaken:
            options = body.arguments("handler", "params")
            with traces.within(request.headers.get("traceparent"), unless_traced=True):
                task = await view.submit(body.handler, body.params, **options)
            if task.created:
                untaken.add(task)
    response.status_code = 201 if task.created else 200
    with in_doubt(task.id, given=body.id):
        return await seen_by(request, await task.get())


@router.get("/tasks")
async def page(
    query: Annotated[queries.PageQuery, Query()],
    request: Request,
    client: WholeClient,
    view: View,
    caller: Anyone,
) -> TaskPage:
    """List tasks: the unfinished first, then the latest to end."""
    await check_query(client, caller, query.arguments())
    return await seen_by(
        request, await search_in_turn(request, partial(view.page, **query.arguments()))
    )


@router.get("/count")
async def count(
    query: Annotated[queries.Filter, Query()],
    request: Request,
    client: WholeClient,
    view: View,
    caller: Anyone,
) -> shapes.Counted:
    """Count tasks."""
    await check_query(client, caller, query.arguments())
    return shapes.Counted(
        count=await search_in_turn(request, partial(view.count, **query.arguments()))
    )


@router.get(_TASK)
async def get(id: str, request: Request, view: View) -> Record:
    """The task's record as it is now."""
    return await seen_by(request, await view.get(id))


@router.get(f"{_TASK}/why")
async def why(id: str, request: Request, view: View) -> Explanation:
    """What the task waits for, its place in line and an estimated start."""
    return await seen_by(request, await view.why(id))
