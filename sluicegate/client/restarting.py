"""`retry`, and starting the new life that it and `resolve` begin."""

import time

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.client.starting import start_run
from sluicegate.client.task import Task
from sluicegate.model.errors import BadInput, MayPayTwice, MovedOn
from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import JobRecord
from sluicegate.store.lives import inherit
from sluicegate.store.shapes import Carried, Inheritance
from sluicegate.store.tasks import describe_task, read_life


async def retry(
    deployment: Deployment, run: WorkflowExecutionDescription, *, may_pay_twice: bool
) -> None:
    """Follow this unsuccessful run with a new one."""
    last, life = await same_life(deployment, run)
    if life.status is Status.SUCCEEDED:
        raise MovedOn(life.id, life.status)
    past = await inherit(deployment, last)
    if job := past.carried.earlier:
        _deal_with(job, past.carried, may_pay_twice)
    await restart(deployment, life, past)


def _deal_with(job: JobRecord, carried: Carried, may_pay_twice: bool) -> None:
    """Have the new life ask about the old job if it can, and say what may follow the answer."""
    id, ending = job.call.task_id, job.ending
    if ending and ending.status is Status.SUCCEEDED:
        return
    failed = ending is not None and ending.failed_for_good
    keyed = job.settled_by == "resend" and time.time() < job.key_expires
    if job.tracking or (job.unknown and (job.settled_by == "find" or keyed)):
        if job.tracking:
            job.tracking.earlier_ending = ending or job.tracking.earlier_ending
        job.ending = None
        carried.buy_after = "anything" if may_pay_twice else "failure"
    elif failed or may_pay_twice:
        carried.earlier = None
    elif job.unknown and job.settled_by == "resend":
        raise MayPayTwice(
            f"task {id!r} may have a job, and its provider may have forgotten its idempotency key; "
            "resolve it, or retry with --may-pay-twice"
        )
    elif job.unknown:
        raise MayPayTwice(f"task {id!r} may have a job; resolve it, or retry with --may-pay-twice")
    else:
        raise MayPayTwice(f"task {id!r} was paid for; to pay again, retry with --may-pay-twice")
    if job.unknown:
        carried.idempotency_key = job.call.idempotency_key
        carried.account = job.call.account if job.settled_by == "resend" else None


async def last_life(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> tuple[WorkflowExecutionDescription, TaskSummary]:
    """The run and its task. If the task has ended, this waits until its run has closed too."""
    life = await read_life(deployment, run)
    if life.status.final and run.close_time is None:  # it is still handing its job over
        await Task(deployment, life.id).wait()
        return await last_life(deployment, await describe_task(deployment, life.id))
    return run, life


async def same_life(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> tuple[WorkflowExecutionDescription, TaskSummary]:
    """As `last_life`, unless another life has begun. An upgrade makes new runs of the same one."""
    last, life = await last_life(deployment, run)
    if last.run_id != run.run_id:
        seen = await read_life(deployment, run)
        if life.created_at != seen.created_at:
            raise MovedOn(life.id, life.status)
    return last, life


async def restart(deployment: Deployment, life: TaskSummary, past: Inheritance) -> None:
    if past.spec is None:
        raise BadInput(f"task {life.id!r} cannot run, since its input is not valid")
    succeeded = life.status is Status.SUCCEEDED
    try:
        await start_run(deployment, past.spec, life.id, past, succeeded=succeeded)
    except WorkflowAlreadyStartedError:
        raise BadInput(f"task {life.id!r} has just been started again by someone else") from None
