"""Routes that create, find and read tasks."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from sluicegate.model.records import Record, TaskPage
from sluicegate.model.reports import Explanation
from sluicegate.web.api import queries, shapes
from sluicegate.web.api.common import View, new_router
from sluicegate.web.auth import Anyone, OperatorOrTenant
from sluicegate.web.caps import within_cap
from sluicegate.web.errors import Forbidden
from sluicegate.web.hiding import seen_by

router = new_router("tasks")

_TASK = "/tasks/{id:segment}"


@router.post(
    "/tasks",
    status_code=201,
    responses={200: {"model": Record, "description": "The id was known: this is its task"}},
)
async def submit(
    body: shapes.NewTask, request: Request, response: Response, view: View, caller: OperatorOrTenant
) -> Record:
    """Create a task. With an `id`, the request is safe to repeat."""
    # With these a tenant could jump the line, use another's key, or get round a limit or budget.
    if caller.role == "tenant" and (
        body.priority > 0 or body.account or body.provider or body.usage
    ):
        raise Forbidden("a tenant may not set account, provider, usage or a priority above 0")
    start = partial(view.submit, body.handler, body.params, **body.arguments("handler", "params"))
    task = await within_cap(request, start)
    response.status_code = 201 if task.created else 200
    return await task.get()


@router.get("/tasks")
async def page(
    query: Annotated[queries.PageQuery, Query()], view: View, caller: Anyone
) -> TaskPage:
    """List tasks: the unfinished first, then the latest to end."""
    found = await view.page(**query.arguments())
    found.tasks = [seen_by(caller, task) for task in found.tasks]
    return found


@router.get("/count")
async def count(query: Annotated[queries.Filter, Query()], view: View) -> shapes.Counted:
    """Count tasks."""
    return shapes.Counted(count=await view.count(**query.arguments()))


@router.get(_TASK)
async def get(id: str, view: View, caller: Anyone) -> Record:
    """The task's record as it is now."""
    return seen_by(caller, await view.get(id))


@router.get(f"{_TASK}/why")
async def why(id: str, view: View, caller: Anyone) -> Explanation:
    """What the task waits for, its place in line and an estimated start."""
    return seen_by(caller, await view.why(id))
