"""Records, read from memos, heartbeats and histories: this needs no worker and replays nothing."""

import asyncio
import time
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic import ValidationError
from temporalio.client import (
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHistoryEventFilterType,
)

from sluicegate.model.backoff import backoff
from sluicegate.model.errors import TaskNotFound
from sluicegate.model.records import (
    WITH_PARTIAL_RESULT,
    ErrorCode,
    Record,
    Status,
    StoredFile,
    TaskError,
    TaskSpec,
    TaskSummary,
)
from sluicegate.model.units import utc
from sluicegate.model.usage import TASKS
from sluicegate.store.blobs import read_result
from sluicegate.store.deployment import Deployment, Handle
from sluicegate.store.job_record import Ending, JobRecord, Search
from sluicegate.store.jobs import find_job, has_unheard_submit, read_progress
from sluicegate.store.missing import describe
from sluicegate.store.outcomes import read_outcome
from sluicegate.store.shapes import DETAILS_MEMO, SUMMARY_MEMO, Details, Purchase, TaskOutcome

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


async def step_ended(deployment: Deployment, id: str) -> None:
    """Wait for the workflow task that a worker has begun, if any.

    It cannot see a pause that has come since, so it may still start the submit.
    """

    async def begun() -> int:
        run = await describe(deployment.task(id))
        if run is None or run.close_time:
            return 0
        return run.raw_description.pending_workflow_task.started_time.ToNanoseconds()

    first, looks = await begun(), 0
    while first:
        await asyncio.sleep(backoff(looks, first=0.03, longest=0.5))
        if await begun() != first:
            return
        looks += 1


async def read_shown(deployment: Deployment, run: WorkflowExecution) -> TaskSummary:
    """The task as this run last published it. `created_at` is when this life of it began."""
    stored = await run.memo_value(SUMMARY_MEMO, {})
    if isinstance(stored, list):  # as format 2 began some runs
        [stored] = stored
    known = {"id": deployment.names.task_id(run.id), "handler": "", "created_at": run.start_time}
    return TaskSummary.model_validate(known | stored)


async def read_life(deployment: Deployment, run: WorkflowExecution) -> TaskSummary:
    """As `read_shown`, but a run that closed without a last word shows how it was cut short."""
    summary = await read_shown(deployment, run)
    if not summary.status.final and run.status in _CUT_SHORT:
        ending = _CUT_SHORT[run.status]
        summary.status, summary.error = ending.status, ending.error
        summary.ended_at = run.close_time
    return summary


async def read_details(run: WorkflowExecution) -> Details:
    return await run.memo_value(DETAILS_MEMO, Details(), type_hint=Details)


async def read_summary(deployment: Deployment, run: WorkflowExecution) -> TaskSummary:
    """Exact for a described run. For a listed one it is what the search index has."""
    summary, details = await read_memos(deployment, run)
    summary.created_at = details.created_at or summary.created_at
    return summary


async def read_request(deployment: Deployment, id: str, run_id: str | None = None) -> TaskSpec:
    """The task as it was started."""
    return parse_request((await deployment.input(deployment.task(id, run_id)) or [None])[0])


def parse_request(request: Any) -> TaskSpec:
    """A plain Temporal client may have sent anything."""
    with suppress(ValidationError):
        return TaskSpec.model_validate(request)
    is_json = isinstance(request, dict | list | str | int | float | None)
    return TaskSpec.model_construct(handler="", params=request if is_json else repr(request))


async def read_record(deployment: Deployment, run: WorkflowExecutionDescription) -> Record:
    summary, details = await read_memos(deployment, run)
    request, (result, files) = await asyncio.gather(
        read_request(deployment, summary.id, run.run_id),
        _read_result(deployment, summary, run.run_id),
    )
    if not summary.handler:  # started from plain Temporal, and no worker has published it yet
        for field in ("handler", "provider", "account", "tenant", "priority"):
            setattr(summary, field, getattr(request, field))
    if deadline := request.deadline(summary.created_at.timestamp()):
        details.deadline = utc(deadline)

    # The job's id may have turned up after the task had ended.
    doubtful = summary.status in (Status.CANCELED, Status.SUBMIT_UNKNOWN) and not summary.job_id
    if doubtful and (job := await find_job(deployment, run)) and job.tracking:
        summary.job_id = job.tracking.job_id
        summary.submitted_at = summary.submitted_at or job.submitted_at
    if summary.job_id:
        details.note(summary.job_id, summary.submitted_at)
    details.purchases = await read_purchases(deployment, run)
    fields = dict(summary) | details.for_record()
    return Record(
        **fields, params=request.params, metadata=request.metadata, result=result, files=files
    )


