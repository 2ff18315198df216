"""Starting a task of an earlier format again, in the same life.

A reset to the first step gives today's code the task's input. Unlike a new start, it keeps the
task's parent. The run that the reset makes asks `carry_over` for the facts of the run that it has
ended, and continues as new with them.
"""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.history.v1 import WorkflowTaskFailedEventAttributes
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHistoryEventFilterType,
)

from sluicegate.model.links import inputs_in
from sluicegate.model.records import TaskSummary
from sluicegate.model.units import utc
from sluicegate.store.deployment import Deployment, start_of
from sluicegate.store.job_record import JobRecord
from sluicegate.store.jobs import Trace, before_reset, scan
from sluicegate.store.missing import describe
from sluicegate.store.names import (
    CHECK_ACTIVITY,
    FIND_ACTIVITY,
    FORMAT,
    SUBMIT_ACTIVITY,
    TRACK_ACTIVITY,
)
from sluicegate.store.shapes import Carried, Details, Inheritance, Plan, Resumed
from sluicegate.store.tasks import read_details, read_shown
from sluicegate.upgrade.earlier import Event, first_old_step, read_events

_REASON = f"Sluicegate starts this task again in format {FORMAT}"


async def restart(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    """Reset an open run if it is old. False if its submit may yet answer, so that it must wait."""
    history = await deployment.handle(run).fetch_history()
    if (step := first_old_step(history.events)) is None:
        return True
    if await _submit_may_answer(deployment, run):
        return False
    request = ResetWorkflowExecutionRequest(
        namespace=deployment.temporal.namespace,
        reason=f"{_REASON} ({uuid.uuid4().hex})",
        workflow_task_finish_event_id=step,
        request_id=str(uuid.uuid4()),
        identity=deployment.temporal.identity,
    )
    request.workflow_execution.workflow_id, request.workflow_execution.run_id = run.id, run.run_id
    reply = await deployment.temporal.workflow_service.reset_workflow_execution(request, retry=True)
    # Waiting keeps tasks in their order, and keeps the upgrade from burying the workers.
    copy = deployment.temporal.get_workflow_handle(run.id, run_id=reply.run_id)
    only = WorkflowHistoryEventFilterType.CLOSE_EVENT
    with suppress(TimeoutError):
        async with asyncio.timeout(deployment.timings.restart_patience):
            await anext(copy.fetch_history_events(wait_new_event=True, event_filter_type=only))
    return True


async def carry_over(
    deployment: Deployment, copy: WorkflowExecutionDescription
) -> Inheritance | None:
    """What the run that a reset has made goes on with. None unless the reset was an upgrade's."""
    if (trace := await _ended_by_upgrade(deployment, copy)) is None:
        return None
    shown, details = await read_shown(deployment, trace.run), await read_details(trace.run)
    events = await read_events(deployment, trace.run)
    # An old worker takes an upgrade's reset for one by hand, and begins a new life with no cancel.
    run = trace.run
    while ended := await _ended_before(deployment, run):
        run, shown.created_at = ended, (await read_shown(deployment, ended)).created_at
        events = [*events, *(e for e in await read_events(deployment, run) if e.kind == "cancel")]
    return same_life(trace, events, shown, details)


def same_life(
    trace: Trace, events: Sequence[Event], shown: TaskSummary, details: Details
) -> Inheritance:
    """`shown` and `details` are what the run last published. Its pause comes with its signals."""
    carried = Carried.of(events[0].args[1:])
    orders = [e.args[0] for e in events if (e.kind, e.name) == ("order", SUBMIT_ACTIVITY)]
    inherited = carried.earlier and not (
        orders or carried.resumed or _has_taken(trace, carried, shown)
    )
    carried.created = carried.created or shown.created_at.timestamp()
    carried.attempt += trace.run.history_length  # more than the tickets that the run has used
    carried.cancelled |= any(event.kind == "cancel" for event in events)
    if orders:
        carried.idempotency_key = orders[-1]["custody"]["call"]["idempotency_key"]
        carried.buy_after = "nothing"
        if trace.job is None:
            carried.denials += sum((e.kind, e.name) == ("result", FIND_ACTIVITY) for e in events)
    if not inherited:
        job = carried.earlier = trace.job
        carried.resumed = _resumed(job, events, carried.resumed) if job else None
    if carried.earlier:
        carried.earlier.call.inputs = inputs_in(trace.request)
    shown.created_at = utc(carried.created)
    return Inheritance(carried=carried, details=details, spec=None, shown=shown)


def _has_taken(trace: Trace, carried: Carried, shown: TaskSummary) -> bool:
    """Whether the job of an earlier life has become this one's, with a grant or by ending it."""
    job, earlier = trace.job, carried.earlier
    assert earlier is not None
    return job is not None and (
        job.grant != earlier.grant or (shown.status.final and bool(job.ending))
    )


def _resumed(job: JobRecord, events: Sequence[Event], before: Resumed | None) -> Resumed:
    job.call.purchase = job.call.purchase or job.grant
    resumed = before or Resumed(plan=_plan(events))
    for event in events:
        if (event.kind, event.name) == ("order", TRACK_ACTIVITY):
            resumed.polls_end = event.args[0]["deadline"]
    return resumed


def _plan(events: Sequence[Event]) -> Plan:
    checks = (e.args[0] for e in events if (e.kind, e.name) == ("result", CHECK_ACTIVITY))
    plans = (check.get("verdict", check).get("plan") for check in checks)
    return Plan.model_validate(next(filter(None, plans)))


async def _submit_may_answer(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    """A worker that is stopping finishes its submits, and one that was cut off may come back."""
    untaken = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    for pending in run.raw_description.pending_activities:
        if pending.activity_type.name == SUBMIT_ACTIVITY and pending.state != untaken:
            return True
    job = (await scan(deployment, run)).job
    return job is not None and job.unknown and time.time() < job.answer_by


async def _ended_by_upgrade(
    deployment: Deployment, copy: WorkflowExecutionDescription
) -> Trace | None:
    """The task's last run that is no copy, if an upgrade's reset is what ended it."""
    if (reset := await _upgrades_reset(deployment, copy)) is None:
        return None
    # As a rule it is the run that this very reset has ended, and no list is needed to find it.
    base, reason = await _run(deployment, copy.id, reset.base_run_id), reset.failure.message
    trace = await scan(deployment, base) if base else None
    if trace and not trace.was_reset and await _why_terminated(deployment, trace.run) == reason:
        return trace
    last = await before_reset(deployment, copy)
    return (
        last if last and (await _why_terminated(deployment, last.run)).startswith(_REASON) else None
    )


async def _ended_before(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> WorkflowExecutionDescription | None:
    """The run that an upgrade ended, if this one continues the copy that was made of it."""
    continued = (await start_of(deployment.handle(run))).continued_execution_run_id
    copy = await _run(deployment, run.id, continued) if continued else None
    reset = await _upgrades_reset(deployment, copy) if copy else None
    return await _run(deployment, run.id, reset.base_run_id) if reset else None


async def _upgrades_reset(
    deployment: Deployment, copy: WorkflowExecutionDescription
) -> WorkflowTaskFailedEventAttributes | None:
    """The reset that has made this run, if it was an upgrade's."""
    resets = [
        event.workflow_task_failed_event_attributes
        async for event in deployment.handle(copy).fetch_history_events()
        if event.workflow_task_failed_event_attributes.new_run_id == copy.run_id
    ]
    return resets[-1] if resets and resets[-1].failure.message.startswith(_REASON) else None


async def _run(deployment: Deployment, id: str, run: str) -> WorkflowExecutionDescription | None:
    return await describe(deployment.temporal.get_workflow_handle(id, run_id=run))


async def _why_terminated(deployment: Deployment, run: WorkflowExecutionDescription) -> str:
    if run.status != WorkflowExecutionStatus.TERMINATED:
        return ""
    only = WorkflowHistoryEventFilterType.CLOSE_EVENT
    event = await anext(deployment.handle(run).fetch_history_events(event_filter_type=only))
    return event.workflow_execution_terminated_event_attributes.reason
