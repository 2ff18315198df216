"""Starting a workflow that is no task again, under the same id, on today's task queue."""

import time
from typing import Any

from temporalio.client import WorkflowExecutionDescription
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy

from sluicegate.admission.ledger import LEDGER
from sluicegate.admission.state import STATE
from sluicegate.recovery.restart import start_singleton
from sluicegate.store.changes import read_entries, write_changes
from sluicegate.store.controls import NOTES
from sluicegate.store.deployment import Deployment, start_of, was_reset
from sluicegate.store.events import ON_FINAL, start_event
from sluicegate.store.events import Event as Owed
from sluicegate.store.jobs import read_hand_over, read_progress
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import (
    ADMISSION_WORKFLOW,
    CHANGES_WORKFLOW,
    CONFIRM_WORKFLOW,
    CONTROLS_WORKFLOW,
    FINAL_BATCH_WORKFLOW,
    FORMAT,
    JOB_WORKFLOW,
    LEDGER_WORKFLOW,
)
from sluicegate.store.slots import hand_over
from sluicegate.upgrade.earlier import Event, read_events
from sluicegate.upgrade.states import admission_after, controls_after, ledger_after

FINAL_WORKFLOW = "SluicegateOnFinal"
"""What earlier formats had in place of an event's workflow."""
KINDS = (
    ADMISSION_WORKFLOW,
    LEDGER_WORKFLOW,
    CONTROLS_WORKFLOW,
    CHANGES_WORKFLOW,
    JOB_WORKFLOW,
    FINAL_WORKFLOW,
    FINAL_BATCH_WORKFLOW,
    CONFIRM_WORKFLOW,
)
"""A page is the same in every format."""


async def restart(deployment: Deployment, run: WorkflowExecutionDescription) -> None:
    kind, names = run.workflow_type, deployment.names
    if kind == FINAL_WORKFLOW:
        task_id, run_id, *_ = await deployment.input(deployment.handle(run))
        await start_event(
            deployment,
            Owed(receiver=ON_FINAL, id=run_id, task_id=task_id),
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
        )
        return
    if kind == FINAL_BATCH_WORKFLOW:
        runs, *_ = await deployment.input(deployment.handle(run))
        await _replace(deployment, run, names.work_queue, [runs])
        return
    # It is ended before it is read, so that no message comes in between and is lost.
    with unless_missing():
        await deployment.handle(run).terminate(reason=f"It starts again in format {FORMAT}.")
    run = await deployment.handle(run).describe()
    if kind == JOB_WORKFLOW:
        await _restart_job(deployment, run)
    elif kind == CHANGES_WORKFLOW:
        await write_changes(deployment, await read_entries(deployment, run.run_id))
    elif kind == CONTROLS_WORKFLOW:
        saved, at, notes = controls_after(await read_events(deployment, run))
        await _replace(deployment, run, names.admission_queue, [saved, at, NOTES.pack(notes)])
    elif kind == ADMISSION_WORKFLOW:
        state = admission_after(await _last_events(deployment, run), time.time())
        await start_singleton(deployment, run.id, STATE.pack(state))
    elif kind == LEDGER_WORKFLOW:
        ledger = ledger_after(await _last_events(deployment, run))
        await start_singleton(deployment, run.id, LEDGER.pack(ledger))


async def _replace(
    deployment: Deployment, run: WorkflowExecutionDescription, task_queue: str, args: list[Any]
) -> None:
    await deployment.temporal.start_workflow(
        run.workflow_type,
        args=args,
        id=run.id,
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        static_summary=await run.static_summary(),
    )


async def _restart_job(deployment: Deployment, run: WorkflowExecutionDescription) -> None:
    """Should this be cut short, the audit starts the job workflow again as it would any other."""
    order = await read_hand_over(deployment, run)
    job = order.job
    if progress := await read_progress(deployment, run):
        job.tracking = progress.tracking or job.tracking
    job.unknown_hold = max(0, job.unknown_hold - (time.time() - run.start_time.timestamp()))
    order.replace = False
    await hand_over(deployment, order)
    for event in await read_events(deployment, run):
        if event.kind == "message" and event.name in ("learn", "dismiss"):
            with unless_missing():
                await deployment.job(job.grant).signal(event.name, args=event.args)


async def _last_events(deployment: Deployment, run: WorkflowExecutionDescription) -> list[Event]:
    """A run that a reset made has a copy of an old past, so the one before it counts."""
    for each in (run, *await deployment.runs_of(run.id)):
        if not was_reset(each, await start_of(deployment.handle(each))):
            return await read_events(deployment, each)
    return await read_events(deployment, run)
