"""Routes that create or change many tasks, at the pace at which workers take them up."""

from collections.abc import AsyncIterator

from fastapi import Request

from sluicegate.client import Task
from sluicegate.client.changing import Changes
from sluicegate.model.records import TaskSpec
from sluicegate.web.api import orders
from sluicegate.web.api.common import WholeClient, new_router
from sluicegate.web.auth import Operator

router = new_router("many tasks")


@router.post("/bulk/submit")
async def submit_many(
    body: orders.SubmitMany, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Create tasks in order, up to the first that is refused."""
    specs = (TaskSpec.parse(**task.arguments()) for task in body.tasks)
    return await _collect(request, client.submit_many(specs))


@router.post("/bulk/cancel")
async def cancel_many(
    body: orders.Many, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Cancel by filter. Without a status, only tasks that wait."""
    return await _collect(request, client.cancel_many(**body.filter.arguments()))


@router.post("/bulk/change")
async def change_many(
    body: orders.ChangeMany, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Change the waiting tasks that the filter matches."""
    to = Changes(priority=body.to.priority, account=body.to.account, handler=body.to.handler)
    return await _collect(request, client.change_many(to, **body.filter.arguments()))


@router.post("/bulk/retry")
async def retry_many(
    body: orders.RetryMany, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Retry by filter. A `SUBMIT_UNKNOWN` takes both its status and `may_pay_twice`."""
    tasks = client.retry_many(may_pay_twice=body.may_pay_twice, **body.filter.arguments())
    return await _collect(request, tasks)


@router.post("/bulk/resolve")
async def resolve_many(
    body: orders.Many, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Fail every `SUBMIT_UNKNOWN` that the filter matches as having no job."""
    return await _collect(request, client.resolve_many(by=caller.name, **body.filter.arguments()))


@router.post("/bulk/erase")
async def erase_many(
    body: orders.Many, request: Request, client: WholeClient, caller: Operator
) -> orders.Done:
    """Delete for good the ended tasks that the filter matches. Their ids can then buy new jobs."""
    return await _collect(request, client.erase_many(**body.filter.arguments()))


async def _collect(request: Request, tasks: AsyncIterator[Task | str]) -> orders.Done:
    ids: list[str] = []
    request.state.sluicegate_done = ids  # for the reply to an error part of the way through
    async for task in tasks:
        ids.append(task if isinstance(task, str) else task.id)
    return orders.Done(ids=ids)
