"""Records, read from memos and histories: this needs no worker and replays nothing."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from temporalio.client import (
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
)

from sluicegate.model.errors import TaskNotFound
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSpec, TaskSummary
from sluicegate.store.blobs import read_result
from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.shapes import JOB_MEMO, SUMMARY_MEMO, Ending, JobRecord, TaskOutcome, Tracking

TRACK_ACTIVITY = "sluicegate.track"

_CUT_SHORT = {
    WorkflowExecutionStatus.TERMINATED: Ending.because(
        Status.CANCELED, ErrorCode.TERMINATED, "the task's workflow was terminated"
    ),
    WorkflowExecutionStatus.CANCELED: Ending.because(
        Status.CANCELED, ErrorCode.CANCELED, "the task was cancelled"
    ),
    WorkflowExecutionStatus.TIMED_OUT: Ending.because(
        Status.TRACKING_TIMED_OUT, ErrorCode.DEADLINE, "the task's workflow timed out"
    ),
    WorkflowExecutionStatus.FAILED: Ending.because(
        Status.FAILED, ErrorCode.INVALID_REQUEST, "the task's workflow could not start"
    ),
}
"""How a task ends whose workflow closed without a last word."""


async def describe_task(
    deployment: Deployment, id: str, run_id: str | None = None
) -> WorkflowExecutionDescription:
    possible = len(id) <= 200 and id.isprintable()
    description = await describe(deployment.task(id, run_id)) if possible else None
    if description is None:
        raise TaskNotFound(f"no task has the id {id[:200]!r}")
    return description


async def read_summary(deployment: Deployment, run: WorkflowExecution) -> TaskSummary:
    stored = await run.memo_value(SUMMARY_MEMO, {})
    known = {"id": deployment.names.task_id(run.id), "handler": "", "created_at": run.start_time}
    summary = TaskSummary.model_validate(known | stored)
    if not summary.status.final and run.status in _CUT_SHORT:
        ending = _CUT_SHORT[run.status]
        summary.status, summary.error = ending.status, ending.error
        summary.ended_at = run.close_time
    return summary


async def read_request(deployment: Deployment, id: str, run_id: str | None = None) -> TaskSpec:
    """The task as it was started. A plain Temporal client may have sent anything."""
    request = (await deployment.input(deployment.task(id, run_id)) or [None])[0]
    with suppress(ValidationError):
        return TaskSpec.model_validate(request)
    return TaskSpec.model_construct(handler="", params=request)


async def read_record(deployment: Deployment, run: WorkflowExecutionDescription) -> Record:
    summary = await read_summary(deployment, run)
    request = await read_request(deployment, summary.id, run.run_id)
    record = Record(**dict(summary), params=request.params, metadata=request.metadata)
    if not record.handler:  # started from plain Temporal, and no worker has seen it yet
        for field in ("handler", "provider", "account", "tenant", "priority"):
            setattr(record, field, getattr(request, field))

    if record.status is Status.SUCCEEDED:
        handle = deployment.task(record.id, run.run_id)
        outcome = TaskOutcome.model_validate(await handle.result())
        pages = outcome.result_pages
        record.result = await read_result(deployment, pages) if pages else outcome.result
    elif not record.status.final:
        if tracking := await read_heartbeat(deployment, run):
            show_tracking(record, tracking)
    elif record.job_id is None and (custody := await read_custody(run)):
        # The job's id may have turned up after the task had ended.
        job = await describe(deployment.job(custody.grant))
        if job and (found := await read_custody(job)) and found.tracking:
            record.job_id = found.tracking.job_id
    return record


async def read_custody(run: WorkflowExecution) -> JobRecord | None:
    """The job that a task's or a job's workflow answers for, without the task's metadata."""
    stored = await run.memo_value(JOB_MEMO, None)
    return JobRecord.model_validate(stored) if stored else None


async def read_heartbeat(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> Tracking | None:
    """What the polls have shown since the task's workflow last heard."""
    for pending in run.raw_description.pending_activities:
        if pending.activity_type.name == TRACK_ACTIVITY and pending.heartbeat_details.payloads:
            handle = deployment.temporal.get_workflow_handle(run.id)
            details: list[Any] = await deployment.decode(handle, pending.heartbeat_details.payloads)
            return Tracking.model_validate(details[0])
    return None


def show_tracking(summary: TaskSummary, tracking: Tracking) -> None:
    summary.status = Status.RUNNING if tracking.running else Status.SUBMITTED
    summary.job_id = tracking.job_id
    summary.provider_status = tracking.provider_status
    summary.progress = tracking.progress
    error = tracking.error
    summary.error = TaskError(code=ErrorCode.POLL_ERROR, message=error) if error else None
