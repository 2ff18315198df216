"""`retry`, and starting the new life that it and `resolve` begin."""

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.client.actions import RETRY
from sluicegate.client.connection import reaching_temporal
from sluicegate.client.starting import start_run
from sluicegate.client.task import Task
from sluicegate.model.errors import BadInput, MayPayTwice
from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import JobRecord
from sluicegate.store.lives import inherit
from sluicegate.store.shapes import Carried, Inheritance
from sluicegate.store.tasks import describe_task, read_life


async def retry(
    deployment: Deployment, id: str, *, may_pay_twice: bool, after: str | None = None
) -> Task:
    """If another run has followed the one named `after`, the task is left as it is."""
    with reaching_temporal():
        run, life = await last_life(deployment, id)
        if after not in (None, run.run_id):
            return Task(deployment, id)
        if life.status not in RETRY.possible:
            raise BadInput(f"task {id!r} is {life.status}; only an unsuccessful one is retried")
        past = await inherit(deployment, run)
        if job := past.carried.earlier:
            _deal_with(job, past.carried, may_pay_twice)
        return await restart(deployment, life, past)


def _deal_with(job: JobRecord, carried: Carried, may_pay_twice: bool) -> None:
    """Have the new life ask about the old job if it can, and say what may follow the answer."""
    id, ending = job.call.task_id, job.ending
    if ending and ending.status is Status.SUCCEEDED:
        return
    failed = ending is not None and ending.failed_for_good
    if job.tracking or (job.unknown and job.settled_by == "find"):
        if job.tracking:
            job.tracking.earlier_ending = ending or job.tracking.earlier_ending
        job.ending = None
        carried.buy_after = "anything" if may_pay_twice or failed else "failure"
    elif failed or may_pay_twice or (job.unknown and job.settled_by == "resend"):
        carried.earlier = None
    elif job.unknown:
        raise MayPayTwice(f"task {id!r} may have a job; resolve it, or retry with --may-pay-twice")
    else:
        raise MayPayTwice(f"task {id!r} was paid for; to pay again, retry with --may-pay-twice")
    if job.unknown:
        carried.idempotency_key = job.call.idempotency_key
        carried.account = job.call.account if job.settled_by == "resend" else None
        carried.key_in_doubt = job.settled_by == "resend" and not may_pay_twice


async def last_life(
    deployment: Deployment, id: str
) -> tuple[WorkflowExecutionDescription, TaskSummary]:
    run = await describe_task(deployment, id)
    life = await read_life(deployment, run)
    if life.status.final and run.close_time is None:  # it is still handing its job over
        await Task(deployment, id).wait()
        return await last_life(deployment, id)
    return run, life


async def restart(deployment: Deployment, life: TaskSummary, past: Inheritance) -> Task:
    if past.spec is None:
        raise BadInput(f"task {life.id!r} cannot run, since its input is not valid")
    succeeded, metered = life.status is Status.SUCCEEDED, past.details.metered
    try:
        await start_run(deployment, past.spec, life.id, past, succeeded=succeeded, metered=metered)
    except WorkflowAlreadyStartedError:
        raise BadInput(f"task {life.id!r} has just been started again by someone else") from None
    return Task(deployment, life.id, created=True)
