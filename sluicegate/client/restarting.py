"""`retry` and `resolve`: the only ways in which a task starts again."""

import time
from contextlib import suppress

from pydantic import ValidationError
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.starting import start_run
from sluicegate.client.task import Task
from sluicegate.model.errors import BadInput
from sluicegate.model.records import ErrorCode, Status, TaskSummary
from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.jobs import hand_over, secure
from sluicegate.store.shapes import Carried, Ending, HandOver, JobRecord, Tracking
from sluicegate.store.tasks import describe_task, read_custody, read_request, read_summary


class MayHaveJob(BadInput):
    """Running the task again might pay twice, so it must be asked for by name."""


async def retry(deployment: Deployment, id: str, *, named: bool) -> Task:
    with reaching_temporal():
        summary, custody = await _inspect(deployment, id)
        if not summary.status.final or summary.status is Status.SUCCEEDED:
            raise BadInput(f"task {id!r} is {summary.status}; only an unsuccessful one is retried")
        carried = Carried()
        if custody and _unsettled(custody):
            if not named:
                raise MayHaveJob(f"task {id!r} may have a job; resolve it, or retry it by its id")
            carried.idempotency_key = custody.call.idempotency_key
        elif custody and (custody.ending is None or custody.ending.status is Status.SUCCEEDED):
            carried.earlier = custody
        elif summary.submitted_at is None:  # so an unknown job of the run before is still unknown
            _, *before = await deployment.input(deployment.task(id)) or [None]
            with suppress(ValidationError, IndexError):
                carried.idempotency_key = Carried.model_validate(before[0]).idempotency_key
        return await _restart(deployment, summary, carried)


async def resolve(deployment: Deployment, id: str, job_id: str | None) -> Task:
    if job_id is not None and not job_id.strip():
        raise BadInput("the job id is empty")
    with reaching_temporal():
        summary, custody = await _inspect(deployment, id)
        if not custody or not (summary.status is Status.SUBMIT_UNKNOWN or _unsettled(custody)):
            raise BadInput(f"task {id!r} is {summary.status}; only a SUBMIT_UNKNOWN is resolved")
        if custody.tracking or custody.ending:
            if job_id is None or job_id != (custody.tracking and custody.tracking.job_id):
                raise BadInput(
                    f"the answer to task {id!r} has come since; retry it to take that up"
                )
        elif job_id is None:
            message = "it was resolved as having no job"
            custody.ending = Ending.because(Status.FAILED, ErrorCode.NO_JOB, message)
        else:
            submitted = summary.submitted_at.timestamp() if summary.submitted_at else time.time()
            custody.tracking = Tracking(job_id=job_id, submitted=submitted)
            # The task may have to wait for its tenant's quota, and the slot must not lapse.
            await hand_over(deployment, HandOver(custody=custody, cancel=False))
        return await _restart(deployment, summary, Carried(earlier=custody))


def _unsettled(custody: JobRecord) -> bool:
    return custody.tracking is None and custody.ending is None


async def _inspect(deployment: Deployment, id: str) -> tuple[TaskSummary, JobRecord | None]:
    """The task, and all that is known of a job that outlived it."""
    run = await describe_task(deployment, id)
    summary = await read_summary(deployment, run)
    if summary.status.final and run.close_time is None:  # it is still handing its job over
        await Task(deployment, id).wait()
        return await _inspect(deployment, id)
    custody = await secure(deployment, run) if summary.status.final else None
    if custody and (job := await describe(handle := deployment.job(custody.grant))):
        if job.status == WorkflowExecutionStatus.COMPLETED:
            found = JobRecord.model_validate(await handle.result())
        else:
            # A memo has no result, so a job that has just succeeded is polled once more.
            found = await read_custody(job) or custody
            found.ending = None
        custody.tracking, custody.ending = found.tracking or custody.tracking, found.ending
    if custody and custody.tracking:
        # Its job workflow may have cancelled it already, but we must not.
        cancel = None if summary.status is Status.SUBMIT_UNKNOWN else "asked"
        custody.tracking = custody.tracking.model_copy(update={"cancel": cancel, "next_poll": 0})
    return summary, custody


async def _restart(deployment: Deployment, summary: TaskSummary, carried: Carried) -> Task:
    spec = await read_request(deployment, summary.id)
    if not spec.handler:
        raise BadInput(f"task {summary.id!r} cannot run, since its input is not valid")
    # It is due now, unless its time has still to come.
    due = spec.at or (spec.delay and summary.created_at.timestamp() + spec.delay) or None
    spec = spec.model_validate(spec.request() | {"delay": None, "at": due})
    try:
        await start_run(deployment, spec, summary.id, carried)
    except WorkflowAlreadyStartedError:
        raise BadInput(f"task {summary.id!r} has just been started again by someone else") from None
    return Task(deployment, summary.id, created=True)
