"""`retry` and `resolve`, which start a task again."""

import time

from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.starting import start_run
from sluicegate.client.task import Task
from sluicegate.model.errors import BadInput
from sluicegate.model.records import ErrorCode, Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Ending, Tracking, checked_job_id
from sluicegate.store.lives import inherit
from sluicegate.store.shapes import HandOver, Inheritance
from sluicegate.store.slots import hand_over
from sluicegate.store.tasks import describe_task, read_life, read_request


class MayHaveJob(BadInput):
    """Running the task again might pay twice, so it must be asked for by name."""


async def retry(deployment: Deployment, id: str, *, named: bool) -> Task:
    with reaching_temporal():
        life, past = await _ended(deployment, id, "only an unsuccessful one is retried")
        job, carried = past.carried.earlier, past.carried
        if job and job.unknown:
            if not named:
                raise MayHaveJob(f"task {id!r} may have a job; resolve it, or retry it by its id")
            carried.earlier, carried.idempotency_key = None, job.call.idempotency_key
        elif job and job.ending and job.ending.status is not Status.SUCCEEDED:
            carried.earlier = None
        return await _restart(deployment, life, past)


async def resolve(deployment: Deployment, id: str, job_id: str | None) -> Task:
    if job_id is not None:
        checked_job_id(job_id)
    rule = "only a SUBMIT_UNKNOWN is resolved"
    with reaching_temporal():
        life, past = await _ended(deployment, id, rule)
        job = past.carried.earlier
        if not job or not (life.status is Status.SUBMIT_UNKNOWN or job.unknown):
            raise BadInput(f"task {id!r} is {life.status}; {rule}")
        if not job.unknown:
            if job_id is None or job_id != (job.tracking and job.tracking.job_id):
                raise BadInput(
                    f"the answer to task {id!r} has come since; retry it to take that up"
                )
        elif job_id is None:
            message = "it was resolved as having no job"
            job.ending = Ending.because(Status.FAILED, ErrorCode.NO_JOB, message)
        else:
            submitted = life.submitted_at.timestamp() if life.submitted_at else time.time()
            job.tracking = Tracking(job_id=job_id, submitted=submitted)
            # The task may have to wait for its tenant's quota, and the slot must not lapse.
            await hand_over(deployment, HandOver(custody=job, cancel=False))
        return await _restart(deployment, life, past)


async def _ended(deployment: Deployment, id: str, rule: str) -> tuple[TaskSummary, Inheritance]:
    """The last life of a task that has ended without success, and what it leaves to the next."""
    run = await describe_task(deployment, id)
    life = await read_life(deployment, run)
    if not life.status.final or life.status is Status.SUCCEEDED:
        raise BadInput(f"task {id!r} is {life.status}; {rule}")
    if run.close_time is None:  # it is still handing its job over
        await Task(deployment, id).wait()
        return await _ended(deployment, id, rule)
    return life, await inherit(deployment, run)


async def _restart(deployment: Deployment, life: TaskSummary, past: Inheritance) -> Task:
    spec = await read_request(deployment, life.id)
    if not spec.handler:
        raise BadInput(f"task {life.id!r} cannot run, since its input is not valid")
    try:
        await start_run(deployment, spec.again(life.created_at), life.id, past)
    except WorkflowAlreadyStartedError:
        raise BadInput(f"task {life.id!r} has just been started again by someone else") from None
    return Task(deployment, life.id, created=True)