async def read_success(deployment: Deployment, handle: Handle) -> Record | None:
    """Wait for a run to close, and give its record if it has succeeded.

    A success never changes, so its history says all in one call, where `read_record` takes three.
    """
    first, *_, last = (await handle.fetch_history()).events
    if not last.HasField("workflow_execution_completed_event_attributes"):
        only = WorkflowHistoryEventFilterType.CLOSE_EVENT
        last = await anext(handle.fetch_history_events(wait_new_event=True, event_filter_type=only))
    if not (returned := last.workflow_execution_completed_event_attributes.result.payloads):
        return None
    given = first.workflow_execution_started_event_attributes.input.payloads
    request = parse_request((await deployment.decode(handle, given[:1]))[0])
    outcome: TaskOutcome = (await deployment.decode(handle, returned, TaskOutcome))[0]
    if outcome.result_pages:
        outcome.result = await read_result(deployment, outcome.result_pages, outcome.tenant)
    return Record(**dict(outcome), params=request.params, metadata=request.metadata)


async def _read_result(
    deployment: Deployment, task: TaskSummary, run_id: str
) -> tuple[Any, list[StoredFile]]:
    partial = task.error is not None and task.error.code in WITH_PARTIAL_RESULT
    if not (task.status is Status.SUCCEEDED or (partial and task.status.final)):
        return None, []
    if (stored := await read_outcome(deployment, deployment.task(task.id, run_id))) is None:
        return None, []
    outcome = TaskOutcome.model_validate(stored)
    pages = outcome.result_pages
    result = await read_result(deployment, pages, task.tenant) if pages else outcome.result
    return result, outcome.files


async def read_purchases(
    deployment: Deployment, run: WorkflowExecution, *, job: JobRecord | None = None
) -> list[Purchase]:
    """What each of the task's jobs has used, also one that went on after the task had ended.

    An open run may not have published its latest `job` yet, which only its history shows.
    """
    life, details = await read_life(deployment, run), await read_details(run)
    cut_off = run.status in (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)
    outlived = details.purchases and not details.purchases[-1].final
    if run.close_time and not (cut_off or outlived):
        job = None  # It has published all.
    elif run.close_time and job is None:
        described = await describe(deployment.task(life.id, run.run_id))
        job = await find_job(deployment, described) if described else None
    if job:
        # A job that has no time yet is being sent just now, however long its task has waited.
        details.book(job, run.close_time.timestamp() if run.close_time else time.time())
        return details.purchases
    paid = life.job_id or life.status in (Status.SUCCEEDED, Status.SUBMIT_UNKNOWN)
    if details.purchases or not paid:
        return details.purchases
    # Format 1 listed nothing.
    purchase = Purchase(
        grant=run.run_id,
        at=(life.submitted_at or life.created_at).timestamp(),
        handler=life.handler,
        provider=life.provider or "",
        account=life.account,
        job_id=life.job_id,
        usage={TASKS: Decimal(1)},
        final=True,
    )
    return [purchase]


async def read_memos(deployment: Deployment, run: WorkflowExecution) -> tuple[TaskSummary, Details]:
    """The memos, brought up to date by what the run's activity has saved since."""
    summary, details = await read_life(deployment, run), await read_details(run)
    if not isinstance(run, WorkflowExecutionDescription):
        return summary, details
    if progress := await read_progress(deployment, run):
        ended = summary.model_copy() if summary.status.final else None
        summary.status = Status.SUBMITTING
        if progress.sent_at:
            summary.submitted_at = utc(progress.sent_at)
        if isinstance(progress, Search) and progress.error:
            summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=progress.error)
        if tracking := progress.tracking:
            tracking.show(summary)
            details.warning = None if ended else tracking.warning
            details.note(tracking.job_id, summary.submitted_at, tracking.polls)
        if ended:
            summary.status, summary.error = ended.status, ended.error
    elif summary.status is Status.PENDING_SUBMIT and await has_unheard_submit(deployment, run):
        summary.status = Status.SUBMITTING
    return summary, details
