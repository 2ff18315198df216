"""Routes that change one task."""

from fastapi import Request

from sluicegate.model.records import Record
from sluicegate.web.api import orders
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import Operator, OperatorOrTenant
from sluicegate.web.hiding import seen_by
from sluicegate.web.tenants import check_handler

router = new_router("tasks")

_TASK = "/tasks/{id:segment}"


@router.post(f"{_TASK}/cancel")
async def cancel(
    id: str, view: View, caller: OperatorOrTenant, body: orders.Cancel | None = None
) -> orders.Canceled:
    """Ask the task to end."""
    only = (body or orders.Cancel()).only
    return orders.Canceled(canceled=await view.task(id).cancel(only=only))


@router.post(f"{_TASK}/pause", status_code=204)
async def pause_task(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Hold the task before its submit. One that is past that goes on."""
    await view.task(id).pause()


@router.post(f"{_TASK}/resume", status_code=204)
async def resume_task(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Let a paused task go on."""
    await view.task(id).resume()


@router.post(f"{_TASK}/change", status_code=204)
async def change(id: str, body: orders.NewTerms, client: WholeClient, caller: Operator) -> None:
    """Give a waiting task another priority, account or handler."""
    await client.change(id, **body.arguments())


@router.post(f"{_TASK}/retry")
async def retry(
    id: str,
    request: Request,
    view: View,
    caller: OperatorOrTenant,
    body: orders.Retry | None = None,
) -> Record:
    """Run an unsuccessful task again. It buys a job only if its last has failed for good."""
    check_handler(request.app.state.client, caller, (await view.get(id)).handler)
    task = await view.retry(id, **(body or orders.Retry()).arguments())
    return await seen_by(request, await task.get())


@router.post(f"{_TASK}/resolve")
async def resolve(id: str, body: orders.Resolve, client: WholeClient, caller: Operator) -> Record:
    """Settle a `SUBMIT_UNKNOWN`: track its job, or fail it as having none."""
    return await (await client.resolve(id, job_id=body.job_id, by=caller.name)).get()


@router.post(f"{_TASK}/erase", status_code=204)
async def erase(id: str, view: View, caller: OperatorOrTenant) -> None:
    """Delete an ended task for good, which takes some seconds. Its id can then buy a new job."""
    await view.erase(id)
