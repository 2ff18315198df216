"""Who answers for a job and its slot once its task no longer can.

A known job's slot never expires by the clock. It passes to a job workflow, whose id is fixed by
the grant, so that however many parties notice a dead holder, one workflow watches its job.
"""

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus

from sluicegate.admission.messages import Entry, Message, Outcome, Release, Settle
from sluicegate.model.markdown import code
from sluicegate.model.records import TaskSummary
from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.store.shapes import HandOver, JobRecord, Report
from sluicegate.store.tasks import read_custody, read_heartbeat, read_request, read_summary

SUBMIT_ACTIVITY = "sluicegate.submit"

_KILLED = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)


async def hand_over(deployment: Deployment, order: HandOver) -> None:
    """Start the job workflow, or tell the running one what is now known."""
    custody = order.custody
    await deployment.temporal.start_workflow(
        JOB_WORKFLOW,
        order,
        id=deployment.names.job(custody.grant),
        task_queue=deployment.names.task_queue,
        start_signal="learn",
        start_signal_args=[order],
        static_summary=f"Holds the slot of the job of task {code(custody.call.task_id)}",
    )


async def secure(deployment: Deployment, run: WorkflowExecutionDescription) -> JobRecord | None:
    """See to it that the job of a closed task, if it may be alive, has a job workflow."""
    custody = await read_custody(run)
    if custody is None:
        return None
    custody.call.metadata = (await read_request(deployment, custody.call.task_id)).metadata
    if run.status in _KILLED and await describe(deployment.job(custody.grant)) is None:
        custody.tracking = await read_heartbeat(deployment, run) or custody.tracking
        if custody.tracking is None and (report := await _unread_report(deployment, run, custody)):
            custody = with_report(custody, report)
        await hand_over(deployment, HandOver(custody=custody, cancel=True))
    return custody


def with_report(custody: JobRecord, report: Report) -> JobRecord:
    update: dict[str, object] = {"tracking": report.tracking, "ending": report.ending}
    if report.certain and report.settle.grant == custody.attempt == custody.grant:
        update["unknown_hold"] = 0
    return custody.model_copy(update=update)


async def reclaim(deployment: Deployment, grant: str, entry: Entry) -> list[Message]:
    """Return the messages that free what a grant holds for nobody."""
    run = await describe(deployment.task(entry.ticket.task))
    used = True
    if run and created_ms(await read_summary(deployment, run)) == entry.ticket.created:
        if run.close_time is None or run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW:
            return []
        custody = await secure(deployment, run)
        used = custody is not None and grant == custody.attempt
    watched = await _keep_watching(deployment, grant)
    return [Settle(grant, sent=used), Release(grant, job=not watched)]


async def settle_answered(deployment: Deployment, grant: str, entry: Entry) -> list[Message]:
    """Return the message that a submit owes admission, if its job's id is on record."""
    run = await describe(deployment.task(entry.ticket.task))
    custody = await read_custody(run) if run else None
    if custody and custody.tracking and custody.attempt == grant:
        return [Settle(grant, Outcome.ANSWERED, sent=True)]
    return []


def created_ms(task: TaskSummary) -> int:
    """Tells a task's lives apart: `retry` and `resolve` begin a new one."""
    return round(task.created_at.timestamp() * 1000)


async def _keep_watching(deployment: Deployment, grant: str) -> bool:
    """Whether a job workflow holds the grant's slot. One that was cut short is started again."""
    job = await describe(deployment.job(grant))
    if job is None or job.status == WorkflowExecutionStatus.COMPLETED:
        return False
    if job.close_time is not None:
        order: HandOver = (await deployment.input(deployment.job(grant), HandOver))[0]
        if latest := await read_custody(job):
            order.custody.tracking = latest.tracking
        await hand_over(deployment, order)
    return True


async def _unread_report(
    deployment: Deployment, run: WorkflowExecutionDescription, custody: JobRecord
) -> Report | None:
    """The answer to the last submit, if it reached Temporal but the task never read it."""
    handle = deployment.task(custody.call.task_id, run.run_id)
    submits = set()
    async for event in handle.fetch_history_events():
        scheduled = event.activity_task_scheduled_event_attributes
        completed = event.activity_task_completed_event_attributes
        signalled = event.workflow_execution_signaled_event_attributes
        if scheduled.activity_type.name == SUBMIT_ACTIVITY:
            submits.add(event.event_id)
        elif completed.scheduled_event_id in submits or signalled.signal_name == "report":
            payloads = completed.result.payloads or signalled.input.payloads
            report: Report = (await deployment.decode(handle, payloads, Report))[0]
            if report.settle.grant == custody.attempt:
                return report
    return None
