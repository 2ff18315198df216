"""What a task takes into a new life, which `retry`, `resolve` and a reset each begin."""

from temporalio.client import WorkflowExecutionDescription

from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.blobs import copy_result
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call, JobRecord
from sluicegate.store.jobs import trace_job
from sluicegate.store.missing import unless_missing
from sluicegate.store.repeats import repeated_run
from sluicegate.store.shapes import Carried, Details, HandOver, Inheritance
from sluicegate.store.slots import keep_watching
from sluicegate.store.tasks import parse_request, read_memos, read_purchases

_KEPT = {"first_handler", "first_account"}


def _lost_job(life: TaskSummary, id: str) -> JobRecord:
    """Only a reset's copy of an old past is left, so nobody can tell what came after it."""
    whose = life.model_dump(include={"handler", "provider", "account", "tenant"})
    call = Call(task_id=life.id, idempotency_key=id, **whose)
    return JobRecord(call=call, grant=id, attempt=id, unknown_hold=0, job_timeout=0)


async def inherit(deployment: Deployment, run: WorkflowExecutionDescription) -> Inheritance:
    """Gather the task's past. A job that may be alive has a job workflow by the time of return."""
    run = await repeated_run(deployment, run) or run
    trace = await trace_job(deployment, run)
    life, shown = await read_memos(deployment, trace.run)
    details = Details(
        created_at=shown.created_at or life.created_at,
        jobs=shown.jobs,
        **shown.model_dump(include=_KEPT),
    )
    if life.job_id:
        details.note(life.job_id, life.submitted_at)
    details.purchases = await read_purchases(deployment, trace.run)
    job = trace.job
    if job is None and trace.was_reset and life.provider:
        job = _lost_job(life, trace.run.run_id)
    carried = Carried(earlier=job)
    if not (job and (job.tracking or job.attempt in trace.sent)):
        # The key of an unknown submit lasts until a life gets to send it.
        carried.idempotency_key = trace.carried.idempotency_key
        carried.account = trace.carried.account
    carried.key_in_doubt = trace.carried.key_in_doubt and job is None
    if job:
        await keep_watching(deployment, job.grant, HandOver(job=job, cancel=False))
        for ending in filter(None, (job.ending, job.tracking.unsaved if job.tracking else None)):
            with unless_missing():
                ending.result_pages = await copy_result(deployment, life.id, ending.result_pages)
    if job and (tracking := job.tracking):
        # Its job workflow may have cancelled it already, but the new life must not.
        tracking.cancel = None if life.status is Status.SUBMIT_UNKNOWN else "asked"
        tracking.next_poll = tracking.errors = 0
        for doubt in tracking.doubts.values():
            doubt.polls = 0  # their time has passed, but the provider is asked afresh
        details.note(tracking.job_id, job.submitted_at, tracking.polls)
    spec = parse_request(trace.request).again(life.created_at)
    return Inheritance(carried=carried, details=details, spec=spec if spec.handler else None)
