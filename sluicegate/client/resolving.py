"""`resolve`: a person says which job an unknown submit created, or that it created none."""

import hashlib
import time

from temporalio.client import WorkflowExecutionDescription, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy

from sluicegate.client.connection import reaching_temporal, require_worker
from sluicegate.client.logbook import new_entry, record
from sluicegate.client.restarting import restart, same_life
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.markdown import code
from sluicegate.model.records import ErrorCode, Status
from sluicegate.store.blobs import read_page, write_page
from sluicegate.store.changes import with_ids
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Ending, JobRecord, PollReport, Tracking, checked_job_id
from sluicegate.store.jobs import find_job
from sluicegate.store.lives import inherit
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import CONFIRM_WORKFLOW
from sluicegate.store.owners import other_owner
from sluicegate.store.shapes import HandOver
from sluicegate.store.slots import hand_over
from sluicegate.store.tasks import describe_task


async def resolve(
    deployment: Deployment,
    seen: WorkflowExecutionDescription,
    job_id: str | None,
    *,
    correctable: bool = True,
    by: str | None = None,
) -> bool:
    """False if the task had this answer already.

    Unless it is `correctable`, the answer is like a submit's own: it corrects no earlier one, and
    no later call undoes it. It goes into the log of changes if `by` says who asks.
    """
    id = deployment.names.task_id(seen.id)
    if job_id is not None:
        checked_job_id(job_id)
    with reaching_temporal():
        run, life = await same_life(deployment, seen)
        job = await find_job(deployment, run)
        open_question = job and (life.status is Status.SUBMIT_UNKNOWN or job.unknown)
        if not (job and ((job.resolved and correctable) or (life.status.final and open_question))):
            raise BadInput(f"task {id!r} is {life.status}; only a SUBMIT_UNKNOWN is resolved")
        had = job.tracking and job.tracking.job_id
        if job.resolved and job_id == had:
            return False
        if not (job.resolved or job.unknown or (job_id and job_id == had)):
            raise BadInput(f"the answer to task {id!r} has come since; retry it to take that up")
        report = None if job_id in (None, had) else await _confirmed(deployment, job, job_id or "")
        latest = await find_job(deployment, await describe_task(deployment, id)) if report else job
        if _facts(latest) != _facts(job):
            raise BadInput(f"task {id!r} has had news of its job meanwhile; look at it again")

        if had and had != job_id and job.tracking and job.ending and not job.ending.error:
            await _set_aside(deployment, id, PollReport(tracking=job.tracking, ending=job.ending))

        # Nothing has changed up to here. From here on, the job that was named before is left alone.
        past = await inherit(deployment, run)
        job = past.carried.earlier or job
        if job_id != had or job_id is None:
            past.details.jobs = [each for each in past.details.jobs if each.id != had]
            none = Ending.because(
                Status.FAILED, ErrorCode.NO_JOB, "it was resolved as having no job"
            )
            job.tracking, job.ending = (report.tracking, report.ending) if report else (None, none)
            job.resolved = correctable
        if report and not report.ending:
            # The task may have to wait for its tenant's quota, and the slot must not lapse.
            await hand_over(deployment, HandOver(job=job, cancel=False))
        if run.close_time is None:
            with unless_missing():
                await deployment.task(id, run.run_id).terminate(reason="It was resolved again.")
        await restart(deployment, life, past)
        if life.status is Status.SUCCEEDED:
            await deployment.delete(run.id, run.run_id)  # or lists would show the task twice
    if by:
        whose = life.model_dump(include={"provider", "account", "tenant"})
        before = f"job {had[:200]}" if had else life.status
        after = f"job {job_id[:200]}" if job_id else "no job"
        change = new_entry(by, "resolve", task=id, before=before, after=after, **whose)
        await record(deployment, with_ids([change]))
    return True


def _facts(job: JobRecord | None) -> object:
    """Which purchase it is, and what its submit has said."""
    return job and (job.call.purchase, job.job_id, job.unknown)


async def _set_aside(deployment: Deployment, id: str, report: PollReport) -> None:
    """Keep a result, since the correction may be the mistake, and providers forget their jobs."""
    page = _page_for(deployment, id, report.tracking.job_id)
    await write_page(deployment, page, report.model_dump_json().encode(), keep=False)


def _page_for(deployment: Deployment, id: str, job_id: str) -> str:
    """Among the pages of the task's results, where `erase` finds it."""
    return deployment.names.result_prefix(id) + hashlib.sha256(job_id.encode()).hexdigest()[:32]


async def _confirmed(deployment: Deployment, job: JobRecord, job_id: str) -> PollReport:
    """What a poll of the job shows. Raises unless the job exists and may be this task's."""
    call, temporal, names = job.call, deployment.temporal, deployment.names
    if owner := await other_owner(deployment, call, job_id):
        raise BadInput(f"job {job_id!r} belongs to task {owner!r}; nothing was changed")
    with unless_missing():
        page = await read_page(deployment, _page_for(deployment, call.task_id, job_id))
        return PollReport.model_validate_json(page)
    await require_worker(deployment)
    try:
        report: PollReport = await temporal.execute_workflow(
            CONFIRM_WORKFLOW,
            args=[call, Tracking(job_id=job_id, submitted=job.sent_at or time.time())],
            result_type=PollReport,
            id=names.confirmation(call.task_id),
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
            task_queue=names.work_queue,
            static_summary=f"Polls the job that was named for task {code(call.task_id)}",
        )
    except WorkflowFailureError as error:
        raise Unavailable(f"no worker with handler {call.handler!r} has polled the job") from error
    if not report.tracking.running:
        raise BadInput(
            f"job {job_id!r} is refused, and nothing was changed: {report.tracking.error}"
        )
    return report
