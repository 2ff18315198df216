"""Keeping a grant's slots held exactly as long as its task or its job lives.

A known job's slot never expires by the clock. It passes to a job workflow, whose id is fixed by
the grant, so that however many parties notice a dead task, one workflow watches its job.
"""

from contextlib import suppress
from functools import partial

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.admission.messages import Ask, Message, Outcome, Release, Settle, Ticket, Used
from sluicegate.admission.state import Holder
from sluicegate.model.markdown import code
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call, JobRecord, job_is_unwanted
from sluicegate.store.jobs import Trace, read_hand_over, shown_job, trace_job
from sluicegate.store.missing import describe
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.store.shapes import HandOver
from sluicegate.store.tasks import read_details, read_life

_DELETED_HOLD = 300.0
"""Longer than the poller of a deleted task takes to notice, and to say which job it had."""


async def reconcile(
    deployment: Deployment, provider: str, grant: str, holder: Holder, *, delivered: bool = True
) -> list[Message]:
    """Compare what admission counts for a grant with the facts, and return what corrects it.

    A task that has no record may have used its grant, unless that could not be `delivered`.
    """
    lane, ticket = holder.lane, holder.entry.ticket
    run = await describe(deployment.task(ticket.task))
    if run is None:
        who = {"account": lane.account or None, "tenant": lane.tenant or None}
        call = Call(
            task_id=ticket.task, handler=lane.handler, provider=provider, idempotency_key="", **who
        )
        hold = {"unknown_hold": _DELETED_HOLD, "job_timeout": 0}
        lost = None if holder.token else JobRecord(call=call, grant=grant, attempt=grant, **hold)
        return await _left_behind(deployment, grant, holder, lost, sent=delivered, cancel=True)

    life = await read_life(deployment, run)
    ours = round(life.created_at.timestamp() * 1000) == ticket.created
    alive = ours and run.close_time is None
    if alive and not holder.attempt and await _is_in_hand(run, grant, ticket):
        return []
    trace = await trace_job(deployment, run)
    if run.close_time is None and trace.run.run_id != run.run_id:
        return []  # a reset has made this run, and the next will say what the task has
    if not alive:
        job = trace.job if trace.job and trace.job.grant == grant else None
        sent = grant in trace.sent or not ours
        cancel = job_is_unwanted(life.status)
        unused = _left_unused(trace, grant) if ours else await _bought_nothing(run, grant, ticket)
        used = job.used if job else Used(grant) if unused else None
        return await _left_behind(
            deployment, grant, holder, job, sent=sent, cancel=cancel, used=used
        )
    if ticket.attempt < trace.carried.attempt and grant not in trace.received:
        # An earlier run of this life asked for it, and passed on no job under it.
        bought = any(each.grant == grant for each in (await read_details(run)).purchases)
        used = None if bought else Used(grant)
        return await _left_behind(
            deployment, grant, holder, None, sent=bought, cancel=False, used=used
        )
    if not holder.attempt:
        return []
    if trace.job and trace.job.attempt == grant and trace.job.tracking:
        return [Settle(grant, Outcome.ANSWERED, sent=True)]  # its worker died before it said so
    if grant not in trace.received:  # the reply that held the grant was lost
        return [Ask(holder.entry)]
    return []


async def keep_watching(deployment: Deployment, grant: str, order: HandOver | None) -> bool:
    """Whether a job workflow holds the grant's slot, after starting it if `order` calls for one.

    One that was cut short is started again, for the time that it had left.
    """
    watcher = await describe(deployment.job(grant))
    if watcher and watcher.close_time is None:
        return True
    if watcher and watcher.status == WorkflowExecutionStatus.COMPLETED:
        return False
    if watcher and watcher.close_time:
        order = await read_hand_over(deployment, watcher)
        held = (watcher.close_time - watcher.start_time).total_seconds()
        order.job.unknown_hold = max(0, order.job.unknown_hold - held)
    if order is None or order.job.ending:
        return False
    await hand_over(deployment, order)
    return True


async def hand_over(deployment: Deployment, order: HandOver) -> None:
    """Start the job workflow, or tell the running one what is now known."""
    job = order.job
    start = partial(
        deployment.temporal.start_workflow,
        JOB_WORKFLOW,
        order,
        id=deployment.names.job(job.grant),
        task_queue=deployment.names.work_queue,
        static_summary=f"Holds the slot of the job of task {code(job.call.task_id)}",
    )
    if not order.replace:
        await start(start_signal="learn", start_signal_args=[order])
        return
    with suppress(WorkflowAlreadyStartedError):  # it has seen the job end
        await start(
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
            id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
        )


async def _is_in_hand(run: WorkflowExecutionDescription, grant: str, ticket: Ticket) -> bool:
    """Whether the open run is known to answer for a grant of its life, without its history."""
    if round(run.start_time.timestamp() * 1000) <= ticket.created:
        return True
    return (job := await shown_job(run)) is not None and job.grant == grant


def _left_unused(trace: Trace, grant: str) -> bool:
    """A retried task may have the job of an earlier life, which says nothing of this grant."""
    return trace.job is None or not (grant in trace.sent or grant == trace.job.call.purchase)


async def _bought_nothing(run: WorkflowExecutionDescription, grant: str, ticket: Ticket) -> bool:
    """Of a grant for an earlier life. A task that was deleted and made anew knows of none."""
    details = await read_details(run)
    first = details.created_at
    same_task = first is not None and round(first.timestamp() * 1000) <= ticket.created
    return same_task and all(purchase.grant != grant for purchase in details.purchases)


async def _left_behind(
    deployment: Deployment,
    grant: str,
    holder: Holder,
    job: JobRecord | None,
    *,
    sent: bool,
    cancel: bool,
    used: Used | None = None,
) -> list[Message]:
    """Free all that a grant holds for a task that is gone, but for the slot of a live job."""
    order = HandOver(job=job, cancel=cancel) if job else None
    free_job = holder.job and not await keep_watching(deployment, grant, order)
    messages: list[Message] = [Settle(grant, sent=sent)] if holder.attempt else []
    if free_job or holder.tenant or holder.reserved:
        messages.append(Release(grant, job=free_job, used=used))
    return messages
