"""Cancelling, pausing and resuming one task. None of these needs a worker."""

import asyncio
from collections.abc import Collection

from temporalio.client import WorkflowExecutionDescription as Description
from temporalio.service import RPCError

from sluicegate.client.connection import describe_failure
from sluicegate.model.errors import Unconfirmed
from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.shapes import BY_TENANT
from sluicegate.store.tasks import describe_task, read_summary, step_ended

_STARTED = {Status.SUBMITTING, Status.SUBMITTED, Status.RUNNING}


async def pause(deployment: Deployment, id: str, *, by_tenant: bool = False) -> None:
    """A task that still shows as waiting once this has returned will not be sent."""
    with unless_missing():
        await _signal(deployment, id, "pause", by_tenant)
        await step_ended(deployment, id)


async def resume(deployment: Deployment, id: str, *, by_tenant: bool = False) -> None:
    with unless_missing():
        await _signal(deployment, id, "resume", by_tenant)


async def cancel(
    deployment: Deployment,
    run: Description,
    task: TaskSummary,
    only: Collection[Status],
    *,
    by_tenant: bool = False,
) -> bool:
    """False if the task has ended, or its status is not in `only`."""
    if task.status.final or task.status not in only:
        return False
    with unless_missing():
        if task.status is Status.PENDING_SUBMIT and not _STARTED.issubset(only):
            # Shielded, so that a caller who gives up does not leave the task paused.
            return await asyncio.shield(_cancel_unless_started(deployment, run, only, by_tenant))
        await deployment.task(task.id).cancel()
        return True
    return False


async def _cancel_unless_started(
    deployment: Deployment, before: Description, only: Collection[Status], by_tenant: bool
) -> bool:
    """Temporal's cancel takes no condition, so a pause holds the task still while it is checked.

    After an error the task stays paused, since the pause may be somebody else's as well.
    """
    id = deployment.names.task_id(before.id)
    await _signal(deployment, id, "pause", by_tenant)
    try:
        with unless_missing():
            run = await describe_task(deployment, id)
            if not await _has_seen_pause(deployment, before, run):
                await step_ended(deployment, id)
                run = await describe_task(deployment, id)
            if (await read_summary(deployment, run)).status in only:
                await deployment.task(id).cancel()
                return True
            await _signal(deployment, id, "resume", by_tenant)
    except RPCError as error:
        advice = f"task {id!r} was paused to be canceled; cancel it again, or resume it"
        raise Unconfirmed(f"{describe_failure(error)}; {advice}") from error
    return False


async def _signal(deployment: Deployment, id: str, name: str, by_tenant: bool) -> None:
    await deployment.task(id).signal(name, args=[BY_TENANT] if by_tenant else [])


async def _has_seen_pause(deployment: Deployment, before: Description, run: Description) -> bool:
    """False if a worker is at a step that it began before the pause, and may still submit.

    Usually the step is the one that the pause has caused, and waiting for it would be slow.
    """
    if not run.raw_description.pending_workflow_task.HasField("started_time"):
        return True
    if run.run_id == before.run_id:
        async for event in deployment.handle(run).fetch_history_events():
            signal = event.workflow_execution_signaled_event_attributes.signal_name
            if signal == "pause" and before.history_length < event.event_id <= run.history_length:
                return True
    return False
