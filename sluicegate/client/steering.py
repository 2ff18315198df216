"""Cancelling, pausing and resuming one task. None of these needs a worker."""

import asyncio
from collections.abc import Collection

from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.shapes import BY_TENANT
from sluicegate.store.tasks import describe_task, read_summary, step_ended

_STARTED = {Status.SUBMITTING, Status.SUBMITTED, Status.RUNNING}


async def pause(deployment: Deployment, id: str, *, by_tenant: bool = False) -> None:
    """A task that still shows as waiting once this has returned will not be sent."""
    with unless_missing():
        await deployment.task(id).signal("pause", args=[BY_TENANT] if by_tenant else [])
        await step_ended(deployment, id)


async def resume(deployment: Deployment, id: str, *, by_tenant: bool = False) -> None:
    with unless_missing():
        await deployment.task(id).signal("resume", args=[BY_TENANT] if by_tenant else [])


async def cancel(deployment: Deployment, task: TaskSummary, only: Collection[Status]) -> bool:
    """False if the task has ended, or its status is not in `only`."""
    if task.status.final or task.status not in only:
        return False
    with unless_missing():
        if task.status is Status.PENDING_SUBMIT and not _STARTED.issubset(only):
            # Shielded, so that a caller who gives up does not leave the task paused.
            return await asyncio.shield(_cancel_unless_started(deployment, task.id, only))
        await deployment.task(task.id).cancel()
        return True
    return False


async def _cancel_unless_started(deployment: Deployment, id: str, only: Collection[Status]) -> bool:
    """Temporal's cancel takes no condition, so a pause holds the task still while it is checked."""
    canceled = False
    try:
        await pause(deployment, id)
        if (await read_summary(deployment, await describe_task(deployment, id))).status in only:
            await deployment.task(id).cancel()
            canceled = True
    finally:
        if not canceled:
            await resume(deployment, id)
    return canceled
